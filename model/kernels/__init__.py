"""Triton kernels for what happens between the matmuls. None is needed to understand the model.

That work is bound by memory, not arithmetic, so each kernel reads its inputs once, computes in fp32, and rounds once.

    here                      stands in for the plain functions of
    norm, mlp, rotary, loss   the file of the same name in model/
    attention                 causal.py, in one case
    hyena                     reference.py; its kernels are in finite.py and modal.py, which share tiles.py
"""

from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

Function = TypeVar("Function", bound=Callable)


def choose(plain: Function, triton: bool) -> Function:
    """A plain function of model/, or its namesake here. Triton is imported only for the latter."""
    if not triton:
        return plain
    return getattr(import_module(plain.__module__.replace("model.", "model.kernels.")), plain.__name__)

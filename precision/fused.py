"""On a GPU, the element-wise work between two matmuls is compiled into one pass over memory.

Matmuls, attention and the Hyena operators are single kernels already, and collectives cannot be compiled. So
compiling the stretches between them yields a compiled block's kernels, and all layers share a handful of graphs.
Inside a stretch values stay in fp32 and are rounded once, at the end. A CPU runs the same functions as they stand.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def fused(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile `function` for calls whose first argument is on a GPU."""

    @cache
    def compiled() -> Callable[..., Result]:
        return torch.compile(function, dynamic=False)

    @wraps(function)
    def call(*args: Any) -> Result:
        return (compiled() if args[0].is_cuda else function)(*args)

    return call


@contextmanager
def compilation(enabled: bool) -> Iterator[None]:
    """Surrounds a run on a GPU. Each shape of a stretch is a graph, and past an allowance the compiler gives up."""
    torch.compiler.reset()
    with (
        torch.compiler.set_stance("default" if enabled else "force_eager"),
        torch.compiler.config.patch(recompile_limit=64),  # type: ignore[attr-defined]
    ):
        yield

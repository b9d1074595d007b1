"""A format is a table of rules, and one table serves both directions.

A rule ties some of our tensors to some of theirs. It applies, in any layer, where all those on one side are there;
earlier rules go first. Nothing is computed until a result is loaded: shapes come from running the rule on no data.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckpt.foreign.files import Stored, Tensors
from errors import UserError, require

Change = Callable[..., Any]  # from tensors to a tensor, or to several


def same(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


@dataclass(frozen=True)
class Rule:
    ours: str  # names, with spaces between them; {} stands for the layer
    theirs: str
    to_ours: Change = same
    to_theirs: Change = same


def layer(prefix: str, ours: str, theirs: str, *changes: Change) -> Rule:
    """A rule whose names, ours and theirs, go after the layer's."""
    names = (" ".join(start + name for name in x.split()) for start, x in (("layers.{}.", ours), (prefix, theirs)))
    return Rule(next(names), next(names), *changes)


# Changes that several formats need, as (to ours, to theirs).
HALVES = (lambda gate, up: torch.cat([gate, up]), lambda both: both.chunk(2))
MIDDLE_AXIS = (lambda x: x.squeeze(1), lambda x: x[:, None])


def tied(embedding: Tensor, copy: Tensor) -> Tensor:
    equal = embedding.is_meta or torch.equal(embedding, copy)
    require(equal, "its output matrix should be a copy of the embedding, but differs; it is not a tied model")
    return embedding


def translate(tensors: Tensors, table: Sequence[Rule], to_ours: bool = True) -> tuple[Tensors, Tensors]:
    """The tensors under their new names, and those that no rule took."""
    layers = sorted({int(match[1]) for name in tensors if (match := re.search(r"\.(\d+)\.", name))}) or [0]
    done: Tensors = {}
    left = dict(tensors)
    for rule in table:
        old, new = (rule.theirs, rule.ours) if to_ours else (rule.ours, rule.theirs)
        for number in layers:
            sources, targets = old.replace("{}", str(number)).split(), new.replace("{}", str(number)).split()
            if all(name in left for name in sources) and not any(name in done for name in targets):
                inputs = {name: left.pop(name) for name in sources}
                done |= zip(targets, apply(rule.to_ours if to_ours else rule.to_theirs, inputs), strict=True)
    return done, left


def apply(change: Change, inputs: Tensors) -> list[Stored]:
    def run(value: Callable[[Stored], Tensor]) -> Sequence[Tensor]:
        values = [value(x) for x in inputs.values()]
        try:
            result = change(*values)
        except (RuntimeError, IndexError, UserError) as error:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items())
            raise UserError(f"cannot convert {shapes}: {str(error).splitlines()[0]}") from None
        return [result] if isinstance(result, Tensor) else result

    def stored(number: int, like: Tensor) -> Stored:
        return Stored(tuple(like.shape), like.dtype, lambda: run(lambda x: x.load())[number])

    for name, x in inputs.items():
        require(x.dtype, f"{name} is quantised, or holds no floats; give weights in fp32, bf16 or fp16")
    return [stored(*x) for x in enumerate(run(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta")))]


def without(pattern: str, tensors: Tensors) -> Tensors:
    return {name: x for name, x in tensors.items() if not re.search(pattern, name)}

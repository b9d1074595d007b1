"""Each parameter has a `Spec`: which slices of which whole tensor it holds, and who else holds the same.

Initialisation, gradient sums, the gradient norm, saving and loading all read this description, and so none of them
knows about layers. A parameter is born with a shape but no memory; parallel/data.py gives it some.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from parallel.collectives import Group

Init = Callable[[Tensor, torch.Generator], Tensor]  # fills the whole tensor
Box = tuple[slice, ...]


def seed_of(*place: int | str) -> int:
    """Randomness is a function of where it is used, so no generator's state is ever stored or shared."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())


def normal(std: float) -> Init:
    return lambda whole, generator: whole.normal_(0, std, generator=generator)


def uniform(bound: float) -> Init:
    return lambda whole, generator: whole.uniform_(-bound, bound, generator=generator)


def constant(value: float) -> Init:
    return lambda whole, _: whole.fill_(value)


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]  # of the whole tensor
    init: Init
    tp: Group
    axis: int | None = None  # the axis that TP cuts; None: every TP rank holds a copy
    parts: int = 1  # equal sections along that axis, each cut on its own (a gated MLP has two)
    multiple: int = 1  # a rank's length along that axis is padded to a multiple of this, with zeros
    tied: Group | None = None  # the pipeline stages that hold a copy
    partial: bool = False  # whether each copy sees only a part of the gradient
    matrix: bool = False  # a matrix is used in the compute dtype; all else stays fp32
    decay: bool = False  # whether weight decay applies

    @property
    def local_shape(self) -> tuple[int, ...]:
        if self.axis is None:
            return self.shape
        length = math.ceil(self.shape[self.axis] / (self.tp.size * self.multiple)) * self.multiple
        return (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])

    @property
    def copies(self) -> tuple[Group, ...]:
        """The groups, data parallelism aside, whose members hold the same slices."""
        groups = (self.tp if self.axis is None else None, self.tied)
        return tuple(group for group in groups if group and group.size > 1)

    def slices(self, start: int, stop: int) -> Iterator[tuple[Box, Box]]:
        """Elements `start` to `stop` of the flattened local tensor, as (box in it, box in the whole tensor)."""
        for box in _boxes(self.local_shape, start, stop):
            if self.axis is None:
                yield box, box
                continue
            before, along, after = box[: self.axis], box[self.axis], box[self.axis + 1 :]
            local, whole = self.local_shape[self.axis] // self.parts, self.shape[self.axis] // self.parts
            for part in range(self.parts):
                shift = part * (whole - local) + self.tp.rank * local
                first = max(along.start, part * local)
                last = min(along.stop, (part + 1) * local, (part + 1) * whole - shift)  # the last bound drops padding
                if first < last:
                    yield (*before, slice(first, last), *after), (*before, slice(first + shift, last + shift), *after)

    def initial_value(self, name: str, seed: int, device: torch.device) -> Tensor:
        """The whole tensor, from which each rank takes its slices: the layout cannot change it."""
        generator = torch.Generator(device).manual_seed(seed_of(seed, name))
        return self.init(torch.empty(self.shape, device=device), generator)

    def parameter(self, trainable: bool = True) -> nn.Parameter:
        parameter = nn.Parameter(torch.zeros(()).expand(self.local_shape), trainable)
        vars(parameter)["spec"] = self
        return parameter


def spec_of(parameter: Tensor) -> Spec:
    return vars(parameter)["spec"]


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """A run of a flattened vector or matrix: the end of one row, some whole rows, the start of another."""
    if len(shape) == 1:
        yield (slice(start, stop),)
        return
    _, width = shape
    while start < stop:
        row, column = divmod(start, width)
        rows = 1 if column else max(1, (stop - start) // width)
        columns = min(width - column, stop - start)
        yield slice(row, row + rows), slice(column, column + columns)
        start += rows * columns

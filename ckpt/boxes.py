"""Arithmetic on boxes. A box is a `slice` per axis, and so indexes a tensor as it stands."""

import math
from collections.abc import Sequence
from itertools import product

from parallel.spec import Box

MOST_AXES = 8  # a box has 2^axes corners


def box_at(offset: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> list[int]:
    return [side.stop - side.start for side in box]


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(a: Box, b: Box) -> Box:
    starts = [max(x.start, y.start) for x, y in zip(a, b)]
    return tuple(slice(start, max(start, min(x.stop, y.stop))) for start, x, y in zip(starts, a, b))


def within(outer: Box, inner: Box) -> Box:
    return tuple(slice(y.start - x.start, y.stop - x.start) for x, y in zip(outer, inner))


def tiles(boxes: Sequence[Box], whole: Box) -> bool:
    """Whether the boxes hold each point of `whole` once, and no other.

    If their corners cancel in pairs, all but those of `whole`, then each of its points lies in an odd number of boxes.
    If the volumes add up too, that number is 1.
    """
    if len(whole) > MOST_AXES or any(len(box) != len(whole) for box in boxes):
        return False
    unpaired: set[tuple[int, ...]] = set()
    for box in filter(volume, (whole, *boxes)):
        unpaired ^= set(product(*((side.start, side.stop) for side in box)))
    return not unpaired and sum(map(volume, boxes)) == volume(whole)

"""Megatron's blend of several files: item j comes from the one that lags most behind its share, weight * j - count.

Each choice depends on all before it, which is why Megatron loops in C++. But the rule soon forgets where it started.
So cut the items into blocks, guess the counts at the start of each, and walk all blocks side by side in NumPy. Then
check each join: a block that did not start with the counts at which its predecessor ended is walked again from those.
Block 0 starts right, so when all joins hold the result is exactly the sequential one.
Cost: items * files operations, and a byte or two per item.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.cache import cached_arrays
from data.indexed import Sequences
from data.order import Seed, Windows, shuffled_windows

BLOCK = 1024
RUN_UP = 64  # items walked before a block, to let a guess settle


@dataclass(frozen=True)
class Blend:
    components: list[Windows]
    length: int
    choices: np.ndarray  # [blocks, BLOCK]: the component of each item
    counts: np.ndarray  # [blocks, components]: how many items each gave before the block

    def __len__(self) -> int:
        return self.length

    def read(self, index: int) -> tuple[np.ndarray, str]:
        block, place = divmod(index, BLOCK)
        choice = self.choices[block, place]
        taken = int(self.counts[block, choice]) + int(np.count_nonzero(self.choices[block, :place] == choice))
        return self.components[choice].read(taken)


def blended_windows(
    parts: list[Sequences], weights: list[float] | None, seq_length: int, requested: int, seed: Seed, cache: Path
) -> Windows | Blend:
    """At least `requested` windows, except that files without weights give one epoch at most."""
    if len(parts) == 1:
        return shuffled_windows(parts[0], seq_length, requested, seed, cache)
    if weights is None:
        components = [shuffled_windows(part, seq_length, None, seed, cache) for part in parts]
        shares = np.array([len(component) for component in components], np.float64)
        length = min(requested, int(shares.sum()))
    else:
        shares = np.array(weights) / np.sum(weights)
        targets = [math.ceil(requested * share) for share in shares]
        sizes = [math.ceil(target * 1.005) for target in targets]  # Megatron's margin, which changes the order
        components = [shuffled_windows(part, seq_length, size, seed, cache) for part, size in zip(parts, sizes)]
        length = sum(targets)
    shares = shares / shares.sum()  # with weights, a second time as in Megatron: the last bit breaks ties
    arrays = cached_arrays(cache / "blend", ["choices", "counts"], length, build_blend, shares, length)
    return Blend(components, length, *arrays)


def build_blend(shares: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    firsts = np.arange(0, length, BLOCK, dtype=np.float64)  # [blocks]
    starts = np.zeros((len(firsts), len(shares)))  # [blocks, components]; counts are exact in float64
    _, starts[1:] = walk(shares, guess_counts(shares, firsts[1:] - RUN_UP), firsts[1:] - RUN_UP, RUN_UP)
    choices, ends = walk(shares, starts, firsts, BLOCK)
    wrong = np.arange(1, len(firsts))
    while len(wrong := wrong[(starts[wrong] != ends[wrong - 1]).any(axis=1)]):
        starts[wrong] = ends[wrong - 1]
        choices[wrong], ends[wrong] = walk(shares, starts[wrong], firsts[wrong], BLOCK)
        wrong = wrong[wrong + 1 < len(firsts)] + 1  # only the joins after these blocks can have changed
    return choices, starts.astype(np.int64)


def guess_counts(shares: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Each component's share of the items, rounded down; those that lose most by that get the items left over."""
    remainders, counts = np.modf(items[:, None] * shares)  # [blocks, components]
    ranks = np.argsort(np.argsort(-remainders, axis=1), axis=1)
    return counts + (ranks < (items - counts.sum(axis=1))[:, None])


def walk(shares: np.ndarray, counts: np.ndarray, firsts: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Apply the rule `steps` times in each block. Returns the choices [blocks, steps] and the counts after them."""
    choices = np.empty((len(counts), steps), np.min_scalar_type(len(shares)))
    counts = counts.copy()
    at_once = max(1, 2**15 // len(shares))  # as many blocks as stay in the processor's cache
    for low in range(0, len(counts), at_once):
        rows = slice(low, low + at_once)
        taken, items = counts[rows], firsts[rows, None]  # [at_once, components], [at_once, 1]
        row_starts = np.arange(0, taken.size, len(shares))
        for step in range(steps):
            choice = (np.maximum(items + step, 1) * shares - taken).argmax(axis=1)
            taken.reshape(-1)[row_starts + choice] += 1
            choices[rows, step] = choice
    return choices, counts

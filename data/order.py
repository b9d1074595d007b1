"""Megatron's sample order for one token file, token for token.

Repeat the sequences for as many epochs as the run needs, shuffle them, and lay them end to end. Cut that stream
into windows of L+1 tokens that overlap by one, and shuffle the windows. The stream is never built: a binary search
in the running sum of the lengths finds the sequences under a window.
Cost: 16 bytes per sequence and epoch, and 8 per window, built once and then mapped from the cache.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.cache import cached_arrays
from data.indexed import Sequences
from errors import require

Seed = int | tuple[int, ...]


@dataclass(frozen=True)
class Windows:
    sequences: Sequences
    seq_length: int
    stream: np.ndarray  # [epochs * sequences]: the sequence at each place of the stream
    ends: np.ndarray  # [epochs * sequences]: the stream position at which each place ends
    shuffle: np.ndarray  # [windows]

    def __len__(self) -> int:
        return len(self.shuffle)

    def read(self, index: int) -> tuple[np.ndarray, str]:
        """The L+1 tokens of an item, and the name of their file."""
        start = int(self.shuffle[index]) * self.seq_length
        first, last = self.ends.searchsorted([start, start + self.seq_length], side="right")
        pieces = [self.sequences[sequence] for sequence in self.stream[first : last + 1].tolist()]
        pieces[-1] = pieces[-1][: len(pieces[-1]) - (int(self.ends[last]) - start - self.seq_length - 1)]
        before = int(self.ends[first - 1]) if first else 0
        pieces[0] = pieces[0][start - before :]
        return np.concatenate(pieces, dtype=np.int64, casting="unsafe"), self.sequences.name


def shuffled_windows(sequences: Sequences, seq_length: int, requested: int | None, seed: Seed, cache: Path) -> Windows:
    """At least `requested` windows, or one epoch of them."""
    tokens = sequences.count_tokens()
    epochs = 1 if requested is None else -(-(requested * seq_length + 1) // tokens)
    windows = (epochs * tokens - 1) // seq_length
    # A last epoch of which the run reads under 80% is shuffled apart, so that the earlier ones are read in full.
    early_windows = ((epochs - 1) * tokens - 1) // seq_length
    apart = epochs > 1 and (requested or 0) - early_windows < int(0.8 * ((tokens - 1) // seq_length))

    size = 2 * epochs * len(sequences) + windows  # int64 numbers
    require(
        8 * size <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        f"the order of {windows:,} samples over {epochs:,} epochs of {sequences.name} takes {size / 2**27:,.0f} GiB, "
        "more than this machine's memory; lower --max-steps, and raise it when you resume",
    )
    recipe = (sequences.lengths, epochs, windows, early_windows if apart else None, seed)
    arrays = cached_arrays(cache / "order", ["stream", "ends", "shuffle"], size, build_order, *recipe)
    return Windows(sequences, seq_length, *arrays)


def build_order(lengths: np.ndarray, epochs: int, windows: int, early_windows: int | None, seed: Seed) -> list:
    random = np.random.RandomState(seed)  # NumPy promises that this generator's shuffles never change
    stream = np.tile(np.arange(len(lengths), dtype=np.int64), epochs)
    shuffle = np.arange(windows, dtype=np.int64)
    if early_windows is None:
        stretches = [stream, shuffle]
    else:
        stretches = np.split(stream, [len(stream) - len(lengths)]) + np.split(shuffle, [early_windows])
    for stretch in stretches:
        random.shuffle(stretch)
    ends = lengths.astype(np.int64)[stream]
    return [stream, np.cumsum(ends, out=ends), shuffle]

"""Raw files into token files, in one or two passes whose memory does not depend on the length of a record.

The first pass tokenizes each record into one .bin, which is the result unless there is more to do. The second
copies stretches of it into a pair per split, through the options of `genome.py`. It knows every length, so it can
split by tokens, and it can read a record backwards.
Stretches are listed as spans: an array [n, 3] of the record's number, and of its first token and its end in that .bin.
Cost: disk for the tokens twice over, and under 200 bytes of memory per record.
"""

import itertools
import os
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data.indexed import write_index
from data.records import BATCH, read_batches
from data.tokenizer import Tokenizer

LONG_RECORD = 2**14  # tokens


@dataclass(slots=True)
class Stretch:
    """Some or all of a record's tokens in the first pass's file."""

    file: int  # a descriptor
    record: int
    start: int  # in bytes
    stop: int

    def chunks(self, backwards: bool = False) -> Iterator[bytes]:
        starts = range(self.start, self.stop, BATCH)
        for start in reversed(starts) if backwards else starts:
            chunk = os.pread(self.file, min(BATCH, self.stop - start), start)
            yield chunk[::-1] if backwards else chunk


def tokenize(
    paths: Sequence[Path], tokenizer: Tokenizer, json_key: str, output: Path, on_record: Callable | None = None
) -> np.ndarray:
    """The first pass. Returns the records' spans, between which lie the end-of-document tokens."""
    eod, sizes = tokenizer.packed_eod, array("q")  # in bytes
    with open(output, "wb", BATCH) as file, progress_bar("reading", sum(map(os.path.getsize, paths))) as bar:
        for batch, read in itertools.chain.from_iterable(read_batches(path, json_key) for path in paths):
            for (name, _), tokens in zip(batch, tokenizer.pack([text for _, text in batch])):
                if name is not None:
                    if sizes:
                        file.write(eod)
                    if on_record:
                        on_record(name)
                    sizes.append(0)
                sizes[-1] += file.write(tokens)
            bar.update(read)
        file.write(eod)
    lengths = np.asarray(sizes) // tokenizer.dtype.itemsize
    stops = np.cumsum(lengths + 1) - 1
    return np.stack([np.arange(len(lengths)), stops - lengths, stops], axis=1)


def split_by_tokens(records: np.ndarray, shares: list[float]) -> list[np.ndarray]:  # [n, 3] -> [n_i, 3] per split
    """Cut each long record in the given shares, and deal out the short ones whole, from all over the input."""
    numbers, starts, stops = records.T
    lengths, edges = stops - starts, np.cumsum([0, *shares])
    smallest_split = min(share for share in shares if share) * lengths.sum()
    is_long = lengths > min(LONG_RECORD, smallest_split / 4)

    # Multiples of the golden ratio, modulo 1, scatter neighbours evenly. Queue the short records in that order,
    # and give each to the split in whose share of the queue's tokens its middle falls.
    short = np.flatnonzero(~is_long)
    queue = short[np.argsort(short * 0.6180339887498949 % 1, kind="stable")]
    sizes = lengths[queue] + 1
    owners = np.full(len(records), -1)
    owners[queue] = np.searchsorted(edges[1:-1] * sizes.sum(), np.cumsum(sizes) - sizes / 2)

    splits = []
    for split in range(len(shares)):
        start, stop = (starts + np.rint(edge * lengths).astype(np.int64) for edge in edges[split : split + 2])
        spans = np.stack([numbers, np.where(is_long, start, starts), np.where(is_long, stop, stops)], axis=1)
        splits.append(spans[np.where(is_long, start < stop, owners == split)])
    return splits


def read_stretches(path: Path, dtype: np.dtype, spans: np.ndarray, label: str) -> Iterator[Stretch]:
    starts, stops = spans[:, 1] * dtype.itemsize, spans[:, 2] * dtype.itemsize
    with open(path, "rb") as file, progress_bar(label, int((stops - starts).sum())) as bar:
        for record, start, stop in zip(spans[:, 0].data, starts.data, stops.data):  # `.data` yields Python's integers
            yield Stretch(file.fileno(), record, start, stop)
            bar.update(stop - start)


def write_pair(prefix: Path, dtype: np.dtype, documents: Iterable[Iterable[bytes]]) -> np.ndarray:
    """The second pass. Each document comes in chunks. Returns their lengths."""
    with open(f"{prefix}.bin", "wb", BATCH) as file:
        lengths = np.fromiter((sum(map(file.write, chunks)) for chunks in documents), np.int64) // dtype.itemsize
    write_index(Path(f"{prefix}.idx"), dtype, lengths)
    return lengths


def progress_bar(label: str, total: int) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 10  # spare a log file
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=0.5, mininterval=interval)

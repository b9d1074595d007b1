"""Raw files into token files, in one or two passes whose memory does not depend on the length of a record.

The first pass tokenizes each record into one .bin, which is the result unless there is more to do. The second
copies stretches of it into a pair per split, through the options of `genome.py`. It knows every length, so it can
split by tokens, and it can read a record backwards.
Cost: disk for the tokens twice over, and about 100 bytes of memory per record.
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


@dataclass
class Records:
    """The first pass's result: each record's tokens, and an end-of-document token after each."""

    path: Path
    dtype: np.dtype
    eod: bytes
    lengths: np.ndarray  # [records], without the end-of-document token

    def stretches(self, spans: np.ndarray) -> Iterator[Stretch]:  # spans: [n, 3] of record, first token, end
        offsets = np.cumsum(self.lengths + 1) - (self.lengths + 1)
        places = (offsets[spans[:, :1]] + spans[:, 1:]) * self.dtype.itemsize  # [n, 2]
        with open(self.path, "rb") as file:
            for record, start, stop in zip(spans[:, 0].data, places[:, 0].data, places[:, 1].data):
                yield Stretch(file.fileno(), record, start, stop)

    def whole(self) -> np.ndarray:
        return np.stack([np.arange(len(self.lengths)), np.zeros_like(self.lengths), self.lengths], axis=1)

    def as_document(self, stretch: Stretch) -> Iterable[Iterable[bytes]]:
        return [itertools.chain(stretch.chunks(), [self.eod])]


def tokenize(
    paths: Sequence[Path], tokenizer: Tokenizer, json_key: str, output: Path, on_record: Callable | None = None
) -> Records:
    """The first pass. `on_record` is told each record's name."""
    eod = np.array(tokenizer.eod, tokenizer.dtype).tobytes()
    sizes = array("q")  # in bytes
    with open(output, "wb", BATCH) as file, progress_bar("reading", sum(map(os.path.getsize, paths))) as bar:
        for batch in read_batches(paths, json_key, bar.update):
            for (name, _), tokens in zip(batch, tokenizer.pack([text for _, text in batch])):
                if name is not None:
                    if sizes:
                        file.write(eod)
                    if on_record:
                        on_record(name)
                    sizes.append(0)
                sizes[-1] += file.write(tokens)
        file.write(eod)
    return Records(output, tokenizer.dtype, eod, np.array(sizes, np.int64) // tokenizer.dtype.itemsize)


def split_by_tokens(records: np.ndarray, shares: list[float]) -> list[np.ndarray]:  # [n, 3] -> [n_i, 3] per split
    """Cut each long record in the given shares, and deal out the short ones whole, from all over the input."""
    numbers, _, lengths = records.T
    edges = np.cumsum([0, *shares])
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
        start, stop = (np.rint(edge * lengths).astype(np.int64) for edge in edges[split : split + 2])
        spans = np.stack([numbers, np.where(is_long, start, 0), np.where(is_long, stop, lengths)], axis=1)
        splits.append(spans[np.where(is_long, start < stop, owners == split)])
    return splits


def write_pair(
    prefix: Path, records: Records, spans: np.ndarray, documents: Callable[[Stretch], Iterable[Iterable[bytes]]]
) -> np.ndarray:
    """The second pass. `documents` turns a stretch into documents, each in chunks. Returns their lengths."""
    sizes = array("q")
    total = int((spans[:, 2] - spans[:, 1]).sum()) * records.dtype.itemsize
    with open(f"{prefix}.bin", "wb", BATCH) as file, progress_bar(f"writing {prefix.name}", total) as bar:
        for stretch in records.stretches(spans):
            sizes.extend(sum(map(file.write, chunks)) for chunks in documents(stretch))
            bar.update(stretch.stop - stretch.start)
    lengths = np.array(sizes, np.int64) // records.dtype.itemsize
    write_index(Path(f"{prefix}.idx"), records.dtype, lengths)
    return lengths


def progress_bar(label: str, total: int) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 10  # spare a log file
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=0.5, mininterval=interval)

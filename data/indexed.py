"""Megatron's token files. PREFIX.bin holds the tokens of all sequences back to back; PREFIX.idx says where each lies.

Both are memory-mapped. Opening a pair reads its index once, 12 bytes a sequence, to check it against the .bin.
"""

import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from errors import UserError, require

HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
MAGIC = b"MMIDIDX\0\0"
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
LONGEST_SEQUENCE = 2**31 - 1  # the format stores lengths as int32


@dataclass(frozen=True)
class Sequences:
    """The sequences of a token file, or a run of them."""

    name: str
    tokens: np.ndarray  # [all tokens of the file]
    offsets: np.ndarray  # [sequences], int64, in bytes
    lengths: np.ndarray  # [sequences], in tokens

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        start = int(self.offsets[index]) // self.tokens.itemsize
        return self.tokens[start : start + int(self.lengths[index])]

    def count_tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    def split(self, shares: list[float]) -> list["Sequences"]:
        """Megatron's split: consecutive runs, by the number of sequences whatever their lengths."""
        edges = [round(float(edge) * len(self)) for edge in np.cumsum([0, *shares])]
        return [replace(self, offsets=self.offsets[a:b], lengths=self.lengths[a:b]) for a, b in zip(edges, edges[1:])]


def read_pair(prefix: Path, name: str | None = None) -> Sequences:
    index, data = map_file(f"{prefix}.idx"), map_file(f"{prefix}.bin")
    require(len(index) >= HEADER.size and bytes(index[:9]) == MAGIC, f"{prefix}.idx is not a Megatron index file")
    _, version, code, count, documents = HEADER.unpack(bytes(index[: HEADER.size]))
    require(version == 1, f"{prefix}.idx has version {version}; only version 1 is known")
    require(code in DTYPES, f"{prefix}.idx has the unknown token type {code}; prepare it again")
    size = HEADER.size + 12 * count + 8 * documents
    require(len(index) >= size, f"{prefix}.idx is cut short, at {len(index):,} of {size:,} bytes; copy it again")
    lengths = np.frombuffer(index, "<i4", count, HEADER.size)
    offsets = np.frombuffer(index, "<i8", count, HEADER.size + 4 * count)

    width = np.dtype(DTYPES[code]).itemsize
    for first in range(0, count, 2**20):  # in blocks, to bound the temporaries
        starts, sizes = offsets[first : first + 2**20], lengths[first : first + 2**20] * np.int64(width)
        bad = (starts < 0) | (sizes < 0) | (starts & (width - 1) != 0) | (starts > len(data) - sizes)
        require(
            not bad.any(),
            f"{prefix}.idx puts sequence {first + bad.argmax()} outside the {len(data):,} bytes of {prefix}.bin; "
            "one of them is cut short or damaged, so copy or prepare them again",
        )
    tokens = np.frombuffer(data, DTYPES[code], len(data) // width)
    require((tokens[:4096] == tokens[:4096].round()).all(), f"{prefix}.bin holds fractions, so it is not a token file")
    return Sequences(name or f"{prefix}.bin", tokens, offsets, lengths)


def map_file(path: str) -> np.ndarray:
    try:
        return np.asarray(np.memmap(path, np.uint8, "r")) if os.path.getsize(path) else np.empty(0, np.uint8)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def write_index(path: Path, dtype: np.dtype, documents: np.ndarray) -> None:
    """Index a .bin whose documents have these lengths. One too long for a sequence becomes several."""
    pieces = np.maximum(1, -(-documents // LONGEST_SEQUENCE))  # [documents]
    ends = np.cumsum(pieces)
    lengths = np.full(pieces.sum(), LONGEST_SEQUENCE, np.int64)  # [sequences]
    lengths[ends - 1] = documents - (pieces - 1) * LONGEST_SEQUENCE
    code = next(code for code, name in DTYPES.items() if dtype == name)
    with open(path, "wb") as file:
        file.write(HEADER.pack(MAGIC, 1, code, len(lengths), len(documents) + 1))
        file.write(lengths.astype("<i4").data)
        file.write(((np.cumsum(lengths) - lengths) * dtype.itemsize).astype("<i8").data)
        file.write(np.append(0, ends).astype("<i8").data)

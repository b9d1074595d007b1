"""The index of a checkpoint: which file holds which slice of which whole tensor.

Nothing in it speaks of ranks or layouts, so any layout can read what any other wrote.
"""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from errors import UserError, require
from parallel.shard import Box

VERSION = 1
INDEX = "index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
THREADS = 8  # checksums and file calls release the interpreter lock, and a disk wants several requests at once
FIRST_LINE = b'{"crc32": %10d,\n'  # of all the bytes after this line


@dataclass(frozen=True)
class Slice:
    """A box of a whole tensor, and the memory that it is saved from or loaded into."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    box: Box
    values: Tensor

    @staticmethod
    def whole(name: str, values: Tensor) -> "Slice":
        return Slice(name, tuple(values.shape), tuple(slice(0, size) for size in values.shape), values)


def write_index(folder: Path, receipts: list[dict[str, Any]], about: dict[str, Any]) -> None:
    """Merge what each rank reports of its file."""
    files: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    for receipt in receipts:
        files |= receipt["files"]
        for name, entry in receipt["tensors"].items():
            tensors.setdefault(name, entry | {"slices": []})["slices"] += entry["slices"]
    rest = json.dumps({"format": "plait", "version": VERSION, **about, "files": files, "tensors": tensors})[1:].encode()
    with (folder / INDEX).open("wb") as file:
        file.write(FIRST_LINE % zlib.crc32(rest) + rest)
        file.flush()
        os.fsync(file.fileno())


def read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    try:
        text = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; {advice(folder)}") from None
    rest = text.partition(b"\n")[2]
    require(text.startswith(FIRST_LINE % zlib.crc32(rest)), f"{path} is damaged or was edited; {advice(folder)}")
    index = json.loads(text)
    require(index["version"] <= VERSION, f"{path} has format version {index['version']}; it needs a newer Plait")
    return index


def advice(folder: Path) -> str:
    return f"restore it from a copy, or move {folder} away to go on without it"

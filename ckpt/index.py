"""The index of a checkpoint: which file holds which slice of which whole tensor.

Nothing in it speaks of ranks or layouts, so any layout can read what any other wrote. Its checksum finds damage. Its
form is checked too, since other programs may write one.
"""

import json
import math
import os
import reprlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckpt.boxes import whole_box
from errors import UserError, require
from parallel.spec import Box

VERSION = 1
INDEX = "index.json"
LARGEST_INDEX = 2**30  # bytes
FIRST_LINE = b'{"crc32": %10d,\n'  # of all the bytes after this line
WEIGHTS, MEAN, SQUARE = "weights/", "adam_mean/", "adam_square/"  # how the tensors' names begin
DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
THREADS = 8  # checksums and file calls release the interpreter lock, and a disk wants several requests at once

# Forms of JSON. An int is a count, a float is any finite number, and a tuple lists choices. The key "*" stands for
# every key, and one that ends in "?" may be absent.
SLICE = {"file": str, "key": str, "offset": [int], "shape": [int], "crc32": int}
STORAGE: dict[str, Any] = {  # enough to read the tensors
    "files": {"*": {"size": int, "header_size": int, "header_crc32": int}},
    "tensors": {"*": {"shape": [int], "dtype": tuple(DTYPES), "slices": [SLICE]}},
}
SCALER = {"scale": float, "clean_steps": int, "allowance": float, "futile_steps": int, "skipped": bool}
PROGRESS = {"step": int, "samples": int, "segments": [int], "validation_samples": int, "data_fingerprint": str}
SETTINGS = {"global_batch_size": int, "limit_val_batches?": int, "resume_from_path?": str, "ckpt_save_optimizer": bool}
RUN = STORAGE | {  # enough to use the model, and to resume
    "settings": SETTINGS | {"lora_dim?": int, "lora_alpha?": float},
    "progress": PROGRESS | {"val_loss?": float},
    "counters": {"adam_updates": int, "scaler?": SCALER},
    "tokenizer?": str,
    "dna?": bool,
    "resumed_from?": str,
    "base?": {"paths": [str], "tensors": [str], "fingerprint": int, "row_sums?": int},
}


@dataclass(frozen=True)
class Slice:
    """A box of a whole tensor, and the memory that it is saved from or loaded into."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    box: Box
    values: Tensor

    @staticmethod
    def whole(name: str, values: Tensor) -> "Slice":
        return Slice(name, tuple(values.shape), whole_box(values.shape), values)


def write_index(folder: Path, receipts: list[dict[str, Any]], about: dict[str, Any]) -> None:
    """Merge what each rank reports of its file."""
    files: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    for receipt in receipts:
        files |= receipt["files"]
        for name, shape, dtype, stored in receipt["slices"]:
            tensors.setdefault(name, {"shape": shape, "dtype": dtype, "slices": []})["slices"].append(stored)
    rest = json.dumps({"format": "plait", "version": VERSION, **about, "files": files, "tensors": tensors})[1:].encode()
    with (folder / INDEX).open("wb") as file:
        file.write(FIRST_LINE % zlib.crc32(rest) + rest)
        file.flush()
        os.fsync(file.fileno())


def read_index(folder: Path, form: dict[str, Any] = RUN) -> dict[str, Any]:
    path = folder / INDEX
    with reading(path, advice(folder)):
        size = path.stat().st_size
        require(size <= LARGEST_INDEX, f"{path} has {size:,} bytes; the limit is {LARGEST_INDEX:,}; {advice(folder)}")
        text = path.read_bytes()
        crc = zlib.crc32(text.partition(b"\n")[2])
        require(text.startswith(FIRST_LINE % crc), f"{path} is damaged or was edited; {advice(folder)}")
        index = json.loads(text)
        _check(index, {"version": int}, "index")
        require(index["version"] <= VERSION, f"{path} has format version {index['version']}; it needs a newer Plait")
        _check(index, form, "index")
    return index


def _check(value: Any, form: Any, where: str) -> None:
    if isinstance(form, dict) and isinstance(value, dict):
        for key, inner in form.items():
            for name in value if key == "*" else [key.removesuffix("?")]:
                absent = value.get(name) is None or (value[name] == {} and isinstance(inner, dict))
                if not (absent and key.endswith("?")):
                    _check(value.get(name), inner, f"{where}.{name}")
    elif isinstance(form, list) and isinstance(value, list):
        for item in value:
            _check(item, form[0], where)
    elif not _is(value, form):
        raise ValueError(f"{where} cannot be {reprlib.repr(value)}")


def _is(value: Any, form: Any) -> bool:
    if form is int:
        return type(value) is int and 0 <= value < 2**53
    if form is float:
        return math.isfinite(value) if type(value) is float else type(value) is int and abs(value) < 2**53
    return value in form if isinstance(form, tuple) else type(value) is form


def advice(folder: Path) -> str:
    return f"restore it from a copy, or move {folder} away to go on without it"


@contextmanager
def reading(name: object, way_out: str = "check that it is a whole, undamaged copy") -> Iterator[None]:
    """A damaged file can make a parser fail in any way at all."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise UserError(f"cannot read {name} ({reason:.200}); {way_out}") from None

"""What `torch.save` writes: a zip of one pickle and the tensors' bytes. Here it is read without running the pickle.

A pickle can act only through the classes and functions that it names. Those on the list below mean what they say.
Every other name, `os.system` as much as Megatron's classes, gets a blank that does nothing, and no module is imported.
"""

import io
import math
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckpt.foreign.files import Span, Stored, Tensors
from ckpt.index import reading
from errors import require

HEADER = 30  # bytes before the name of a zip's record; the last four give the lengths of the name and of extra fields
STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
}
ALLOWED: dict[str, Any] = {"collections.OrderedDict": OrderedDict, "torch.Size": tuple}
ALLOWED |= {f"torch.{name}": dtype for name, dtype in STORAGES.items()} | {str(x): x for x in STORAGES.values()}


class Blank:
    """Keeps an object's state, so that its plain attributes can be looked at."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})

    def __setitem__(self, *_: Any) -> None: ...

    def extend(self, _: Any) -> None: ...


class _Unpickler(pickle.Unpickler):
    records: dict[str, tuple[Span, int]]  # of the zip around it, with their checksums

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name == "_rebuild_tensor_v2":
            return lambda *arguments: _tensor(*arguments[:4])
        if module == "torch._utils" and name == "_rebuild_tensor_v3":  # FP8 and the like
            return lambda _, __, shape, *rest: Stored(tuple(shape), None, Tensor)
        if module == "torch._utils" and name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        return ALLOWED.get(f"{module}.{name}") or type("Blank", (Blank,), {})

    def persistent_load(self, storage: Any) -> Any:
        _, dtype, key, *_ = storage
        return dtype, *self.records[f"data/{key}"]


def unpickle(file: Span) -> Any:
    with reading(file.name):
        return _Unpickler(io.BytesIO(file.read())).load()


def _tensor(storage: tuple[Any, Span, int], offset: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> Stored:
    dtype, record, crc = storage
    if dtype not in STORAGES.values():
        return Stored(tuple(shape), None, Tensor)
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, stride)) if all(shape) else 0
    span = record.part(offset * dtype.itemsize, extent * dtype.itemsize)

    def load() -> Tensor:
        require(math.prod(shape) <= extent, f"{span.name} stretches {extent} values over a tensor of {list(shape)}")
        values = span.tensor()
        whole = crc and span.size == record.size  # a view of a larger buffer has no checksum of its own
        require(not whole or zlib.crc32(values.numpy().data) == crc, f"{span.name} is damaged; copy it again")
        return values.view(dtype).as_strided(shape, stride)

    return Stored(tuple(shape), dtype, load)


class _Window(io.RawIOBase):
    """A span as a file, for `zipfile`."""

    def __init__(self, span: Span) -> None:
        self.span, self.position = span, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, self.span.size)[whence])
        return self.position

    def read(self, size: int = -1) -> bytes:
        left = self.span.size - self.position
        data = self.span.part(self.position, left if size < 0 else min(size, left)).read()
        self.position += len(data)
        return data


def read_torch(file: Span) -> tuple[Any, dict[str, Span]]:
    """The saved object, with a `Stored` for each tensor, and the zip's records."""
    with reading(file.name):
        require(file.part(0, 2).read() == b"PK", f"{file.name} is not the zip that torch.save writes; save it again")
        records = {}
        for entry in zipfile.ZipFile(_Window(file)).infolist():  # type: ignore[call-overload]
            require(entry.compress_type == zipfile.ZIP_STORED, f"{file.name} is a compressed zip; unzip it first")
            start = entry.header_offset + HEADER
            start += sum(struct.unpack("<HH", file.part(start - 4, 4).read()))
            records[entry.filename.partition("/")[2]] = file.part(start, entry.file_size), entry.CRC
        unpickler = _Unpickler(io.BytesIO(records["data.pkl"][0].read()))
        unpickler.records = records
        return unpickler.load(), {name: span for name, (span, _) in records.items()}


def read_state_dict(file: Span) -> tuple[Tensors, dict[str, Span]]:
    """The tensors of a saved dictionary, which may lie under wrapper keys."""
    saved, records = read_torch(file)
    for key in ("state_dict", "model_state_dict", "model", "module"):
        if isinstance(saved, dict) and isinstance(saved.get(key), dict):
            saved = saved[key]
    tensors = {name: x for name, x in saved.items() if isinstance(x, Stored)} if isinstance(saved, dict) else {}
    found = f"the keys {', '.join(map(str, list(saved)[:5]))}" if isinstance(saved, dict) else "no dictionary"
    require(tensors, f"{file.name} holds {found}; expected tensors by name, perhaps under state_dict, model or module")
    return tensors, records


def write_torch(path: Path, tensors: Tensors, records: dict[str, str]) -> None:
    """As `torch.save` would, but with one tensor in memory at a time. `torch.load` passes over the extra records."""
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: bytes | memoryview) -> None:
            entry = zipfile.ZipInfo(f"archive/{name}")
            # An extra field pads the data to 64 bytes, for `mmap=True`. Its own header takes 4, and zip64's field 20.
            padding = -(file.tell() + HEADER + len(entry.filename) + 4 + 20) % 64
            entry.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as record:
                record.write(data)

        pickled = io.BytesIO()
        _Pickler(pickled, protocol=2).dump({name: _Promise(name, x) for name, x in tensors.items()})
        add("data.pkl", pickled.getvalue())
        for name, text in (records | {"version": "3", "byteorder": "little"}).items():
            add(name, text.encode())
        for name, x in tensors.items():
            add(f"data/{name}", x.data())


@dataclass
class _Promise:
    """Pickles as a tensor whose bytes are the record `key`."""

    key: str
    tensor: Stored

    def __reduce__(self) -> tuple[Any, ...]:
        like = torch.empty(self.tensor.shape, device="meta")
        kind = next(getattr(torch, name) for name, dtype in STORAGES.items() if dtype == self.tensor.dtype)
        storage = ("storage", kind, self.key, "cpu", like.numel())
        return torch._utils._rebuild_tensor_v2, ({"id": storage}, 0, self.tensor.shape, like.stride(), False, {})


class _Pickler(pickle.Pickler):
    def persistent_id(self, x: Any) -> Any:
        return x.get("id") if isinstance(x, dict) else None

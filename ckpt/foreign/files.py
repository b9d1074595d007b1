"""Files that someone else wrote, and the tensors in them, which stay on disk until they are asked for.

A folder and an archive both become a dictionary from names to spans of bytes. Nothing is unpacked, and a name that
a file mentions is only ever a key of that dictionary, so it cannot lead anywhere else.
"""

import gzip
import io
import json
import math
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ckpt.index import DTYPES, reading
from ckpt.write import safetensors_header
from errors import require

LARGEST_DESCRIPTION = 2**31  # bytes of anything that is not a tensor; the index of a job on many GPUs is large
LARGEST_INFLATION = 20  # weights hardly shrink under gzip


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None: not a format that weights are trained in
    load: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.dtype or torch.uint8).itemsize

    def data(self) -> memoryview:
        return self.load().contiguous().flatten().view(torch.uint8).numpy().data


Tensors = dict[str, Stored]


@dataclass(frozen=True)
class Span:
    name: str  # for messages
    open: Callable[[], IO[bytes]]
    start: int
    size: int

    @staticmethod
    def of(path: Path) -> "Span":
        return Span(str(path), lambda: path.open("rb"), 0, path.stat().st_size)

    def part(self, start: int, size: int) -> "Span":
        require(0 <= start <= start + size <= self.size, f"{self.name} is cut short; copy it again")
        return replace(self, start=self.start + start, size=size)

    def tensor(self, dtype: torch.dtype = torch.uint8) -> Tensor:
        values = torch.empty(self.size, dtype=torch.uint8)
        with reading(self.name), self.open() as file:
            file.seek(self.start)
            require(file.readinto(values.numpy()) == self.size, f"{self.name} is cut short")  # type: ignore[attr-defined]
        return values.view(dtype)

    def read(self) -> bytes:
        require(self.size <= LARGEST_DESCRIPTION, f"{self.name} has {self.size:,} bytes of description; is it damaged?")
        return self.tensor().numpy().tobytes()

    def json(self) -> Any:
        with reading(self.name):
            return json.loads(self.read())


Files = dict[str, Span]


def list_folder(folder: Path) -> Files:
    paths = (path for depth in ("*", "*/*", "context/*/*") for path in folder.glob(depth))
    return {path.relative_to(folder).as_posix(): Span.of(path) for path in paths if path.is_file()}


def list_archive(path: Path) -> Files:
    """The plain files of a tar; links are no members. A gzipped one is first inflated into a nameless file."""
    whole = Span.of(path)
    if whole.part(0, 2).read() == b"\x1f\x8b":
        plain = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the spans)
        room = min(LARGEST_INFLATION * whole.size + 2**24, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        with gzip.open(path) as packed:
            while block := packed.read(2**24):
                require(plain.tell() + len(block) <= room, f"{path} inflates to over {room:,} bytes; gunzip it first")
                plain.write(block)
        plain.flush()
        whole = Span(str(path), lambda: io.BufferedReader(io.FileIO(os.dup(plain.fileno()))), 0, plain.tell())
    with whole.open() as file:
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            members = [member for member in archive if member.isreg() and not member.issparse()]
    spans = {member.name.removeprefix("./"): whole.part(member.offset_data, member.size) for member in members}
    return {name: replace(span, name=f"{name} in {path}") for name, span in spans.items()}


def read_safetensors(file: Span) -> tuple[Tensors, dict[str, str]]:
    """Its tensors, and its metadata."""
    length = int.from_bytes(file.part(0, 8).read(), "little")
    header = file.part(8, length).json()
    metadata = header.pop("__metadata__", None) or {}

    def stored(name: str, entry: dict[str, Any]) -> Stored:
        (start, stop), shape, dtype = entry["data_offsets"], tuple(entry["shape"]), DTYPES.get(entry["dtype"])
        span = file.part(8 + length + start, stop - start)
        tensor = Stored(shape, dtype, lambda: span.tensor(dtype or torch.uint8).view(shape))
        require(not dtype or tensor.nbytes == span.size, f"{file.name} is damaged in {name}; copy it again")
        return tensor

    return {name: stored(name, entry) for name, entry in header.items()}, metadata


def write_safetensors(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    tensors = dict(sorted(tensors.items(), key=lambda item: -(item[1].dtype or torch.uint8).itemsize))  # all aligned
    with path.open("wb") as file:
        file.write(safetensors_header(tensors, 8, {"format": "pt"} | metadata))
        for x in tensors.values():
            file.write(x.data())

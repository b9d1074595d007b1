"""One rank's file. Its image is laid out once in host memory; a save copies the tensors in and writes it out.

The copy is the only part that training must wait for, and only before it next changes the weights. The file then
goes to disk in large parallel blocks that bypass the page cache, while other threads take the checksums.
Cost: one copy of the rank's own slices in host memory, for the whole run.
"""

import fcntl
import json
import mmap
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ckpt.index import DTYPE_NAMES, THREADS, Slice

PAGE = 4096  # unbuffered writes start and end on these
BLOCK = 32 * 2**20  # the most bytes in a slice (unless one row is longer), and so in one checksum and one read


class RankFile:
    def __init__(self, slices: Sequence[Slice]) -> None:
        pieces = (piece for whole in slices for piece in _cut(whole))
        self.slices = sorted(pieces, key=lambda piece: -piece.values.itemsize)  # keeps every slice aligned
        self.header = safetensors_header({_key(piece): piece.values for piece in self.slices}, PAGE, {})
        sizes = [piece.values.nbytes for piece in self.slices]
        self.size = len(self.header) + sum(sizes)

        memory = mmap.mmap(-1, self.size + -self.size % PAGE, mmap.MAP_PRIVATE)
        memory[: len(self.header)] = self.header
        self.image = torch.frombuffer(memory, dtype=torch.uint8)
        _, *self.places = self.image[: self.size].split([len(self.header), *sizes])
        self.gpu = next((piece.values.device for piece in self.slices if piece.values.is_cuda), None)
        self.stream = torch.cuda.Stream(self.gpu) if self.gpu else None
        if self.gpu and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)  # fewer pages to fault in and to pin

    def pin(self) -> None:
        """Let the GPU copy into the image on its own. PyTorch's pinned allocator would round it up to a power of 2."""
        if self.gpu:
            torch.cuda.set_device(self.gpu)
            self.image[::PAGE] += 0  # faulting pages in here keeps that time out of the driver, which training needs
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.image.data_ptr(), len(self.image), 0))

    def unpin(self) -> None:
        if self.gpu:
            torch.cuda.cudart().cudaHostUnregister(self.image.data_ptr())

    def copy(self, ready: torch.cuda.Event | None) -> None:
        """Fill the image once `ready` has passed, on a stream of its own, so that training's kernels go on."""
        if self.stream and ready:
            torch.cuda.set_device(self.stream.device)
            self.stream.wait_event(ready)
        with torch.cuda.stream(self.stream):
            for piece, place in zip(self.slices, self.places):
                place.view(piece.values.dtype).view(piece.values.shape).copy_(piece.values, non_blocking=True)
        if self.stream:
            self.stream.synchronize()

    def write(self, path: Path) -> dict[str, Any]:
        """Make the image a durable file, and return this rank's part of the index."""
        image = self.image.numpy().data
        with path.open("wb", buffering=0) as file, ThreadPoolExecutor(THREADS) as writers:
            with suppress(AttributeError, OSError):  # where the system and the file system offer it
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            file.truncate(len(image))  # writes that do not extend the file can run side by side

            def write_block(start: int) -> None:
                stop = min(start + BLOCK, len(image))
                while start < stop:
                    start += os.pwrite(file.fileno(), image[start:stop], start)

            written = writers.map(write_block, range(0, len(image), BLOCK))
            with ThreadPoolExecutor(THREADS // 2) as summers:
                sums = list(summers.map(lambda place: zlib.crc32(place.numpy().data), self.places))
            list(written)
            file.truncate(self.size)
            os.fsync(file.fileno())

        slices = []
        for piece, crc in zip(self.slices, sums):
            at = [side.start for side in piece.box]
            stored = {"file": path.name, "key": _key(piece), "offset": at, "shape": piece.values.shape, "crc32": crc}
            slices.append((piece.name, piece.shape, DTYPE_NAMES[piece.values.dtype], stored))
        about = {"size": self.size, "header_size": len(self.header), "header_crc32": zlib.crc32(self.header)}
        return {"files": {path.name: about}, "slices": slices}


def safetensors_header(tensors: dict[str, Any], multiple: int, metadata: dict[str, str]) -> bytes:
    """For tensors that follow it back to back, padded to a multiple of so many bytes."""
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name, x in tensors.items():
        entries[name] = {"dtype": DTYPE_NAMES[x.dtype], "shape": x.shape, "data_offsets": [start, start + x.nbytes]}
        start += x.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % multiple)
    return len(text).to_bytes(8, "little") + text


def _cut(whole: Slice) -> Iterator[Slice]:
    rows, start = max(1, BLOCK // whole.values[0].nbytes), whole.box[0].start
    for values in whole.values.split(rows):
        yield replace(whole, box=(slice(start, start + len(values)), *whole.box[1:]), values=values)
        start += len(values)


def _key(piece: Slice) -> str:
    return f"{piece.name}[{','.join(f'{side.start}:{side.stop}' for side in piece.box)}]"

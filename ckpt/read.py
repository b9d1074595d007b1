"""Loading under any layout: for each box that this rank wants, read the stored slices that overlap it.

Every byte is checked before it is used. Cost: the overlapping slices, each read once, through one buffer per thread.
"""

import json
import math
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckpt.index import DTYPES, THREADS, Slice, advice, read_index
from errors import UserError, require
from parallel.shard import Box


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.index = folder, read_index(folder)
        self.shapes = {name: tuple(entry["shape"]) for name, entry in self.index["tensors"].items()}
        for name, about in self.index["files"].items():
            path = folder / name
            require(Path(name).name == name, f"the index of {folder} names {name}, which is outside that folder")
            require(path.is_file(), f"{path} is missing; {advice(folder)}")
            size = path.stat().st_size
            require(size == about["size"], f"{path} has {size} bytes, not {about['size']}; {advice(folder)}")

    def read(self, wanted: Iterable[Slice]) -> None:
        """Fill each slice's values."""
        jobs: dict[tuple[str, int], list[Slice]] = defaultdict(list)  # a stored slice, and who wants some of it
        for target in wanted:
            found = 0
            for number, stored in enumerate(self.index["tensors"][target.name]["slices"]):
                if count := math.prod(side.stop - side.start for side in overlap(target.box, _box(stored))):
                    jobs[target.name, number].append(target)
                    found += count
            require(found == target.values.numel(), f"{self.folder} does not hold each value of {target.name} once")

        buffers, header = threading.local(), cache(self._header)

        def load(name: str, number: int) -> None:
            entry = self.index["tensors"][name]
            stored, dtype = entry["slices"][number], DTYPES[entry["dtype"]]
            start, size = header(stored["file"])[stored["key"]]
            if len(getattr(buffers, "bytes", ())) < size:
                buffers.bytes = torch.empty(size, dtype=torch.uint8)
            self._fill(buffers.bytes[:size], stored["file"], start, stored["crc32"], stored["key"])
            values = buffers.bytes[:size].view(dtype).view(stored["shape"])
            for target in jobs[name, number]:
                both = overlap(target.box, _box(stored))
                target.values[within(target.box, both)] = values[within(_box(stored), both)]

        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(lambda job: load(*job), jobs))

    def tensor(self, name: str) -> Tensor:
        values = torch.empty(self.shapes[name], dtype=DTYPES[self.index["tensors"][name]["dtype"]])
        self.read([Slice.whole(name, values)])
        return values

    def _header(self, file: str) -> dict[str, tuple[int, int]]:
        """Where each key's bytes start, and how many there are."""
        about = self.index["files"][file]
        header = torch.empty(about["header_size"], dtype=torch.uint8)
        self._fill(header, file, 0, about["header_crc32"], "its header")
        spans = {key: entry["data_offsets"] for key, entry in json.loads(header[8:].numpy().tobytes()).items()}
        return {key: (len(header) + start, stop - start) for key, (start, stop) in spans.items()}

    def _fill(self, buffer: Tensor, file: str, start: int, crc: int, what: str) -> None:
        path, memory = self.folder / file, buffer.numpy().data
        try:
            with path.open("rb") as source:
                source.seek(start, os.SEEK_SET)
                whole = source.readinto(memory) == len(memory)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        require(whole and zlib.crc32(memory) == crc, f"{path} is damaged in {what}; {advice(self.folder)}")


def _box(stored: dict[str, Any]) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(stored["offset"], stored["shape"]))


def overlap(a: Box, b: Box) -> Box:
    starts = [max(x.start, y.start) for x, y in zip(a, b)]
    return tuple(slice(start, max(start, min(x.stop, y.stop))) for start, x, y in zip(starts, a, b))


def within(outer: Box, inner: Box) -> Box:
    return tuple(slice(y.start - x.start, y.stop - x.start) for x, y in zip(outer, inner))

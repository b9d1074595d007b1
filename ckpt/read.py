"""Loading under any layout: for each box that this rank wants, read the stored slices that overlap it.

Every byte is checked before it is used. Cost: the overlapping slices, each read once, through one buffer per thread.
"""

import json
import math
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

from ckpt.boxes import MOST_AXES, box_at, overlap, tiles, volume, whole_box, within
from ckpt.index import DTYPES, INDEX, STORAGE, THREADS, Slice, advice, read_index, reading
from errors import require
from parallel.spec import Box


class Checkpoint:
    def __init__(self, folder: Path, form: dict[str, Any] = STORAGE) -> None:
        self.folder, self.index = folder, read_index(folder, form)
        self.files, self.tensors = self.index["files"], self.index["tensors"]
        for name, about in self.files.items():
            self._require(Path(name).name == name, f"names {name}, which is outside its folder")
            with reading(folder / name, advice(folder)):
                size = (folder / name).stat().st_size
            self._require(size == about["size"], f"counts {about['size']} bytes in {folder / name}, which has {size}")
            self._require(about["header_size"] <= size, f"gives {name} a header that is longer than the file")
        self.shapes = {name: tuple(entry["shape"]) for name, entry in self.tensors.items()}
        room = sum(about["size"] for about in self.files.values())
        for name, entry in self.tensors.items():
            self._require(len(entry["shape"]) <= MOST_AXES, f"gives {name} more than {MOST_AXES} axes")
            room -= math.prod(entry["shape"]) * DTYPES[entry["dtype"]].itemsize
            self._require(room >= 0, "describes more values than its files hold")

    def read(self, wanted: Iterable[Slice]) -> None:
        """Fill each slice's values."""
        boxes, header, buffers = cache(self._boxes), cache(self._header), threading.local()
        jobs: dict[tuple[str, int], list[Slice]] = defaultdict(list)  # a stored slice, and who wants some of it
        for target in wanted:
            self._require(self.shapes.get(target.name) == target.shape, f"has no {target.name} {list(target.shape)}")
            for number, box in enumerate(boxes(target.name)):
                if volume(overlap(target.box, box)):
                    jobs[target.name, number].append(target)

        def load(name: str, number: int) -> None:
            entry, box = self.tensors[name], boxes(name)[number]
            stored, dtype = entry["slices"][number], DTYPES[entry["dtype"]]
            with reading(self.folder / INDEX, advice(self.folder)):
                start, *found = header(stored["file"])[stored["key"]]
            self._require(found == [entry["dtype"], stored["shape"]], f"and {stored['file']} disagree on {name}")
            size = volume(box) * dtype.itemsize
            if len(getattr(buffers, "bytes", ())) < size:
                buffers.bytes = torch.empty(size, dtype=torch.uint8)
            self._fill(buffers.bytes[:size], stored["file"], start, stored["crc32"], stored["key"])
            values = buffers.bytes[:size].view(dtype).view(stored["shape"])
            for target in jobs[name, number]:
                both = overlap(target.box, box)
                target.values[within(target.box, both)] = values[within(box, both)]

        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(lambda job: load(*job), jobs))

    def tensor(self, name: str) -> Tensor:
        values = torch.empty(self.shapes[name], dtype=DTYPES[self.tensors[name]["dtype"]])
        self.read([Slice.whole(name, values)])
        return values

    def _boxes(self, name: str) -> list[Box]:
        """Where a tensor's stored slices lie in it."""
        with reading(self.folder / INDEX, advice(self.folder)):
            boxes = [box_at(stored["offset"], stored["shape"]) for stored in self.tensors[name]["slices"]]
        self._require(tiles(boxes, whole_box(self.shapes[name])), f"does not hold each value of {name} once")
        return boxes

    def _header(self, file: str) -> dict[str, tuple[int, str, list[int]]]:
        """Where each key's bytes start, and their dtype and shape."""
        header = torch.empty(self.files[file]["header_size"], dtype=torch.uint8)
        self._fill(header, file, 0, self.files[file]["header_crc32"], "its header")
        entries = json.loads(header[8:].numpy().tobytes())
        entries.pop("__metadata__", None)
        return {key: (len(header) + x["data_offsets"][0], x["dtype"], x["shape"]) for key, x in entries.items()}

    def _fill(self, buffer: Tensor, file: str, start: int, crc: int, what: str) -> None:
        path, memory = self.folder / file, buffer.numpy().data
        with reading(path, advice(self.folder)), path.open("rb") as source:
            source.seek(start)
            whole = source.readinto(memory) == len(memory)
        require(whole and zlib.crc32(memory) == crc, f"{path} is damaged in {what}; {advice(self.folder)}")

    def _require(self, condition: bool, complaint: str) -> None:
        require(condition, f"{self.folder / INDEX} {complaint}; {advice(self.folder)}")

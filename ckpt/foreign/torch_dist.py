"""Megatron's `torch_dist` folder: a pickled index of whole tensors, and files of their chunks, a torch.save each.

The sharded optimizer's state comes in three forms:

    whole       shaped as its weight
    flattened   [chunks along each axis..., values in a chunk]; Megatron-Core up to 0.14
    buckets     each rank's flat gradient buffers, with no names; the default of NeMo 2.7

A bucket holds the rank's parameters in reverse order, each starting on a multiple of 64. That order is not stored.
But each bucket has the master weights too, so every stretch is checked against the weight that we take it for.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckpt.boxes import box_at, overlap, shape_of, tiles, volume, whole_box, within
from ckpt.foreign.files import Files, Span, Stored, Tensors
from ckpt.foreign.pickles import read_torch, unpickle
from ckpt.foreign.source import Adam
from ckpt.index import reading
from errors import UserError, require
from parallel.spec import Box

ALIGNMENT = 64
BUCKET = r"optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_0\.dtype_[^)]*\)\.bucket_idx_(\d+)\.param"
WAY_OUT = "have NeMo save it with ckpt_optim_fully_reshardable=True, or take only the weights with --ckpt-dir"


@dataclass(frozen=True)
class Chunked:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    chunks: list[tuple[Box, Span]]  # in order

    def layer(self, number: int) -> "Chunked":
        chunks = [(box[1:], span) for box, span in self.chunks if box[0] == slice(number, number + 1)]
        return Chunked(self.name, self.shape[1:], self.dtype, chunks)

    def read(self, wanted: Box | None = None) -> Tensor:
        wanted = wanted or whole_box(self.shape)
        parts = [overlap(wanted, box) for box, _ in self.chunks]
        require(tiles(parts, wanted), f"the checkpoint does not hold each value of {self.name} once; copy it again")
        values = torch.empty(shape_of(wanted), dtype=self.dtype)
        for (box, span), part in zip(self.chunks, parts):
            if volume(part):
                with reading(span.name):
                    values[within(wanted, part)] = read_torch(span)[0].load().reshape(shape_of(box))[within(box, part)]
        return values

    @property
    def stored(self) -> Stored:
        return Stored(self.shape, self.dtype, self.read)


class TorchDist:
    def __init__(self, files: Files, folder: str) -> None:
        self.where, index = files[f"{folder}.metadata"].name, unpickle(files[f"{folder}.metadata"])
        self.common = read_torch(files[f"{folder}common.pt"])[0] if f"{folder}common.pt" in files else {}
        self.spans: dict[tuple[str, Any], Span] = {}
        for key, place in index.storage_data.items():
            file = files.get(folder + place.relative_path)
            if file is None:
                raise UserError(f"{self.where} names {place.relative_path}, which is not in its folder; copy it again")
            self.spans[key.fqn, vars(key).get("offset")] = file.part(place.offset, place.length)

        self.tensors: dict[str, Chunked] = {}
        for name, entry in index.state_dict_metadata.items():
            if hasattr(entry, "size") and "_extra_state" not in name:
                in_order = sorted(entry.chunks, key=lambda x: x.offsets)
                chunks = [(box_at(x.offsets, x.sizes), self.spans[name, x.offsets]) for x in in_order]
                dtype = entry.properties.state[0]
                whole = Chunked(name, entry.size, dtype if isinstance(dtype, torch.dtype) else None, chunks)
                require(whole.stored.nbytes <= sum(x.size for _, x in chunks), f"{self.where} lacks chunks of {name}")
                before, layers, after = name.partition("decoder.layers.")
                if layers and not after[0].isdigit():
                    self.tensors |= {f"{before}{layers}{n}.{after}": whole.layer(n) for n in range(whole.shape[0])}
                else:
                    self.tensors[name] = whole
        self.weights = {name: x for name, x in self.tensors.items() if not re.match(r"(chained_\d+\.)?optimizer", name)}

    def optimizer_state(self) -> dict[str, Any]:
        """What is not a tensor: in common.pt, or else in an object that is stored as a chunk is."""
        if span := self.spans.get(("optimizer.distributed.dp_group_idx_0.optimizer/shard_0_1", None)):
            return read_torch(span)[0][0]
        state = self.common.get("optimizer") or self.common["optimizer_states"]
        state = state[0] if isinstance(state, list) else state
        return state.get("optimizer", state)

    def adam(self, order: Sequence[str]) -> Adam:
        """`order` names the trained weights as the model lists them."""
        state = self.optimizer_state()
        step = state.get("state", {}).get("common_step") or state["param_groups"][0]["step"]
        updates = int(step.load() if isinstance(step, Stored) else step)
        if any(".bucket_idx_" in name for name in self.tensors):
            return Adam(*self._from_buckets(order), updates)
        masters = self._by_name("fp32_param") or self._by_name("param")
        return Adam(masters, self._by_name("exp_avg"), self._by_name("exp_avg_sq"), updates)

    def _by_name(self, kind: str) -> Tensors:
        found = {name: self.tensors.get(f"optimizer.state.{kind}.{name}") for name in self.weights}
        return {
            name: Stored(shape := self.weights[name].shape, x.dtype, partial(_unflatten, x, shape))
            for name, x in found.items()
            if x
        }

    def _from_buckets(self, order: Sequence[str]) -> tuple[Tensors, Tensors, Tensors]:
        buckets = [(int(x[1]), int(x[2]), x[0]) for name in self.tensors if (x := re.fullmatch(BUCKET, name))]
        tp, ranks = len(self.weights[order[0]].chunks), len({rank for rank, _, _ in buckets})  # of TP x PP
        walk = list(reversed(order))
        if ranks > tp and not any(name.endswith("output_layer.weight") for name in order):
            walk.insert(walk[0].endswith("output_layer.bias"), order[0])  # the last stage's copy of the embedding
        places: dict[str, dict[int, tuple[str, int]]] = defaultdict(dict)  # by weight and TP rank: a bucket, a start
        for tp_rank in range(tp):
            left = walk[::-1]
            for _, _, bucket in sorted((-rank, number, x) for rank, number, x in buckets if rank % tp == tp_rank):
                start = 0
                while left and start + self._share(left[-1], tp) <= self.tensors[bucket].shape[0]:
                    places[left[-1]][tp_rank] = bucket.removesuffix("param"), start
                    start += math.ceil(self._share(left.pop(), tp) / ALIGNMENT) * ALIGNMENT
            require(not left, f"{self.where} has optimizer buckets with no room for {left and left[-1]}; {WAY_OUT}")

        def load(name: str, kind: str) -> Tensor:
            weight = self.weights[name]
            whole, size = torch.empty(weight.shape), self._share(name, tp)
            for tp_rank, (bucket, start) in list(places[name].items())[: len(weight.chunks)]:
                flat = self.tensors[bucket + kind].read((slice(start, start + size),))
                boxes = [box for box, _ in weight.chunks[tp_rank::tp]]  # a gated MLP gives a rank two
                for box, values in zip(boxes, flat.chunk(len(boxes))):
                    whole[box] = values.view(shape_of(box))
            if kind == "param":
                known = torch.equal(whole.to(weight.dtype), weight.read())
                require(known, f"{self.where} has optimizer buckets in an order that hides {name}; {WAY_OUT}")
            return whole

        masters, mean, square = (
            {name: Stored(self.weights[name].shape, torch.float32, partial(load, name, kind)) for name in order}
            for kind in ("param", "exp_avg", "exp_avg_sq")
        )
        return masters, mean, square

    def _share(self, name: str, tp: int) -> int:
        """How many of a weight's values a TP rank holds."""
        weight = self.weights[name]
        return math.prod(weight.shape) // (tp if len(weight.chunks) >= tp else 1)


def _unflatten(tensor: Chunked, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor.read()
    counts, axes = tensor.shape[:-1], len(shape)
    chunks = tensor.read().view(*counts, *(size // count for size, count in zip(shape, counts)))
    return chunks.permute(*(axis + side for axis in range(axes) for side in (0, axes))).reshape(shape)

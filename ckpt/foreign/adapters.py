"""A LoRA checkpoint holds its adapters, and a pointer to the weights that they change. It reads as the merged model."""

import os
import zlib
from pathlib import Path
from typing import Any

from torch import Tensor

from ckpt.foreign.files import Tensors
from ckpt.foreign.source import Source
from ckpt.foreign.table import apply
from errors import UserError, require
from model.lora import FineTuneSettings
from precision.policy import widen


def point_to(base: Source, names: set[str], folder: Path) -> dict[str, Any]:
    """The index's `base` entry, for any checkpoint in `folder` that leaves out the named weights."""
    paths = [os.path.relpath(base.path.resolve(), folder.resolve() / "step"), str(base.path.resolve())]
    return {"paths": paths, "tensors": sorted(names), "fingerprint": _fingerprint(base.weights, sorted(names))}


def locate(checkpoint: Path, pointer: dict[str, Any]) -> Path:
    for path in pointer["paths"]:
        if (found := Path(os.path.normpath(checkpoint.resolve() / path))).exists():
            return found
    raise UserError(f"it holds only adapters for {pointer['paths'][-1]}, which is gone; put it back there")


def borrowed(base: Source, pointer: dict[str, Any]) -> Tensors:
    names = pointer["tensors"]
    require(
        base.weights.keys() >= set(names) and _fingerprint(base.weights, names) == pointer["fingerprint"],
        f"those in {base.path} are not the weights that its adapters were trained on; put the original ones back there",
    )
    return {name: base.weights[name] for name in names}


def _fingerprint(weights: Tensors, names: list[str]) -> int:
    """Of all vectors and the first layer's matrices: other training shows there, and the rest need not be read."""
    crc = 0
    for name in names:
        if len(weights[name].shape) == 1 or name.startswith("layers.0."):
            crc = zlib.crc32(weights[name].load().float().contiguous().numpy().data, crc)
    return crc


def merge(weights: Tensors, s: FineTuneSettings) -> Tensors:
    """W + scale B A, in fp32, where a small change is not lost."""

    def add(w: Tensor, b: Tensor, a: Tensor) -> Tensor:
        require(len(a) == s.lora_dim and w.shape == (len(b), a.size(1)), f"they are not of rank {s.lora_dim}")
        return widen(w) + s.lora_scale * (widen(b) @ widen(a))

    merged = {name: x for name, x in weights.items() if ".lora_" not in name}
    for linear in {name.partition(".lora_")[0] for name in weights if ".lora_" in name}:
        factors = {name: weights[name] for name in (f"{linear}.weight", f"{linear}.lora_b", f"{linear}.lora_a")}
        (merged[f"{linear}.weight"],) = apply(add, factors)
    return merged

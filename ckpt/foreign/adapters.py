"""A LoRA checkpoint holds its adapters, and a pointer to the weights that they change. It reads as the merged model."""

import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ckpt.foreign.files import Tensors
from ckpt.foreign.source import Source
from ckpt.foreign.table import apply
from errors import UserError, require
from model.lora import FineTuneSettings
from precision.policy import widen


def point_to(base: Source, names: set[str], folder: Path, checked: dict[str, Any] | None) -> dict[str, Any]:
    """The index's `base` entry, for any checkpoint in `folder`. A run that resumes has `checked` an earlier one."""
    paths = [os.path.relpath(base.path.resolve(), folder.resolve() / "step"), str(base.path.resolve())]
    return (checked or {"tensors": sorted(names)} | _checksums(base.weights, sorted(names))) | {"paths": paths}


def locate(checkpoint: Path, pointer: dict[str, Any]) -> Path:
    for path in pointer["paths"]:
        if (found := Path(os.path.normpath(checkpoint.resolve() / path))).exists():
            return found
    raise UserError(f"it holds only adapters for {pointer['paths'][-1]}, which is gone; put it back there")


def borrowed(base: Source, pointer: dict[str, Any]) -> Tensors:
    names = pointer["tensors"]
    message = (
        f"those in {base.path} are not the weights that its adapters were trained on; put the original ones back there"
    )
    require(base.weights.keys() >= set(names), message)
    found = _checksums(base.weights, names, every_row=pointer.get("row_sums") is not None)
    require(found.items() <= pointer.items(), message)
    return {name: base.weights[name] for name in names}


def _checksums(weights: Tensors, names: list[str], every_row: bool = True) -> dict[str, int]:
    """Of the vectors and the first layer; and of `every_row`'s bits, summed for speed, for which all is read."""
    fingerprint = row_sums = 0
    for name in names:
        in_fingerprint = len(weights[name].shape) == 1 or name.startswith("layers.0.")
        if not (in_fingerprint or every_row):
            continue
        bits = weights[name].load().float().contiguous().numpy().view(np.uint32)
        if in_fingerprint:
            fingerprint = zlib.crc32(bits.data, fingerprint)
        row_sums = zlib.crc32(bits.sum(-1, np.uint32).tobytes(), row_sums)
    return {"fingerprint": fingerprint} | ({"row_sums": row_sums} if every_row else {})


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

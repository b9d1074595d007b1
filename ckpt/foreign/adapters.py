"""A LoRA checkpoint holds its adapters, and a pointer to the weights that they change. It reads as the merged model."""

import os
import zlib
from pathlib import Path
from typing import Any

from ckpt.foreign.files import Tensors
from ckpt.foreign.table import apply
from errors import UserError, require
from precision.policy import widen


def point_to(base: Path, weights: Tensors, names: set[str], checkpoint: Path) -> dict[str, Any]:
    """The index's `base` entry, for a checkpoint that leaves out the named weights."""
    paths = [os.path.relpath(base.resolve(), checkpoint.resolve()), str(base.resolve())]
    return {"paths": paths, "tensors": sorted(names), "fingerprint": _fingerprint(weights, sorted(names))}


def locate(checkpoint: Path, pointer: dict[str, Any]) -> Path:
    for path in pointer["paths"]:
        if (found := Path(os.path.normpath(checkpoint.resolve() / path))).exists():
            return found
    raise UserError(f"{checkpoint} holds only adapters for {pointer['paths'][-1]}, which is gone; put it back there")


def borrowed(base: Path, weights: Tensors, pointer: dict[str, Any]) -> Tensors:
    names = pointer["tensors"]
    require(
        weights.keys() >= set(names) and _fingerprint(weights, names) == pointer["fingerprint"],
        f"those in {base} are not the weights that the adapters were trained on; put the original ones back there",
    )
    return {name: weights[name] for name in names}


def _fingerprint(weights: Tensors, names: list[str]) -> int:
    """Of all vectors and the first layer's matrices: other training shows there, and the rest need not be read."""
    crc = 0
    for name in names:
        if len(weights[name].shape) == 1 or name.startswith("layers.0."):
            crc = zlib.crc32(weights[name].load().float().contiguous().numpy().data, crc)
    return crc


def merge(weights: Tensors, scale: float) -> Tensors:
    """W + scale B A, in fp32, where a small change is not lost."""
    merged = {name: x for name, x in weights.items() if ".lora_" not in name}
    for linear in (name.removesuffix("lora_a") for name in weights if name.endswith(".lora_a")):
        factors = {name: weights[linear + name] for name in ("weight", "lora_b", "lora_a")}
        (merged[linear + "weight"],) = apply(lambda w, b, a: widen(w) + scale * (widen(b) @ widen(a)), factors)
    return merged

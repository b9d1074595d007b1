"""What a reader finds in a checkpoint, under our names."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpt.foreign.files import Tensors
from errors import require
from precision.settings import OptimizerSettings

JOB_SETTINGS = (
    *vars(OptimizerSettings()),
    *("max_steps", "global_batch_size", "val_check_interval", "limit_val_batches", "fp8", "seed", "split", "dna_loss"),
    *("renormalize_loss", "eod_mask_loss", "eod_pad_in_loss_mask", "reset_position_ids", "reset_attention_mask"),
)


@dataclass
class Job:
    """Where a run stood."""

    settings: dict[str, Any]  # those of JOB_SETTINGS that the checkpoint states
    step: int
    samples: int | None = None  # of the training order, used so far
    requested: int | None = None  # the number of samples that this order was drawn for


@dataclass
class Optimizer:
    masters: Tensors  # the weights before they were rounded, where they were
    mean: Tensors
    square: Tensors
    updates: int


@dataclass
class Contents:
    weights: Tensors  # a tensor that we do not know keeps its name, and so fits no model
    settings: dict[str, Any]
    tokenizer: str | None = None  # as `Tokenizer.to_json` gives it
    frequencies: Tensors = field(default_factory=dict)  # rotary ones, to check the settings by
    optimizer: Callable[[], Optimizer] | None = None  # these two refuse, if they must, only when they are called
    job: Callable[[], Job] | None = None


def require_values(where: str, config: Mapping[str, Any], allowed: Mapping[str, tuple[Any, ...]], way_out: str) -> None:
    """Refuse by name what we cannot honour. A key that is absent has its harmless default."""
    for name, values in allowed.items():
        value = config.get(name, values[0])
        choices = " or ".join(map(str, values))
        require(value in values, f"{where} has {name} = {reprlib.repr(value)}, where only {choices} will do; {way_out}")

"""A checkpoint of any format, once it is open: under our names, with every tensor still on disk."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpt.foreign.files import Tensors
from ckpt.index import MEAN, SQUARE, WEIGHTS, Slice, reading
from ckpt.read import Checkpoint
from errors import UserError, require
from precision.settings import OptimizerSettings

DNA = "plait_dna"  # under this key, our exports keep `Source.dna`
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
class Adam:
    masters: Tensors  # the weights before they were rounded, where they were
    mean: Tensors
    square: Tensors
    updates: int


@dataclass
class Source:
    weights: Tensors  # a tensor that we do not know keeps its name, and so fits no model
    settings: dict[str, Any]  # the model's, as far as it states them
    tokenizer: str | None = None  # as `Tokenizer.to_json` gives it
    frequencies: Tensors = field(default_factory=dict)  # rotary ones, to check the settings by
    read_adam: Callable[[], Adam] | None = None  # these two refuse, if they must, only when they are called
    read_job: Callable[[], Job] | None = None
    dna: bool | None = None  # whether it was trained with the DNA loss, if it says
    path: Path = field(default_factory=Path)
    own: Checkpoint | None = None  # if it is one of ours
    base: "Source | None" = None  # if it is a LoRA checkpoint: the weights that it leaves out
    adam: Adam = field(default_factory=lambda: Adam({}, {}, {}, 0))  # empty until `take_adam`

    def take_adam(self) -> None:
        if self.read_adam is None:
            raise UserError(f"{self.path} holds weights only, and no optimizer; give it as a plain --ckpt-dir")
        with reading(self.path):
            self.adam = self.read_adam()

    def job(self) -> Job:
        if self.read_job is None:
            raise UserError(f"{self.path} holds weights only, and so cannot resume; start from it with --ckpt-dir")
        with reading(f"the state of the run in {self.path}"):
            return self.read_job()

    def tensors(self, names: Iterable[str]) -> Tensors:
        """The named weights and any moments of theirs, as a checkpoint of ours would call them."""
        parts = {WEIGHTS: self.weights | self.adam.masters, MEAN: self.adam.mean, SQUARE: self.adam.square}
        return {prefix + name: part[name] for name in names for prefix, part in parts.items() if name in part}

    def read(self, wanted: Iterable[Slice]) -> None:
        """Fill each slice's values. A foreign or merged tensor is loaded whole, one at a time."""
        if self.own and not any(".lora_" in name for name in self.own.shapes):
            self.own.read(wanted)
            return
        tensors, by_name = self.tensors(self.weights), defaultdict(list)
        for target in wanted:
            by_name[target.name].append(target)
        for name, targets in by_name.items():
            with reading(f"{name} of {self.path}"):
                whole = tensors[name].load()
                for target in targets:
                    target.values.copy_(whole[target.box])


def require_values(where: str, config: Mapping[str, Any], allowed: Mapping[str, tuple[Any, ...]], way_out: str) -> None:
    """Refuse by name what we cannot honour. A key that is absent has its harmless default."""
    for name, values in allowed.items():
        value = config.get(name, values[0])
        choices = " or ".join(map(str, values))
        require(value in values, f"{where} has {name} = {reprlib.repr(value)}, where only {choices} will do; {way_out}")

"""What a run must remember in order to go on, and how that maps to a checkpoint's tensors and JSON.

There is no generator and no loader to save: dropout and data order are functions of the step and the sample count.
"""

import math
from collections.abc import Container
from dataclasses import asdict, dataclass, field
from typing import Any

from ckpt.foreign.source import MEAN, SQUARE, WEIGHTS, Source
from ckpt.index import Slice
from ckpt.read import Checkpoint
from parallel.data import DataParallel
from precision.adamw import AdamW
from precision.fp8 import Fp8
from precision.scaler import LossScaler
from run.settings import Settings

FP8 = "fp8/"


@dataclass
class Progress:
    step: int = 0  # updates done
    samples: int = 0  # of the training order, used so far
    # Megatron's order depends on how many samples were asked for, so these counts are pinned.
    segments: list[int] = field(default_factory=list)
    validation_samples: int = 0
    data_fingerprint: str = ""
    val_loss: float | None = None  # the latest since the checkpoint before

    def plan(self, s: Settings) -> None:
        """Make room for the rest of the run, without changing any order that has begun."""
        more = self.samples + (s.max_steps - self.step) * s.batch - sum(self.segments)
        if more > 0:
            self.segments.append(more)
        per_validation = s.limit_val_batches * s.batch
        if self.validation_samples < per_validation:
            self.validation_samples = (s.max_steps // s.validation_interval + 1) * per_validation

    def advance(self, samples: int, val_loss: float | None) -> None:
        self.step, self.samples = self.step + 1, self.samples + samples
        if val_loss is not None:
            self.val_loss = val_loss if math.isfinite(val_loss) else None


@dataclass
class State:
    store: DataParallel
    optimizer: AdamW
    scaler: LossScaler
    fp8: Fp8 | None

    def slices(self, moments: bool, once: bool) -> list[Slice]:
        """This rank's views of the state. With `once`, no other rank has the same."""
        slices = []
        for bucket in self.store.buckets:
            flats = {WEIGHTS: bucket.master}
            if moments and bucket.trainable:
                flats |= {MEAN: self.optimizer.mean[bucket], SQUARE: self.optimizer.square[bucket]}
            for piece in bucket.pieces(once):
                for prefix, flat in flats.items():
                    slices.append(Slice(prefix + piece.name, piece.shard.shape, piece.box, piece.view(flat)))
        if self.fp8 and not (once and self.store.grid.world.rank):
            slices += [Slice.whole(FP8 + name, tensor) for name, tensor in self.fp8.state().items()]
        return slices

    def to_save(self, moments: bool, without: Container[str]) -> list[Slice]:
        return [x for x in self.slices(moments, once=True) if x.name.removeprefix(WEIGHTS) not in without]

    def counters(self) -> dict[str, Any]:
        return {"adam_updates": self.optimizer.updates, "scaler": self.scaler.state_dict()}

    def resume(self, checkpoint: Checkpoint) -> None:
        """Everything that it holds. Only FP8's scales may be missing, after a run without FP8."""
        self._read(checkpoint, checkpoint.shapes, moments=True)
        self.optimizer.updates = checkpoint.index["counters"]["adam_updates"]
        if checkpoint.index["settings"]["precision"] == "fp16":
            self.scaler.load_state_dict(checkpoint.index["counters"]["scaler"])

    def start_from(self, source: Source, names: set[str], moments: bool) -> None:
        """The named weights, and perhaps their moments. Scales belong to the run that measured them."""
        self._read(source, {prefix + name for prefix in (WEIGHTS, MEAN, SQUARE) for name in names}, moments)
        self.optimizer.updates = source.updates

    def _read(self, checkpoint: Checkpoint | Source, names: Container[str], moments: bool) -> None:
        checkpoint.read(piece for piece in self.slices(moments, once=False) if piece.name in names)
        self.store.use_masters()


def describe(s: Settings, tokenizer: str, progress: Progress, state: State) -> dict[str, Any]:
    """The part of a checkpoint's index that is not about tensors."""
    return {"settings": asdict(s), "progress": asdict(progress), "counters": state.counters(), "tokenizer": tokenizer}

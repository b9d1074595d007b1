"""What a run must remember in order to go on, and how that maps to a checkpoint's tensors and JSON.

There is no generator and no loader to save: dropout and data order are functions of the step and the sample count.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ckpt.foreign.source import Source
from ckpt.index import MEAN, SQUARE, WEIGHTS, Slice
from ckpt.read import Checkpoint
from parallel.bucket import Bucket
from parallel.data import ParameterStore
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
        more = self.samples + (s.max_steps - self.step) * s.global_batch - sum(self.segments)
        if more > 0:
            self.segments.append(more)
        per_validation = s.limit_val_batches * s.global_batch
        if self.validation_samples < per_validation:
            self.validation_samples = (s.max_steps // s.validation_interval + 1) * per_validation

    def advance(self, samples: int, val_loss: float | None) -> None:
        self.step, self.samples = self.step + 1, self.samples + samples
        if val_loss is not None:
            self.val_loss = val_loss if math.isfinite(val_loss) else None


@dataclass
class State:
    store: ParameterStore
    optimizer: AdamW
    scaler: LossScaler
    fp8: Fp8 | None

    def slices(self, moments: bool, once: bool, without: Container[str] = ()) -> list[Slice]:
        """This rank's views of the state, `without` some weights. With `once`, no other rank has the same."""
        slices = []
        for bucket in self.store.buckets:
            slices += _views(bucket, WEIGHTS, bucket.master, once)
            if moments and bucket.trainable:
                slices += _views(bucket, MEAN, self.optimizer.mean[bucket], once)
                slices += _views(bucket, SQUARE, self.optimizer.square[bucket], once)
        if self.fp8 and not (once and self.store.grid.world.rank):
            slices += [Slice.whole(FP8 + name, tensor) for name, tensor in self.fp8.state().items()]
        return [x for x in slices if x.name.removeprefix(WEIGHTS) not in without]

    def counters(self) -> dict[str, Any]:
        return {"adam_updates": self.optimizer.updates, "scaler": self.scaler.state_dict()}

    def resume(self, checkpoint: Checkpoint, without: Container[str]) -> None:
        """Only FP8's scales and the loss scale may be missing, after a run in another precision."""
        slices = self.slices(checkpoint.index["settings"]["ckpt_save_optimizer"], once=False, without=without)
        checkpoint.read(x for x in slices if x.name in checkpoint.shapes or not x.name.startswith(FP8))
        self.store.use_masters()
        counters = checkpoint.index["counters"]
        self.optimizer.updates = counters["adam_updates"]
        if counters.get("scaler"):
            self.scaler.load_state_dict(counters["scaler"])

    def start_from(self, source: Source, names: set[str]) -> None:
        """The named weights, and any moments that were taken. Scales belong to the run that measured them."""
        offered = source.tensors(names)
        source.read(x for x in self.slices(moments=True, once=False) if x.name in offered)
        self.store.use_masters()
        self.optimizer.updates = source.adam.updates


def load_weights(store: ParameterStore, source: Source) -> None:
    """For a model that will not be trained."""
    source.read(x for bucket in store.buckets for x in _views(bucket, WEIGHTS, bucket.master, once=False))
    store.use_masters()


def _views(bucket: Bucket, prefix: str, flat: Tensor, once: bool) -> list[Slice]:
    return [Slice(prefix + piece.name, piece.spec.shape, piece.box, piece.view(flat)) for piece in bucket.pieces(once)]

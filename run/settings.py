"""Every setting, as one flat dataclass. Each field is declared once, in the package that reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from ckpt.settings import CheckpointSettings
from data.settings import DataSettings
from model.settings import ModelSettings
from parallel.settings import LayoutSettings
from precision.settings import OptimizerSettings, PrecisionSettings


@dataclass(kw_only=True)
class RunSettings:
    experiment_dir: Annotated[str | None, "where the run writes (unset: under runs/, named by its settings)"] = None
    max_steps: Annotated[int, "optimizer steps"] = 500
    global_batch_size: Annotated[
        int | None, "samples per step (unset: micro-batch size x DP x accumulation if one is given, else 24)"
    ] = None
    micro_batch_size: Annotated[int | None, "samples per forward pass and rank (unset: chosen by model size)"] = None
    grad_acc_batches: Annotated[int | None, "micro-batches per step and rank (unset: as many as it takes)"] = None
    seed: Annotated[int, "of the initial weights, the sample order and dropout"] = 1234
    val_check_interval: Annotated[int | None, "steps between validations (unset: half of the run)"] = None
    limit_val_batches: Annotated[int, "global batches per validation; 0 for none"] = 20
    log_every_n_steps: Annotated[int, "steps between lines of the log"] = 1
    compile: Annotated[bool, "on a GPU, compile the element-wise work"] = True
    deterministic: Annotated[bool, "on a GPU, use only kernels that give the same bits each time; slower"] = False
    kernels: Annotated[Literal["triton", "reference"], "on a GPU, what runs the Hyena operators"] = "triton"


@dataclass(kw_only=True)
class Settings(
    CheckpointSettings, LayoutSettings, PrecisionSettings, OptimizerSettings, DataSettings, ModelSettings, RunSettings
):
    """run/resolve.py fills in the unset fields that depend on others, and checks them all."""

    @property
    def batch(self) -> int:
        assert self.global_batch_size, "the settings are not resolved"
        return self.global_batch_size

    @property
    def micro_batch(self) -> int:
        assert self.micro_batch_size, "the settings are not resolved"
        return self.micro_batch_size

    @property
    def model_parallel_size(self) -> int:
        return self.tensor_parallel_size * self.context_parallel_size * self.pipeline_model_parallel_size

    @property
    def chunks_per_stage(self) -> int:
        return self.virtual_pipeline_model_parallel_size or (2 if self.pipeline_schedule == "interleaved" else 1)

    @property
    def validation_interval(self) -> int:
        return self.val_check_interval or max(1, self.max_steps // 2)

    @property
    def last_step(self) -> int:
        return min(self.max_steps, self.exit_after_step or self.max_steps)

    @property
    def folder(self) -> Path:
        assert self.experiment_dir, "the settings are not resolved"
        return Path(self.experiment_dir).expanduser()

    def due(self, step: int, interval: int) -> bool:
        return step % interval == 0 or step == self.max_steps


GROUPS = {
    "run": RunSettings,
    "model": ModelSettings,
    "data": DataSettings,
    "optimizer": OptimizerSettings,
    "precision": PrecisionSettings,
    "layout": LayoutSettings,
    "checkpoints": CheckpointSettings,
}

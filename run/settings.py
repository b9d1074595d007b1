"""Every setting, as one flat dataclass. Each field is declared once, in the package that reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from ckpt.settings import CheckpointSettings
from data.settings import DataSettings
from errors import user_path
from model.lora import FineTuneSettings
from model.settings import ModelSettings
from parallel.settings import LayoutSettings
from precision.settings import OptimizerSettings, PrecisionSettings


@dataclass(kw_only=True)
class RunSettings:
    experiment_dir: Annotated[str | None, "where the run writes (unset: under runs/, named by its settings)"] = None
    max_steps: Annotated[int, "optimizer steps"] = 400
    global_batch_size: Annotated[
        int | None, "samples per step (unset: micro-batch size x DP x accumulation if one is given, else 24)"
    ] = None
    micro_batch_size: Annotated[int | None, "samples per forward pass and rank (unset: chosen by model size)"] = None
    grad_acc_batches: Annotated[int | None, "micro-batches per step and rank (unset: as many as it takes)"] = None
    seed: Annotated[int, "seeds the initial weights, the sample order and dropout"] = 1234
    val_check_interval: Annotated[int | None, "steps between validations (unset: half of the run)"] = None
    limit_val_batches: Annotated[int, "global batches per validation; 0 for none"] = 20
    compile: Annotated[bool, "turned off, it means --kernels reference"] = True
    deterministic: Annotated[bool, "on a GPU, use only kernels that give the same bits each time; slower"] = False
    kernels: Annotated[Literal["triton", "reference"], "on a GPU, what does the work between matmuls"] = "triton"


@dataclass(kw_only=True)
class MonitorSettings:
    """None of these changes the result, or the run's folder."""

    log_every_n_steps: Annotated[int, "steps between lines of the log"] = 1
    tensorboard: Annotated[bool, "write curves for TensorBoard, if it is installed"] = True
    wandb_project: Annotated[str | None, "send curves and settings to this project of Weights & Biases"] = None
    wandb: Annotated[bool, "--no-wandb sends nothing, even with a project"] = True
    wandb_run_id: Annotated[str | None, "the W&B run to start or continue (unset: this folder's)"] = None
    wandb_group: Annotated[str | None, "the W&B run's group"] = None
    wandb_job_type: Annotated[str | None, "the W&B run's job type"] = None
    model_name: Annotated[str | None, "the model in the W&B run's name (unset: the preset or the config file)"] = None

    log_parameters_and_shapes: Annotated[bool, "print each parameter's shape, dtypes and weight decay"] = False
    debug_ddp_parity_freq: Annotated[int, "steps between checks that all copies of a weight are equal; 0 for none"] = 0
    gc_interval: Annotated[int, "steps between garbage collections on all ranks at once; 0 leaves it to Python"] = 0
    nsys_profiling: Annotated[bool, "mark steps for `nsys profile --capture-range cudaProfilerApi`"] = False
    torch_profiling: Annotated[bool, "write a torch.profiler trace into the run's folder"] = False
    nsys_start_step: Annotated[int, "either profiler starts once so many steps are done"] = 0
    nsys_end_step: Annotated[
        int | None, "either profiler stops after this step (unset: the last, or a trace's third)"
    ] = None
    nsys_ranks: Annotated[list[int] | None, "the ranks that either profiler watches (unset: 0)"] = None


@dataclass(kw_only=True)
class Settings(
    MonitorSettings,
    FineTuneSettings,
    CheckpointSettings,
    LayoutSettings,
    PrecisionSettings,
    OptimizerSettings,
    DataSettings,
    ModelSettings,
    RunSettings,
):
    """run/resolve.py fills in the unset fields that depend on others, and checks them all."""

    @property
    def global_batch(self) -> int:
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
        return user_path(self.experiment_dir)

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
    "fine-tuning": FineTuneSettings,
    "logs and monitors": MonitorSettings,
}

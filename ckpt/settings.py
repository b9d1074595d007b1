"""The settings that say when a run saves, what it starts from, and when it stops early."""

from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(kw_only=True)
class CheckpointSettings:
    save_interval: Annotated[int | None, "steps between checkpoints (unset: at each validation)"] = None
    save_top_k: Annotated[int | None, "keep the newest and so many with the best validation loss; -1 keeps all"] = 3
    ckpt_async_save: Annotated[bool, "write checkpoints while training goes on"] = True
    ckpt_save_optimizer: Annotated[
        bool, "without the optimizer a checkpoint is a third the size, but cannot resume"
    ] = True
    disable_checkpointing: Annotated[bool, "save nothing"] = False
    exit_after_step: Annotated[int | None, "save and stop at this step; the schedule still runs to --max-steps"] = None
    exit_duration_in_mins: Annotated[float | None, "save and stop so as to have ended within this time"] = None

    ckpt_dir: Annotated[str | None, "start from these weights: a run, a checkpoint, or another project's"] = None
    resume_from_path: Annotated[str | None, "go on from this checkpoint's step and sample; NeMo's will do"] = None
    restore_optimizer_from_ckpt: Annotated[bool, "take Adam's moments from --ckpt-dir too"] = False
    dist_ckpt_load_strictness: Annotated[
        Literal["raise_all", "raise_unexpected", "log_all"],
        "for --ckpt-dir: refuse any mismatch; only what the model needs and cannot get; or list them and go on",
    ] = "raise_all"

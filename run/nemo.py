"""The options of NeMo's scripts that are not settings here. Every other one is a setting of the same name."""

import os

from errors import flag
from run.settings import Settings

SHORT = {"dataset_config": ["-d"]}
MEANT = {"--result-dir": "--experiment-dir", "result_dir": "experiment_dir"}  # by someone used to BioNeMo
# Accepted, with a note that gives this reason.
NO_EFFECT = {
    "enable_preemption": "a run always saves and stops on SIGTERM",
    "tflops_callback": "TFLOP/s are always logged",
    "cross_entropy_loss_fusion": "the loss is always fused with the logits",
    "no_masked_softmax_fusion": "PyTorch's attention kernels are used either way",
    "no_average_in_collective": "gradients are always divided first, and then summed",
    "align_param_gather": "each stage gathers a layer's weights just ahead of using them",
    "no_aligned_megatron_ddp": "NeMo ignores it too",
    "use_megatron_comm_overlap_8k": "TP collectives overlap only with the backward pass, and always do",
    "tp_comm_overlap_backend": "TP uses the same backend as everything else",
    "ckpt_format": "checkpoints are always sharded safetensors",
}
CHOICES = {"tp_comm_overlap_backend": ("nccl", "mpi", "gloo"), "ckpt_format": ("torch_dist", "zarr")}
# NeMo lets these pass without the setting that they belong to.
NEEDS = {
    "fp8_wgrad": "fp8",
    "wandb_run_id": "wandb_project",
    "wandb_group": "wandb_project",
    "wandb_job_type": "wandb_project",
}


def settle(s: Settings, options: list[str]) -> None:
    """Say what will do nothing. `options` are those of NO_EFFECT that were given."""
    for name in options:
        if name == "use_megatron_comm_overlap_8k" and s.fp8:
            s.fp8_wgrad = True
            _note(f"{flag(name)} only turns on --fp8-wgrad here: {NO_EFFECT[name]}")
        else:
            _note(f"{flag(name)} has no effect here: {NO_EFFECT[name]}")
    for name, needed in NEEDS.items():
        if getattr(s, name) and not getattr(s, needed):
            setattr(s, name, getattr(Settings, name))
            _note(f"{flag(name)} has no effect without {flag(needed)}")


def _note(text: str) -> None:
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print(f"note: {text}", flush=True)


def run_name(s: Settings, nodes: int) -> str:
    """What NeMo would call this run on Weights & Biases, with the values that are in effect here."""
    selective = s.selective_activation_checkpointing
    parts = {
        "TP": s.tensor_parallel_size,
        "PP": s.pipeline_model_parallel_size,
        "CP": s.context_parallel_size,
        "GBS": s.global_batch,
        "MBS": s.micro_batch,
        "SkipLossRenorm": not s.renormalize_loss,
        "NOAC": not (s.recompute_every or selective),
        "SELAC": selective,
        "ACRNL": s.recompute_every or None,
        "PAT": s.pattern,
        "F32R": s.fp32_residual_connection,
        "FCE": True,
        "AIC": False,
        "PEOD": s.eod_pad_in_loss_mask,
        "BO": s.add_bias_output,
        "GCLP": s.clip_grad,
        "HDO": s.hidden_dropout,
        "ADO": s.attention_dropout,
        "LR": s.lr,
        "MINLR": s.min_lr,
        "WUSTEPS": s.warmup_steps,
        "WD": s.wd,
        "GRFP32": s.grad_reduce_in_fp32,
        "FP8WG": s.fp8_wgrad,
        "OGR": s.overlap_grad_reduce,
        "OPG": s.overlap_param_gather,
        "NODES": nodes,
        "FP8": s.fp8,
    }
    head = f"{'evo2' if s.has_hyena else 'gpt'}-size-{s.model_name or 'custom'}"
    return "-".join([head, *(f"{key}{value}" for key, value in parts.items())])

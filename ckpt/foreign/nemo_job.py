"""Where a NeMo run stood, and the settings that decide its next step.

weights/common.pt     the step, the samples used, the schedule, Adam's settings
context/model.yaml    clipping, the rule for weight decay, the loss
context/io.json       the arguments of the trainer and of the data module
"""

import math
from typing import Any

from ckpt.foreign.files import Span
from ckpt.foreign.source import Job, require_values
from ckpt.foreign.torch_dist import TorchDist
from errors import require
from precision.adamw import learning_rate
from precision.settings import OptimizerSettings

WAY_OUT = "to start a new run from its weights and moments, give it as --ckpt-dir with --restore-optimizer-from-ckpt"
DATA = {"seed": 1234, "split": "900,50,50"}  # with NeMo's defaults
DATA |= dict.fromkeys(("eod_mask_loss", "reset_position_ids", "reset_attention_mask"), False)
DATASETS = {
    "GPTDataset": {"dna_loss": False},
    "Evo2Dataset": {"dna_loss": True},
    "Evo2DatasetPadEodLossMask": {"dna_loss": True, "eod_pad_in_loss_mask": True},
}
ALLOWED: dict[str, tuple[Any, ...]] = {
    "optimizer": ("adam",),
    "no_weight_decay_cond": (None, "hyena_no_weight_decay_cond"),
    "dataset_cls": tuple(DATASETS),
    **dict.fromkeys(("scale_lr_cond", "decoupled_lr", "rampup_batch_size", "model_transform"), (None,)),
    **dict.fromkeys(("fp16", "use_precision_aware_optimizer"), (False,)),
}


def target(value: Any) -> Any:
    """NeMo writes a function or an object as a dictionary with its import path. We want the path's last word."""
    return str(value.get("_target_")).rpartition(".")[2] if isinstance(value, dict) else value


def read(checkpoint: TorchDist, described: dict[str, Any], context: Span | None) -> Job:
    common, where = checkpoint.common, checkpoint.where.removesuffix(".metadata")
    step = int(common.get("global_step", common.get("iteration", 0)))
    require(step, f"{where} does not say at which step it was saved; {WAY_OUT}")
    groups = checkpoint.optimizer_state()["param_groups"]
    settings = dict(zip(("adam_beta1", "adam_beta2"), groups[0]["betas"]), adam_eps=groups[0]["eps"])
    settings["wd"] = max(group["weight_decay"] for group in groups)
    require(len({group["lr"] for group in groups}) == 1, f"{where} has several learning rates; {WAY_OUT}")
    if "lr_schedulers" in common:
        settings |= _schedule(common["lr_schedulers"], step, groups[0]["lr"], where)
    if not context:
        return Job(settings, step)

    objects, optim, model = context.json()["objects"], described.get("optim") or {}, described.get("config", {})
    trainer, data = _arguments(objects, "trainer_1"), _arguments(objects, "pre_training_data_module_1")
    require(data, f"{context.name} has no PreTrainingDataModule, whose sample order is the one we know; {WAY_OUT}")
    stated = {name: target(value) for name, value in (described | optim | optim.get("config", {}) | data).items()}
    require_values(where, stated, ALLOWED, WAY_OUT)
    steps = {"the schedule's max_steps": settings.setdefault("max_steps", trainer["max_steps"])}
    require_values(where, steps, dict.fromkeys(steps, (trainer["max_steps"],)), WAY_OUT)

    settings |= {name: data.get(name, default) for name, default in DATA.items()}
    settings |= DATASETS[data.get("dataset_cls", "GPTDataset")]
    settings |= {"seq_length": data.get("seq_length", 2048), "global_batch_size": data.get("global_batch_size", 8)}
    settings |= {"renormalize_loss": model.get("to_upper") != "weighted", "fp8": bool(model.get("fp8"))}
    settings |= {name: stated[name] for name in ("clip_grad",) if name in stated}
    settings |= {x: trainer[x] for x in ("val_check_interval", "limit_val_batches") if type(trainer.get(x)) is int}
    requested = data.get("num_train_samples") or trainer["max_steps"] * settings["global_batch_size"]
    return Job(settings, step, int(common["PreTrainingDataModule"]["consumed_samples"]), requested)


def _schedule(schedulers: list[dict[str, Any]], step: int, rate: float, where: str) -> dict[str, Any]:
    """A scheduler's state does not name its class. It is our cosine if that gives the rate of the next step."""
    if not schedulers:
        return {"lr": rate, "min_lr": rate, "warmup_steps": 0}
    state, message = schedulers[0], f"{where} has a learning-rate schedule that is not NeMo's cosine; {WAY_OUT}"
    require("constant_steps" in state and "decay_steps" in state, message)
    cosine = {name: state[name] for name in ("min_lr", "warmup_steps", "constant_steps")} | {"lr": state["base_lrs"][0]}
    ours = learning_rate(step, state["max_steps"], OptimizerSettings(**cosine))
    require(math.isclose(ours, rate, rel_tol=1e-6), message)
    return cosine | {"max_steps": state["max_steps"]}


def _arguments(objects: dict[str, Any], key: str) -> dict[str, Any]:
    """What an object was made with: plain values, and the names of classes."""
    items = objects.get(key, {}).get("items", ())
    return {name.split("'")[1]: x.get("value", x.get("name", x.get("key"))) for name, x in items}

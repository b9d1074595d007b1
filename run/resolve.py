"""Fill in the settings that follow from others, and refuse what cannot work, before any work starts."""

import hashlib
import math
import re
from dataclasses import asdict, fields, replace
from importlib.util import find_spec

import torch

from ckpt.foreign.source import Source
from ckpt.index import reading
from data.tokenizer import Tokenizer, load_tokenizer
from errors import UserError, flag, require
from model.decoder import Decoder
from model.lora import matches
from model.settings import ModelSettings
from parallel.grid import Grid
from precision import engine
from run.layout import require_divisor, resolve_layout
from run.nccl import nccl_options
from run.parse import path_of_weights
from run.settings import MonitorSettings, Settings

MAY_BE_ZERO = {
    *("lr", "min_lr", "wd", "clip_grad", "warmup_steps", "constant_steps", "seed", "limit_val_batches", "workers"),
    *("hidden_dropout", "attention_dropout", "adam_beta1", "adam_beta2", "save_top_k"),
    *("debug_ddp_parity_freq", "gc_interval", "nsys_start_step"),
}
BELOW_ONE = {"hidden_dropout", "attention_dropout", "adam_beta1", "adam_beta2"}
LARGEST = {"seed": 2**32 - 1, "num_layers": 2**12, "vocab_size": 2**31, "max_position_embeddings": 2**31}
LARGEST |= dict.fromkeys(("lr", "wd"), 2**40) | {"distributed_timeout_minutes": 2**20}
LARGEST |= dict.fromkeys(("hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"), 2**20)
LARGEST |= dict.fromkeys(("num_groups_hyena", "num_groups_hyena_medium", "num_groups_hyena_short"), 2**20)


def choose_tokenizer(s: Settings, source: Source | None) -> Tokenizer:
    s.check_data()
    if source is None:
        return load_tokenizer(s)
    with reading(f"the tokenizer of {source.path}"):
        return load_tokenizer(s, source.tokenizer)


def resolve(
    given: Settings, world_size: int, ranks_per_node: int, vocab_size: int = 512, planning: bool = False
) -> Settings:
    """With `planning`, the settings are for GPUs that need not be here."""
    s = replace(given, vocab_size=vocab_size if given.vocab_size is None else given.vocab_size)
    try:
        _numbers(s, ModelSettings)
        _model(s)
    except UserError as error:
        if path := path_of_weights(given):
            raise UserError(f"{error}. Model settings that are not given come from {path}") from None
        raise
    _numbers(s, Settings)
    s.experiment_dir = s.experiment_dir or _default_folder(given)
    _device(s, has_gpu=planning or torch.cuda.is_available())
    _optimizer(s)
    resolve_layout(s, world_size, ranks_per_node)
    _precision(s)
    if s.fp8 and not planning:
        engine.require_support(s.accelerator)
    _fine_tuning(s)
    _monitors(s, world_size)
    require(s.ckpt_dir or not s.restore_optimizer_from_ckpt, "--restore-optimizer-from-ckpt needs --ckpt-dir")
    nccl_options(s.nccl_communicator_config_path)
    s.val_check_interval = s.validation_interval
    return s


def _numbers(s: Settings, group: type) -> None:
    for name in (field.name for field in fields(group)):
        if type(value := getattr(s, name)) in (int, float):
            require(value > 0 or name in MAY_BE_ZERO, f"{flag(name)} is 0, but must be more")
            require(value < 1 or name not in BELOW_ONE, f"{flag(name)} is {value}, but must be less than 1")
            limit = LARGEST.get(name, math.inf)
            require(value <= limit, f"{flag(name)} {value} is too large; the limit is {limit}")


def _default_folder(given: Settings) -> str:
    """The same command finds its folder again, however it is watched or stopped; any other gets its own."""
    aside = {"exit_after_step", "exit_duration_in_mins", *(field.name for field in fields(MonitorSettings))}
    changed = {name: x for name, x in asdict(given).items() if x != getattr(Settings, name) and name not in aside}
    return f"runs/{hashlib.sha256(repr(sorted(changed.items())).encode()).hexdigest()[:8]}"


def _device(s: Settings, has_gpu: bool) -> None:
    require(has_gpu or s.accelerator != "cuda", "--accelerator cuda: PyTorch sees no GPU here; try cpu")
    s.accelerator = "cuda" if has_gpu and s.accelerator != "cpu" else "cpu"
    s.precision = s.precision or ("bf16" if s.accelerator == "cuda" else "fp32")
    if s.accelerator == "cpu" or s.precision == "fp64" or not s.compile:
        s.kernels = "reference"


def _model(s: Settings) -> None:
    if s.hybrid_override_pattern:
        pattern = s.hybrid_override_pattern = s.hybrid_override_pattern.upper()
        require(set(pattern) <= set("SDH*"), f"--hybrid-override-pattern {pattern} may hold only S, D, H and *")
        require(
            s.num_layers in (None, len(pattern)),
            f"--hybrid-override-pattern {pattern} has {len(pattern)} layers, but --num-layers is {s.num_layers}; "
            "change one of them",
        )
    s.num_layers, s.ffn_hidden_size, s.num_query_groups = len(s.pattern), s.mlp_width, s.kv_heads
    s.activation = s.mlp_activation  # type: ignore[assignment]
    require(
        s.gated or not s.remove_activation_post_first_layer,
        f"--remove-activation-post-first-layer needs a gated --activation, such as geglu, not {s.activation}",
    )
    for kind, name in zip("SDH", ("num_groups_hyena_short", "num_groups_hyena_medium", "num_groups_hyena")):
        if kind in s.pattern:
            require_divisor(s.filters(kind), name, s.hidden_size, "the hidden size")
            setattr(s, name, s.filters(kind))
    if "*" in s.pattern:
        require_divisor(s.num_attention_heads, "num_attention_heads", s.hidden_size, "the hidden size")
        require_divisor(s.kv_heads, "num_query_groups", s.num_attention_heads, "the number of heads")
    if s.position_embedding_type == "learned_absolute":
        s.max_position_embeddings = s.max_position_embeddings or s.seq_length
        require(
            s.seq_length <= s.max_position_embeddings,
            f"--seq-length {s.seq_length} is more than --max-position-embeddings {s.max_position_embeddings}",
        )
        for name in ("seq_len_interpolation_factor", "rope_scaling_factor"):
            require(not getattr(s, name), f"{flag(name)} needs --position-embedding-type rope")
    elif "*" in s.pattern:
        require(
            s.head_size % 2 == 0,
            f"rotary positions need an even head size, but --hidden-size {s.hidden_size} over "
            f"--num-attention-heads {s.num_attention_heads} is {s.head_size}",
        )
        require(
            s.rope_low_freq_factor < s.rope_high_freq_factor,
            f"--rope-low-freq-factor {s.rope_low_freq_factor} must be below --rope-high-freq-factor",
        )


def _optimizer(s: Settings) -> None:
    s.min_lr = s.lowest_lr
    require(s.min_lr <= s.lr, f"--min-lr {s.min_lr} is above --lr {s.lr}; lower it")


def _precision(s: Settings) -> None:
    require(s.precision == "fp16" or not s.loss_scale, "--loss-scale needs --precision fp16")
    require(
        s.min_loss_scale <= s.init_loss_scale < 2**128,
        f"--init-loss-scale {s.init_loss_scale} must lie between --min-loss-scale {s.min_loss_scale} and 3e38",
    )
    if not s.fp8:
        return
    require(s.precision == "bf16", f"--fp8 needs --precision bf16, not {s.precision}")
    tp = s.tensor_parallel_size
    sizes = {"--hidden-size / TP": s.hidden_size // tp, "--ffn-hidden-size / TP": s.mlp_width // tp}
    if "*" in s.pattern:
        sizes["the width of keys and values / TP"] = 2 * s.kv_heads * s.head_size // tp
    for name, size in sizes.items():
        require(size % 16 == 0, f"--fp8 needs sizes that are multiples of 16, but {name} is {size}")


def _monitors(s: Settings, world_size: int) -> None:
    require(
        not (s.wandb and s.wandb_project) or find_spec("wandb"),
        f"--wandb-project {s.wandb_project} needs the wandb package; run `pip install wandb`, or add --no-wandb",
    )
    if s.nsys_profiling or s.torch_profiling:
        require(s.nsys_profiling != s.torch_profiling, "--nsys-profiling and --torch-profiling conflict; give only one")
        start, end, last_rank = s.nsys_start_step, s.nsys_end_step or math.inf, max(s.nsys_ranks or [0])
        require(start < end, f"--nsys-end-step {end} must be above --nsys-start-step {start}")
        require(start < s.max_steps, f"--nsys-start-step {start} must be below --max-steps {s.max_steps}")
        require(last_rank < world_size, f"--nsys-ranks names {last_rank}, but the ranks are 0 to {world_size - 1}")


def _fine_tuning(s: Settings) -> None:
    require(s.lora_dim or not (s.lora_alpha or s.lora_targets), "--lora-alpha and --lora-targets need --lora-dim")
    if not (s.freeze or s.lora_dim):
        return
    names = list(Decoder(s, Grid()).named())
    linears = [name.removesuffix(".weight") for name in names if re.search(r"(qkv|project|out|fc\d)\.weight", name)]
    for setting, candidates in (("freeze", names), ("lora_targets", linears)):
        for pattern in getattr(s, setting) or []:
            require(
                any(matches(name, [pattern]) for name in candidates),
                f"{flag(setting)} {pattern} matches nothing; the names are like {', '.join(candidates[:4])}",
            )

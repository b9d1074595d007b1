"""NeMo's checkpoints: its names for tensors and settings, in a `torch_dist` folder, a .nemo archive or a lone file.

NeMo 2 describes the model in context/model.yaml, and NeMo 1 in model_config.yaml. Both are read as plain data.
"""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ckpt.foreign import nemo_job
from ckpt.foreign.files import Files, Tensors
from ckpt.foreign.hf import read_tokenizer
from ckpt.foreign.pickles import read_state_dict
from ckpt.foreign.source import Adam, Source, require_values
from ckpt.foreign.table import MIDDLE_AXIS, Rule, layer, translate, without
from ckpt.foreign.torch_dist import TorchDist
from data.tokenizer import BYTES
from errors import UserError, require
from model.settings import ModelSettings

L = "decoder.layers.{}."


def _pair(ours: str, theirs: str) -> list[Rule]:
    return [layer(L, ours + x, theirs + x) for x in ("weight", "bias")]


# In the order in which a model lists its parameters: the sharded optimizer's buckets follow it.
TABLE = [
    Rule("embedding.weight", "embedding.word_embeddings.weight"),
    Rule("embedding.positions", "embedding.position_embeddings.weight"),
    *_pair("mixer_norm.", "input_layernorm."),
    *_pair("mixer.out.", "self_attention.linear_proj."),
    *_pair("mixer_norm.", "self_attention.linear_qkv.layer_norm_"),
    *_pair("mixer.qkv.", "self_attention.linear_qkv."),
    *_pair("mixer_norm.", "mixer.dense_projection.layer_norm_"),
    *_pair("mixer.project.", "mixer.dense_projection."),
    layer(L, "mixer.featurizer", "mixer.hyena_proj_conv.short_conv_weight"),
    layer(L, "mixer.skip", "mixer.mixer.conv_bias"),
    layer(L, "mixer.taps", "mixer.mixer.short_conv.short_conv_weight", *MIDDLE_AXIS),
    layer(L, "mixer.taps", "mixer.mixer.filter.h"),
    layer(L, "mixer.decay", "mixer.mixer.filter.decay"),
    layer(L, "mixer.gamma", "mixer.mixer.filter.gamma"),
    layer(L, "mixer.residues", "mixer.mixer.filter.R"),
    layer(L, "mixer.p", "mixer.mixer.filter.p"),
    *_pair("mixer.out.", "mixer.dense."),
    *_pair("mlp_norm.", "pre_mlp_layernorm."),
    *_pair("mlp_norm.", "mlp.linear_fc1.layer_norm_"),
    *_pair("mlp.fc1.", "mlp.linear_fc1."),
    *_pair("mlp.fc2.", "mlp.linear_fc2."),
    Rule("head.norm.weight", "decoder.final_norm.weight"),
    *(Rule(f"head.norm.{x}", f"decoder.final_layernorm.{x}") for x in ("weight", "bias")),
    *(Rule(f"head.{x}", f"output_layer.{x}") for x in ("weight", "bias")),
]
PREFIX = r"^((module|model|_orig_mod)\.)+"

RENAMED = {"encoder_seq_length": "seq_length", "bias": "add_bias_linear", "vortex_style_fp8": "fp8_hyena_projection"}
RENAMED |= {"scale_factor": "rope_scaling_factor", "old_context_len": "rope_original_length"}
RENAMED |= {"low_freq_factor": "rope_low_freq_factor", "high_freq_factor": "rope_high_freq_factor"}
ACTIVATIONS = {"gelu": "gelu", "openai_gelu": "gelu_tanh", "geglu": "geglu", "swiglu": "swiglu"}
ALLOWED: dict[str, tuple[Any, ...]] = {
    "model": ("GPTModel", "LlamaModel", "HyenaModel", "MegatronGPTModel"),
    "activation": tuple(ACTIVATIONS),
    "normalization": ("layernorm", "rmsnorm"),
    "position_embedding_type": ("learned_absolute", "rope"),
    "transformer_block_type": ("pre_ln",),
    "softmax_type": ("vanilla",),
    **dict.fromkeys(("rotary_percent", "rotary_percentage", "normalize_attention_scores"), (1,)),
    **dict.fromkeys(("window_size", "softmax_scale", "num_moe_experts", "no_rope_freq", "mtp_num_layers"), (None, 0)),
    **dict.fromkeys(("rotary_interleaved", "layernorm_zero_centered_gamma", "qk_layernorm", "qk_l2_norm"), (False,)),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "multi_latent_attention"), (False,)),
    **dict.fromkeys(("activation_func_clamp_value", "glu_linear_offset", "ffn_dropout"), (None, 0)),
}


def rename(tensors: Tensors) -> Tensors:
    plain = {re.sub(PREFIX, "", name): x for name, x in without(r"_extra_state|inv_freq$", tensors).items()}
    known, unknown = translate(plain, TABLE)
    return known | unknown


def read_tensors(tensors: Tensors, settings: dict[str, Any]) -> Source:
    weights = rename(tensors)
    for name, setting in (("embedding.weight", "vocab_size"), ("embedding.positions", "max_position_embeddings")):
        if name in weights:
            settings[setting] = weights[name].shape[0]  # Megatron's padding rows are in its softmax, so they stay
    return Source(weights, settings)


def read(files: Files, where: object) -> Source:
    file = files.get("context/model.yaml") or files.get("model_config.yaml")
    described = yaml.safe_load(file.read()) if file else {}
    settings = _settings(described, file.name) if file else {}
    folder = next((x for x in ("", "weights/", "model_weights/") if f"{x}.metadata" in files), None)
    if folder is None:
        require(
            "model_weights.ckpt" in files,
            f"{where} has no .metadata (a hidden file, which a copy may have left behind) and no model_weights.ckpt; "
            "NeMo must first save zarr or per-rank weights as torch_dist",
        )
        source = read_tensors(read_state_dict(files["model_weights.ckpt"])[0], settings)
    else:
        checkpoint = TorchDist(files, folder)
        source = read_tensors({name: x.stored for name, x in checkpoint.weights.items()}, settings)
        if len(checkpoint.tensors) > len(checkpoint.weights):
            source.read_adam = partial(_adam, checkpoint)
            source.read_job = partial(nemo_job.read, checkpoint, described, files.get("context/io.json"))
    source.tokenizer = _tokenizer(files, described.get("tokenizer") or {})
    return source


def refuse_run(folder: Path, other_way: str) -> None:
    """NeMo would look in this folder for a checkpoint, and resume. We do not guess which."""
    for above in ("", "*/", "*/*/"):
        for index in folder.glob(f"{above}checkpoints/*/weights/.metadata"):
            raise UserError(
                f"{folder} holds NeMo's run; to continue it, give a folder of {index.parents[2]} as "
                f"--resume-from-path, or else {other_way}"
            )


def _settings(top: dict[str, Any], where: str) -> dict[str, Any]:
    nemo_1 = "config" not in top
    config = {RENAMED.get(name, name): value for name, value in top.get("config", top).items()}
    config["model"] = (top.get("_target_") or top.get("target") or "GPTModel").rpartition(".")[2]
    config["normalization"] = config.get("normalization", "layernorm").lower()
    config.setdefault("position_embedding_type", "learned_absolute")
    activation = nemo_job.target(config.get("activation_func")) or config.get("activation", "gelu")
    if config.get("gated_linear_unit"):
        activation = {"gelu": "geglu", "silu": "swiglu"}.get(activation, f"gated {activation}")
    config["activation"] = activation.removeprefix("fast-").replace("-", "_")
    allowed = ALLOWED | {"kv_channels": (None, config["hidden_size"] // config["num_attention_heads"])}
    require_values(where, config, allowed, "Plait has no such model")

    defaults = vars(ModelSettings(add_bias_linear=True, hidden_dropout=0.1, attention_dropout=0.1))
    settings = {name: config.get(name, default) for name, default in defaults.items()}
    settings["normalization"] = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}[config["normalization"]]
    settings["activation"] = ACTIVATIONS[config["activation"]]
    fused = config.get("bias_activation_fusion", nemo_1)  # the fused kernel approximates by tanh
    if fused and settings["activation"] in ("gelu", "geglu") and not settings["remove_activation_post_first_layer"]:
        settings["activation"] += "_tanh"
    if nemo_1:  # it has a switch for Llama 3's scaling
        scaled = config.get("scale_positional_embedding")
        settings["rope_scaling_factor"] = config.get("rope_scaling_factor", 8) if scaled else None
    return settings


def _tokenizer(files: Files, about: dict[str, Any]) -> str | None:
    if nemo_job.target(about) == "ByteLevelTokenizer" or about.get("library") == "byte-level":
        return BYTES
    artifacts = {"vocab.json": about.get("vocab_file"), "merges.txt": about.get("merge_file")}
    found = {name: files[key] for name, x in artifacts.items() if (key := str(x).removeprefix("nemo:")) in files}
    return read_tokenizer(files, "context/nemo_tokenizer/") or read_tokenizer(found, "")


def _adam(checkpoint: TorchDist) -> Adam:
    rows = {rule.theirs: row for row, rule in enumerate(TABLE)}

    def place(name: str) -> tuple[float, int]:
        """The embeddings, the layers in turn, the head."""
        row = rows.get(re.sub(r"\.\d+\.", ".{}.", re.sub(PREFIX, "", name)), len(rows))
        if number := re.search(r"\.(\d+)\.", name):
            return int(number[1]), row
        return -1 if "embedding." in name else math.inf, row

    found = checkpoint.adam(sorted((x for x in checkpoint.weights if not x.endswith(".decay")), key=place))
    return Adam(rename(found.masters), rename(found.mean), rename(found.square), found.updates)

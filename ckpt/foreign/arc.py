"""Arc's two layouts of Evo2: Vortex, for inference, and Savanna, in which it was trained.

Neither says what its rotary settings are, so the user names the model. A Vortex file that we write says so itself.
Vortex stores each filter multiplied out, so a round trip keeps the function but not the factors.
"""

import json
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckpt.foreign.files import Stored, Tensors, write_safetensors
from ckpt.foreign.pickles import write_torch
from ckpt.foreign.source import DNA, Source, require_values
from ckpt.foreign.table import HALVES, MIDDLE_AXIS, Rule, layer, tied, translate, without
from data.tokenizer import BYTES
from errors import require
from model.hyena import MEDIUM_TAPS
from model.settings import ModelSettings

SETTINGS = "plait_settings"  # a key of the metadata in a safetensors file, or a record in a .pt
ALWAYS = dict(normalization="RMSNorm", position_embedding_type="rope", share_embeddings_and_output_weights=True)
ALWAYS |= dict(activation="geglu", remove_activation_post_first_layer=True, add_attn_proj_bias=True)
TRAINED_IN_FP8 = {(25, 1920), (50, 8192)}  # the layers and width of the 1b and the 40b


def _from_poles(poles: Tensor, residues: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """A pole is -exp(p + gamma), and only that sum matters. p takes what fp32 cannot hold, so an export is exact."""
    require(poles.is_meta or (poles < 0).all(), "a pole is not negative, so its filter never decays")
    total = (-poles.squeeze(2).double()).log()
    return (total - total.float()).float(), total.float(), residues, skip


def _to_poles(p: Tensor, gamma: Tensor, residues: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    poles = -(p.double() + gamma.double()).exp()
    poles, residues = (x.float().repeat_interleave(len(skip) // len(p), 0) for x in (poles, residues))  # per channel
    return poles[..., None], residues, skip


def _from_product(h: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    return h.squeeze(1), torch.ones_like(h.squeeze(1)), skip


def _to_product(taps: Tensor, decay: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    return (taps * decay)[:, None], skip


B = "blocks.{}."
MODES = "mixer.p mixer.gamma mixer.residues mixer.skip"
VORTEX = [
    Rule("embedding.weight", "embedding_layer.weight unembed.weight", tied, lambda x: (x, x)),
    Rule("embedding.weight", "embedding_layer.weight"),
    Rule("head.norm.weight", "norm.scale"),
    layer(B, "mixer_norm.weight mlp_norm.weight", "pre_norm.scale post_norm.scale"),
    layer(B, "mlp.fc1.weight", "mlp.l1.weight mlp.l2.weight", *HALVES),
    layer(B, "mlp.fc2.weight", "mlp.l3.weight"),
    layer(
        B,
        "mixer.qkv.weight mixer.out.weight mixer.out.bias",
        "inner_mha_cls.Wqkv.weight inner_mha_cls.out_proj.weight inner_mha_cls.out_proj.bias",
    ),
    layer(B, "mixer.project.weight", "projections.weight"),
    layer(B, "mixer.out.weight mixer.out.bias", "out_filter_dense.weight out_filter_dense.bias"),
    layer(B, "mixer.featurizer", "filter.short_filter_weight", *MIDDLE_AXIS),
    layer(B, MODES, "filter.log_poles filter.residues filter.D", _from_poles, _to_poles),
    layer(B, "mixer.taps mixer.decay mixer.skip", "filter.h filter.D", _from_product, _to_product),
    layer(B, "mixer.taps", "filter.h", *MIDDLE_AXIS),
]
S = "sequential.{}."
SAVANNA = [
    Rule("embedding.weight", "word_embeddings.weight"),
    Rule("head.norm.weight", "norm.weight"),
    layer(S, "mixer_norm.weight mlp_norm.weight", "input_layernorm.weight pre_mlp_layernorm.weight"),
    layer(S, "mlp.fc1.weight", "mlp.w1.weight mlp.w2.weight", *HALVES),
    layer(S, "mlp.fc2.weight", "mlp.w3.weight"),
    layer(
        S,
        "mixer.project.weight mixer.featurizer",
        "mixer.dense_projection.weight mixer.hyena_proj_conv.short_conv_weight",
    ),
    layer(S, "mixer.qkv.weight", "mixer.dense_projection.weight"),
    layer(S, "mixer.out.weight mixer.out.bias", "mixer.dense.weight mixer.dense.bias"),
    layer(S, "mixer.skip", "mixer.mixer.conv_bias"),
    layer(S, "mixer.taps", "mixer.mixer.short_conv.short_conv_weight", *MIDDLE_AXIS),
    layer(S, "mixer.taps", "mixer.mixer.filter.h", lambda x: x[:, :MEDIUM_TAPS]),  # stored longer than it is used
    layer(S, "mixer.decay", "mixer.mixer.filter.decay", lambda x: x[:, :MEDIUM_TAPS]),
    layer(S, "mixer.p mixer.gamma mixer.residues", " ".join(f"mixer.mixer.filter.{x}" for x in ("p", "gamma", "R"))),
]


def read_vortex(tensors: Tensors, stated: str | None) -> Source:
    settings = json.loads(stated or "{}")
    dna = settings.pop(DNA, None)
    return replace(_read(tensors, VORTEX, settings), dna=dna)


def read_savanna(tensors: Tensors) -> Source:
    """Its modules are numbered in one run: the embedding is 0, the layers start at 2, and the norm comes last."""

    def renumbered(name: str) -> str:
        name = re.sub(r"^sequential\.\d+\.(?=(word_embeddings|norm)\.weight$)", "", name)
        return re.sub(r"^sequential\.(\d+)", lambda match: f"sequential.{int(match[1]) - 2}", name)

    return _read({renumbered(name): x for name, x in tensors.items()}, SAVANNA, {})


def _read(tensors: Tensors, table: list[Rule], stated: dict[str, Any]) -> Source:
    weights, unknown = translate(without(r"_extra|inv_freq$", tensors), table)
    widths = [x.shape[0] for name, x in weights.items() if name.endswith("fc2.weight")]  # one per layer
    settings = ALWAYS | {"fp8_hyena_projection": (len(widths), *widths[:1]) in TRAINED_IN_FP8} | stated
    rates = {name: x for name, x in tensors.items() if name.endswith("inv_freq")}
    return Source(weights | unknown, settings, BYTES, rates)


def write(path: Path, weights: Tensors, s: ModelSettings, tokenizer: str | None, dna: bool | None) -> None:
    """`s` is resolved."""
    allowed = {name: (value,) for name, value in ALWAYS.items()}
    allowed |= dict.fromkeys(("use_short_conv_bias", "add_bias_linear", "add_bias_output"), (False,))
    allowed |= {"rope_scaling_factor": (None,), "num_query_groups": (s.num_attention_heads,)}
    require(s.has_hyena, "Vortex runs Evo2, and this model has no Hyena layer; try --to hf")
    require(tokenizer in (None, BYTES), "Vortex reads bytes, and this model has another tokenizer")
    require_values("the model", vars(s), allowed, "Vortex has no place for that, and so none for the _nv models")
    tensors, unknown = translate(weights, VORTEX, to_ours=False)
    require(not unknown, f"Vortex has no place for {', '.join(list(unknown)[:5])}")

    rates = unscaled_frequencies(s)
    for number in (number for number, kind in enumerate(s.pattern) if kind == "*"):
        tensors[f"blocks.{number}.inner_mha_cls.rotary_emb.inv_freq"] = Stored((len(rates),), rates.dtype, rates.clone)
    stated = {field.name: getattr(s, field.name) for field in fields(ModelSettings)} | {"num_groups_hyena": None}
    writer = write_safetensors if path.suffix == ".safetensors" else write_torch
    writer(path, tensors, {SETTINGS: json.dumps(stated | {DNA: dna})})


def unscaled_frequencies(s: ModelSettings) -> Tensor:
    return 1 / s.rotary_base ** (torch.arange(0, s.head_size, 2) / s.head_size)

"""Hugging Face folders of GPT-2 and Llama: config.json, the weights in one file or several, and tokenizer.json."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckpt.foreign.files import Files, Tensors, read_safetensors, write_safetensors
from ckpt.foreign.pickles import read_state_dict
from ckpt.foreign.source import DNA, Source, require_values
from ckpt.foreign.table import HALVES, Rule, layer, tied, translate, without
from data.tokenizer import BpeTokenizer, gpt2_definition
from errors import UserError, require
from model.settings import ModelSettings

# For each family: what it always is, in our settings; and our name for each key of config.json, with its default.
ALWAYS: dict[str, dict[str, Any]] = {
    "gpt2": dict(normalization="LayerNorm", position_embedding_type="learned_absolute", add_bias_linear=True),
    "llama": dict(normalization="RMSNorm", position_embedding_type="rope", activation="swiglu"),
}
KEYS: dict[str, dict[str, tuple[str, Any]]] = {
    "gpt2": {
        "n_layer": ("num_layers", 12),
        "n_embd": ("hidden_size", 768),
        "n_inner": ("ffn_hidden_size", None),
        "n_head": ("num_attention_heads", 12),
        "n_positions": ("max_position_embeddings", 1024),
        "vocab_size": ("vocab_size", 50257),
        "layer_norm_epsilon": ("layernorm_epsilon", 1e-5),
        "resid_pdrop": ("hidden_dropout", 0.1),
        "attn_pdrop": ("attention_dropout", 0.1),
        "tie_word_embeddings": ("share_embeddings_and_output_weights", True),
    },
    "llama": {
        "num_hidden_layers": ("num_layers", 32),
        "hidden_size": ("hidden_size", 4096),
        "intermediate_size": ("ffn_hidden_size", 11008),
        "num_attention_heads": ("num_attention_heads", 32),
        "num_key_value_heads": ("num_query_groups", None),
        "max_position_embeddings": ("max_position_embeddings", 2048),
        "vocab_size": ("vocab_size", 32000),
        "rms_norm_eps": ("layernorm_epsilon", 1e-6),
        "attention_bias": ("add_bias_linear", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "rope_theta": ("rotary_base", 10000.0),
        "tie_word_embeddings": ("share_embeddings_and_output_weights", False),
    },
}
ROPE: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "seq_len_interpolation_factor"},
    "llama3": {
        "factor": "rope_scaling_factor",
        "original_max_position_embeddings": "rope_original_length",
        "low_freq_factor": "rope_low_freq_factor",
        "high_freq_factor": "rope_high_freq_factor",
    },
}
GELUS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_new": "gelu_tanh", "gelu": "gelu"}
LONGEST_DEFAULT = 8192  # of seq_length: a model's longest context is seldom the one to fine-tune at
NOT_WEIGHTS = r"\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$"  # causal masks, and what config.json implies


def table(family: str, s: ModelSettings) -> list[Rule]:
    """They keep q, k and v apart; we keep each key/value head beside its queries. GPT-2's matrices are transposed."""

    def fuse(*qkv: Tensor) -> Tensor:
        return torch.cat([x.unflatten(0, (s.kv_heads, -1)) for x in qkv], 1).flatten(0, 1)

    def split(x: Tensor) -> list[Tensor]:
        sizes = [s.hidden_size // s.kv_heads, s.head_size, s.head_size]
        return [part.flatten(0, 1) for part in x.unflatten(0, (s.kv_heads, -1)).split(sizes, 1)]

    rules = [Rule("head.weight", "lm_head.weight")]
    for x in ("weight", "bias"):
        if family == "gpt2":
            embedding, at, flip = "transformer.wte.weight", "transformer.h.{}.", (torch.t, torch.t)
            qkv = (lambda x: fuse(*x.t().chunk(3)), lambda x: torch.cat(split(x)).t())
            rules += [
                Rule("embedding.positions", "transformer.wpe.weight"),
                layer(at, f"mixer_norm.{x} mlp_norm.{x}", f"ln_1.{x} ln_2.{x}"),
                layer(at, f"mixer.qkv.{x}", f"attn.c_attn.{x}", *qkv),
                layer(at, f"mixer.out.{x}", f"attn.c_proj.{x}", *flip),
                layer(at, f"mlp.fc1.{x}", f"mlp.c_fc.{x}", *flip),
                layer(at, f"mlp.fc2.{x}", f"mlp.c_proj.{x}", *flip),
                Rule(f"head.norm.{x}", f"transformer.ln_f.{x}"),
            ]
        else:
            embedding, at = "model.embed_tokens.weight", "model.layers.{}."
            rules += [
                layer(at, f"mixer_norm.{x} mlp_norm.{x}", f"input_layernorm.{x} post_attention_layernorm.{x}"),
                layer(at, f"mixer.qkv.{x}", " ".join(f"self_attn.{y}_proj.{x}" for y in "qkv"), fuse, split),
                layer(at, f"mixer.out.{x}", f"self_attn.o_proj.{x}"),
                layer(at, f"mlp.fc1.{x}", f"mlp.gate_proj.{x} mlp.up_proj.{x}", *HALVES),
                layer(at, f"mlp.fc2.{x}", f"mlp.down_proj.{x}"),
                Rule(f"head.norm.{x}", f"model.norm.{x}"),
            ]
    if s.share_embeddings_and_output_weights:  # they may store a copy; we never do
        rules.insert(0, Rule("embedding.weight", f"{embedding} lm_head.weight", tied, lambda x: (x, x)))
    return [*rules, Rule("embedding.weight", embedding)]


def read(files: Files) -> Source:
    where, config = files["config.json"].name, files["config.json"].json()
    family, way_out = config.get("model_type"), "Plait has no such model"
    require(family in KEYS, f"{where} has model_type = {family}; only gpt2 and llama can be read")
    settings = {name: config.get(key, default) for key, (name, default) in KEYS[family].items()} | ALWAYS[family]
    settings["seq_length"] = min(settings["max_position_embeddings"], LONGEST_DEFAULT)
    allowed: dict[str, tuple[Any, ...]] = {"quantization_config": (None,)}
    if family == "gpt2":
        allowed |= {"activation_function": tuple(GELUS), "embd_pdrop": (settings["hidden_dropout"],)}
        allowed |= {"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,)}
        settings["activation"] = GELUS.get(config.get("activation_function", "gelu_new"))
    else:
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        config = config | {"rope_type": rope.get("type", "default")} | rope
        allowed |= {"hidden_act": ("silu",), "rope_type": tuple(ROPE), "partial_rotary_factor": (1.0, None)}
        allowed |= {"head_dim": (settings["hidden_size"] // settings["num_attention_heads"], None)}
        allowed |= {"mlp_bias": (settings["add_bias_linear"],)}
        settings |= {name: rope[key] for key, name in ROPE.get(config["rope_type"], {}).items()}
        settings["rotary_base"] = rope.get("rope_theta", settings["rotary_base"])
    require_values(where, config, allowed, way_out)

    stem = "transformer." if family == "gpt2" else "model."  # a model saved without its head has none
    tensors = {x if x.startswith((stem, "lm_head.")) else stem + x: y for x, y in _weights(files, where).items()}
    s = ModelSettings(**settings)
    weights, unknown = translate(without(NOT_WEIGHTS, tensors), table(family, s))
    tokenizer = read_tokenizer(files, "", config.get("eos_token_id"))
    return Source(weights | unknown, vars(s), tokenizer, dna=config.get(DNA))


def _weights(files: Files, where: str) -> Tensors:
    for name, reader in (("model.safetensors", read_safetensors), ("pytorch_model.bin", read_state_dict)):
        if name in files:
            return reader(files[name])[0]
        if index := files.get(f"{name}.index.json"):
            shards = sorted(set(index.json()["weight_map"].values()))
            for shard in shards:
                require(shard in files, f"{index.name} names {shard}, which is not in its folder; download it")
            return {name: x for shard in shards for name, x in reader(files[shard])[0].items()}
    raise UserError(f"{where} has no model.safetensors or pytorch_model.bin beside it; download the weights too")


def read_tokenizer(files: Files, folder: str, eos: int | list[int] | None = None) -> str | None:
    if f"{folder}tokenizer.json" in files:
        definition = files[f"{folder}tokenizer.json"].json()
    elif f"{folder}vocab.json" in files and f"{folder}merges.txt" in files:
        definition = gpt2_definition(*(files[folder + name].read().decode() for name in ("vocab.json", "merges.txt")))
    else:
        return None
    vocabulary = definition["model"].get("vocab")  # a unigram model's is a list
    names = {number: token for token, number in vocabulary.items()} if isinstance(vocabulary, dict) else {}
    names |= {token["id"]: token["content"] for token in definition.get("added_tokens", ())}
    return BpeTokenizer(definition, names.get(eos[0] if isinstance(eos, list) else eos)).to_json()


def write(folder: Path, weights: Tensors, s: ModelSettings, tokenizer: str | None, dna: bool | None) -> None:
    """`s` is resolved."""
    family = "llama" if s.gated else "gpt2"
    allowed: dict[str, tuple[Any, ...]] = {name: (value,) for name, value in ALWAYS[family].items()}
    allowed |= {"remove_activation_post_first_layer": (False,), "add_attn_proj_bias": (False, s.add_bias_linear)}
    allowed |= {"num_query_groups": (s.num_attention_heads,)} if family == "gpt2" else {}
    require(not s.has_hyena, f"Hugging Face has no model with the layers {s.pattern}; try --to vortex")
    require_values("the model", vars(s), allowed, f"Hugging Face's {family} has no place for that")

    config = {key: getattr(s, name) for key, (name, _) in KEYS[family].items()} | {"model_type": family}
    if family == "gpt2":
        config |= {"architectures": ["GPT2LMHeadModel"], "embd_pdrop": s.hidden_dropout}
        config["activation_function"] = {ours: theirs for theirs, ours in GELUS.items()}[s.mlp_activation]
    else:
        config |= {"architectures": ["LlamaForCausalLM"], "hidden_act": "silu", "mlp_bias": s.add_bias_linear}
        config["max_position_embeddings"] = max(s.max_position_embeddings or 0, s.seq_length)
        for kind, keys in ROPE.items():
            if keys and getattr(s, keys["factor"]):
                require("rope_scaling" not in config, "Llama cannot have both rotary scalings that the model has")
                config["rope_scaling"] = {"rope_type": kind} | {key: getattr(s, name) for key, name in keys.items()}
    tensors, unknown = translate(weights, table(family, s), to_ours=False)
    require(not unknown, f"Hugging Face's {family} has no place for {', '.join(list(unknown)[:5])}")
    if s.share_embeddings_and_output_weights:
        del tensors["lm_head.weight"]

    texts = {"config.json": config}
    config |= {"torch_dtype": str(weights["embedding.weight"].dtype).removeprefix("torch.")}
    config |= {"bos_token_id": None, "eos_token_id": None} | ({DNA: True} if dna else {})
    if (saved := json.loads(tokenizer or "{}")).get("kind") == "bpe":
        config["eos_token_id"] = BpeTokenizer(saved["definition"], saved["eod_token"]).eod
        about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": saved["eod_token"]}
        texts |= {"tokenizer.json": saved["definition"], "tokenizer_config.json": about}
    folder.mkdir()
    write_safetensors(folder / "model.safetensors", tensors, {})
    for name, content in texts.items():
        (folder / name).write_text(json.dumps(content, indent=2))

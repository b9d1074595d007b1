"""The settings that define the network. The defaults are a tiny Llama."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(kw_only=True)
class ModelSettings:
    num_layers: Annotated[int | None, "unset: the pattern's length, or else 4"] = None
    hybrid_override_pattern: Annotated[
        str | None, "a mixer per layer: * attention; S, D, H short, medium and long Hyena (unset: all attention)"
    ] = None
    hidden_size: Annotated[int, "width of the residual stream"] = 96
    ffn_hidden_size: Annotated[int | None, "width of the MLP (unset: 4 times the hidden size)"] = None
    num_attention_heads: Annotated[int, "query heads"] = 4
    num_query_groups: Annotated[int | None, "key and value heads (unset: one per query head)"] = None
    seq_length: Annotated[int, "tokens per sample"] = 64
    vocab_size: Annotated[int | None, "rows in the softmax (unset: the tokenizer's)"] = None

    normalization: Annotated[Literal["LayerNorm", "RMSNorm"], "the norm before each branch"] = "RMSNorm"
    layernorm_epsilon: Annotated[float, "added under the norm's root"] = 1e-5
    activation: Annotated[
        Literal["gelu", "gelu_tanh", "swiglu", "geglu", "geglu_tanh"] | None,
        "unset: swiglu; with Hyena layers geglu_tanh, or geglu where only the first layer has it",
    ] = None
    remove_activation_post_first_layer: Annotated[bool, "past layer 0 the MLP's gate is linear"] = False
    add_bias_linear: Annotated[bool, "a bias on every linear of the attention layers and MLPs"] = False
    add_attn_proj_bias: Annotated[bool, "a bias on attention's output"] = False
    add_bias_output: Annotated[bool, "a bias on the logits"] = False
    share_embeddings_and_output_weights: Annotated[bool, "the embedding also makes the logits"] = True
    init_method_std: Annotated[float | None, "GPT-2's initialisation with this deviation (unset: Evo2's)"] = None
    hidden_dropout: Annotated[float, "dropout on the embedding and on each branch"] = 0.0
    attention_dropout: Annotated[float, "dropout on the attention probabilities"] = 0.0

    position_embedding_type: Annotated[Literal["learned_absolute", "rope"], "how positions are told"] = "rope"
    max_position_embeddings: Annotated[int | None, "learned positions (unset: the sequence length)"] = None
    rotary_base: Annotated[float, "longest rotary wavelength, over 2 pi"] = 10000.0
    seq_len_interpolation_factor: Annotated[float | None, "linear rotary scaling: new length / old length"] = None
    rope_scaling_factor: Annotated[float | None, "Llama 3's rotary scaling: slow waves are stretched so much"] = None
    rope_original_length: Annotated[int, "Llama 3's scaling: the length before stretching"] = 8192
    rope_low_freq_factor: Annotated[float, "Llama 3's scaling: waves with fewer turns in it are stretched"] = 1.0
    rope_high_freq_factor: Annotated[float, "Llama 3's scaling: waves with more turns in it are kept"] = 4.0

    num_groups_hyena: Annotated[int | None, "filters in an H layer (unset: one per channel)"] = None
    num_groups_hyena_medium: Annotated[int | None, "filters in a D layer (unset: one per channel)"] = None
    num_groups_hyena_short: Annotated[int | None, "filters in an S layer (unset: one per channel)"] = None
    use_short_conv_bias: Annotated[bool, "S layers have a skip term, as D and H do"] = False
    fp8_hyena_projection: Annotated[bool, "round the Hyena input projection to FP8, as Arc's 1b and 40b need"] = False

    # What the settings above come to, with the unset ones filled in.

    @property
    def pattern(self) -> str:
        return self.hybrid_override_pattern or "*" * (self.num_layers or 4)

    @property
    def has_hyena(self) -> bool:
        return set(self.pattern) != {"*"}

    @property
    def mlp_width(self) -> int:
        return self.ffn_hidden_size or 4 * self.hidden_size

    @property
    def mlp_activation(self) -> str:
        evo2 = "geglu" if self.remove_activation_post_first_layer else "geglu_tanh"
        return self.activation or (evo2 if self.has_hyena else "swiglu")

    @property
    def gated(self) -> bool:
        return "glu" in self.mlp_activation

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def vocabulary(self) -> int:
        return self.vocab_size or 512

    @property
    def longest_input(self) -> float:
        learned = self.position_embedding_type == "learned_absolute"
        return (self.max_position_embeddings or self.seq_length) if learned else math.inf

    def filters(self, kind: str) -> int:
        groups = {"S": self.num_groups_hyena_short, "D": self.num_groups_hyena_medium, "H": self.num_groups_hyena}
        return groups[kind] or self.hidden_size

    @property
    def input_std(self) -> float:
        """Initial deviation of the embeddings, and of the matrices that read the residual stream."""
        return self.init_method_std or (2 / (5 * self.hidden_size)) ** 0.5

    @property
    def output_std(self) -> float:
        """Initial deviation of the matrices that write to it, smaller in a deeper model."""
        layers = len(self.pattern)
        if self.init_method_std:
            return self.init_method_std / (2 * layers) ** 0.5
        return 2 / (layers * self.hidden_size**0.5)

"""Model FLOPs: what a training step must compute, counted from the real shapes. Needs no model and no torch.

A multiply-add counts 2 and the backward pass twice the forward pass, so a weight that a token meets in a matmul
costs 6. Causal attention is halved. Recompute, norms, activations and the Hyena filters are not counted.
Results are FLOPs per token unless they say otherwise, and they add up: a multimodal model is the sum of its parts.
"""

from collections.abc import Sequence

# Dense bf16 and fp16 peaks in FLOP/s, from NVIDIA's data sheets, by the name that the driver reports.
PEAKS = {
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200": 989e12,
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
}

# Terms


def linear(inputs: int, outputs: int, frozen: bool = False) -> int:
    """Three equal matmuls: the output, the input's gradient and, unless it is frozen, the weight's."""
    return (4 if frozen else 6) * inputs * outputs


def forward_only(flops: int) -> int:
    """Of a frozen part with nothing trained before it, so that no gradient passes through."""
    return flops // 3


def scores(width: int, length: int, causal: bool = True) -> int:
    """Queries times keys, or probabilities times values; `width` is that of all query heads together."""
    return linear(width, length) // (2 if causal else 1)


def attention(hidden: int, heads: int, kv_heads: int, length: int, causal: bool = True, head_size: int = 0) -> int:
    size = head_size or hidden // heads
    projections = linear(hidden, (heads + 2 * kv_heads) * size) + linear(heads * size, hidden)
    return projections + 2 * scores(heads * size, length, causal)


def latent_attention(
    hidden: int, heads: int, length: int, *, q_rank: int | None, kv_rank: int, qk_size: int, rope_size: int, v_size: int
) -> int:
    """DeepSeek's: keys and values, and queries if they have a rank, pass through a narrow layer."""
    width = heads * (qk_size + rope_size)
    queries = linear(hidden, q_rank) + linear(q_rank, width) if q_rank else linear(hidden, width)
    keys_and_values = linear(hidden, kv_rank + rope_size) + linear(kv_rank, heads * (qk_size + v_size))
    return queries + keys_and_values + scores(width + heads * v_size, length) + linear(heads * v_size, hidden)


def hyena(hidden: int) -> int:
    return linear(hidden, 3 * hidden) + linear(hidden, hidden)


def mamba(hidden: int, inner: int, head_size: int, state: int, groups: int) -> int:
    """Mamba 2. The scan is an estimate: one multiply-add per number of state."""
    projections = linear(hidden, 2 * inner + 2 * groups * state + inner // head_size) + linear(inner, hidden)
    return projections + linear(inner, state)


def mlp(hidden: int, width: int, gated: bool) -> int:
    return (3 if gated else 2) * linear(hidden, width)


def experts(hidden: int, width: int, top_k: int, count: int, shared_width: int = 0) -> int:
    """The gated experts that a token visits, and the router that picks them from `count`."""
    return mlp(hidden, top_k * width + shared_width, gated=True) + linear(hidden, count)


# Whole models


def layers(
    pattern: str, hidden: int, width: int, gated: bool, heads: int, kv_heads: int, length: int, causal: bool = True
) -> list[int]:
    """Each layer of a decoder; `*` is attention and any other letter Hyena. The logits add linear(hidden, V)."""
    mixers = (attention(hidden, heads, kv_heads, length, causal) if kind == "*" else hyena(hidden) for kind in pattern)
    return [mixer + mlp(hidden, width, gated) for mixer in mixers]


def language_model(hidden: int, vocabulary: int, blocks: Sequence[int], extra_tokens: int = 0) -> int:
    """The blocks and the logits. Each extra token predicted, as in DeepSeek-V3, repeats the last block and those."""
    logits = linear(hidden, vocabulary)
    return sum(blocks) + logits + extra_tokens * (linear(2 * hidden, hidden) + blocks[-1] + logits)


def clip(depth: int, hidden: int, image_size: int, patch_size: int, channels: int = 3, tokens: int = 0) -> int:
    """Per image, of a vision transformer. Its tokens, if not given, are the patches and a class token."""
    patches = (image_size // patch_size) ** 2
    tokens = tokens or patches + 1
    return patches * linear(channels * patch_size**2, hidden) + depth * tokens * _encoder_layer(hidden, tokens)


def projector(inputs: int, outputs: int, width: int | None = None) -> int:
    """NeVA's, from an image token to a text token: an MLP of this width, or one matrix."""
    return linear(inputs, width) + linear(width, outputs) if width else linear(inputs, outputs)


def flux(
    joint: int,
    single: int,
    hidden: int,
    image_tokens: int,
    text_tokens: int,
    *,
    channels: int = 64,
    text_width: int = 4096,
    conditions: Sequence[int] = (256, 256, 768),  # the widths of the time step, the guidance and the pooled text
) -> int:
    """Per image. In either kind of layer a token meets one encoder layer's worth of weights."""
    tokens = image_tokens + text_tokens
    body = (joint + single) * tokens * _encoder_layer(hidden, tokens)
    ends = 2 * image_tokens * linear(channels, hidden) + text_tokens * linear(text_width, hidden)
    modulation = linear(hidden, (12 * joint + 3 * single + 2) * hidden)  # once per image, as are the conditions
    return body + ends + modulation + sum(projector(width, hidden, hidden) for width in conditions)


def _encoder_layer(hidden: int, tokens: int) -> int:
    return attention(hidden, 1, 1, tokens, causal=False) + mlp(hidden, 4 * hidden, gated=False)


def steady_seconds(step_seconds: Sequence[float]) -> float:
    """The mean over a run's second half, which leaves out compilation and warm-up."""
    half = step_seconds[len(step_seconds) // 2 :]
    return sum(half) / len(half)

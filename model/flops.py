"""Model FLOPs: what a training step must compute, counted from the real shapes. Needs no model and no torch.

A multiply-add counts 2 and the backward pass twice the forward pass, so a weight that a token meets in a matmul
costs 6. Causal attention is halved. Recompute, norms, activations and the Hyena filters are not counted.
All functions return FLOPs per token.
"""

# Dense bf16 and fp16 peaks in FLOP/s, from NVIDIA's data sheets, by the name that the driver reports.
PEAKS = {
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200": 989e12,
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
}


def linear(inputs: int, outputs: int) -> int:
    return 6 * inputs * outputs


def attention(hidden: int, heads: int, kv_heads: int, length: int, causal: bool = True) -> int:
    projections = linear(hidden, hidden + 2 * kv_heads * (hidden // heads)) + linear(hidden, hidden)
    return projections + 2 * linear(hidden, length) // (2 if causal else 1)  # scores, then values


def hyena(hidden: int) -> int:
    return linear(hidden, 3 * hidden) + linear(hidden, hidden)


def mlp(hidden: int, width: int, gated: bool) -> int:
    return (3 if gated else 2) * linear(hidden, width)


def layers(
    pattern: str, hidden: int, width: int, gated: bool, heads: int, kv_heads: int, length: int, causal: bool = True
) -> list[int]:
    """Each layer of a decoder; `*` is attention and any other letter Hyena. The logits add linear(hidden, V)."""
    mixers = (attention(hidden, heads, kv_heads, length, causal) if kind == "*" else hyena(hidden) for kind in pattern)
    return [mixer + mlp(hidden, width, gated) for mixer in mixers]

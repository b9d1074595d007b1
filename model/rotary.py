"""Rotary positions: channel i of a head and channel i + e/2 turn together, by an angle that grows with position."""

import math

import torch
from torch import Tensor

from model.settings import ModelSettings


def frequencies(settings: ModelSettings) -> Tensor:
    """Radians per position, [e/2]."""
    s = settings
    rates = s.rotary_base ** -(torch.arange(0, s.head_size, 2, dtype=torch.float64) / s.head_size)
    if s.rope_scaling_factor:  # Llama 3: stretch the slow waves, keep the fast ones, and blend in between
        turns = s.rope_original_length * rates / (2 * math.pi)
        kept = ((turns - s.rope_low_freq_factor) / (s.rope_high_freq_factor - s.rope_low_freq_factor)).clamp(0, 1)
        rates = rates * (kept + (1 - kept) / s.rope_scaling_factor)
    return rates / (s.seq_len_interpolation_factor or 1)


class Rotary:
    """The cosines and sines that all attention layers share. Angles are float64: fp32 is off by 0.03 at a million."""

    def __init__(self, settings: ModelSettings) -> None:
        self.rates = frequencies(settings)
        self.span, self.table = (0, 0), torch.empty(0)

    def __call__(self, start: int, length: int, like: Tensor) -> Tensor:  # [2, L, 1, e/2]
        if self.span != (start, length):
            angles = torch.arange(start, start + length)[:, None, None] * self.rates
            table = torch.stack([angles.cos(), angles.sin()])
            self.span, self.table = (start, length), table.to(like.device, torch.promote_types(like.dtype, torch.float))
        return self.table


def split_heads(qkv: Tensor, table: Tensor | None) -> tuple[Tensor, ...]:
    """[B, L, groups, A/groups + 2, e] -> q, [B, L, A, e], and k and v, [B, L, groups, e]. A table turns q and k."""
    q, k, v = (x.flatten(2, 3) for x in qkv.split([qkv.size(3) - 2, 1, 1], 3))
    if table is None:
        return q, k, v
    return rotate(q, table), rotate(k, table), v.contiguous()  # a view would keep all of qkv alive


def rotate(x: Tensor, table: Tensor) -> Tensor:  # x: [B, L, heads, e]
    (a, b), (cos, sin) = x.chunk(2, -1), table.unbind()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

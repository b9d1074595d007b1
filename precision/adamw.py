"""AdamW on fp32 master weights, and its learning-rate schedule.

An update is often smaller than one bf16 step of the weight, so it is applied to an fp32 copy, which is then
rounded for the next forward pass. The optimizer sees only flat shards, and so is the same for every layout.

Cost, as a kernel: one pass that reads 16 bytes and writes 14 per parameter.
"""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from parallel.bucket import Bucket
from precision.settings import OptimizerSettings


def learning_rate(step: int, max_steps: int, settings: OptimizerSettings) -> float:
    """The rate of the update that follows `step` earlier ones: NeMo's warm-up and cosine."""
    peak, floor, warmup, constant = settings.lr, settings.lowest_lr, settings.warmup_steps, settings.constant_steps
    if warmup and step <= warmup:
        return peak * step / warmup if constant else peak * (step + 1) / (warmup + 1)
    if step >= max_steps - constant:
        return floor
    return floor + (peak - floor) * (1 + math.cos(math.pi * (step - warmup) / (max_steps - constant - warmup))) / 2


class Rule(NamedTuple):
    """The numbers of one update."""

    factor: float  # unscales and clips the gradient
    mean_rate: float  # 1 - beta1
    square_rate: float  # 1 - beta2
    step_size: float  # the learning rate, corrected for the mean's start at zero
    unbias: float  # corrects the root of the square for the same
    eps: float
    shrink: float  # weight decay


class AdamW:
    def __init__(self, buckets: Sequence[Bucket], settings: OptimizerSettings, triton: bool = False) -> None:
        self.buckets, self.settings, self.updates = buckets, settings, 0
        self.mean = {bucket: torch.zeros_like(bucket.master) for bucket in buckets}
        self.square = {bucket: torch.zeros_like(bucket.master) for bucket in buckets}
        self.update = import_module("precision.adamw_kernel").update if triton else update

    def step(self, lr: float, grad_norm: float, loss_scale: float = 1.0) -> None:
        """Unscale, clip, update and round. `grad_norm` is the unscaled gradient's."""
        s, self.updates = self.settings, self.updates + 1
        clip = min(1.0, s.clip_grad / (grad_norm + 1e-6)) if s.clip_grad else 1.0
        step_size, unbias = lr / (1 - s.adam_beta1**self.updates), (1 - s.adam_beta2**self.updates) ** -0.5
        for bucket in self.buckets:
            shrink = lr * s.wd if bucket.spec.decay else 0.0
            rule = Rule(clip / loss_scale, 1 - s.adam_beta1, 1 - s.adam_beta2, step_size, unbias, s.adam_eps, shrink)
            state = bucket.master, self.mean[bucket], self.square[bucket]
            if bucket.master.device == bucket.weight_shard.device:
                self.update(*state, bucket.weight_shard, bucket.grad_shard, rule)
            else:  # offloaded to the host
                update(*state, bucket.weight_shard, bucket.grad_shard.cpu(), rule)
            bucket.mark_stale()


def update(master: Tensor, mean: Tensor, square: Tensor, rounded: Tensor, grad: Tensor, rule: Rule) -> None:
    grad = grad * rule.factor
    mean.lerp_(grad, rule.mean_rate)
    square.lerp_(grad.square_(), rule.square_rate)
    master.add_(master, alpha=-rule.shrink)
    master.addcdiv_(mean, square.sqrt().mul_(rule.unbias).add_(rule.eps), value=-rule.step_size)
    rounded.copy_(master.to(rounded.dtype))

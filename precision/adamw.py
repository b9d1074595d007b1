"""AdamW on fp32 master weights, and its learning-rate schedule.

An update is often smaller than one bf16 step of the weight, so it is applied to an fp32 copy, which is then
rounded for the next forward pass. The optimizer sees only flat shards, and so is the same for every layout.

Cost: one pass that reads 16 bytes and writes 14 per parameter. Clipping and skipping are decided on the device,
so the host never waits for the gradient norm.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from parallel.bucket import Bucket
from precision.fused import fused
from precision.settings import OptimizerSettings


def learning_rate(step: int, max_steps: int, settings: OptimizerSettings) -> float:
    """The rate of the update that follows `step` earlier ones: NeMo's warm-up and cosine."""
    peak, warmup, constant = settings.lr, settings.warmup_steps, settings.constant_steps
    floor = peak / 10 if settings.min_lr is None else settings.min_lr
    if warmup and step <= warmup:
        return peak * step / warmup if constant else peak * (step + 1) / (warmup + 1)
    if step >= max_steps - constant:
        return floor
    return floor + (peak - floor) * (1 + math.cos(math.pi * (step - warmup) / (max_steps - constant - warmup))) / 2


class AdamW:
    def __init__(self, buckets: Sequence[Bucket], settings: OptimizerSettings) -> None:
        self.buckets, self.settings = buckets, settings
        self.mean = {bucket: torch.zeros_like(bucket.master) for bucket in buckets}
        self.square = {bucket: torch.zeros_like(bucket.master) for bucket in buckets}
        self.updates = torch.zeros((), dtype=torch.float64)

    def step(self, lr: float, grad_norm: Tensor, loss_scale: float = 1.0) -> None:
        """Unscale, clip, update and round. If `grad_norm`, the unscaled one, is not finite, nothing changes."""
        s, finite = self.settings, grad_norm.isfinite()
        self.updates = self.updates.to(grad_norm.device) + finite
        one = torch.ones_like(grad_norm)
        clip = (s.clip_grad / (grad_norm + 1e-6)).clamp(max=1) if s.clip_grad else one
        step_size = lr / (1 - s.adam_beta1**self.updates)
        unbias = (1 - s.adam_beta2**self.updates).rsqrt()
        rates = one - s.adam_beta1, one - s.adam_beta2
        scalars = torch.stack([clip / loss_scale, *rates, step_size, unbias, one * lr * s.wd])
        scalars = scalars.where(finite, 0)
        if self.buckets:  # a stage may be frozen whole
            scalars = scalars.to(self.buckets[0].master)

        for bucket in self.buckets:
            master, weights = bucket.master, bucket.weight_shard
            offloaded = master.device != weights.device
            rounded = torch.empty_like(master, dtype=weights.dtype) if offloaded else weights
            grad, decay = bucket.grad_shard.to(master.device), bucket.like.decay
            _update(master, self.mean[bucket], self.square[bucket], rounded, grad, scalars, s.adam_eps, decay)
            if offloaded:
                weights.copy_(rounded)
            bucket.gathering = None


@fused
def _update(
    master: Tensor,
    mean: Tensor,
    square: Tensor,
    rounded: Tensor,
    grad: Tensor,
    scalars: Tensor,
    eps: float,
    decay: bool,
) -> None:
    factor, mean_rate, square_rate, step_size, unbias, shrink = scalars.unbind()
    grad = grad.nan_to_num(0, 0, 0) * factor  # a skipped step has all scalars 0, but 0 * inf would be NaN
    mean += mean_rate * (grad - mean)
    square += square_rate * (grad * grad - square)
    if decay:
        master -= shrink * master
    master -= step_size * mean / (square.sqrt() * unbias + eps)
    rounded.copy_(master)

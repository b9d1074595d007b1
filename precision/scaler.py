"""A loss scaler with hysteresis, for training in fp16. This file needs only PyTorch, and can be copied out.

fp16 holds nothing below 6e-8, and many gradients are smaller. So the loss is multiplied by a large scale and the
gradients are divided by it again. The best scale is the largest at which nothing overflows, and it is found by trying:

    overflow      skip the update; from the `hysteresis`-th overflow in a row on, halve the scale, down to the floor
    clean step    after `growth_interval` of them in a row, double it

Hysteresis keeps one odd batch from costing a thousand steps at half the scale. With any optimizer:

    (loss * scaler.scale).backward()
    scaler.step(optimizer)

Under parallelism all ranks must agree on overflow. The global gradient norm is on every rank already and is finite
only if every gradient is, so pass that verdict to `update`: it costs no pass, collective or wait of its own.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

STATE = ("scale", "clean_steps", "allowance", "futile_steps", "skipped")


def _float32(x: float) -> float:
    return torch.tensor(x, dtype=torch.float32).item()


@dataclass
class LossScaler:
    scale: float = 2.0**32  # assign to it to force a scale
    growth_interval: int = 1000
    hysteresis: int = 2
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    min_scale: float = 1.0
    fixed: bool = False  # the scale never moves, but overflows are still skipped
    enabled: bool = True  # disabled, it is fixed at 1

    def __post_init__(self) -> None:
        self.scale = _float32(self.scale) if self.enabled else 1.0
        self.clean_steps = 0  # since the last overflow or growth
        self.allowance = self.hysteresis  # overflows to go until the scale backs off
        self.futile_steps = 0  # overflows in a row at a scale that cannot fall: many mean that the run has diverged
        self.skipped = False  # whether the last step was

    def update(self, overflow: bool) -> None:
        """Call once per step, after the update was made or skipped."""
        dynamic = self.enabled and not self.fixed
        self.skipped = overflow
        self.futile_steps = self.futile_steps + 1 if overflow and not (dynamic and self.scale > self.min_scale) else 0
        if not dynamic:
            return
        if overflow:
            self.clean_steps, self.allowance = 0, self.allowance - 1
            if self.allowance <= 0:
                self.scale = max(_float32(self.scale * self.backoff_factor), self.min_scale)
            return
        self.clean_steps, self.allowance = self.clean_steps + 1, self.hysteresis
        if self.clean_steps >= self.growth_interval:
            self.clean_steps = 0
            if math.isfinite(grown := _float32(self.scale * self.growth_factor)):
                self.scale = grown

    def step(self, optimizer: "torch.optim.Optimizer", max_norm: float = math.inf) -> None:
        """For one process: unscale, clip, update unless a gradient overflowed, and adjust the scale."""
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        for parameter in parameters:
            parameter.grad /= self.scale
        overflow = not torch.nn.utils.clip_grad_norm_(parameters, max_norm).isfinite()
        if not overflow:
            optimizer.step()
        self.update(overflow)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STATE} if self.enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A scaler that is disabled or fixed keeps its own scale."""
        for name in STATE if self.enabled else ():
            if not (self.fixed and name == "scale"):
                setattr(self, name, state[name])

"""Fine-tuning fewer parameters: frozen tensors, and LoRA.

LoRA leaves a matrix W frozen and trains a low-rank change, W + (alpha/r) B A, with A [r, in] and B [out, r]; B
starts at zero. A frozen parameter has no gradient, master or moments, and so takes 2 bytes in bf16, not 18.

The change is linear too, so it joins the layer's three matmuls and needs no collective of its own: TP cuts the factor
on the side where it cuts W, and each copy of the other factor sees a part of its gradient.
"""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Annotated

from torch import Tensor, nn

from model.linear import Linear
from parallel.spec import constant, spec_of, uniform
from precision.matmul import Matmuls, Operand, accumulate


@dataclass(kw_only=True)
class FineTuneSettings:
    freeze: Annotated[list[str] | None, "patterns of tensors that are not trained, such as 'layers.?.*'"] = None
    lora_dim: Annotated[int | None, "train LoRA adapters of this rank, and nothing else"] = None
    lora_alpha: Annotated[float | None, "the adapters count alpha/rank times (unset: twice the rank)"] = None
    lora_targets: Annotated[list[str] | None, "patterns of the linears to adapt, such as '*.mlp.*' (unset: all)"] = None

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_dim if self.lora_alpha and self.lora_dim else 2.0


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def add_adapters(model: nn.Module, settings: FineTuneSettings) -> None:
    """Freeze the model, and give the chosen linears the parameters `lora_a` and `lora_b`."""
    assert settings.lora_dim
    model.requires_grad_(False)
    for name, linear in list(model.named_modules()):
        if isinstance(linear, Linear) and matches(name, settings.lora_targets or ["*"]):
            cut = spec_of(linear.weight)
            copied = replace(cut, axis=None, parts=1, partial=True)
            (outputs, inputs), (like_a, like_b) = cut.shape, (copied, cut) if cut.axis == 0 else (cut, copied)
            linear.lora_a = replace(like_a, shape=(settings.lora_dim, inputs), init=uniform(inputs**-0.5)).parameter()
            linear.lora_b = replace(like_b, shape=(outputs, settings.lora_dim), init=constant(0)).parameter()
            linear.matmuls = LoraMatmuls(linear.lora_a, linear.lora_b, settings.lora_scale, linear.matmuls)


@dataclass
class LoraMatmuls(Matmuls):
    a: Tensor
    b: Tensor
    scale: float
    base: Matmuls = field(default_factory=Matmuls)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_first: bool) -> tuple[Tensor, Operand]:
        y, _ = self.base.output(x, weight, bias, channels_first)
        return y.addmm_(x @ self.a.T, self.b.T, alpha=self.scale), x

    def input_grad(self, dy: Tensor, weight: Tensor, channels_first: bool) -> tuple[Tensor, Operand]:
        dx, _ = self.base.input_grad(dy, weight, channels_first)
        narrow = self.scale * (dy @ self.b)  # [T, r]
        # A put-off weight gradient may run when sharded weights are gone, so it takes A along.
        return dx.addmm_(narrow, self.a), (dy, narrow, self.scale * self.a)

    def weight_grad(self, weight: Tensor, dy: Operand, x: Operand) -> None:
        dy, narrow, scaled_a = dy
        accumulate(self.a, narrow, x)
        accumulate(self.b, dy, x @ scaled_a.T)

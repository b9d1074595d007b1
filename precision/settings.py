"""The settings of the update and of the number formats."""

from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(kw_only=True)
class OptimizerSettings:
    lr: Annotated[float, "peak learning rate"] = 3e-3
    min_lr: Annotated[float | None, "where the cosine ends (unset: a tenth of the peak)"] = None
    warmup_steps: Annotated[int, "steps of linear warm-up"] = 20
    constant_steps: Annotated[int, "steps at the end that stay at the lowest rate"] = 0
    wd: Annotated[float, "decoupled weight decay, on matrices and the Hyena featurizer"] = 0.01
    clip_grad: Annotated[float, "limit on the gradient's L2 norm; 0 for none"] = 1.0
    adam_beta1: Annotated[float, "decay of Adam's mean"] = 0.9
    adam_beta2: Annotated[float, "decay of Adam's mean square"] = 0.95
    adam_eps: Annotated[float, "added to the root mean square"] = 1e-8

    @property
    def lowest_lr(self) -> float:
        return self.lr / 10 if self.min_lr is None else self.min_lr


@dataclass(kw_only=True)
class PrecisionSettings:
    precision: Annotated[
        Literal["fp32", "bf16", "fp16", "fp64"] | None,
        "format of matrices and activations (unset: bf16 on a GPU, fp32 on a CPU); fp64 is for checking",
    ] = None
    fp32_residual_connection: Annotated[bool, "keep the residual stream in fp32"] = True
    grad_reduce_in_fp32: Annotated[bool, "send gradients between ranks in fp32, not bf16"] = True

    init_loss_scale: Annotated[float, "fp16: the loss scale to start from"] = 2.0**32
    min_loss_scale: Annotated[float, "fp16: the scale never falls below this"] = 1.0
    loss_scale: Annotated[float | None, "fp16: a scale that never changes (unset: it adapts)"] = None
    growth_interval: Annotated[int, "fp16: clean steps in a row that double the scale"] = 1000
    hysteresis: Annotated[int, "fp16: overflows in a row that halve it"] = 2

    fp8: Annotated[bool, "run the layers' matmuls in FP8, through Transformer Engine"] = False
    fp8_wgrad: Annotated[bool, "with --fp8, the weight gradients' matmuls too"] = False
    fp8_recipe: Annotated[Literal["delayed", "current"], "scale by the last 16 steps, or by the tensor"] = "delayed"

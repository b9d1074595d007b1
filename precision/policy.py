"""One table of number formats for the whole run.

    compute     matrices and the activations that meet them
    residual    the residual stream
    wire        gradients while ranks sum them; None: as they are

All else is at least fp32 in every mode: master weights, Adam's moments, gradients as they accumulate, vectors
(norm gains, biases, Hyena filters), the statistics of norms and softmaxes, and the loss.
"""

from dataclasses import dataclass

import torch

from precision.settings import PrecisionSettings

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Policy:
    compute: torch.dtype = torch.float32
    residual: torch.dtype = torch.float32
    wire: torch.dtype | None = None

    @staticmethod
    def of(settings: PrecisionSettings) -> "Policy":
        compute = DTYPES[settings.precision or "fp32"]
        residual = torch.promote_types(compute, torch.float32) if settings.fp32_residual_connection else compute
        return Policy(compute, residual, None if settings.grad_reduce_in_fp32 else torch.bfloat16)


def widen(x: torch.Tensor) -> torch.Tensor:
    """At least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))

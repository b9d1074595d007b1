"""The two things that Transformer Engine does for us: cast a matrix to FP8, and multiply two such matrices.

Its layers are not used, so parameters, collectives, scales and checkpoints stay ours. Hopper's FP8 units want the
summed axis contiguous in both operands, so a matrix that is used both ways is cast into both layouts at once.
"""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor

from errors import UserError, require


@dataclass(frozen=True)
class Float8:
    """An [m, n] matrix, whose values are its codes times `inverse_scale`."""

    rows: Tensor | None  # [m, n] codes
    columns: Tensor | None  # [n, m] codes
    inverse_scale: Tensor
    dtype: torch.dtype

    @property
    def T(self) -> "Float8":
        return Float8(self.columns, self.rows, self.inverse_scale, self.dtype)


def require_support(accelerator: str) -> None:
    require(
        accelerator == "cuda" and torch.cuda.get_device_capability() >= (8, 9),
        "--fp8 needs a GPU with FP8 units (Ada, Hopper or later), and this run has none; leave it out",
    )
    library()


@cache
def library() -> SimpleNamespace:
    try:
        import transformer_engine.pytorch  # noqa: F401  (loads the extension)
        import transformer_engine_torch as tex
        from transformer_engine.pytorch.cpp_extensions import general_gemm
        from transformer_engine.pytorch.tensor.float8_tensor import Float8Quantizer, Float8TensorStorage
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(
            f"--fp8 needs Transformer Engine ({error}); install transformer-engine[pytorch], or leave it out"
        ) from None
    formats = {torch.float8_e4m3fn: tex.DType.kFloat8E4M3, torch.float8_e5m2: tex.DType.kFloat8E5M2}
    return SimpleNamespace(gemm=general_gemm, Quantizer=Float8Quantizer, Storage=Float8TensorStorage, formats=formats)


def cast(x: Tensor, dtype: torch.dtype, scale: Tensor, amax: Tensor, both_ways: bool) -> Float8:
    """x * scale, saturated and rounded. Raises `amax` to x's largest magnitude."""
    te = library()
    quantizer = te.Quantizer(scale, amax, te.formats[dtype], columnwise=both_ways)
    quantizer.internal = True  # plain buffers, not a tensor subclass
    result = quantizer.quantize_impl(x)
    columns = result._transpose
    if both_ways and columns is None:  # GPUs after Hopper need no transposed copy, so none was made
        columns = result._data.T.contiguous()
    return Float8(result._data, columns, result._scale_inv, dtype)


def matmul(
    a: Float8, b: Float8, bias: Tensor | None = None, add_to: Tensor | None = None, fast: bool = False
) -> Tensor:
    """a b + bias in bf16, or added to an fp32 matrix. `fast` keeps partial sums in the units' own narrower format."""
    te = library()
    left, right = (
        te.Storage(data=x.rows.view(torch.uint8), fp8_scale_inv=x.inverse_scale, fp8_dtype=te.formats[x.dtype])  # type: ignore[union-attr]
        for x in (a, b.T)
    )
    options = {"out_dtype": torch.bfloat16} if add_to is None else {"out_dtype": add_to.dtype, "accumulate": True}
    return te.gemm(right, left, out=add_to, bias=bias, use_split_accumulator=not fast, **options)[0]

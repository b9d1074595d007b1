"""The Hyena operators on a GPU: `reference.py`'s two functions, each as one Triton kernel per direction.

Forward reads `projected` once and writes y. Backward reads it again, with the gradient of y, and writes its
gradient: 11 values cross memory per position and channel. Every row writes its own share of each parameter's
gradient, and the shares are added up here in a fixed order, so results repeat to the bit.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from model.kernels import finite, modal
from model.kernels.tiles import CHUNK, HALO, TILE

# What the operands of the matrix products are rounded to. tf32 is as precise as fp16, and has the range that it lacks.
FORMATS = {torch.bfloat16: "bf16", torch.float16: "tf32", torch.float32: "fp32"}


def finite_operator(
    projected: Tensor, featurizer: Tensor, taps: Tensor, skip: Tensor | None, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """S and D; see `reference.finite_operator`."""
    if taps.size(1) > TILE.value - CHUNK.value:
        raise ValueError(f"the kernels take filters of up to {TILE.value - CHUNK.value} taps, not {taps.size(1)}")
    return _run(finite, taps.size(1) - 1, projected, featurizer, skip, state, taps)


def modal_operator(
    projected: Tensor,
    featurizer: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """H; see `reference.modal_operator`."""
    if log_poles.size(1) != modal.MODES.value:
        raise ValueError(f"the kernels take filters of {modal.MODES.value} modes, not {log_poles.size(1)}")
    return _run(modal, modal.MODES.value, projected, featurizer, skip, state, log_poles, residues)


def _run(kernels: ModuleType, size: int, projected: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Check what a kernel cannot see. `size` is the filter's part of a state."""
    width, batch, (groups, columns) = projected.size(0) // 3, projected.size(1), others[3].shape
    if projected.size(0) % (3 * groups) or not projected.numel():
        raise ValueError(f"expected [3d, B, L] with d a multiple of {groups} groups, not {list(projected.shape)}")
    if projected.dtype not in FORMATS:
        raise ValueError(f"the kernels take bfloat16, float16 or float32, not {projected.dtype}")
    shapes = [(3 * width, 3), (width,), (width, batch, HALO.value + size), (groups, columns), (groups, columns)]
    for x, shape in zip(others, shapes):
        if x is not None and (x.shape != shape or x.dtype != torch.float32):
            raise ValueError(f"expected a float32 tensor of shape {list(shape)}, not {x.dtype} {list(x.shape)}")
    return _Operator.apply(kernels, size, *(x if x is None else x.contiguous() for x in (projected, *others)))


class _Operator(torch.autograd.Function):
    """`kernels` is `finite` or `modal`; the inputs are projected, featurizer, skip, state and the filters."""

    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, size: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        projected, featurizer, _, _, *filters = inputs
        width, batch, length = projected.size(0) // 3, projected.size(1), projected.size(2)
        ctx.kernels, ctx.filter_count = kernels, len(filters)
        ctx.options = {"batch": batch, "length": length, "group_width": width // len(filters[0]), "num_warps": 1}
        ctx.options |= {"FORMAT": FORMATS[projected.dtype], "ALIGN": 1 if length % 8 else 8}
        if kernels is finite:
            ctx.options["K"] = size + 1
        else:  # room for the modes at the start of each tile
            inputs += (featurizer.new_empty(width, batch, -(-length // TILE.value), size),)
        y, final = projected.new_empty(width, batch, length), featurizer.new_empty(width, batch, HALO.value + size)
        kernels.forward[(width * batch,)](*inputs, y, final, **ctx.options)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        projected, featurizer, skip, state, filters, *_ = inputs = ctx.saved_tensors
        width, batch, length = projected.size(0) // 3, projected.size(1), projected.size(2)
        d_y = projected.new_zeros(width, batch, length) if d_y is None else d_y.contiguous()
        d_final = None if d_final is None else d_final.contiguous()
        d_projected, d_state = torch.empty_like(projected), None if state is None else torch.empty_like(state)
        d_featurizer = featurizer.new_empty(width, batch, 9)  # a share per row, as for skip and the filters
        d_skip = None if skip is None else featurizer.new_empty(width, batch)
        d_filters = featurizer.new_empty(ctx.filter_count, len(filters), width * batch // len(filters), filters.size(1))
        gradients = d_projected, d_featurizer, d_skip, d_state, *d_filters
        ctx.kernels.backward[(width * batch,)](*inputs, d_y, d_final, *gradients, **ctx.options)
        d_skip = None if d_skip is None else d_skip.sum(1)
        return None, None, d_projected, d_featurizer.sum(1).view(-1, 3), d_skip, d_state, *d_filters.sum(2)

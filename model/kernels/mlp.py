"""The MLP's activation, in tiles of tokens x channels. A gate moves 3 values per channel forward, and 6 backward.

Given a cast, a result is written straight in FP8, in the layouts that its matmuls want, and never exists in bf16.
For that a thread takes four tokens in a row, whose codes make one 32-bit word of the transposed matrix. So a tile is
a tuple of four [QUADS, COLUMNS] blocks.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from precision.engine import Float8
from precision.matmul import Cast

QUADS, COLUMNS = tl.constexpr(16), tl.constexpr(64)
# Four fp32 values to one word of FP8 codes. Triton would transpose single bytes, which ptxas 12 compiles wrongly.
PACK = """{ .reg .b16 low, high; cvt.rn.satfinite.FP8x2.f32 low, $2, $1; cvt.rn.satfinite.FP8x2.f32 high, $4, $3;
    mov.b32 $0, {low, high}; }"""
PACK_E4M3, PACK_E5M2 = tl.constexpr(PACK.replace("FP8", "e4m3")), tl.constexpr(PACK.replace("FP8", "e5m2"))


@triton.jit
def act(a, ACTIVATION: tl.constexpr):
    """Each activation is a * p(a). Returns it, and its slope p + a p'."""
    if ACTIVATION == "none":
        p, slope = 1.0, 0.0
    elif ACTIVATION == "gelu":  # Abramowitz and Stegun 26.2.17: within 8e-8, as fp32's erf is, in a third of the work
        slope, t = 0.3989422804014327 * tl.exp(-0.5 * a * a), 1 / (1 + 0.2316419 * tl.abs(a))
        tail = slope * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (t * 1.330274429 - 1.821255978))))
        p = tl.where(a < 0, tail, 1 - tail)
    elif ACTIVATION == "silu":
        p = tl.sigmoid(a)
        slope = p * (1 - p)
    else:  # GELU by tanh, with (1 + tanh(u)) / 2 = sigmoid(2u)
        p = tl.sigmoid(1.5957691216057308 * (a + 0.044715 * a * a * a))
        slope = p * (1 - p) * 1.5957691216057308 * (1 + 0.134145 * a * a)
    return a * p, p + a * slope


@triton.jit
def locate(WIDTH: tl.constexpr):
    """This program's band of tokens, its quads of them [QUADS, 1], and its channels [1, COLUMNS]."""
    band, across = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS), tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS)
    quad = band.to(tl.int64) * QUADS + tl.arange(0, QUADS)[:, None]
    return band.to(tl.int64), quad, across * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load(matrix, quad, channel, inside, tokens, WIDTH: tl.constexpr):
    tile = ()
    for j in tl.static_range(4):
        tile += (tl.load(matrix + (4 * quad + j) * WIDTH + channel, inside & (4 * quad + j < tokens), 0.0),)
    return [x.to(tl.float32) for x in tile]


@triton.jit
def store(result, tile, quad, channel, inside, tokens, WIDTH: tl.constexpr):
    """Write a tile of a [tokens, WIDTH] matrix; `_over` or `_in_fp8` says how."""
    rows, columns, scale, inverse_scale, amax = result
    if scale is not None:
        a, b, c, d = [tl.abs(x) for x in tile]
        tl.atomic_max(amax, tl.max(tl.maximum(tl.maximum(a, b), tl.maximum(c, d))), sem="relaxed")
        tl.store(inverse_scale, 1 / tl.load(scale), tl.program_id(0) == 0)
        tile = [x * tl.load(scale) for x in tile]  # rounding to FP8 will saturate
    if rows is not None:
        for j in tl.static_range(4):
            tl.store(rows + (4 * quad + j) * WIDTH + channel, tile[j], inside & (4 * quad + j < tokens))
    if columns is not None:
        CODE: tl.constexpr = PACK_E5M2 if columns.dtype.element_ty == tl.float8e5 else PACK_E4M3
        words = tl.inline_asm_elementwise(CODE, "=r,f,f,f,f", tile, tl.int32, True, 1)
        quads = tokens // 16 * 4  # the same as tokens // 4, but known to be a multiple of 4
        tl.store(
            columns.to(tl.pointer_type(tl.int32)) + channel.to(tl.int64) * quads + quad, words, inside & (quad < quads)
        )


@triton.jit
def activation_forward(wide, h, tokens, ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    _, quad, channel = locate(WIDTH)
    inside, y = channel < WIDTH, ()
    a = load(wide, quad, channel, inside, tokens, PARTS * WIDTH)
    b = load(wide, quad, WIDTH + channel, inside, tokens, 2 * WIDTH) if PARTS == 2 else (1.0, 1.0, 1.0, 1.0)
    for j in tl.static_range(4):
        y += (act(a[j], ACTIVATION)[0] * b[j],)
    store(h, y, quad, channel, inside, tokens, WIDTH)


@triton.jit
def activation_backward(
    wide, dh, h, d_wide, sums, tokens, ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr
):
    band, quad, channel = locate(WIDTH)
    inside, y, da, db = channel < WIDTH, (), (), ()
    a = load(wide, quad, channel, inside, tokens, PARTS * WIDTH)
    b = load(wide, quad, WIDTH + channel, inside, tokens, 2 * WIDTH) if PARTS == 2 else (1.0, 1.0, 1.0, 1.0)
    dy = load(dh, quad, channel, inside, tokens, WIDTH)
    for j in tl.static_range(4):
        value, slope = act(a[j], ACTIVATION)
        y, da, db = y + (value * b[j],), da + (dy[j] * slope * b[j],), db + (dy[j] * value,)
    for part in tl.static_range(PARTS):
        grad = (da, db)[part]
        store(d_wide, grad, quad, part * WIDTH + channel, inside, tokens, PARTS * WIDTH)
        if sums is not None:
            total = tl.sum(grad[0] + grad[1] + grad[2] + grad[3], 0, keep_dims=True)
            tl.store(sums + (band * PARTS + part) * WIDTH + channel, total, inside)
    store(h, y, quad, channel, inside, tokens, WIDTH)


def activate(wide: Tensor, activation: str, gated: bool, cast: Cast | None = None) -> Tensor | Float8:
    shape = len(wide), wide.size(1) // (1 + gated)
    h, out = _in_fp8(shape, cast, rows=True, columns=False) if cast else _over(wide.new_empty(shape))
    _launch(activation_forward, (wide, out), shape, activation, gated)
    return h


def activate_backward(
    wide: Tensor,
    dh: Tensor,
    activation: str,
    gated: bool,
    bias: bool,
    h_cast: Cast | None = None,
    grad_cast: Cast | None = None,
) -> tuple[Tensor | Float8, Tensor | Float8, Tensor | None]:
    h, h_out = _in_fp8(dh.shape, h_cast, rows=False, columns=True) if h_cast else _over(dh)
    d_wide, d_wide_out = _in_fp8(wide.shape, grad_cast, rows=True, columns=True) if grad_cast else _over(wide)
    sums = wide.new_empty(_bands(len(wide)), wide.size(1), dtype=torch.float32) if bias else None
    _launch(activation_backward, (wide, dh, h_out, d_wide_out, sums), dh.shape, activation, gated)
    return h, d_wide, sums


# Each of these two gives a result, and what `store` needs to write it.


def _over(x: Tensor) -> tuple[Tensor, tuple]:
    return x, (x, None, None, None, None)


def _in_fp8(shape: tuple[int, ...], cast: Cast, rows: bool, columns: bool) -> tuple[Float8, tuple]:
    x = Float8(
        cast.scale.new_empty(shape, dtype=cast.dtype) if rows else None,
        cast.scale.new_empty(shape[::-1], dtype=cast.dtype) if columns else None,
        torch.empty_like(cast.scale),
        cast.dtype,
    )
    return x, (x.rows, x.columns, cast.scale, x.inverse_scale, cast.amax)


def _bands(tokens: int) -> int:
    return triton.cdiv(tokens, 4 * QUADS.value)


def _launch(kernel: Any, tensors: tuple, shape: tuple[int, ...], activation: str, gated: bool) -> None:
    tokens, width = shape
    programs = _bands(tokens) * triton.cdiv(width, COLUMNS.value)
    kernel[(programs,)](*tensors, tokens, activation, 1 + gated, width)

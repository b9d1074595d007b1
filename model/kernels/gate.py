"""Evo2's linear gate, h = a * b, done by the matmuls beside it while their tiles are still in registers.

    forward     [a, b] = x W1ᵀ, and h                   3 values per token and channel cross memory, not 5
    backward    dh = dy W2, and from it h, da and db    5, not 7

The products are rounded as if they had been stored. With an activation in the gate, cuBLAS and mlp.py are as fast.
Tiles move by tensor descriptors, which read zeros past a matrix's edge and write nothing there.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

N, STEP = tl.constexpr(128), tl.constexpr(64)  # a tile is N tokens by N channels, and is summed and stored in steps
BAND = tl.constexpr(16)  # rows of tiles that are worked on together, so that their operands stay in the cache
FORWARD_PROGRAMS = 528  # four for each multiprocessor of an H100, of which a collective may be using some


@triton.jit
def locate(tile, tokens, WIDTH: tl.constexpr):
    """A tile's first token and channel. Tiles are numbered band by band, and within a band column by column."""
    band = tile // (BAND * tl.cdiv(WIDTH, N))
    place = tile - band * BAND * tl.cdiv(WIDTH, N)
    rows = tl.minimum(tl.cdiv(tokens, N) - band * BAND, BAND)
    return (band * BAND + place % rows) * N, place // rows * N


@triton.jit
def halves(x):
    """The left and the right."""
    return tl.split(x.reshape(N, 2, x.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def store(matrix, token, part, channel, x):
    matrix.store([token, part, channel], x.to(matrix.dtype).reshape(N, 1, STEP))


@triton.jit(do_not_specialize=["tokens"])
def gate_forward(x, weight, wide, h, tokens, HIDDEN: tl.constexpr, WIDTH: tl.constexpr):
    """A program takes tile after tile, and fetches the next one's operands while it stores this one."""
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, N) * tl.cdiv(WIDTH, N), tl.num_programs(0), flatten=True):
        token, channel = locate(tile, tokens, WIDTH)
        total = tl.zeros([N, 2 * N], tl.float32)
        for k in range(0, HIDDEN, STEP):
            total = tl.dot(x.load([token, k]), weight.load([0, channel, k]).reshape(2 * N, STEP).T, total)
        a, b = [halves(part) for part in halves(total.to(x.dtype))]
        for j in tl.static_range(2):
            store(wide, token, 0, channel + j * STEP, a[j])
            store(wide, token, 1, channel + j * STEP, b[j])
            store(h, token, 0, channel + j * STEP, a[j].to(tl.float32) * b[j])


@triton.jit(do_not_specialize=["tokens"])
def gate_backward(dy, weight, wide, h, tokens, HIDDEN: tl.constexpr, WIDTH: tl.constexpr):
    """A program takes one tile. Two share a multiprocessor, so that one can multiply while the other moves values."""
    token, channel = locate(tl.program_id(0), tokens, WIDTH)
    total = tl.zeros([N, N], tl.float32)
    for k in range(0, HIDDEN, STEP):
        total = tl.dot(dy.load([token, k]), weight.load([k, channel]), total)
    dh = halves(total.to(dy.dtype))
    for j in tl.static_range(2):
        a = wide.load([token, 0, channel + j * STEP]).reshape(N, STEP).to(tl.float32)
        b = wide.load([token, 1, channel + j * STEP]).reshape(N, STEP).to(tl.float32)
        store(wide, token, 0, channel + j * STEP, dh[j] * b)
        store(wide, token, 1, channel + j * STEP, dh[j] * a)
        store(h, token, 0, channel + j * STEP, a * b)


def widen_and_gate(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """[T, d] and fc1's [2F, d] -> wide, [T, 2F], and h, [T, F]. d and F are multiples of 8."""
    (tokens, hidden), width = x.shape, len(weight) // 2
    wide, h = x.new_empty(tokens, 2 * width), x.new_empty(tokens, width)
    operands = _blocks(x.contiguous(), N, STEP), _blocks(weight.unflatten(0, (2, width)), 2, N, STEP)
    programs = min(_tiles(h), FORWARD_PROGRAMS)
    gate_forward[(programs,)](*operands, *_results(wide, h), tokens, hidden, width, num_warps=8)
    return wide, h


def gate_gradients(dy: Tensor, weight: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    """[T, d] and fc2's [d, F] -> h, and the gradient of `wide`, which is written over it."""
    (tokens, hidden), width = dy.shape, weight.size(1)
    h, operands = dy.new_empty(tokens, width), (_blocks(dy.contiguous(), N, STEP), _blocks(weight, STEP, N))
    gate_backward[(_tiles(h),)](*operands, *_results(wide, h), tokens, hidden, width)
    return h, wide


def _tiles(h: Tensor) -> int:
    return triton.cdiv(len(h), N.value) * triton.cdiv(h.size(1), N.value)


def _blocks(x: Tensor, *shape: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [int(size) for size in shape])


def _results(wide: Tensor, h: Tensor) -> list[TensorDescriptor]:
    """As [T, parts, F], so that a tile at the edge of one half does not reach into the other."""
    return [_blocks(x.unflatten(1, (-1, h.size(1))), N, 1, STEP) for x in (wide, h)]

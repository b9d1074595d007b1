"""What the Hyena kernels share: shifts in time, the featurizer, and the rounding of matrix products.

A program is one warp. It owns one row, that is one channel of one sequence, and walks along it in tiles of 256
positions, each of its 32 threads holding 8 in a run. So a shift in time is mostly a renaming of registers, no warp
waits for another, and every input is read once. To the tensor cores, a tile is a square of 16 chunks of 16 positions.

The tile before the first, at negative positions, holds the incoming state. `t` is a tile's positions: [TILE].
A test for None is settled at compile time, so a state that is absent costs nothing.
"""

import triton
import triton.language as tl

from model.kernels import reference

LANES = tl.constexpr(32)
CHUNK = tl.constexpr(16)
TILE = tl.constexpr(256)
HALO = tl.constexpr(reference.HALO)

kernel = triton.jit(do_not_specialize=["batch", "length", "group_width"])


@triton.jit
def halves(x):
    """The even and the odd entries along the last axis."""
    return tl.split(tl.reshape(x, x.shape[:-1] + [x.shape[-1] // 2, 2]))


@triton.jit
def shuffle(x, neighbour, BY: tl.constexpr):
    """[LANES, n]: every thread takes the values of the thread BY places before it, or the neighbour tile's."""
    lane = tl.arange(0, LANES)[:, None].broadcast_to(x.shape)
    leaves = (lane + BY < 0) | (lane + BY >= LANES)
    return tl.gather(tl.where(leaves, neighbour, x), (lane - BY) & (LANES - 1), 0)


@triton.jit
def shift(x, neighbour, BY: tl.constexpr):
    """x[t - BY], continued by the tile before x if BY > 0 and by the tile after it if BY < 0."""
    if BY == 0:
        shifted = x
    elif x.shape[0] == LANES:
        shifted = tl.reshape(shuffle(x.reshape(LANES, 1), neighbour.reshape(LANES, 1), BY), LANES)
    else:  # shift the even and the odd positions half as far; an odd shift also swaps them
        xs, neighbours = halves(x), halves(neighbour)
        even = shift(xs[BY % 2], neighbours[BY % 2], (BY + 1) // 2)
        odd = shift(xs[1 - BY % 2], neighbours[1 - BY % 2], BY // 2)
        shifted = tl.interleave(even, odd)
    return shifted


@triton.jit
def settle(x):
    """x as [LANES, n], a row to a thread. Triton picks layouts itself; a shuffle by nothing makes it pick this one."""
    x = x.reshape(LANES, x.numel // LANES)
    return shuffle(x, x, 0)


@triton.jit
def flat(square):
    """A product as a tile. The cumulative sum of one term does nothing, but the tensor cores' layout stops there."""
    return tl.cumsum(square.reshape(TILE, 1), 1).reshape(TILE)


@triton.jit
def operand(x, FORMAT: tl.constexpr):
    """Round x for `dot`."""
    if FORMAT == "bf16":
        x = x.to(tl.bfloat16)
    elif FORMAT == "tf32":  # the tensor cores drop the 13 low bits; adding half a step first makes that rounding
        x += (x.to(tl.int32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True) * 2.0**-11
    return x


@triton.jit
def dot(a, b, total, FORMAT: tl.constexpr):
    """total + a @ b, accumulated in fp32."""
    return tl.dot(a, b, total, input_precision="tf32x3" if FORMAT == "fp32" else "tf32")


@triton.jit
def lags():
    """[CHUNK, CHUNK]: how far the position of a column lies after that of a row."""
    return tl.arange(0, CHUNK)[None, :] - tl.arange(0, CHUNK)[:, None]


@triton.jit
def diagonal_sums(block, next_block):
    """[CHUNK]: the sums along diagonals 0, 1, ... of two squares that stand side by side."""
    columns = (tl.arange(0, CHUNK)[None, :] + tl.arange(0, CHUNK)[:, None]) % CHUNK
    return tl.sum(tl.gather(tl.where(lags() >= 0, block, next_block), columns, 1), 0)


@triton.jit
def load(row, t, length):
    return tl.load(row + t, (t >= 0) & (t < length), other=0.0)


@triton.jit
def load_tile(row, t, length, ALIGN: tl.constexpr):
    x = load(row, t, length)
    if ALIGN == 1:  # the row may start anywhere, so it was read a value at a time, not in runs
        x = settle(x).reshape(TILE)
    return x


@triton.jit
def store(row, t, length, x):
    tl.store(row + t, x, (t >= 0) & (t < length))


@triton.jit
def locate(batch, length):
    """This program's row, its channel, and where its three streams start in a [3d, B, L] tensor."""
    row = tl.program_id(0).to(tl.int64)
    channel = row // batch
    first = row + 2 * channel * batch
    return row, channel, (first * length, (first + batch) * length, (first + 2 * batch) * length)


@triton.jit
def load_weights(featurizer, skip, channel):
    """The featurizer's nine weights as [stream][delay], and the skip weight."""
    weights = ()
    for stream in tl.static_range(3):
        now = featurizer + 9 * channel + 3 * stream + 2
        weights += ((tl.load(now), tl.load(now - 1), tl.load(now - 2)),)
    return weights, 0.0 if skip is None else tl.load(skip + channel)


@triton.jit
def load_inputs(projected, streams, state, start, length, ALIGN: tl.constexpr):
    """The tile at `start` of each of the three streams."""
    t, inputs = start + tl.arange(0, TILE), ()
    for stream in tl.static_range(3):
        x = load_tile(projected + streams[stream], t, length, ALIGN)
        if state is not None and start < 0:
            x = load(state + 2 * stream, t + 2, 2).to(x.dtype)
        inputs += (x,)
    return inputs


@triton.jit
def store_halo(final, projected, streams, state, length):
    """Copy the last two inputs of each stream to the outgoing state."""
    i = tl.arange(0, 2)
    for stream in tl.static_range(3):
        x = load(projected + streams[stream], length - 2 + i, length).to(tl.float32)
        if state is not None:  # at length 1, one of them is in the incoming state
            x += load(state + 2 * stream, length + i, 2)
        tl.store(final + 2 * stream + i, x)


@triton.jit
def featurize(inputs, before, weights):
    """x1, x2 and v, in fp32."""
    features = ()
    for stream in tl.static_range(3):
        x, earlier, w = inputs[stream].to(tl.float32), before[stream].to(tl.float32), weights[stream]
        features += (w[0] * x + w[1] * shift(x, earlier, 1) + w[2] * shift(x, earlier, 2),)
    return features


@triton.jit
def lane_sums(x):
    """[TILE] -> [LANES]: the part of a sum that needs no exchange between threads."""
    return tl.sum(tl.reshape(x, LANES, TILE // LANES), 1)


@triton.jit
def featurize_backward(
    d_features, d_after, inputs, weights, d_weights, d_projected, streams, d_state, d_final, start, length
):
    """Store the gradient of a tile of inputs; return `d_weights` with this tile's share added."""
    t, sums = start + tl.arange(0, TILE), ()
    for stream in tl.static_range(3):
        d_input = tl.zeros([TILE], tl.float32)
        for delay in tl.static_range(2, -1, -1):
            d_feature = shift(d_features[stream], d_after[stream], -delay)
            d_input += weights[stream][delay] * d_feature
            sums += (d_weights[3 * stream + 2 - delay] + lane_sums(d_feature * inputs[stream].to(tl.float32)),)
        if d_final is not None and start + TILE > length - 2:
            d_input += load(d_final + 2 * stream, t - length + 2, 2)
        if d_state is not None and start < 0:
            store(d_state + 2 * stream, t + 2, 2, d_input)
        store(d_projected + streams[stream], t, length, d_input)
    return sums


@triton.jit
def store_sums(d_featurizer, d_skip, row, d_weights, d_skip_weight):
    """Store a row's share of the gradients of the featurizer and of skip."""
    for i in tl.static_range(9):
        tl.store(d_featurizer + 9 * row + i, tl.sum(d_weights[i]))
    if d_skip is not None:
        tl.store(d_skip + row, tl.sum(d_skip_weight))


@triton.jit
def zeros(COUNT: tl.constexpr, SHAPE: tl.constexpr):
    """A tuple of fp32 accumulators."""
    blocks = ()
    for _ in tl.static_range(COUNT):
        blocks += (tl.zeros(SHAPE, tl.float32),)
    return blocks

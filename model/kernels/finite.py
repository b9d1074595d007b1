"""The S and D operators: a filter of K taps as a sum of 16 x 16 Toeplitz products.

Block j of the filter maps a chunk to its effect on the j-th chunk after it, so a tile's convolution is the sum over j
of (the tile, shifted by j chunks) @ (block j). Cost: 2 products per tile for S and 9 for D, and three times that going
backward, where z and its convolution are computed again.

`before` and `after` are the neighbouring tiles, `final` is the outgoing state, and `d_x` is the gradient of x.
"""

import triton
import triton.language as tl

from model.kernels import tiles
from model.kernels.tiles import CHUNK, HALO, LANES, TILE, dot, featurize, load, load_inputs, operand, store


@triton.jit
def toeplitz_blocks(taps, K: tl.constexpr, FORMAT: tl.constexpr):
    """Block j holds taps[16 j + column - row]."""
    blocks = ()
    for j in tl.static_range((K + CHUNK - 1) // CHUNK + 1):
        blocks += (operand(load(taps, j * CHUNK + tiles.lags(), K), FORMAT),)
    return blocks


@triton.jit
def deal(x, FORMAT: tl.constexpr):
    """[TILE] -> [LANES, n]: a thread gets the same quarter of an even and an odd chunk, as the tensor cores want it."""
    x = operand(x, FORMAT)
    if FORMAT == "bf16":  # two to a word, so that one shuffle moves both
        low, high = tiles.halves(x.to(tl.uint16, bitcast=True).to(tl.uint32))
        x = low | (high << 16)
    RUN: tl.constexpr = x.shape[0] // 64
    x = x.reshape(8, 2, 4, RUN)  # pair of chunks, chunk of the pair, quarter, position
    return tiles.settle(x.permute(0, 2, 3, 1))


@triton.jit
def window(x, neighbour, BY: tl.constexpr, FORMAT: tl.constexpr):
    """A dealt tile, shifted by BY chunks (two are four threads), as a square with the even chunks on top."""
    even = tiles.halves(tiles.shuffle(x, neighbour, (BY + 1) // 2 * 4))[BY % 2]
    odd = tiles.halves(tiles.shuffle(x, neighbour, BY // 2 * 4))[1 - BY % 2]
    x = tl.join(even, odd).permute(2, 0, 1)
    if FORMAT == "bf16":
        x = tl.join(x.to(tl.uint16), (x >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    return x.reshape(CHUNK, CHUNK)


@triton.jit
def convolve(x, neighbour, blocks, DIRECTION: tl.constexpr, FORMAT: tl.constexpr):
    """Filter a dealt tile, with time or against it. Also returns its windows."""
    total, windows = tl.zeros([CHUNK, CHUNK], tl.float32), ()
    for j in tl.static_range(len(blocks)):
        windows += (window(x, neighbour, DIRECTION * j, FORMAT),)
        total = dot(windows[j], blocks[j], total, FORMAT)
    return tiles.flat(total.reshape(2, 8, CHUNK).permute(1, 0, 2)), windows


@tiles.kernel
def forward(
    projected, featurizer, skip, state, taps, y, final, batch, length, group_width,
    K: tl.constexpr, FORMAT: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    length = length // ALIGN * ALIGN  # the same number, now known to be a multiple
    row, channel, streams = tiles.locate(batch, length)
    weights, skip_weight = tiles.load_weights(featurizer, skip, channel)
    blocks = toeplitz_blocks(taps + channel // group_width * K, K, FORMAT)
    final += row * (HALO + K - 1)
    recent = tl.zeros([TILE], tl.float32)  # the latest TILE values of z, that of position t at t % TILE
    if state is not None:
        state += row * (HALO + K - 1)
        recent = load(state + HALO, tl.arange(0, TILE) - TILE + K - 1, K - 1)
    before, dealt_before = load_inputs(projected, streams, state, -TILE, length, ALIGN), deal(recent, FORMAT)

    for start in tl.range(0, length, TILE, num_stages=5):
        t = start + tl.arange(0, TILE)
        inputs = load_inputs(projected, streams, None, start, length, ALIGN)
        x1, x2, v = featurize(inputs, before, weights)
        z = x2 * v
        dealt = deal(z, FORMAT)
        filtered, _ = convolve(dealt, dealt_before, blocks, 1, FORMAT)
        store(y + row * length, t, length, x1 * (filtered + skip_weight * z))
        before, dealt_before, recent = inputs, dealt, tl.where(t < length, z, recent)

    tiles.store_halo(final, projected, streams, state, length)
    age = (length - 1 - tl.arange(0, TILE)) & (TILE - 1)
    store(final + HALO, -age + K - 2, K - 1, recent)


@tiles.kernel
def backward(
    projected, featurizer, skip, state, taps, d_y, d_final,
    d_projected, d_featurizer, d_skip, d_state, d_taps, batch, length, group_width,
    K: tl.constexpr, FORMAT: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    length = length // ALIGN * ALIGN  # the same number, now known to be a multiple
    row, channel, streams = tiles.locate(batch, length)
    weights, skip_weight = tiles.load_weights(featurizer, skip, channel)
    blocks = toeplitz_blocks(taps + channel // group_width * K, K, FORMAT)
    transposed = [block.T for block in blocks]
    if state is not None:
        state += row * (HALO + K - 1)
        d_state += row * (HALO + K - 1)
    if d_final is not None:
        d_final += row * (HALO + K - 1)
    d_weights, d_skip_weight = tiles.zeros(9, [LANES]), tl.zeros([LANES], tl.float32)
    d_blocks = tiles.zeros(len(blocks), [CHUNK, CHUNK])
    d_features, d_dealt = tiles.zeros(3, [TILE]), deal(tl.zeros([TILE], tl.float32), FORMAT)
    last = (length - 1) // TILE * TILE
    inputs = load_inputs(projected, streams, None, last, length, ALIGN)

    # From the last tile to the first, and on into the incoming state if there is one.
    for done in tl.range(0, last + (TILE if state is None else 2 * TILE), TILE, num_stages=4):
        start = last - done
        t = start + tl.arange(0, TILE)
        before = load_inputs(projected, streams, state, start - TILE, length, ALIGN)
        x1, x2, v = featurize(inputs, before, weights)
        earlier = featurize(before, before, weights)  # wrong at its first two positions, which no filter reaches
        z, z_before = x2 * v, earlier[1] * earlier[2]
        if state is not None and start == 0:
            z_before = load(state + HALO, t - TILE + K - 1, K - 1)
        filtered, z_windows = convolve(deal(z, FORMAT), deal(z_before, FORMAT), blocks, 1, FORMAT)

        # Gradients pass through the same filter against time.
        d_out = tiles.load_tile(d_y + row * length, t, length, ALIGN).to(tl.float32)
        d_x1 = d_out * (filtered + skip_weight * z)
        d_filtered = d_out * x1
        d_dealt, d_dealt_after = deal(d_filtered, FORMAT), d_dealt
        d_z, d_windows = convolve(d_dealt, d_dealt_after, transposed, -1, FORMAT)
        d_z += skip_weight * d_filtered
        d_skip_weight += tiles.lane_sums(d_filtered * z)
        sums = ()
        for j in tl.static_range(len(blocks)):
            sums += (dot(z_windows[j].T, d_windows[0], d_blocks[j], FORMAT),)
        d_blocks = sums

        if d_final is not None and start + TILE > length - K:
            d_z += load(d_final + HALO, t - length + K - 1, K - 1)
        if state is not None and start < 0:  # this z came from the state, not from the featurizer
            store(d_state + HALO, t + K - 1, K - 1, d_z)
            d_z = tl.zeros_like(d_z)
        d_features, d_after = (d_x1, d_z * v, d_z * x2), d_features
        d_weights = tiles.featurize_backward(
            d_features, d_after, inputs, weights, d_weights, d_projected, streams, d_state, d_final, start, length
        )
        inputs = before

    tiles.store_sums(d_featurizer, d_skip, row, d_weights, d_skip_weight)
    for j in tl.static_range(len(blocks) - 1):
        store(d_taps + row * K, j * CHUNK + tl.arange(0, CHUNK), K, tiles.diagonal_sums(d_blocks[j], d_blocks[j + 1]))

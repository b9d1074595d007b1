"""The H operator: a filter made of 16 decaying exponentials, run as a recurrence from chunk to chunk.

Three 16 x 16 products serve a tile: chunks @ `within` is each chunk's effect on itself, `write` @ chunks is what each
adds to the modes, and modes @ `read` is the effect of all that came earlier. Between the last two stands a scan over
the 16 chunks, in fp32. No pole is raised to a negative power, so none can overflow.
Cost: 3 products and a scan per tile; 9 and two scans going backward, which starts from the modes saved at each tile.

`before` and `after` are the neighbouring tiles, `final` is the outgoing state, and `d_x` is the gradient of x.
"""

import triton
import triton.language as tl

from model.kernels import tiles
from model.kernels.tiles import CHUNK, HALO, LANES, TILE, dot, featurize, load_inputs, operand, store

MODES = tl.constexpr(16)


@triton.jit
def powers(log_pole, exponents):
    """pole ** exponents, and zero where the exponent is negative."""
    return tl.where(exponents >= 0, tl.exp(log_pole * tl.maximum(exponents, 0)), 0.0)


@triton.jit
def matrices(log_pole, residue, FORMAT: tl.constexpr):
    """`within`, `write` and `read`, from a [MODES, 1] column each of poles and of residues."""
    i = tl.arange(0, CHUNK)
    taps = tl.sum(residue * powers(log_pole, i), 0)[None, :].broadcast_to(CHUNK, CHUNK)
    within = tl.where(tiles.lags() >= 0, tl.gather(taps, tl.maximum(tiles.lags(), 0), 1), 0.0)  # [CHUNK, CHUNK]
    write, read = powers(log_pole, -i + CHUNK - 1), residue * powers(log_pole, i + 1)  # [MODES, CHUNK]
    return operand(within, FORMAT), terms(write, FORMAT), terms(read, FORMAT)


@triton.jit
def terms(x, FORMAT: tl.constexpr):
    """x as a sum of operands. Modes can cancel each other, so one bf16 is too coarse for them."""
    parts = (operand(x, FORMAT),)
    if FORMAT == "bf16":
        parts += (operand(x - parts[0], FORMAT),)
    return parts


@triton.jit
def regroup(x, A: tl.constexpr, B: tl.constexpr):
    """Reorder a square's rows, (A, B, 2) -> (B, A, 2). By (4, 2), the tensor cores leave a thread 4 chunks in a run."""
    return x.reshape(A, B, 2, CHUNK).permute(1, 0, 2, 3).reshape(CHUNK, CHUNK)


@triton.jit
def scan(added, modes, log_decay, REVERSE: tl.constexpr):
    """Run modes = decay * modes + added[:, i] over the columns; return the modes before each, and after them all."""
    decay = tl.exp(log_decay)
    if added.shape[1] == 4:  # a column per thread
        column, starts = tl.arange(0, 4)[None, :], tl.zeros_like(added)
        for i in tl.static_range(4):
            here = tl.full([MODES, 1], 3 - i if REVERSE else i, tl.int32)
            starts = tl.where(column == here, modes, starts)
            modes = decay * modes + tl.gather(added, here, 1)
    else:  # take two columns at a time, then fill in the modes between them
        pair = tiles.halves(added)
        firsts, modes = scan(decay * pair[REVERSE] + pair[1 - REVERSE], modes, 2 * log_decay, REVERSE)
        seconds = decay * firsts + pair[REVERSE]
        starts = tl.interleave(seconds, firsts) if REVERSE else tl.interleave(firsts, seconds)
    return starts, modes


@triton.jit
def convolve(x, modes, within, write, read, log_pole, REVERSE: tl.constexpr, FORMAT: tl.constexpr):
    """Filter a tile. Also returns its chunks, the modes before each, [MODES, chunks], and the modes after the tile."""
    chunks, added = regroup(operand(x, FORMAT), 4, 2), tl.zeros([MODES, CHUNK], tl.float32)
    for i in tl.static_range(len(write)):
        added = dot(write[i], chunks.T, added, FORMAT)
    starts, modes = scan(regroup(added.T, 2, 4).T, modes, log_pole * CHUNK, REVERSE)
    starts = regroup(starts.T, 4, 2)
    filtered, parts = dot(chunks, within, None, FORMAT), terms(starts, FORMAT)
    for i in tl.static_range(len(read)):
        for j in tl.static_range(len(read) - i):
            filtered = dot(parts[i], read[j], filtered, FORMAT)
    return tiles.flat(regroup(filtered, 2, 4)), chunks, starts.T, modes


@tiles.kernel
def forward(
    projected, featurizer, skip, state, log_poles, residues, saved, y, final, batch, length, group_width,
    FORMAT: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    length = length // ALIGN * ALIGN  # the same number, now known to be a multiple
    row, channel, streams = tiles.locate(batch, length)
    weights, skip_weight = tiles.load_weights(featurizer, skip, channel)
    mode = tl.arange(0, MODES)[:, None]
    log_poles += channel // group_width * MODES
    log_pole = tl.load(log_poles + mode)
    within, write, read = matrices(log_pole, tl.load(residues + channel // group_width * MODES + mode), FORMAT)
    saved += row * tl.cdiv(length, TILE) * MODES
    final += row * (HALO + MODES)
    modes = tl.zeros([MODES, 1], tl.float32)
    if state is not None:
        state += row * (HALO + MODES)
        modes = tl.load(state + HALO + mode)
    before, z = load_inputs(projected, streams, state, -TILE, length, ALIGN), tl.zeros([TILE], tl.float32)

    for start in tl.range(0, length, TILE, num_stages=5):
        t = start + tl.arange(0, TILE)
        tl.store(saved + start // TILE * MODES + mode, modes)
        inputs = load_inputs(projected, streams, None, start, length, ALIGN)
        x1, x2, v = featurize(inputs, before, weights)
        z = x2 * v
        filtered, _, _, modes = convolve(z, modes, within, write, read, log_pole, 0, FORMAT)
        store(y + row * length, t, length, x1 * (filtered + skip_weight * z))
        before = inputs

    tiles.store_halo(final, projected, streams, state, length)
    # The sequence may end anywhere in its last tile, so the outgoing modes are summed up from that tile's start.
    tl.debug_barrier()
    last = (length - 1) // TILE * TILE
    modes, age = tl.load(saved + last // TILE * MODES + mode), length - 1 - last - tl.arange(0, TILE)
    modes *= tl.exp(log_pole * (length - last))
    for m in range(MODES):
        modes += tl.where(mode == m, tl.sum(z * powers(tl.load(log_poles + m), age)), 0.0)
    tl.store(final + HALO + mode, modes)


@tiles.kernel
def backward(
    projected, featurizer, skip, state, log_poles, residues, saved, d_y, d_final,
    d_projected, d_featurizer, d_skip, d_state, d_log_poles, d_residues, batch, length, group_width,
    FORMAT: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    length = length // ALIGN * ALIGN  # the same number, now known to be a multiple
    row, channel, streams = tiles.locate(batch, length)
    weights, skip_weight = tiles.load_weights(featurizer, skip, channel)
    mode = tl.arange(0, MODES)[:, None]
    log_poles += channel // group_width * MODES
    log_pole = tl.load(log_poles + mode)
    residue = tl.load(residues + channel // group_width * MODES + mode)
    within, write, read = matrices(log_pole, residue, FORMAT)
    saved += row * tl.cdiv(length, TILE) * MODES
    if state is not None:
        state += row * (HALO + MODES)
        d_state += row * (HALO + MODES)
    if d_final is not None:
        d_final += row * (HALO + MODES)
    d_weights, d_skip_weight = tiles.zeros(9, [LANES]), tl.zeros([LANES], tl.float32)
    d_within, d_write, d_read, d_decay = tiles.zeros(4, [CHUNK, CHUNK])
    d_modes, d_log_pole = tiles.zeros(2, [MODES, 1])
    d_features = tiles.zeros(3, [TILE])
    last = (length - 1) // TILE * TILE
    inputs = load_inputs(projected, streams, None, last, length, ALIGN)

    for done in tl.range(0, last + TILE, TILE, num_stages=4):
        start = last - done
        t = start + tl.arange(0, TILE)
        before = load_inputs(projected, streams, state, start - TILE, length, ALIGN)
        x1, x2, v = featurize(inputs, before, weights)
        z = x2 * v
        modes = tl.load(saved + start // TILE * MODES + mode)
        filtered, chunks, starts, _ = convolve(z, modes, within, write, read, log_pole, 0, FORMAT)

        # Gradients follow the same recurrence against time, with reading and writing exchanged.
        d_out = tiles.load_tile(d_y + row * length, t, length, ALIGN).to(tl.float32)
        d_filtered = d_out * x1
        d_z, d_chunks, d_ends, d_modes = convolve(d_filtered, d_modes, within.T, read, write, log_pole, 1, FORMAT)
        d_z += skip_weight * d_filtered
        d_skip_weight += tiles.lane_sums(d_filtered * z)
        d_within = dot(chunks.T, d_chunks, d_within, FORMAT)
        d_write = dot(operand(d_ends, FORMAT), chunks, d_write, FORMAT)
        d_read = dot(operand(starts, FORMAT), d_chunks, d_read, FORMAT)
        d_decay += d_ends * starts

        if d_final is not None and start == last:  # through the outgoing modes
            d_kept = tl.load(d_final + HALO + mode) * tl.exp(log_pole * (length - last))
            d_modes += d_kept
            d_log_pole = d_kept * modes * (length - last)
            for m in range(MODES):
                d_added = tl.load(d_final + HALO + m) * powers(tl.load(log_poles + m), length - 1 - t)
                d_z += d_added
                d_log_pole += tl.where(mode == m, tl.sum(d_added * z * (length - 1 - t)), 0.0)
        d_features, d_after = (d_out * (filtered + skip_weight * z), d_z * v, d_z * x2), d_features
        d_weights = tiles.featurize_backward(
            d_features, d_after, inputs, weights, d_weights, d_projected, streams, None, d_final, start, length
        )
        inputs = before

    if state is not None:
        tl.store(d_state + HALO + mode, d_modes)
        nothing = tiles.zeros(3, [TILE])
        d_weights = tiles.featurize_backward(
            nothing, d_features, inputs, weights, d_weights, d_projected, streams, d_state, d_final, -TILE, length
        )
    tiles.store_sums(d_featurizer, d_skip, row, d_weights, d_skip_weight)

    # From the matrices to their parameters: pole ** n has the derivative n * pole ** n in the log of the pole.
    i = tl.arange(0, CHUNK)
    via_taps = tiles.diagonal_sums(d_within, 0.0)[None, :] * powers(log_pole, i)
    via_read = d_read * powers(log_pole, i + 1)
    via_write = d_write * powers(log_pole, -i + CHUNK - 1)
    slopes = residue * (i * via_taps + (i + 1) * via_read) + (-i + CHUNK - 1) * via_write
    slopes += d_decay * tl.exp(log_pole * CHUNK) * CHUNK
    tl.store(d_log_poles + row * MODES + mode, d_log_pole + tl.sum(slopes, 1, keep_dims=True))
    tl.store(d_residues + row * MODES + mode, tl.sum(via_taps + via_read, 1, keep_dims=True))

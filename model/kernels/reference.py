"""The Hyena operators in plain PyTorch: what the kernels must compute, and what runs on a CPU.

    x1, x2, v = featurizer * projected      a causal convolution of 3 taps, on three rows per channel
    z = x2 v
    y = x1 (filter * z + skip z)

Time is cut into chunks, and within a chunk a convolution is a product with a small Toeplitz matrix. Between chunks
only a state passes: the last K-1 values of z for a finite filter (S, D), one number per mode for a modal one (H).
Cost: about CHUNK + K multiplications per position and channel, whatever the length.

Shapes: B batch, L length, d width, G filter groups, K taps, M modes, N chunks of C positions.
A state is [d, B, 6 + m]: the last two inputs of x1, x2 and v, then the filter's m = K-1 or M values.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 32
HALO = 6  # the featurizer's part of a state


def finite_operator(
    projected: Tensor, featurizer: Tensor, taps: Tensor, skip: Tensor | None, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """S and D: filter[delay] = taps[:, delay]. Takes [3d, B, L]; returns y [d, B, L] and the state after it."""
    halo, past = _split_state(state, projected, featurizer, taps.size(1) - 1)
    x1, z, halo = _featurize(projected, featurizer, halo)
    filtered, past = _finite_filter(z, taps, past)
    return _gate(x1, filtered, z, skip).to(projected.dtype), torch.cat([halo, past], -1)


def modal_operator(
    projected: Tensor,
    featurizer: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """H: filter[delay] = sum(residues * exp(log_poles * delay)). Shapes as in `finite_operator`."""
    halo, modes = _split_state(state, projected, featurizer, log_poles.size(1))
    x1, z, halo = _featurize(projected, featurizer, halo)
    filtered, modes = _modal_filter(z, log_poles, residues, modes)
    return _gate(x1, filtered, z, skip).to(projected.dtype), torch.cat([halo, modes], -1)


def _split_state(state: Tensor | None, projected: Tensor, featurizer: Tensor, size: int) -> tuple[Tensor, Tensor]:
    if state is None:
        state = featurizer.new_zeros(projected.size(0) // 3, projected.size(1), HALO + size)
    return state[..., :HALO], state[..., HALO:]


def _featurize(projected: Tensor, featurizer: Tensor, halo: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns x1, z and the new halo, in the featurizer's precision."""
    halo = halo.unflatten(-1, (3, 2)).transpose(1, 2).flatten(0, 1)  # [3d, B, 2]
    inputs = torch.cat([halo, projected.to(featurizer.dtype)], -1)  # [3d, B, 2 + L]
    features = F.conv1d(inputs.transpose(0, 1), featurizer[:, None], groups=len(featurizer))  # [B, 3d, L]
    x1, x2, v = features.transpose(0, 1).unflatten(0, (-1, 3)).unbind(1)  # [d, B, L] each
    return x1, x2 * v, inputs[..., -2:].unflatten(0, (-1, 3)).transpose(1, 2).flatten(2)


def _gate(x1: Tensor, filtered: Tensor, z: Tensor, skip: Tensor | None) -> Tensor:
    return (x1 * (filtered if skip is None else filtered.addcmul(skip[:, None, None], z))).contiguous()


def _toeplitz(taps: Tensor, chunk: int) -> Tensor:
    """[G, K] -> [G, K-1 + C, C]: maps a chunk, preceded by the K-1 positions before it, to its convolution."""
    return F.pad(taps, (chunk - 1, chunk - 1)).unfold(-1, chunk, 1).flip(1)


def _finite_filter(z: Tensor, taps: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
    (groups, k), length = taps.shape, z.size(-1)
    chunk = min(length, max(CHUNK, k // 2))
    z = torch.cat([past, z, z.new_zeros(*z.shape[:2], -length % chunk)], -1)  # [d, B, K-1 + N C]
    windows = z.unfold(-1, k - 1 + chunk, chunk).reshape(groups, -1, k - 1 + chunk)  # [G, d/G B N, K-1 + C]
    filtered = (windows @ _toeplitz(taps, chunk)).view(*z.shape[:2], -1)  # [d, B, N C]
    return filtered[..., :length], z[..., length : length + k - 1]


def _modal_filter(z: Tensor, log_poles: Tensor, residues: Tensor, modes: Tensor) -> tuple[Tensor, Tensor]:
    """Each mode follows s[t] = pole s[t-1] + z[t], and the filter's output is sum(residues * s[t])."""
    groups, length = len(log_poles), z.size(-1)
    chunk = min(length, CHUNK)
    if rest := length % chunk:  # whole chunks first, then a short one
        head, modes = _modal_filter(z[..., :-rest], log_poles, residues, modes)
        tail, modes = _modal_filter(z[..., -rest:], log_poles, residues, modes)
        return torch.cat([head, tail], -1), modes

    powers = torch.exp(log_poles[..., None] * torch.arange(chunk + 1, device=z.device))  # [G, M, C + 1]
    response = residues[..., None] * powers  # [G, M, C + 1]
    chunks = z.reshape(groups, -1, chunk)  # [G, d/G B N, C]
    within = chunks @ _toeplitz(response[..., :-1].sum(1), chunk)[:, -chunk:]
    added = chunks @ powers[..., :-1].flip(-1).mT  # [G, d/G B N, M]: what each chunk adds to the modes

    modes, decay, starts = modes.reshape(groups, -1, modes.size(-1)), powers[:, None, :, -1], []
    for addition in added.unflatten(1, (modes.size(1), -1)).unbind(2):  # [G, d/G B, M], N times
        starts.append(modes)
        modes = addition.addcmul(decay, modes)
    filtered = within.baddbmm(torch.stack(starts, 2).flatten(1, 2), response[..., 1:])
    return filtered.view(z.shape), modes.view(*z.shape[:2], -1)

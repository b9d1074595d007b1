"""Time the Hyena operators on a GPU: python -m benchmarks.operators [--shape d B L ...] [--dtype bfloat16]

Each figure is the median of ten replays of a CUDA graph of calls on random inputs, so it leaves out the host's time.
The floor is the time to move 11 values per position and channel, at the bandwidth that negating a large tensor reaches.
"""

import argparse

import torch
from triton.testing import do_bench_cudagraph

from model.kernels import hyena

SHAPES = [(1920, 2, 8192), (4096, 2, 8192), (1920, 3, 1000), (1920, 3, 3001), (1920, 1, 65536), (1920, 1, 262144)]


def milliseconds(function):
    return do_bench_cudagraph(function, rep=5, return_mode="median")


def measure(kind, width, batch, length, dtype):
    """Milliseconds forward, and forward + backward, with Evo2's filter groups and no state."""
    groups = width if kind == "H" else width // (15 if width == 1920 else 16)
    if kind == "H":
        operator, filters = hyena.modal_operator, [-0.004 - 0.03 * torch.rand(groups, 16), torch.randn(groups, 16) / 40]
    else:
        operator, filters = hyena.finite_operator, [torch.randn(groups, 7 if kind == "S" else 128) / 10]
    projected, d_y = torch.randn(3 * width, batch, length, dtype=dtype), torch.randn(width, batch, length, dtype=dtype)
    inputs = [x.requires_grad_() for x in (projected, torch.randn(3 * width, 3), *filters, torch.randn(width))]
    forward = milliseconds(lambda: operator(*inputs))
    return forward, milliseconds(lambda: torch.autograd.grad(operator(*inputs)[0], inputs, d_y))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("d", "B", "L"))
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.dtype)
    torch.set_default_device("cuda")
    per_value = milliseconds(torch.randn(2**28, dtype=dtype).neg) / 2**29  # each is read and written
    print(f"{torch.cuda.get_device_name()}, {arguments.dtype}: ms forward / forward + backward")
    print(f"{'d':>5} {'B':>2} {'L':>7} {'S':>15} {'D':>15} {'H':>15} {'floor':>7}")
    for width, batch, length in arguments.shape or SHAPES:
        times = ["{:.3f} / {:.3f}".format(*measure(kind, width, batch, length, dtype)).rjust(15) for kind in "SDH"]
        print(f"{width:5} {batch:2} {length:7}", *times, f"{11 * width * batch * length * per_value:7.3f}")


if __name__ == "__main__":
    main()

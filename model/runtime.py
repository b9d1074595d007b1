"""How this rank runs its layers. `ModelSettings` says what they compute; nothing here changes that."""

from dataclasses import dataclass
from types import ModuleType

import torch

from parallel.collectives import Group
from parallel.tensor import TensorParallel


@dataclass(frozen=True)
class Runtime:
    tp: TensorParallel
    cp: Group
    dtype: torch.dtype  # of the matrices, and the activations that meet them
    kernels: ModuleType | None  # model/kernels/fused.py, whose functions stand in for their plain namesakes
    recompute_attention: bool


def half_on_hopper(x: torch.Tensor) -> bool:
    """What our two kernels with large matmuls are tuned for. Elsewhere, NVIDIA's libraries do that work."""
    return x.is_cuda and x.element_size() == 2 and torch.cuda.get_device_capability(x.device)[0] == 9

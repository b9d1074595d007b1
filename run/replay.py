"""For small models: record a micro-batch's kernels once, as a CUDA graph, and replay them for every later one.

Python takes about a millisecond to launch one layer's kernels, and a narrow layer is done sooner, so the GPU would
mostly wait. A replay is one launch. It repeats the same calls on the same memory, which rules out whatever differs
from one micro-batch to the next other than the values of its tensors.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parallel.grid import Grid
from parallel.pipeline import Pipeline
from run.settings import Settings

SMALL = 2e10  # tokens x width^2 of a micro-batch: a layer then keeps an H100 busy for under 3 ms
INPUTS = ("tokens", "labels", "loss_weights", "positions")


def worth_replaying(s: Settings, grid: Grid) -> bool:
    repeats = not (s.hidden_dropout or s.attention_dropout or s.reset_attention_mask or s.fp8 or grid.world.size > 1)
    watched = s.deterministic or s.nsys_profiling or s.torch_profiling
    return s.kernels == "triton" and repeats and not watched and s.micro_batch * s.seq_length * s.hidden_size**2 < SMALL


class Replayed(Pipeline):
    graph: torch.cuda.CUDAGraph | None = None

    def run(self, batches: Sequence[Any], scale: Tensor | None = None) -> Tensor:
        if scale is None:  # validation
            return super().run(batches)
        losses = [self._replay(batch, scale) if self.graph else self._record(batch, scale) for batch in batches]
        return torch.stack(losses).sum()

    def _record(self, batch: Any, scale: Tensor) -> Tensor:
        """Recording runs nothing, and may compile nothing, so the micro-batch first goes through as usual."""
        self.inputs = {name: x.clone() for name in INPUTS if (x := getattr(batch, name)) is not None}
        self.scale, batch = scale.clone(), replace(batch, **self.inputs)
        loss, self.graph = super().run([batch], scale), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # the loader and the saver go on
            self.loss = super().run([batch], self.scale)
        return loss

    def _replay(self, batch: Any, scale: Tensor) -> Tensor:
        assert self.graph
        for name, x in self.inputs.items():
            x.copy_(getattr(batch, name))
        self.scale.copy_(scale)
        self.graph.replay()
        return self.loss.clone()

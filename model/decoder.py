"""One decoder for GPT, Llama and Evo2: an embedding, layers whose mixers follow a pattern, and a head.

    x += dropout(mixer(norm(x)))        mixer: * attention, or S, D, H Hyena
    x += dropout(mlp(norm(x)))

A rank builds only the layers of its own pipeline stage, and of those only its TP slices. `Decoder` has no `forward`:
parallel/pipeline.py runs its blocks for training, and model/sampling.py for inference.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import accumulate, pairwise

from torch import Tensor, nn

from model.attention import Attention
from model.batch import Dropout, MicroBatch
from model.embedding import Embedding, vocabulary_matrix
from model.hyena import Hyena
from model.loss import Head
from model.mlp import MLP
from model.norm import Norm, add
from model.rotary import Rotary
from model.runtime import Runtime
from model.settings import ModelSettings
from parallel.grid import Grid
from parallel.spec import spec_of
from parallel.tensor import TensorParallel
from precision.policy import Policy


class Layer(nn.Module):
    """Hands on x and its MLP's output, for the next norm to add in passing. The last of a segment adds it itself."""

    def __init__(self, settings: ModelSettings, index: int, rotary: Rotary | None, runtime: Runtime) -> None:
        super().__init__()
        kind = settings.pattern[index]
        self.index, self.dropout, self.token_rank = index, settings.hidden_dropout, runtime.tp.token_rank
        self.mixer_norm = Norm(settings, runtime)
        self.mixer = Attention(settings, index, rotary, runtime) if kind == "*" else Hyena(settings, kind, runtime)
        self.mlp_norm, self.mlp = Norm(settings, runtime), MLP(settings, index, runtime)
        self.add, self.ends_segment = runtime.kernels.add if runtime.kernels else add, False

    def forward(self, batch: MicroBatch, x: Tensor, earlier_mlp: Tensor | None = None) -> tuple[Tensor, ...]:
        def dropout(name: str, layer: int) -> Dropout:
            return batch.dropout(self.dropout, name, layer, self.token_rank)

        # A norm first adds the branch before it to x. This one's is the MLP of the layer before.
        x, n = self.mixer_norm(x, earlier_mlp, dropout("mlp", self.index - 1))  # [T/tp or T, d]
        branch = self.mixer(batch, n)
        x, n = self.mlp_norm(x, branch, dropout("mixer", self.index))
        branch = self.mlp(batch, n)
        return (self.add(x, branch, dropout("mlp", self.index)),) if self.ends_segment else (x, branch)


class Decoder(nn.Module):
    def __init__(
        self,
        settings: ModelSettings,
        grid: Grid,
        policy: Policy = Policy(),  # noqa: B008  (it is frozen)
        *,
        sequence_parallel: bool = False,
        chunk_sizes: Sequence[int] = (),  # layers per pipeline chunk; none: all in one
        segment_size: int = 0,  # layers per segment; 0: a whole chunk
        recompute_attention: bool = False,
        triton: bool = False,
    ) -> None:
        super().__init__()
        tp = TensorParallel(grid.tp, sequence_parallel and grid.tp.size > 1)
        kernels = import_module("model.kernels.fused") if triton else None  # a CPU needs no Triton
        runtime = Runtime(tp, grid.cp, policy.compute, kernels, recompute_attention)
        self.width, self.residual = settings.hidden_size, policy.residual
        tied = grid.ends if settings.share_embeddings_and_output_weights else None
        words = vocabulary_matrix(settings, grid.tp, tied)
        rotary = Rotary(settings) if settings.position_embedding_type == "rope" else None

        self.embedding = Embedding(settings, words, tp) if grid.pp.rank == 0 else None
        self.layers = nn.ModuleDict()
        self.chunks: dict[int, list[list[nn.Module]]] = {}  # see parallel/pipeline.py
        for chunk, indices in segments(chunk_sizes or [len(settings.pattern)], segment_size):
            if chunk % grid.pp.size == grid.pp.rank:
                layers = [Layer(settings, index, rotary, runtime) for index in indices]
                layers[-1].ends_segment = True
                self.layers.update({str(layer.index): layer for layer in layers})
                self.chunks.setdefault(chunk, []).append([*layers])
        if self.embedding:
            self.chunks[0][0].insert(0, self.embedding)
        output = words if tied else vocabulary_matrix(settings, grid.tp, None)
        self.head = Head(settings, output, runtime) if grid.pp.rank == grid.pp.size - 1 else None

    def blocks(self) -> list[nn.Module]:
        return [block for block in (self.embedding, *self.layers.values(), self.head) if block]

    def named(self) -> dict[str, nn.Parameter]:
        """This rank's parameters, under names that do not depend on the layout."""
        return {"embedding.weight" if spec_of(p).tied else name: p for name, p in self.named_parameters()}


def segments(chunk_sizes: Sequence[int], segment_size: int) -> Iterator[tuple[int, range]]:
    """Each segment's chunk and layers."""
    for chunk, (start, stop) in enumerate(pairwise([0, *accumulate(chunk_sizes)])):
        size = segment_size or stop - start
        for first in range(start, stop, size):
            yield chunk, range(first, min(first + size, stop))

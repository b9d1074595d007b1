"""One decoder for GPT, Llama and Evo2: an embedding, layers whose mixers follow a pattern, and a head.

    x += dropout(mixer(norm(x)))        mixer: * attention, or S, D, H Hyena
    x += dropout(mlp(norm(x)))

A rank builds only the layers of its own pipeline stage, and of those only its TP slices.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from model import kernels
from model.attention import Attention
from model.batch import Dropout, MicroBatch
from model.embedding import Embedding, vocabulary_matrix
from model.hyena import Hyena
from model.loss import Head
from model.mlp import MLP
from model.norm import Norm, add
from model.rotary import Rotary
from model.settings import ModelSettings
from parallel.grid import Grid
from parallel.shard import shard_of
from parallel.tensor import TensorParallel
from precision.policy import Policy


class Layer(nn.Module):
    """Hands on its MLP's output unadded, for the next layer's norm to add; one that ends a segment adds it itself."""

    def __init__(
        self,
        settings: ModelSettings,
        index: int,
        mixer: nn.Module,
        tp: TensorParallel,
        dtype: torch.dtype,
        ends: bool,
        triton: bool,
    ) -> None:
        super().__init__()
        self.index, self.ends, self.dropout, self.token_rank = index, ends, settings.hidden_dropout, tp.token_rank
        self.mixer_norm, self.mixer = Norm(settings, tp, dtype, triton), mixer
        self.mlp_norm, self.mlp = Norm(settings, tp, dtype, triton), MLP(settings, index, tp, triton)
        self.add = kernels.choose(add, triton)

    def forward(self, batch: MicroBatch, x: Tensor, branch: Tensor | None = None) -> tuple[Tensor, ...]:
        def dropout(name: str, layer: int) -> Dropout:
            return batch.dropout(self.dropout, name, layer, self.token_rank)

        x, n = self.mixer_norm(x, branch, dropout("mlp", self.index - 1))  # [T/tp or T, d]
        branch = self.mixer(batch, n)
        x, n = self.mlp_norm(x, branch, dropout("mixer", self.index))
        branch = self.mlp(batch, n)
        return (self.add(x, branch, dropout("mlp", self.index)),) if self.ends else (x, branch)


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
        self.width, self.residual = settings.hidden_size, policy.residual
        dtype = policy.compute
        first, last = grid.pp.rank == 0, grid.pp.rank == grid.pp.size - 1
        tied = grid.ends if settings.share_embeddings_and_output_weights else None
        words = vocabulary_matrix(settings, grid.tp, tied)
        rotary = Rotary(settings) if settings.position_embedding_type == "rope" else None

        def layer(index: int, ends: bool) -> nn.Module:
            kind = settings.pattern[index]
            if kind == "*":
                mixer: nn.Module = Attention(settings, index, rotary, tp, grid.cp, recompute_attention, triton)
            else:
                mixer = Hyena(settings, kind, tp, grid.cp, triton)
            self.layers[str(index)] = Layer(settings, index, mixer, tp, dtype, ends, triton)
            return self.layers[str(index)]

        self.embedding = Embedding(settings, words, tp) if first else None
        self.layers = nn.ModuleDict()
        self.chunks: dict[int, list[list[nn.Module]]] = {}  # see parallel/pipeline.py
        for chunk, (start, stop) in enumerate(pairwise([0, *accumulate(chunk_sizes or [len(settings.pattern)])])):
            if chunk % grid.pp.size == grid.pp.rank:
                segments = pairwise([*range(start, stop, segment_size or stop), stop])
                self.chunks[chunk] = [[layer(i, ends=i == b - 1) for i in range(a, b)] for a, b in segments]
        if self.embedding:
            self.chunks[0][0].insert(0, self.embedding)
        logits = words if tied else vocabulary_matrix(settings, grid.tp, None)
        self.head = Head(settings, logits, tp, dtype, triton) if last else None

    def blocks(self) -> list[nn.Module]:
        return [block for block in (self.embedding, *self.layers.values(), self.head) if block]

    def named(self) -> dict[str, nn.Parameter]:
        """This rank's parameters, under names that do not depend on the layout."""
        return {"embedding.weight" if shard_of(p).tied else name: p for name, p in self.named_parameters()}

    def forward(self, batch: MicroBatch, layer: int | None = None) -> tuple[Tensor, Tensor | None]:
        """The residual stream at the end, and after `layer`. For one stage; training goes through the executor."""
        stream: Sequence[Tensor] = ()
        chosen = None
        for index, block in enumerate(self.blocks()[:-1], start=-1):
            stream = block(batch, *stream)
            if index == layer:
                chosen = sum(stream[1:], stream[0])
        return stream[0], chosen

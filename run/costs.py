"""What a layout will cost each rank, from the settings alone: bytes of memory, and bytes sent per step.

Parameters are counted on the real model, which takes no memory. Activations and traffic follow the formulas in the
docstrings of parallel/, and tests hold them against what a run really sends and a GPU really holds.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from model.hyena import MEMORY
from model.loss import LOGITS_AT_ONCE
from parallel.collectives import Group
from parallel.grid import Grid
from parallel.schedule import order
from parallel.shard import shard_of
from precision.policy import Policy
from run.build import make_model
from run.layout import chunk_sizes
from run.settings import Settings


@dataclass(frozen=True)
class Share:
    """The bytes of a rank's TP slices of some parameters, before any sharding."""

    weights: float = 0
    grads: float = 0

    def __add__(self, other: "Share") -> "Share":
        return Share(self.weights + other.weights, self.grads + other.grads)


class Costs:
    def __init__(self, s: Settings, world_size: int) -> None:
        self.s, policy = s, Policy.of(s)
        self.tp, self.cp, self.pp = s.tensor_parallel_size, s.context_parallel_size, s.pipeline_model_parallel_size
        self.microbatches = s.batch * s.model_parallel_size // (world_size * s.micro_batch)
        self.kinds = "FBW" if s.pipeline_schedule == "zero-bubble" else "FB"
        alike = world_size // (self.tp * self.pp)
        self.shards = s.shard_count(alike)
        self.replicas = alike // self.shards
        self.transient_grads = self.shards > 1 and s.shards_grads
        self.transient_weights = self.shards > 1 and s.shards_weights
        self.layers = [range(a, b) for a, b in pairwise([0, *accumulate(chunk_sizes(s))])]  # of each chunk

        self.value, self.wide = policy.compute.itemsize, max(4, policy.compute.itemsize)
        self.wire = policy.wire.itemsize / self.wide if policy.wire else 1
        self.tokens = s.micro_batch * s.seq_length // self.cp
        self.own_tokens = self.tokens // (self.tp if s.sequence_parallel else 1)
        self.stream = self.own_tokens * s.hidden_size * policy.residual.itemsize
        self.keys_values = 2 * s.kv_heads * s.head_size

        # Per block: the matrices that may be transient, and what always stays.
        model = make_model(replace(s, fp8=False), Grid(tp=Group(list(range(self.tp)))))
        self.blocks = []
        for block in model.blocks():
            own, staying = Share(), Share()
            for p in block.parameters():
                shard = shard_of(p)
                share = Share(
                    p.numel() * (self.value if shard.matrix else self.wide), p.numel() * self.wide * p.requires_grad
                )
                if shard.tied and block is model.head and self.pp == 1:
                    continue
                own, staying = (own + share, staying) if shard.matrix and not shard.tied else (own, staying + share)
            self.blocks.append((own, staying))

    def _chunks(self, stage: int) -> list[range]:
        return self.layers[stage :: self.pp]

    def _shares(self, stage: int) -> tuple[list[Share], Share]:
        """Of each block, its own matrices; and of all together, what stays."""
        indices = (
            [0] * (stage == 0) + [1 + i for chunk in self._chunks(stage) for i in chunk] + [-1] * (stage == self.pp - 1)
        )
        return [self.blocks[i][0] for i in indices], sum((self.blocks[i][1] for i in indices), Share())

    def memory(self, stage: int) -> dict[str, float]:
        """At the stage's peak."""
        own, staying = self._shares(stage)
        total = sum(own, staying)
        weights, grads = total.weights, total.grads
        if self.transient_weights:  # the block at work and the next are whole
            weights = staying.weights + sum(x.weights for x in own) / self.shards + 2 * max(x.weights for x in own)
        elif self.s.fp8:
            weights += sum(self.blocks[1 + i][0].weights for chunk in self._chunks(stage) for i in chunk)
        if self.transient_grads:
            grads = staying.grads + sum(x.grads for x in own) / self.shards + 2 * max(x.grads for x in own)
        return {
            "weights": weights,
            "gradients": grads,
            "optimizer": 0 if self.s.optimizer_cpu_offload else 3 * total.grads / self.shards,
            "activations": self._activations(stage),
            "temporary": self._temporary(stage),
        }

    def _layer(self, index: int) -> float:
        """What a layer keeps for its backward pass."""
        s, d = self.s, self.s.hidden_size
        operand = 1 if s.fp8_wgrad and not s.lora_dim else self.value  # a linear's input
        gathered = self.tp > 1 and s.sequence_parallel
        norms = 2 * (self.stream + self.own_tokens * d * (self.value if gathered else operand))
        sliced: float = s.mlp_width * (1 + s.gated) * self.value
        if s.pattern[index] != "*":
            sliced += d * (3 * self.value + operand)
        elif s.selective_activation_checkpointing:
            sliced += (d + self.keys_values) * self.value + d * operand
        else:
            sliced += (2 * d + self.cp * self.keys_values + 1.5 * d * (self.cp > 1)) * self.value + d * (operand == 1)
        return norms + self.tokens * sliced / self.tp

    def _activations(self, stage: int) -> float:
        """Walk the stage's schedule: F holds memory until B, or until W."""
        s, every, held, peak = self.s, self.s.recompute_every, 0.0, 0.0
        for op in order(stage, self.pp, s.chunks_per_stage, self.microbatches, self.kinds):
            layers = self.layers[op.chunk]
            whole = kept = working = sum(map(self._layer, layers))
            if every:
                segments = [layers[start : start + every] for start in range(0, len(layers), every)]
                kept = len(segments) * self.stream
                working = kept - self.stream + max(sum(map(self._layer, segment)) for segment in segments)
                if s.nested_recompute:
                    working = kept + (len(segments[0]) - 2) * self.stream + max(map(self._layer, layers))
            put_off = whole * ("W" in self.kinds)  # each linear's input and output gradient come to about as much
            peak = max(peak, held + {"F": kept, "B": max(working, put_off) - kept, "W": 0}[op.kind])
            held += {"F": kept, "B": put_off - kept, "W": -put_off}[op.kind]
        return peak

    def _temporary(self, stage: int) -> float:
        """The most that one backward pass needs for a moment: an MLP's, attention's under CP, or the head's."""
        s, row = self.s, self.tokens * self.value
        options = [row * (s.mlp_width / self.tp * (2.5 + s.gated if s.fp8_wgrad else 1) + 2 * s.hidden_size)]
        if self.cp > 1 and "*" in s.pattern:
            options.append(3 * row * self.cp * self.keys_values / self.tp)
        if stage == self.pp - 1:
            logits = min(self.tokens * s.vocabulary / self.tp, LOGITS_AT_ONCE[s.accelerator]) * self.value
            options.append(logits + 3 * row * s.hidden_size)
        return self.stream + max(options)

    def traffic(self, stage: int) -> dict[str, float]:
        """Bytes that a rank sends per step, along each axis."""
        s, m, d, last = self.s, self.microbatches, self.s.hidden_size, stage == self.pp - 1
        chunks = self._chunks(stage)
        kinds = [s.pattern[i] for chunk in chunks for i in chunk]
        again = bool(s.recompute_every) * (1 + s.nested_recompute)  # further forward passes, at most

        units = ((10 if s.sequence_parallel else 8) + 4 * again) * len(kinds) + 2 * (stage == 0) + 2 * last
        tp = (self.tp - 1) * self.tokens * (units * d * self.value / self.tp + 2 * self.wide * last)

        states = sum(s.micro_batch * d * (6 + MEMORY[kind]) * self.wide for kind in kinds if kind != "*")
        attention = kinds.count("*") * self.tokens * ((self.cp - 1) * self.keys_values + d) * self.value
        cp = states * (min(2, self.cp - 1) + again) + attention * (2 + max(again, s.selective_activation_checkpointing))

        pp = self.stream * (2 * len(chunks) - (stage == 0) - last)

        own, staying = self._shares(stage)
        matrices, head = sum(own, Share()), own[-1].weights * last
        grads = self.wire * (staying.grads + matrices.grads * (m if self.transient_grads else 1))
        weights = m * ((2 + again) * (matrices.weights - head) + head) if self.transient_weights else matrices.weights
        dp = (grads + weights + staying.weights) * (1 - 1 / self.shards)
        dp += 2 * self.wire * (staying + matrices).grads / self.shards * (1 - 1 / self.replicas)
        return {"tp": m * tp, "cp": m * cp / self.tp * (self.cp > 1), "pp": m * pp, "dp": dp}

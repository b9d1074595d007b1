"""What a layout will cost each rank, from the settings alone: bytes of memory, and bytes sent per step.

Parameters are counted on the real model, which takes no memory. Activations and traffic follow the formulas in the
docstrings of parallel/, and tests hold them against what a run really sends and a GPU really holds.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from model.hyena import STATE
from model.loss import LOGITS_AT_ONCE
from parallel.collectives import Group
from parallel.grid import Grid
from parallel.schedule import order
from parallel.spec import spec_of
from precision.policy import Policy
from run.build import make_model
from run.layout import chunk_sizes
from run.settings import Settings


@dataclass(frozen=True)
class Bytes:
    """The bytes of a rank's TP slices of some parameters, before any sharding."""

    weights: float = 0
    grads: float = 0

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.weights + other.weights, self.grads + other.grads)


class Costs:
    def __init__(self, s: Settings, world_size: int) -> None:
        self.s, policy = s, Policy.of(s)
        self.tp, self.cp, self.pp = s.tensor_parallel_size, s.context_parallel_size, s.pipeline_model_parallel_size
        self.microbatches = s.global_batch * s.model_parallel_size // (world_size * s.micro_batch)
        self.kinds = "FBW" if s.pipeline_schedule == "zero-bubble" else "FB"
        alike = world_size // (self.tp * self.pp)
        self.shards = s.shard_count(alike)
        self.replicas = alike // self.shards
        self.transient_grads = self.shards > 1 and s.shards_grads
        self.transient_weights = self.shards > 1 and s.shards_weights
        self.repeats = 1 + s.nested_recompute if s.recompute_every else 0  # further forward passes, at most
        self.layers = [range(a, b) for a, b in pairwise([0, *accumulate(chunk_sizes(s))])]  # of each chunk

        self.value, self.wide = policy.compute.itemsize, max(4, policy.compute.itemsize)
        self.wire = policy.wire.itemsize / self.wide if policy.wire else 1
        self.tokens = s.micro_batch * s.seq_length // self.cp
        self.own_tokens = self.tokens // (self.tp if s.sequence_parallel else 1)
        self.stream = self.own_tokens * s.hidden_size * policy.residual.itemsize
        self.keys_values = 2 * s.kv_heads * s.head_size
        self.wide_mlp = 2 * s.mlp_width if s.gated else s.mlp_width

        # Per block: the matrices that may be transient, and what always stays.
        model = make_model(replace(s, fp8=False), Grid(tp=Group(list(range(self.tp)))))
        self.blocks = []
        for block in model.blocks():
            own, staying = Bytes(), Bytes()
            for p in block.parameters():
                spec = spec_of(p)
                size = Bytes(
                    p.numel() * (self.value if spec.matrix else self.wide), p.numel() * self.wide * p.requires_grad
                )
                if spec.tied and block is model.head and self.pp == 1:
                    continue
                own, staying = (own + size, staying) if spec.matrix and not spec.tied else (own, staying + size)
            self.blocks.append((own, staying))

    def _chunks(self, stage: int) -> list[range]:
        return self.layers[stage :: self.pp]

    def _parameters(self, stage: int) -> tuple[list[Bytes], Bytes]:
        """Of each block, its own matrices; and of all together, what stays."""
        indices = [0] if stage == 0 else []  # the embedding
        indices += [1 + layer for chunk in self._chunks(stage) for layer in chunk]
        indices += [-1] if stage == self.pp - 1 else []  # the head
        return [self.blocks[i][0] for i in indices], sum((self.blocks[i][1] for i in indices), Bytes())

    def memory(self, stage: int) -> dict[str, float]:
        """At the stage's peak."""
        own, staying = self._parameters(stage)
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
        s, d, value = self.s, self.s.hidden_size, self.value
        operand = 1 if s.fp8_wgrad and not s.lora_dim else value  # bytes of a linear's input
        normed = value if self.tp > 1 and s.sequence_parallel else operand  # it is cast only once it is gathered
        norms = 2 * (self.stream + self.own_tokens * d * normed)

        # The rest is per token, and TP divides it.
        mixer: float = d * operand  # its output
        if s.pattern[index] != "*":
            mixer += 3 * d * value
        elif s.selective_activation_checkpointing:
            mixer += (d + self.keys_values) * value
        else:
            mixer += (d + self.cp * self.keys_values) * value
            if operand != value:  # attention wants its output unrounded
                mixer += d * value
            if self.cp > 1:  # the traded half of the queries, and the outputs before they are joined
                mixer += (d / 2 + d) * value
        return norms + self.tokens * (mixer + self.wide_mlp * value) / self.tp

    def _activations(self, stage: int) -> float:
        """Walk the stage's schedule: F holds memory until B, or until W."""
        s, held, peak = self.s, 0.0, 0.0
        for op in order(stage, self.pp, s.chunks_per_stage, self.microbatches, self.kinds):
            layers = self.layers[op.chunk]
            whole = sum(map(self._layer, layers))
            kept, in_backward = self._with_recompute(layers) if s.recompute_every else (whole, whole)
            put_off = whole if "W" in self.kinds else 0  # the linears' inputs and output gradients: about as much
            if op.kind == "F":
                held += kept
            elif op.kind == "B":
                peak = max(peak, held - kept + in_backward)
                held += put_off - kept
            else:
                held -= put_off
            peak = max(peak, held)
        return peak

    def _with_recompute(self, layers: range) -> tuple[float, float]:
        """What a chunk keeps from its forward pass, and the most that it holds during its backward pass."""
        every = self.s.recompute_every
        runs = [layers[start : start + every] for start in range(0, len(layers), every)]
        if self.s.nested_recompute:  # one layer, and the inputs of the others in its run
            redone = max(map(self._layer, layers)) + (len(runs[0]) - 1) * self.stream
        else:
            redone = max(sum(map(self._layer, run)) for run in runs)
        return len(runs) * self.stream, (len(runs) - 1) * self.stream + redone

    def _temporary(self, stage: int) -> float:
        """The most that one backward pass needs for a moment: an MLP's, attention's under CP, or the head's."""
        s, row = self.s, self.tokens * self.value
        mlp: float = s.mlp_width  # the gradient of h; all else is written in place, unless in FP8
        if s.fp8_wgrad:
            mlp += s.mlp_width / 2 + self.wide_mlp
        options = [row * (mlp / self.tp + 2 * s.hidden_size)]
        if self.cp > 1 and "*" in s.pattern:
            options.append(3 * row * self.cp * self.keys_values / self.tp)
        if stage == self.pp - 1:
            logits = min(self.tokens * s.vocabulary / self.tp, LOGITS_AT_ONCE[s.accelerator]) * self.value
            options.append(logits + 3 * row * s.hidden_size)
        return self.stream + max(options)

    def traffic(self, stage: int) -> dict[str, float]:
        """Bytes that a rank sends per step, along each axis."""
        mixers = "".join(self.s.pattern[layer] for chunk in self._chunks(stage) for layer in chunk)
        first, last, m = stage == 0, stage == self.pp - 1, self.microbatches
        return {
            "tp": m * self._tensor_traffic(len(mixers), first, last),
            "cp": m * self._context_traffic(mixers) if self.cp > 1 else 0,
            "pp": m * self.stream * (2 * len(self._chunks(stage)) - first - last),
            "dp": self._data_traffic(stage),
        }

    def _tensor_traffic(self, layers: int, first: bool, last: bool) -> float:
        per_layer = (10 if self.s.sequence_parallel else 8) + 4 * self.repeats
        units = per_layer * layers + 2 * (first + last)
        statistics = 2 * self.wide if last else 0  # of the loss
        return (self.tp - 1) * self.tokens * (units * self.s.hidden_size * self.value / self.tp + statistics)

    def _context_traffic(self, mixers: str) -> float:
        s, d = self.s, self.s.hidden_size
        states = sum(s.micro_batch * d * STATE[kind] * self.wide for kind in mixers if kind != "*")
        attention = mixers.count("*") * self.tokens * ((self.cp - 1) * self.keys_values + d) * self.value
        neighbours = min(2, self.cp - 1)
        attention_repeats = 1 if s.selective_activation_checkpointing else self.repeats
        return (states * (neighbours + self.repeats) + attention * (2 + attention_repeats)) / self.tp

    def _data_traffic(self, stage: int) -> float:
        (own, staying), m = self._parameters(stage), self.microbatches
        matrices = sum(own, Bytes())
        grads, weights = matrices.grads, matrices.weights
        if self.transient_grads:
            grads *= m
        if self.transient_weights:  # gathered for each pass; the head goes forward and backward in one
            head = own[-1].weights if stage == self.pp - 1 else 0
            size = self.s.segment_size  # a recomputed segment's last layer keeps its weights for going backward
            turning = [i for chunk in self._chunks(stage) for i in chunk[size - 1 :: size]] if size else []
            spared = sum(self.blocks[1 + i][0].weights for i in turning)
            weights = m * ((2 + self.repeats) * (weights - head) + head - spared)
        over_shards = self.wire * (grads + staying.grads) + weights + staying.weights
        over_replicas = 2 * self.wire * (matrices + staying).grads / self.shards
        return over_shards * (1 - 1 / self.shards) + over_replicas * (1 - 1 / self.replicas)

"""Put the parts together: each gets its groups and its own few settings."""

import math

import torch

from data.tokenizer import Tokenizer
from model.decoder import Decoder
from model.linear import ColumnLinear, RowLinear
from model.sampling import sample
from parallel.data import DataParallel
from parallel.grid import Grid
from parallel.pipeline import Pipeline
from parallel.shard import shard_of
from precision.fp8 import Fp8, Fp8Matmuls
from precision.policy import Policy
from precision.scaler import LossScaler
from run.resolve import chunk_sizes
from run.settings import Settings

LARGEST_SAMPLED_MODEL = 20e6  # parameters: the closing sample is drawn on one CPU


def build(s: Settings, grid: Grid) -> tuple[DataParallel, Pipeline, Fp8 | None]:
    """This rank's part of a freshly initialised model: who holds its parameters, and who runs its layers."""
    policy = Policy.of(s)
    model = Decoder(
        s,
        grid,
        policy.compute,
        sequence_parallel=s.sequence_parallel,
        chunk_sizes=chunk_sizes(s),
        segment_size=s.recompute_every,
        recompute_attention=s.selective_activation_checkpointing,
        triton=s.kernels == "triton",
    )
    store = DataParallel(model.named(), model.blocks(), grid, s, policy.compute, policy.wire)
    store.fill(lambda name, shard: shard.initial_value(name, s.seed, grid.device))
    split_backward = s.pipeline_schedule == "zero-bubble"
    pipeline = Pipeline(model.chunks, model.head, store, grid.pp, s.recompute_every > 0, split_backward)
    return store, pipeline, _use_fp8(s, model, store) if s.fp8 else None


def _use_fp8(s: Settings, model: Decoder, store: DataParallel) -> Fp8:
    """Each layer has four linears. The embedding and the logits stay in bf16."""
    keep_weights = not any(bucket.transient_weights for bucket in store.buckets)
    fp8 = Fp8(4 * len(s.pattern), store.grid.device, s.fp8_recipe == "delayed", s.fp8_wgrad, keep_weights)
    for index, layer in model.layers.items():
        linears = [module for module in layer.modules() if isinstance(module, ColumnLinear | RowLinear)]
        for number, linear in enumerate(linears, start=4 * int(index)):
            linear.matmuls = Fp8Matmuls(fp8, number)
    return fp8


def make_scaler(s: Settings) -> LossScaler:
    return LossScaler(
        s.loss_scale or s.init_loss_scale,
        s.growth_interval,
        s.hysteresis,
        min_scale=s.min_loss_scale,
        fixed=s.loss_scale is not None,
        enabled=s.precision == "fp16",
    )


def whole_shapes(s: Settings, trainable_only: bool = False) -> dict[str, tuple[int, ...]]:
    """Every tensor of the whole model, by name. Parameters are born without memory, so this takes none."""
    parameters = Decoder(s, Grid()).named()
    return {name: shard_of(p).shape for name, p in parameters.items() if p.requires_grad or not trainable_only}


def count_parameters(s: Settings) -> int:
    return sum(map(math.prod, whole_shapes(s, trainable_only=True).values()))


def show_sample(s: Settings, store: DataParallel, tokenizer: Tokenizer) -> None:
    """Print what a small model has learned. All ranks call this; the first gathers the weights and samples alone."""
    if count_parameters(s) > LARGEST_SAMPLED_MODEL:
        return
    weights = store.whole(lambda bucket: bucket.master, whole_shapes(s))
    if store.grid.world.rank == 0:
        model = Decoder(s, Grid())
        copy = DataParallel(model.named(), model.blocks(), Grid(), Settings(), torch.float32)
        copy.fill(lambda name, _: weights[name])
        choices = min(s.vocabulary, tokenizer.vocab_size)
        tokens = sample(model, list(tokenizer.encode("    def ")), 300, s.seq_length, choices, temperature=0.6)
        text = "".join(c for c in tokenizer.decode(tokens) if c.isprintable() or c == "\n")
        print(f"\nA sample of what it has learned:\n\n{text}", flush=True)

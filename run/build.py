"""Put the parts together: each gets its groups and its own few settings."""

import math
from dataclasses import replace
from itertools import islice

from data.tokenizer import Tokenizer
from errors import require
from model.decoder import Decoder
from model.linear import Linear
from model.lora import add_adapters, matches
from model.sampling import generate
from parallel.data import DataParallel
from parallel.grid import Grid
from parallel.pipeline import Pipeline
from parallel.shard import shard_of
from precision.fp8 import Fp8, Fp8Matmuls
from precision.policy import Policy
from precision.scaler import LossScaler
from run.layout import chunk_sizes
from run.replay import Replayed, worth_replaying
from run.settings import Settings

PROMPTS = ("    def ", "        if ", "    raise ", "    return ")
LARGEST_SAMPLED_MODEL = 20e6  # parameters: the closing sample is drawn on one CPU


def build(s: Settings, grid: Grid) -> tuple[DataParallel, Pipeline, Fp8 | None]:
    """This rank's part of a freshly initialised model: who holds its parameters, and who runs its layers."""
    require(count_parameters(s), f"--freeze {' '.join(s.freeze or [])} leaves nothing to train")
    fp8 = None
    if s.fp8:
        keep_weights = not s.shards_weights or grid.shards.size == 1
        fp8 = Fp8(4 * len(s.pattern), grid.device, s.fp8_recipe == "delayed", s.fp8_wgrad, keep_weights)
    model = make_model(s, grid, fp8)
    store = hold(model, s, grid)
    store.fill(lambda name, shard: shard.initial_value(name, s.seed, grid.device))
    pipeline = (Replayed if worth_replaying(s, grid) else Pipeline)(
        model.chunks,
        model.head,
        store,
        grid.pp,
        recompute=s.recompute_every > 0,
        split_backward=s.pipeline_schedule == "zero-bubble",
        keep_every=max(1, s.recompute_every * s.nested_recompute),
    )
    return store, pipeline, fp8


def make_model(s: Settings, grid: Grid, fp8: Fp8 | None = None) -> Decoder:
    """Its parameters have shapes, but no memory yet."""
    model = Decoder(
        s,
        grid,
        Policy.of(s),
        sequence_parallel=s.sequence_parallel,
        chunk_sizes=chunk_sizes(s) if grid.pp.size > 1 else (),
        segment_size=min(1, s.recompute_every) if s.nested_recompute else s.recompute_every,
        recompute_attention=s.selective_activation_checkpointing,
        triton=s.kernels == "triton" and grid.device.type == "cuda",
    )
    if fp8:  # four linears per layer; the embedding and the logits stay in bf16
        for index, layer in model.layers.items():
            linears = [module for module in layer.modules() if isinstance(module, Linear)]
            for number, linear in enumerate(linears, start=4 * int(index)):
                linear.matmuls = Fp8Matmuls(fp8, number)
    if s.lora_dim:
        add_adapters(model, s)
    for name, parameter in model.named().items():
        if matches(name, s.freeze or []):
            parameter.requires_grad_(False)
    return model


def hold(model: Decoder, s: Settings, grid: Grid) -> DataParallel:
    policy = Policy.of(s)
    return DataParallel(model.named(), model.blocks(), grid, s, policy.compute, policy.wire)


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
    """Every tensor of the whole model, by name."""
    parameters = make_model(s, Grid()).named()
    return {name: shard_of(p).shape for name, p in parameters.items() if p.requires_grad or not trainable_only}


def count_parameters(s: Settings) -> int:
    """Those that are trained."""
    return sum(map(math.prod, whole_shapes(s, trainable_only=True).values()))


def show_sample(s: Settings, store: DataParallel, tokenizer: Tokenizer) -> None:
    """Print what a small model has learned. All ranks call this; the first gathers the weights and samples alone."""
    shapes = whole_shapes(s)
    if sum(map(math.prod, shapes.values())) > LARGEST_SAMPLED_MODEL:
        return
    weights = store.whole(lambda bucket: bucket.master, shapes)
    if store.grid.world.rank == 0:
        s = replace(s, precision="fp32", freeze=["*"])
        model = make_model(s, Grid())
        hold(model, s, Grid()).fill(lambda name, _: weights[name])
        print("\nA sample of what it has learned:\n")
        choices = min(s.vocabulary, tokenizer.vocab_size)
        for prompt in map(tokenizer.encode, PROMPTS):
            tokens = islice(generate(model, prompt, context=s.seq_length, choices=choices, temperature=0.5), 54)
            text = "".join(c for c in tokenizer.decode([*prompt, *tokens]) if c.isprintable() or c == "\n")
            print(text.rstrip(), flush=True)

"""Put the parts together: each gets its groups and its own few settings."""

import math

from errors import require
from model import flops
from model.decoder import Decoder
from model.linear import Linear
from model.lora import add_adapters, matches
from parallel.data import ParameterStore
from parallel.grid import Grid
from parallel.pipeline import Pipeline
from parallel.spec import spec_of
from precision.fp8 import Fp8, Fp8Matmuls
from precision.policy import Policy
from precision.scaler import LossScaler
from run.layout import chunk_sizes
from run.replay import Replayed, worth_replaying
from run.settings import Settings


def build(s: Settings, grid: Grid) -> tuple[ParameterStore, Pipeline, Fp8 | None]:
    """This rank's part of a freshly initialised model: who holds its parameters, and who runs its layers."""
    require_trainable(s)
    fp8 = None
    if s.fp8:
        keep_weights = not s.shards_weights or grid.shards.size == 1
        fp8 = Fp8(4 * len(s.pattern), grid.device, s.fp8_recipe == "delayed", s.fp8_wgrad, keep_weights)
    model = make_model(s, grid, fp8)
    store = hold(model, s, grid)
    store.fill(lambda name, spec: spec.initial_value(name, s.seed, grid.device))
    pipeline = (Replayed if worth_replaying(s, grid) else Pipeline)(
        model.chunks,
        model.head,
        store,
        grid.pp,
        recompute=s.recompute_every > 0,
        split_backward=s.pipeline_schedule == "zero-bubble",
        keep_every=s.recompute_every // s.segment_size if s.recompute_every else 1,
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
        segment_size=s.segment_size,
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


def hold(model: Decoder, s: Settings, grid: Grid) -> ParameterStore:
    policy = Policy.of(s)
    return ParameterStore(model.named(), model.blocks(), grid, s, policy.compute, policy.wire)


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
    return {name: spec_of(p).shape for name, p in parameters.items() if p.requires_grad or not trainable_only}


def count_parameters(s: Settings) -> int:
    """Those that are trained."""
    return sum(map(math.prod, whole_shapes(s, trainable_only=True).values()))


def require_trainable(s: Settings) -> None:
    require(count_parameters(s), f"--freeze {' '.join(s.freeze or [])} leaves nothing to train")


def training_flops(s: Settings) -> int:
    """Per token, from the whole model's own matrices, of which some may be frozen."""
    embedding, *blocks = make_model(s, Grid()).blocks()
    total, gradient_passes = 0, any(p.requires_grad for p in embedding.parameters())
    for block, kind in zip(blocks, [*s.pattern, "head"]):
        gradient_passes |= any(p.requires_grad for p in block.parameters())
        cost = 2 * flops.scores(s.hidden_size, s.seq_length) if kind == "*" else 0
        for p in block.parameters():
            if spec_of(p).matrix:
                outputs, inputs = spec_of(p).shape
                cost += flops.linear(inputs, outputs, frozen=gradient_passes and not p.requires_grad)
        total += cost if gradient_passes else flops.forward_only(cost)
    return total

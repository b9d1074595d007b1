"""Memory, traffic and pipeline bubbles of a run, before it is launched. Needs no GPU.

Takes the flags of train.py; --devices and --num-nodes give the number of GPUs.

    plait plan --config configs/evo2-7b.yaml --devices 8 --num-nodes 2 --tensor-parallel-size 2
"""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from data.tokenizer import load_tokenizer
from errors import Parser, UserError, flag
from parallel.schedule import duration, simulate
from run.build import count_parameters, require_trainable, training_flops, whole_shapes
from run.costs import Costs
from run.flags import parse_with_flags
from run.parse import convert, load
from run.resolve import resolve
from run.settings import Settings

GIB = 2**30
DRAWN_TIME = 110  # characters
TIED_TO_A_LAYOUT: dict[str, Any] = dict.fromkeys(("grad_acc_batches", "pipeline_layers", "hybrid_shard_size"))
HEADROOM = 0.9  # of a card; the rest goes to CUDA, NCCL and the allocator's gaps


def main(argv: list[str]) -> None:
    parser = Parser("plait plan", __doc__)
    parser.add_argument("--gpu-memory", metavar="GIB", default="80", help="of one card (default: 80)")
    args, flags = parse_with_flags(parser, argv)
    card, given = convert(args.gpu_memory, float, "--gpu-memory") * GIB, load(flags)
    given.vocab_size = given.vocab_size or load_tokenizer(given).vocab_size
    costs = costs_of(given)
    s, gpus = costs.s, count_gpus(given)
    require_trainable(s)

    total, tokens = sum(map(math.prod, whole_shapes(s).values())), s.global_batch * s.seq_length
    print(f"model   {count_parameters(s):,} trained parameters of {total:,} values, layers {s.pattern}")
    print(f"step    {tokens:,} tokens, {tokens * training_flops(s) / 1e12:,.1f} TFLOP")
    print(f"layout  {gpus} GPU(s), {s.precision}, {describe(costs)}")
    print(f"batch   {costs.microbatches} micro-batch(es) of {s.micro_batch} per rank")
    for title, measure in (("GiB held by a rank", costs.memory), ("GiB sent by a rank per step", costs.traffic)):
        print(f"\n{title:28}" + "".join(f"{name:>12}" for name in (*measure(0), "total")))
        for stage in range(costs.pp):
            sizes = list(measure(stage).values())
            print(f"{f'stage {stage}':28}" + "".join(f"{size / GIB:12.2f}" for size in (*sizes, sum(sizes))))
    if costs.pp > 1:
        print(f"\n{s.pipeline_schedule}: idle {bubble(costs):.1%} of the time, if the stages take equally long")
        print("\n".join(timeline(costs)))

    verdict = "fits" if peak(costs) <= HEADROOM * card else "does not fit"
    print(f"\nThis layout {verdict} cards of {card / GIB:g} GiB, with {1 - HEADROOM:.0%} to spare.", end=" ")
    fitting = alternatives(replace(given, global_batch_size=s.global_batch), card)
    print("These do, the likely fastest first:" if fitting else "Nor does any usual one: use more GPUs.")
    for other in fitting[:8]:
        sent = max(sum(other.traffic(stage).values()) for stage in range(other.pp))
        print(f"  {describe(other):84}{peak(other) / GIB:6.1f} GiB{bubble(other):5.0%} idle{sent / GIB:8.1f} GiB sent")
    if fitting:
        print("For the first:", " ".join(flags_of(fitting[0].s, given)))


def count_gpus(given: Settings) -> int:
    return (given.devices or 1) * (given.num_nodes or 1)


def costs_of(given: Settings) -> Costs:
    return Costs(resolve(given, count_gpus(given), given.devices or 1, planning=True), count_gpus(given))


def describe(costs: Costs) -> str:
    s = costs.s
    dp = costs.shards * costs.replicas // costs.cp
    parts = [f"TP {costs.tp} x CP {costs.cp} x DP {dp} x PP {costs.pp}", f"micro-batch {s.micro_batch}"]
    if dp * costs.cp > 1:
        parts.append(f"sharding {s.sharding}")
    if s.recompute_every:
        parts.append(f"recompute every {s.recompute_every}{' nested' if s.nested_recompute else ''}")
    return ", ".join(parts)


def flags_of(s: Settings, given: Settings) -> list[str]:
    """What to add to the given flags."""
    sizes = ("tensor_parallel_size", "context_parallel_size", "pipeline_model_parallel_size")
    flags = [f"{flag(name)} {getattr(s, name)}" for name in (*sizes, "global_batch_size", "sharding")]
    flags += [f"{flag(name)} none" for name in TIED_TO_A_LAYOUT if getattr(given, name)]
    if given.selective_activation_checkpointing:
        flags.append("--no-selective-activation-checkpointing")
    if not s.recompute_every:
        return [*flags, "--no-activation-checkpointing"]
    nested = "--nested-recompute" if s.nested_recompute else "--no-nested-recompute"
    every = f"--activation-checkpoint-recompute-num-layers {s.recompute_every}"
    return [*flags, "--activation-checkpointing", every, nested]


def peak(costs: Costs) -> float:
    return max(sum(costs.memory(stage).values()) for stage in range(costs.pp))


def bubble(costs: Costs) -> float:
    v = costs.s.chunks_per_stage
    return 1 - 3 * v * costs.microbatches / max(simulate(costs.pp, v, costs.microbatches, costs.kinds).values())


def timeline(costs: Costs) -> list[str]:
    """A row per stage and a character per unit of time. A stage's odd chunks are in lower case."""
    ends = simulate(costs.pp, costs.s.chunks_per_stage, costs.microbatches, costs.kinds)
    rows = [["."] * max(ends.values()) for _ in range(costs.pp)]
    for op, end in ends.items():
        length = duration(op, costs.kinds)
        letter = op.kind.lower() if op.chunk // costs.pp % 2 else op.kind
        rows[op.chunk % costs.pp][end - length : end] = letter * length
    half = DRAWN_TIME // 2
    cut = [row if len(row) <= DRAWN_TIME else [*row[:half], " ~ ", *row[-half:]] for row in rows]
    return [f"stage {stage:<3}{''.join(row)}" for stage, row in enumerate(cut)]


def alternatives(given: Settings, card: float) -> list[Costs]:
    """For each way to divide the GPUs, the cheapest sharding and recompute that fit."""
    gpus, layers, found = count_gpus(given), len(given.pattern), []
    sizes = [n for n in range(1, gpus + 1) if gpus % n == 0]
    every = "activation_checkpoint_recompute_num_layers"
    recomputes: list[dict] = [{}, {every: 1}, {every: math.isqrt(layers), "nested_recompute": True}]
    cleared = replace(given, activation_checkpointing=None, **TIED_TO_A_LAYOUT)
    cleared = replace(cleared, activation_checkpoint_recompute_num_layers=None, nested_recompute=False)
    cleared.selective_activation_checkpointing = False
    for tp, cp, pp in product(sizes, repeat=3):
        if tp > (given.devices or 1) or gpus % (tp * cp * pp):
            continue
        split = replace(cleared, tensor_parallel_size=tp, context_parallel_size=cp, pipeline_model_parallel_size=pp)
        for recompute, sharding in product(recomputes, ("optimizer", "full")):
            with suppress(UserError):  # the layout breaks a rule
                costs = costs_of(replace(split, sharding=sharding, **recompute))
                if peak(costs) <= HEADROOM * card:
                    found.append(costs)
                    break

    def waste(costs: Costs) -> tuple[float, ...]:
        """Recompute and bubbles first; then how finely a layer's work is cut; then traffic."""
        work = 1 + costs.repeats / 3
        return round(work / (1 - bubble(costs)), 1), costs.tp * costs.cp, sum(costs.traffic(0).values())

    return sorted(found, key=waste)

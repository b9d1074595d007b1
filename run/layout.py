"""How the work is divided among the ranks: the rules that a layout must meet, batch sizes, and pipeline stages."""

import math

from ckpt import directory
from ckpt.index import read_index
from errors import UserError, flag, require
from model import flops
from parallel.schedule import balance
from run.settings import Settings

DEFAULT_BATCH = 24
# An unset micro-batch is the largest whose tokens x width x layers on a rank stay below this: about 30 GB on a GPU.
ACTIVATION_BUDGET = {"cuda": 8e8, "cpu": 2e7}


def resolve_layout(s: Settings, world_size: int, ranks_per_node: int) -> None:
    _layout(s, world_size, ranks_per_node)
    _batch(s, world_size // s.model_parallel_size)
    _pipeline(s, world_size // s.model_parallel_size)


def require_divisor(divisor: int, name: str, number: int, what: str) -> None:
    if number % divisor:
        nearest = sorted((n for n in range(1, 4 * divisor) if number % n == 0), key=lambda n: abs(n - divisor))
        advice = " or ".join(map(str, sorted(nearest[:2])))
        raise UserError(f"{flag(name)} {divisor} does not divide {what} ({number}); try {advice}")


def _layout(s: Settings, world_size: int, ranks_per_node: int) -> None:
    tp, cp, pp = s.tensor_parallel_size, s.context_parallel_size, s.pipeline_model_parallel_size
    require(
        world_size % s.model_parallel_size == 0,
        f"the number of ranks ({world_size}) must be a multiple of --tensor-parallel-size {tp} x "
        f"--context-parallel-size {cp} x --pipeline-model-parallel-size {pp} = {s.model_parallel_size}; "
        f"try --devices {s.model_parallel_size}",
    )
    cut = {"the MLP width": s.mlp_width} | {f"{kind} filters": s.filters(kind) for kind in "SDH" if kind in s.pattern}
    if "*" in s.pattern:
        cut = {"heads": s.num_attention_heads, "key/value heads": s.kv_heads} | cut
    what = ", ".join(f"{name} ({number})" for name, number in cut.items())
    require_divisor(
        tp, "tensor_parallel_size", math.gcd(*cut.values()), f"all of {what}, that is, their common divisor"
    )
    require(
        cp == 1 or s.seq_length % (2 * cp) == 0,
        f"--seq-length {s.seq_length} must be a multiple of 2 x --context-parallel-size {cp}; "
        f"try {math.ceil(s.seq_length / (2 * cp)) * 2 * cp}",
    )
    if s.sharding == "hybrid":
        same_weights = world_size // (tp * pp)
        s.hybrid_shard_size = s.hybrid_shard_size or math.gcd(same_weights, _on_a_node(s, ranks_per_node))
        require_divisor(s.hybrid_shard_size, "hybrid_shard_size", same_weights, "DP x CP")
    require(s.sharding == "hybrid" or not s.hybrid_shard_size, "--hybrid-shard-size needs --sharding hybrid")
    require(not s.use_sharp or s.accelerator == "cuda", "--use-sharp needs GPUs; leave it out on a CPU")


def _on_a_node(s: Settings, ranks_per_node: int) -> int:
    """How many of a node's ranks hold the same weights."""
    ranks, cp = max(1, ranks_per_node // s.tensor_parallel_size), s.context_parallel_size
    return max(min(ranks, cp), ranks // s.pipeline_model_parallel_size) if s.use_tp_pp_dp_mapping else ranks


def _batch(s: Settings, dp: int) -> None:
    micro, accumulate = s.micro_batch_size, s.grad_acc_batches
    if not s.global_batch_size:
        s.global_batch_size = (micro or 1) * dp * (accumulate or 1) if micro or accumulate else DEFAULT_BATCH
        if saved := directory.published(s.folder / "checkpoints"):  # another layout must not change a run's batch
            then = read_index(saved[-1])["settings"]["global_batch_size"]
            require(
                s.global_batch == then or not accumulate,
                f"--grad-acc-batches {accumulate} now makes a global batch of {s.global_batch}, but {saved[-1]} had "
                f"{then}; give --global-batch-size in its place",
            )
            s.global_batch_size = then
    batch, unit = s.global_batch, (micro or 1) * dp * (accumulate or 1)
    given = {"--micro-batch-size": micro, "--grad-acc-batches": accumulate}
    factors = "".join(f"{name} {value} x " for name, value in given.items() if value) + f"{dp} data-parallel ranks"
    if micro and accumulate:
        way_out = f"leave out --grad-acc-batches, or try {unit}"
        require(batch == unit, f"--global-batch-size {batch} must equal {factors}; {way_out}")
    enough = math.ceil(batch / unit) * unit
    require(batch == enough, f"--global-batch-size {batch} must be a multiple of {factors}; try {enough}")
    s.micro_batch_size = micro or (batch // unit if accumulate else _choose_micro_batch(s, batch // dp))
    s.grad_acc_batches = None  # it has had its say, and another layout will need another
    tokens = s.micro_batch * s.seq_length // s.context_parallel_size
    require(
        not s.sequence_parallel or tokens % s.tensor_parallel_size == 0,
        f"--tensor-parallel-size {s.tensor_parallel_size} does not divide a rank's {tokens} tokens per micro-batch; "
        "change --seq-length, or add --no-sequence-parallel",
    )


def _choose_micro_batch(s: Settings, per_rank: int) -> int:
    """The largest that keeps within the budget and leaves enough micro-batches to fill the pipeline."""
    pp = s.pipeline_model_parallel_size
    cost = s.seq_length * s.hidden_size * len(s.pattern) / (s.tensor_parallel_size * s.context_parallel_size)
    most = min(per_rank if pp == 1 else per_rank // (2 * pp), int(ACTIVATION_BUDGET[s.accelerator] / cost))
    rounds = pp if s.chunks_per_stage > 1 else 1
    return max((n for n in range(1, most + 1) if per_rank % (n * rounds) == 0), default=1)


def _pipeline(s: Settings, dp: int) -> None:
    pp, v, layers = s.pipeline_model_parallel_size, s.chunks_per_stage, len(s.pattern)
    s.pipeline_schedule = s.pipeline_schedule or ("interleaved" if v > 1 else "1f1b")
    require(
        (s.pipeline_schedule == "interleaved") == (v > 1),
        f"--virtual-pipeline-model-parallel-size {v} does not go with --pipeline-schedule {s.pipeline_schedule}: "
        "interleaved takes 2 or more chunks per stage, and the others 1",
    )
    if v > 1:
        require(pp > 1, "an interleaved pipeline needs --pipeline-model-parallel-size 2 or more")
        microbatches = s.global_batch // (dp * s.micro_batch)
        enough = math.ceil(microbatches / pp) * pp * dp * s.micro_batch
        require(
            microbatches % pp == 0,
            f"an interleaved pipeline needs a multiple of --pipeline-model-parallel-size {pp} micro-batches, but "
            f"--global-batch-size {s.global_batch} makes {microbatches}; try {enough}",
        )
    require(
        pp * v <= layers,
        f"--pipeline-model-parallel-size {pp} with {v} chunk(s) per stage needs {pp * v} layers, "
        f"but the model has {layers}; use fewer stages",
    )
    sizes = chunk_sizes(s)
    require(
        len(sizes) == pp * v and sum(sizes) == layers and all(sizes),
        f"--pipeline-layers {' '.join(map(str, sizes))} must be {pp * v} positive numbers that add up to {layers}",
    )


def flops_per_token(s: Settings) -> list[int]:
    """Of each layer; the last one's includes the logits."""
    costs = flops.layers(
        s.pattern, s.hidden_size, s.mlp_width, s.gated, s.num_attention_heads, s.kv_heads, s.seq_length
    )
    return [*costs[:-1], costs[-1] + flops.linear(s.hidden_size, s.vocabulary)]


def chunk_sizes(s: Settings) -> list[int]:
    return s.pipeline_layers or balance(flops_per_token(s), s.pipeline_model_parallel_size * s.chunks_per_stage)

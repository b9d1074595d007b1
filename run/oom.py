"""Running out of memory ends in one message, with the settings that would help this run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from errors import UserError
from parallel.grid import Grid
from run.settings import Settings


@contextmanager
def explain_out_of_memory(s: Settings, grid: Grid) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_gpu = grid.device.type == "cuda" and "out of memory" in str(error)
        on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if not (on_gpu or on_host or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise UserError(
            f"rank {grid.world.rank} ran out of {'host' if on_host else 'GPU'} memory. Try: "
            f"{'; '.join(_remedies(s, grid, on_host))}. `plait plan` with the same flags shows what takes the memory, "
            "and which layouts fit"
        ) from None


def _remedies(s: Settings, grid: Grid, on_host: bool) -> list[str]:
    """Those that are not yet in use, roughly the cheapest first."""
    can_shard = grid.dp_size * grid.cp.size > 1 and s.sharding != "full"
    helps = {
        f"a smaller --micro-batch-size than {s.micro_batch}": s.micro_batch > 1,
        "--sequence-parallel": grid.tp.size > 1 and not s.sequence_parallel,
        "--no-selective-activation-checkpointing with --activation-checkpointing": s.selective_activation_checkpointing,
        "--activation-checkpointing": not (s.recompute_every or s.selective_activation_checkpointing),
        f"a smaller --activation-checkpoint-recompute-num-layers than {s.recompute_every}": s.recompute_every > 1,
        "--nested-recompute": s.recompute_every > 1 and not s.nested_recompute,
        "--sharding full": can_shard,
        "--optimizer-cpu-offload": not (on_host or s.optimizer_cpu_offload),
        "a larger --tensor-parallel-size, --pipeline-model-parallel-size or --context-parallel-size": not on_host,
        f"a shorter --seq-length than {s.seq_length}, or a smaller model": True,
    }
    return [remedy for remedy, applies in helps.items() if applies]

"""The peak memory of one rank of a large layout, measured on a single GPU, beside what `plait plan` predicts.

    python benchmarks/memory.py --config configs/evo2-40b.yaml --devices 8 --num-nodes 8

The other ranks are PyTorch's fake process group, so the numbers computed are meaningless; the allocations are real.
It takes the last context-parallel rank of the stage that is predicted to be fullest.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from data.tokenizer import ByteTokenizer
from parallel.grid import make_grid
from precision.adamw import AdamW
from run.build import build
from run.feed import feed, open_data
from run.flags import read_flags
from run.parse import load
from run.state import Progress
from tools.plan import GIB, costs_of


def main() -> None:
    costs = costs_of(load(read_flags(sys.argv[1:]) | {"mock_data": True}))
    s, stage = costs.s, max(range(costs.pp), key=lambda stage: sum(costs.memory(stage).values()))
    per_stage = costs.tp * costs.shards * costs.replicas
    rank = stage * per_stage + (costs.cp - 1) * costs.tp
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=per_stage * costs.pp)
    with mock.patch.object(dist, "new_group", lambda ranks, *_, real=dist.new_group: real(ranks)):  # none on gloo
        grid = make_grid(s, torch.device("cuda", 0) if s.accelerator == "cuda" else torch.device("cpu"), {})

    store, pipeline, _ = build(s, grid)
    optimizer, samples = (
        AdamW(store.trainable, s, s.kernels == "triton"),
        open_data(s, ByteTokenizer(), Progress(segments=[s.global_batch])).train,
    )
    ((batches, count),) = feed(samples, 0, range(1), s, grid, training=True)
    torch.cuda.reset_peak_memory_stats()
    pipeline.run(batches[: 2 * costs.pp], 1 / count)  # more micro-batches hold no more memory
    store.finish_grads()
    optimizer.step(s.lr, 1.0)
    predicted = {name: round(size / GIB, 2) for name, size in costs.memory(stage).items()}
    measured = round(torch.cuda.max_memory_allocated() / GIB, 2)
    print(json.dumps({"measured_gib": measured, "predicted_gib": round(sum(predicted.values()), 2), **predicted}))


if __name__ == "__main__":
    main()

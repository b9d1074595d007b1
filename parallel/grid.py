"""The ranks as a four-dimensional array: a group is a line, or a plane, through it.

    TP 2, DP 2, PP 2:    stage 0   [[0, 1],       stage 1   [[4, 5],      tp groups: 01 23 45 67
                                    [2, 3]]                  [6, 7]]      dp groups: 02 13 46 57
                                                                          pp groups: 04 15 26 37
TP talks most, so it varies fastest and stays inside a node. One process is the 1 x 1 x 1 x 1 grid.
"""

import math
import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parallel.collectives import Group
from parallel.settings import LayoutSettings


def rank_groups(settings: LayoutSettings, world_size: int, *axes: str) -> list[list[int]]:
    """Every set of ranks that differ only along `axes`."""
    tp, cp, pp = settings.tensor_parallel_size, settings.context_parallel_size, settings.pipeline_model_parallel_size
    sizes = {"tp": tp, "cp": cp, "pp": pp, "dp": world_size // (tp * cp * pp)}
    order = ["dp", "pp", "cp", "tp"] if settings.use_tp_pp_dp_mapping else ["pp", "dp", "cp", "tp"]  # slowest first
    ranks = torch.arange(world_size).view([sizes[axis] for axis in order])
    chosen_last = sorted(range(4), key=lambda dim: order[dim] in axes)
    return ranks.permute(chosen_last).reshape(-1, math.prod(sizes[axis] for axis in axes)).tolist()


@dataclass
class Grid:
    """This rank's device and groups. `Grid()` is a single process on the CPU."""

    device: torch.device = torch.device("cpu")
    world: Group = field(default_factory=Group)
    host: Group = field(default_factory=Group)  # all ranks again, on the CPU, for the thread that saves
    tp: Group = field(default_factory=Group)
    cp: Group = field(default_factory=Group)
    pp: Group = field(default_factory=Group)
    ends: Group = field(default_factory=Group)  # the first and last stage, which both hold a tied embedding
    # The ranks along dp and cp hold the same weights. `sharding` sees them as a rectangle, shards x replicas.
    shards: Group = field(default_factory=Group)
    replicas: Group = field(default_factory=Group)
    dp_rank: int = 0
    dp_size: int = 1

    def close(self) -> None:
        for group in vars(self).values():
            if isinstance(group, Group) and group.handle is not None:
                dist.destroy_process_group(group.handle)


def make_grid(settings: LayoutSettings, device: torch.device, nccl_options: dict[str, dict[str, Any]]) -> Grid:
    """All ranks call this, once the default process group exists. A group's name is its key in `nccl_options`."""
    world_size, me = dist.get_world_size(), dist.get_rank()
    timeout = timedelta(minutes=settings.distributed_timeout_minutes)

    def along(*axes: str) -> list[list[int]]:
        return rank_groups(settings, world_size, *axes)

    def create(name: str, groups: list[list[int]], on_host: bool = False) -> Group:
        mine = Group([me])
        for ranks in groups:  # all ranks make all groups, in one order, and keep their own
            if len(ranks) > 1:
                options = _nccl(nccl_options[name], timeout) if device.type == "cuda" and name in nccl_options else None
                handle = dist.new_group(ranks, timeout, "gloo" if on_host else None, options)
                if me in ranks:
                    mine = Group(ranks, ranks.index(me), handle)
        return mine

    same_weights = torch.tensor(along("dp", "cp"))  # [tp*pp, dp*cp]
    width = settings.shard_count(same_weights.size(1))
    rectangles = same_weights.unflatten(1, (-1, width))  # [tp*pp, replicas, shards]
    shards = create("intra_dp_cp" if settings.sharding == "hybrid" else "dp_cp", rectangles.flatten(0, 1).tolist())
    replicas = create("dp_cp", rectangles.mT.flatten(0, 1).tolist())
    if settings.use_sharp:
        # NCCL reads this variable at a group's first collective, and a switch has room for few groups.
        os.environ["NCCL_COLLNET_ENABLE"] = "1"
        (replicas if replicas.size > 1 else shards).all_reduce(torch.zeros(1, device=device)).wait().cpu()
        os.environ["NCCL_COLLNET_ENABLE"] = "0"

    (dp,) = (ranks for ranks in along("dp") if me in ranks)
    return Grid(
        device=device,
        world=create("default", [list(range(world_size))]),
        host=create("host", [list(range(world_size))], on_host=True),
        tp=create("tp", along("tp")),
        cp=create("cp", along("cp")),
        pp=create("pp", along("pp")),
        ends=create("embd", [sorted({ranks[0], ranks[-1]}) for ranks in along("pp")]),
        shards=shards,
        replicas=replicas,
        dp_rank=dp.index(me),
        dp_size=len(dp),
    )


def _nccl(values: dict[str, Any], timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    for key, value in values.items():
        setattr(options if key == "is_high_priority_stream" else options.config, key, value)
    return options

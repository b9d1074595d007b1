"""The arithmetic of parallelism that needs no second process: rank groups, schedules, slices."""

import itertools
import json
import math
import random

import pytest
import torch
from harness import GOLDEN

from parallel.collectives import Group
from parallel.grid import rank_groups
from parallel.schedule import Op, Transfer, balance, order, program, simulate
from parallel.settings import LayoutSettings
from parallel.spec import Spec, constant

AXES = {"tp": "tp", "cp": "cp", "pp": "pp", "dp": "dp", "dp_cp": "dp cp", "mp": "tp pp", "tp_dp_cp": "tp dp cp"}


def test_rank_groups_are_megatrons():
    cases = [c for c in json.loads((GOLDEN / "ranks" / "ranks.json").read_text())["cases"] if c.get("groups")]
    assert len({case["order"] for case in cases}) == 2
    for case in cases:
        layout = LayoutSettings(
            tensor_parallel_size=case["tp"],
            context_parallel_size=case["cp"],
            pipeline_model_parallel_size=case["pp"],
            use_tp_pp_dp_mapping=case["order"] == "tp-cp-ep-pp-dp",
        )
        for name in AXES.keys() & case["groups"].keys():
            assert rank_groups(layout, case["world_size"], *AXES[name].split()) == case["groups"][name], (case, name)


def test_the_orders_in_the_docstring():
    def text(*arguments):
        return " ".join(f"{op.kind}{op.microbatch}" for op in order(*arguments))

    assert text(0, 2, 1, 4, "FB") == "F0 F1 B0 F2 B1 F3 B2 B3"
    assert text(1, 2, 1, 4, "FBW") == "F0 B0 F1 B1 W0 F2 B2 W1 F3 B3 W2 W3"


def idle(stages, chunks, microbatches, kinds):
    return max(simulate(stages, chunks, microbatches, kinds).values()) / chunks - 3 * microbatches


def most_held(stages, microbatches, kinds):
    change = {"F": 1, kinds[-1]: -1}
    orders = (order(stage, stages, 1, microbatches, kinds) for stage in range(stages))
    return max(max(itertools.accumulate(change.get(op.kind, 0) for op in ops)) for ops in orders)


@pytest.mark.parametrize(("stages", "rounds"), list(itertools.product([2, 3, 4, 8], [1, 2, 5])))
def test_bubbles_equal_theory(stages, rounds):
    m = stages * rounds
    assert idle(stages, 1, m, "FB") == 3 * (stages - 1)
    assert idle(stages, 1, m, "FBW") == stages - 1
    for v in (2, 3):
        assert idle(stages, v, m, "FB") == pytest.approx(3 * (stages - 1) / v)
    assert most_held(stages, m, "FBW") == most_held(stages, m, "FB") == stages


def test_programs_finish_even_if_every_transfer_blocks():
    rng = random.Random(0)
    for _ in range(200):
        stages, kinds = rng.randint(2, 6), rng.choice(["F", "FB", "FBW"])
        v = 1 if kinds == "FBW" else rng.randint(1, 3)
        m = rng.randint(1, 9) if v == 1 else stages * rng.randint(1, 3)
        queues = [list(program(stage, stages, v, m, kinds)) for stage in range(stages)]
        have = [set() for _ in queues]  # the results that each stage has computed or received
        while any(queues):
            before = sum(map(len, queues))
            for stage, queue in enumerate(queues):
                if queue and isinstance(op := queue[0], Op):
                    needs = {"F": ("F", -1), "B": ("B", 1), "W": ("B", 0)}[op.kind]
                    if 0 <= op.chunk + needs[1] < stages * v:
                        assert Op(needs[0], op.microbatch, op.chunk + needs[1]) in have[stage]
                    assert op.kind == "F" or op._replace(kind="F") in have[stage]
                    assert op not in have[stage]
                    have[stage].add(queue.pop(0))
                elif queue and isinstance(op, Transfer) and op.source.chunk % stages == stage:
                    other = op.target.chunk % stages
                    if queues[other][:1] == [op]:
                        assert op.source in have[stage]
                        have[other].add(queue.pop(0).source)
                        queues[other].pop(0)
            assert sum(map(len, queues)) < before, (stages, v, m, kinds)
        assert len(set().union(*have)) == len(kinds) * m * stages * v


def test_balance_is_optimal():
    rng = random.Random(1)
    for _ in range(100):
        costs = [rng.randint(1, 20) for _ in range(rng.randint(1, 9))]
        chunks = rng.randint(1, len(costs))

        def worst(cuts, costs=costs):
            return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

        sizes = balance(costs, chunks)
        assert len(sizes) == chunks and sum(sizes) == len(costs) and min(sizes) > 0
        best = min(map(worst, itertools.combinations(range(1, len(costs)), chunks - 1)))
        assert worst(list(itertools.accumulate(sizes))[:-1]) == best


def test_slices_agree_with_chunking_the_whole_tensor():
    rng = random.Random(2)
    for _ in range(300):
        tp, shape = rng.randint(1, 4), [rng.randint(1, 7) for _ in range(rng.randint(1, 2))]
        axis, (parts, multiple) = rng.choice([None, *range(len(shape))]), rng.choice([(1, 1), (2, 1), (1, 4)])
        if axis is not None and multiple == 1:
            shape[axis] *= tp * parts
        whole = torch.arange(1, math.prod(shape) + 1).view(shape)
        for rank in range(tp):
            spec = Spec(tuple(shape), constant(0), Group(list(range(tp)), rank), axis, parts, multiple)
            want = whole
            if axis is not None:
                padding = [*shape[:axis], -shape[axis] % (tp * multiple), *shape[axis + 1 :]]
                padded = torch.cat([whole, whole.new_zeros(padding)], axis)
                want = torch.cat([part.chunk(tp, axis)[rank] for part in padded.chunk(parts, axis)], axis)
            start, stop = sorted(rng.sample(range(want.numel() + 1), 2))
            got = torch.zeros(spec.local_shape, dtype=torch.int64)
            for local, box in spec.slices(start, stop):
                got[local] += whole[box]
            places = torch.arange(want.numel()).view(want.shape)
            assert torch.equal(got, want * ((start <= places) & (places < stop)))

"""The bytes that each axis sends in one step, against the formula in its module's docstring."""

from unittest import mock

import pytest
from harness import EVO2, LLAMA, observe, on_ranks, spelled_out

from parallel.data import ParameterStore
from run.parse import load
from tools.plan import costs_of

ONE_STEP = {"mock_data": True, "max_steps": 1, "limit_val_batches": 0, "micro": 1}
B, L, D, LAYERS, VALUE = 1, 16, 24, 5, 4  # fp32
HYENA_ONLY = EVO2 | {"hybrid_override_pattern": "SDH"}
CASES = {
    "tp": LLAMA | {"tp": 2},
    "tp without sp": LLAMA | {"tp": 2, "sequence_parallel": False},
    "hyena": HYENA_ONLY | {"cp": 4},
    "long hyena": HYENA_ONLY | {"cp": 4, "seq_length": 160},
    "attention": LLAMA | {"cp": 4},
    "pp": LLAMA | {"pp": 2},
    "interleaved": LLAMA | {"pp": 2, "v": 2},
    **{sharding: LLAMA | {"sharding": sharding} for sharding in ("none", "optimizer", "grad", "full")},
    "hybrid": LLAMA | {"sharding": "hybrid", "hybrid_shard_size": 2},
}


def sent(settings):
    """Bytes per group during the step, and the bytes of the buckets' weights by kind."""
    with mock.patch.object(ParameterStore, "whole"):
        seen = observe(settings)
    grid, sizes = seen["grid"], {"layers": 0, "ends": 0, "vectors": 0, "vectors copied": 0}
    for block, buckets in seen["store"].of_block.items():
        for bucket in buckets:
            kind = "vectors" if block is None else "ends" if type(block).__name__ == "Head" else "layers"
            sizes[kind] += bucket.weights.nbytes
            sizes["vectors copied"] += bucket.master.nbytes * bool(bucket.spec.copies)
    return {name: getattr(grid, name).bytes_sent for name in ("tp", "cp", "pp", "shards", "replicas")} | sizes


@pytest.fixture(scope="module")
def ranks():
    return dict(zip(CASES, on_ranks(4, sent, [case | ONE_STEP for case in CASES.values()])))


@pytest.mark.parametrize(("name", "units"), [("tp", 10), ("tp without sp", 8)])
def test_tensor(ranks, name, units):
    microbatches, unit = 4, B * L * D * VALUE // 2
    for rank in ranks[name]:
        per_microbatch = (units * LAYERS + 4) * unit + 2 * B * L * VALUE
        assert rank["tp"] == microbatches * per_microbatch + rank["vectors copied"]


@pytest.mark.parametrize("name", ["hyena", "long hyena"])
def test_hyena_traffic_does_not_grow_with_length(ranks, name):
    one_way = 8 * B * D * sum(6 + m for m in (6, 127, 16)) * VALUE
    assert [rank["cp"] for rank in ranks[name]] == [one_way, 2 * one_way, 2 * one_way, one_way]


def test_attention(ranks):
    g, piece = 12, B * L // 4
    assert {rank["cp"] for rank in ranks["attention"]} == {8 * LAYERS * (2 * 3 * piece * 2 * g + 2 * piece * D) * VALUE}


@pytest.mark.parametrize(("name", "boundaries"), [("pp", 1), ("interleaved", 3)])
def test_pipeline(ranks, name, boundaries):
    assert {rank["pp"] for rank in ranks[name]} == {4 * boundaries * B * L * D * VALUE}


@pytest.mark.parametrize("sharding", ["none", "optimizer", "grad", "full", "hybrid"])
def test_data(ranks, sharding):
    m, f = 2, 1 / 2 if sharding == "hybrid" else 3 / 4
    for rank in ranks[sharding]:
        matrices, vectors = rank["layers"] + rank["ends"], rank["vectors"]  # in fp32, G = W
        everything = matrices + vectors
        full = f * m * (3 * rank["layers"] + 2 * rank["ends"]) + f * 2 * vectors  # the head gathers once
        assert (rank["shards"], rank["replicas"]) == {
            "none": (0, 2 * f * everything),
            "optimizer": (f * 2 * everything, 0),
            "grad": (f * (m + 1) * matrices + f * 2 * vectors, 0),
            "full": (full, 0),
            "hybrid": (full, 2 * f * everything / 2),
        }[sharding]


@pytest.mark.parametrize("name", CASES)
def test_plan_predicts_the_busiest_ranks_traffic(ranks, name):
    given = load(spelled_out(CASES[name] | ONE_STEP | {"devices": 4, "precision": "fp32"}))
    costs = costs_of(given)
    for axis in ("tp", "cp", "pp", "dp"):
        sent = [rank["shards"] + rank["replicas"] if axis == "dp" else rank[axis] for rank in ranks[name]]
        predicted = max(costs.traffic(stage)[axis] for stage in range(costs.pp))
        assert predicted == pytest.approx(max(sent), rel=0.06), axis  # it leaves out the buckets' padding


def resident_bytes(settings):
    store = observe(settings)["store"]
    buffers = [x for b in store.trainable if b.spec.matrix for x in (b.weights, b.weight_shard, b.grads, b.grad_shard)]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().size() for x in buffers}
    masters = sum(b.master.nbytes for b in store.trainable if b.spec.matrix)
    return (sum(storages.values()) + 3 * masters) / sum(b.weights.numel() for b in store.trainable if b.spec.matrix)


def test_bytes_per_parameter():
    want = {"none": 18, "optimizer": 6 + 12 / 2, "grad": 2 + 16 / 2, "full": 18 / 2}
    cases = [LLAMA | ONE_STEP | {"precision": "bf16", "sharding": sharding} for sharding in want]
    assert [first for first, _ in on_ranks(2, resident_bytes, cases)] == list(want.values())

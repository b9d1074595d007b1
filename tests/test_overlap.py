"""When the executor fetches weights and sends gradients, and what it lets go of."""

import weakref
from unittest import mock

import pytest
from harness import LLAMA, observe, on_ranks, spelled_out

import train
from parallel.bucket import Bucket
from parallel.tape import Record
from run.parse import load
from tools.plan import costs_of

ONE_STEP = LLAMA | {"num_layers": 4, "mock_data": True, "max_steps": 1, "limit_val_batches": 0, "global_batch_size": 2}
FULL = {"sharding": "full"}
# e is the embedding, h the head and a digit a layer: +x fetches x's weights, and >x starts to all-reduce its gradient.
FORWARD = "+e +0 Fe +1 F0 +2 F1 +3 F2 +h F3 Fh"
TRACES = [
    (FULL, f"{FORWARD} +3 +2 B3 +1 B2 +0 B1 +e B0 Be"),
    (FULL | {"every": 1}, f"{FORWARD} +3 +2 B3 F2 +1 B2 F1 +e B1 +0 Fe F0 +e B0 Be"),
    (FULL | {"every": 2}, f"{FORWARD} +3 +2 B3 +e B2 +0 Fe +1 F0 F1 +0 B1 +e B0 Be"),
    (
        FULL | {"every": 3, "nested_recompute": True},
        f"{FORWARD} +3 +e B3 +0 Fe +1 F0 +2 F1 F2 +1 B2 F1 +e B1 +0 Fe F0 +e B0 Be",
    ),
    (FULL | {"every": 1, "freeze": ["embedding.*", "layers.[01].*"]}, f"{FORWARD} +3 +2 B3 F2 B2"),
    ({"sharding": "none"}, "Fe F0 F1 F2 F3 Fh >h B3 >3 B2 >2 B1 >1 B0 >0 Be >e"),
]


def trace(settings):
    events, names = [], {}

    def build(s, grid, real=train.build):
        store, pipeline, fp8 = real(s, grid)
        blocks = [block for segment in pipeline.chunks[0] for block in segment] + [pipeline.head]
        for block, name in zip(blocks, "e0123h", strict=True):
            names.update(dict.fromkeys([block, *store.of_block[block]], name))
            block.register_forward_pre_hook(lambda block, _: events.append(f"F{names[block]}"))
        return store, pipeline, fp8

    def gather(bucket, real=Bucket.gather_weights):
        if bucket.transient_weights and bucket.gathering is None:
            events.append(f"+{names[bucket]}")
        return real(bucket)

    def replica_sum(bucket, wire, real=Bucket.start_replica_sum):
        if bucket in names and bucket.replicas.size > 1:
            events.append(f">{names[bucket]}")
        real(bucket, wire)

    def forward(record, block, *rest, real=Record.forward):
        record.name = names[block]
        return real(record, block, *rest)

    def backward(record, grads, real=Record.backward):
        events.append(f"B{record.name}")
        return real(record, grads)

    with (
        mock.patch.object(train, "build", build),
        mock.patch.multiple(Bucket, gather_weights=gather, start_replica_sum=replica_sum),
        mock.patch.multiple(Record, forward=forward, backward=backward),
    ):
        seen = observe(settings)
    return " ".join(events), seen["grid"].shards.bytes_sent


@pytest.fixture(scope="module")
def traces():
    return [first for first, _ in on_ranks(2, trace, [ONE_STEP | case for case, _ in TRACES])]


@pytest.mark.parametrize("number", range(len(TRACES)))
def test_weights_come_a_block_ahead_and_gradients_leave_at_once(traces, number):
    assert traces[number][0] == TRACES[number][1]


def test_plan_bounds_the_traffic_of_recompute_closely(traces):
    for (case, _), (_, sent) in zip(TRACES[1:3], traces[1:3]):
        costs = costs_of(load(spelled_out(ONE_STEP | case | {"devices": 2, "precision": "fp32"})))
        assert 0.97 * sent < costs.traffic(0)["dp"] < 1.06 * sent  # it leaves out the buckets' padding


@pytest.mark.parametrize("settings", [{"lora_dim": 2}, {"freeze": ["embedding.*", "layers.0.*"], "every": 2}, {}])
def test_no_gradient_outlives_its_micro_batch(settings):
    made, alive = [], []

    def backward(record, grads, real=Record.backward):
        grads = real(record, grads)
        made.extend(weakref.ref(x) for x in grads)
        alive.append(sum(ref() is not None for ref in made))
        return grads

    with mock.patch.object(Record, "backward", backward):
        observe(ONE_STEP | {"global_batch_size": 6, "micro": 1} | settings)
    per_micro_batch = len(alive) // 6
    assert alive == 6 * alive[:per_micro_batch]

"""The invariant: for one seed and global batch, the layout does not change the result."""

import functools
import itertools
import random
from unittest import mock

import pytest
import torch
from harness import EVO2, GPT, LLAMA, MODELS, assert_same_run, numbers, observe, on_ranks, ragged_dna, spelled_out

from errors import UserError
from parallel.data import ParameterStore
from run.parse import load
from run.resolve import resolve

AXES = ("tp", "cp", "pp", "dp")
DOCUMENTS = {"reset_attention_mask": True, "reset_position_ids": True}
THREE_HEADS = {"num_attention_heads": 3, "num_query_groups": 1, "seq_length": 24}
LONG = {"seq_length": 272, "global_batch_size": 2}  # pieces longer than the D filter


def case(model, changes=None, **layout):
    """`changes` alter the result, so the single process gets them too; `layout` must not."""
    return model, tuple((changes or {}).items()), tuple(layout.items())


def doubled(count):
    """Every choice of `count` axes, each of size 2, for every model. DP takes the ranks that are left."""
    choices = itertools.product(MODELS, itertools.combinations(AXES, count))
    return [case(model, **{axis: 2 for axis in axes if axis != "dp"}) for model, axes in choices]


def random_cases(world_size, count):
    rng, cases = random.Random(world_size), []
    while len(cases) < count:
        model, changes = rng.choice(list(MODELS)), {"global_batch_size": 24, "seq_length": 24}
        changes |= rng.choice([{}, DOCUMENTS])
        layout = {axis: rng.choice([1, 2, 3, 4]) for axis in ("tp", "cp", "pp", "micro")}
        layout |= {"schedule": rng.choice(["1f1b", "interleaved", "zero-bubble"])}
        layout |= rng.choice([{}, {"every": 1}, {"every": 2}, {"selective": True}])
        layout |= {"sharding": rng.choice(["none", "optimizer", "grad", "full", "hybrid"])}
        layout |= {"hybrid_shard_size": 2} if layout["sharding"] == "hybrid" else {}
        for switch in ("sequence_parallel", "use_tp_pp_dp_mapping", "overlap_grad_reduce", "overlap_param_gather"):
            layout[switch] = rng.random() < 0.6
        try:
            resolve(load(spelled_out(MODELS[model] | changes | layout)), world_size, world_size)
        except UserError:
            continue
        cases.append(case(model, changes, **layout))
    return cases


CASES = {
    1: [
        *(case(model, **layout) for model in MODELS for layout in ({"micro": 1}, {"every": 2}, {"selective": True})),
        case("evo2", schedule="zero-bubble", micro=2),
        case("llama", {"num_layers": 8}, every=3, nested_recompute=True),
    ],
    2: [
        *doubled(1),
        *(case(model, tp=2, sequence_parallel=False) for model in MODELS),
        *(case("gpt", sharding=sharding, micro=1) for sharding in ("none", "grad", "full")),
        *(case("evo2", pp=2, schedule=schedule, micro=2) for schedule in ("interleaved", "zero-bubble")),
        case("gpt", {"num_layers": 7}, pp=2),
        case("gpt", {"max_steps": 5}, pp=2, v=2),
        case("evo2", pp=2, pipeline_layers="3,2"),  # the first stage has no attention
        case("evo2", sharding="full", every=2, optimizer_cpu_offload=True),
        case("evo2", pp=2, every=2, nested_recompute=True),
        case("evo2", LONG, cp=2),
        case("gpt", DOCUMENTS, cp=2),
        case("llama", THREE_HEADS, cp=2, selective=True),
    ],
    3: [case("evo2", {"seq_length": 18}, cp=3), *random_cases(3, 2)],
    4: [
        *doubled(2),
        case("gpt", tp=4),  # the last rank's share of the vocabulary is all padding
        case("evo2", cp=4),  # pieces shorter than the S filter
        case("llama", THREE_HEADS | DOCUMENTS, cp=4),  # more ranks than heads
        case("gpt", tp=2, pp=2, sharding="none"),
        case("gpt", pp=2, sharding="full", schedule="zero-bubble"),
        case("evo2", sharding="hybrid", hybrid_shard_size=2, micro=1),
        case("llama", {"num_layers": 30}, pp=4, micro=4),
        case("gpt", {"num_layers": 9}, pp=4, v=2, micro=1),
        *(
            case("gpt", {"global_batch_size": count}, pp=4, micro=1, schedule=schedule)
            for count in (1, 2, 3, 5)
            for schedule in ("1f1b", "zero-bubble")
        ),
        *random_cases(4, 6),
    ],
    6: random_cases(6, 4),
    8: random_cases(8, 4),
    16: [*doubled(4), case("evo2", {"precision": "fp32"}, tp=2, cp=2, pp=2, sharding="full", schedule="zero-bubble")],
}
CASES[4] += [case(model, {"precision": "fp32"}, tp=2, cp=2) for model in MODELS]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return ragged_dna(tmp_path_factory.mktemp("data"))


def settings_of(data, model, changes, layout=()):
    return MODELS[model] | {"data_path": data, "precision": "fp64"} | dict(changes) | dict(layout)


def run(settings):
    return numbers(observe(settings))


@functools.cache
def single_process(data, model, changes):
    return run(settings_of(data, model, changes))


@functools.cache
def all_cases(data, world_size):
    cases = [settings_of(data, *case) for case in CASES[world_size]]
    return on_ranks(world_size, run, cases) if world_size > 1 else [[run(case)] for case in cases]


@pytest.mark.parametrize(
    ("world_size", "index"),
    [
        pytest.param(size, index, id=f"{size}-{model}-" + "-".join(f"{k}={v}" for k, v in changes + layout))
        for size, cases in CASES.items()
        for index, (model, changes, layout) in enumerate(cases)
    ],
)
def test_layout_matches_single_process(data, world_size, index):
    model, changes, _ = CASES[world_size][index]
    want, ranks = single_process(data, model, changes), all_cases(data, world_size)[index]
    assert want["metrics"][0]["grad_norm"] > 2 * GPT["clip_grad"], "clipping is part of the test"
    assert_same_run(ranks[0], want, 1e-5 if dict(changes).get("precision") == "fp32" else 1e-10)
    assert all(rank["metrics"] == ranks[0]["metrics"] for rank in ranks)


def test_no_two_matrices_start_alike(data):
    matrices = [x for x in single_process(data, "llama", ())["initial"].values() if x.dim() == 2]
    halves = [half.flatten()[:8].tolist() for x in matrices for half in x.chunk(2)]
    assert len(set(map(tuple, halves))) == len(halves)


def held_by(store):
    """Master weights, weights and gradients, by name and box."""
    held = {}
    for bucket in store.trainable:
        for piece in bucket.pieces():
            key = piece.name, tuple((side.start, side.stop) for side in piece.box)
            held[key] = [piece.view(flat).clone() for flat in (bucket.master, bucket.weight_shard, bucket.grad_shard)]
    return held


def local_values(settings):
    """What this rank itself holds before each step, and at the end."""
    before = []

    def zero_grads(store, real=ParameterStore.zero_grads):
        real(store)
        before.append(held_by(store))

    with mock.patch.object(ParameterStore, "zero_grads", zero_grads):
        seen = observe(settings)
    return numbers(seen) | {"held": [*before, held_by(seen["store"])]}


@pytest.fixture(scope="module")
def bf16_runs(data, tmp_path_factory):
    saved = tmp_path_factory.mktemp("saved")
    base = GPT | {"data_path": data, "precision": "bf16", "sharding": "none", "micro": 1}
    cases = {
        "tp": base | {"tp": 2, "max_steps": 20, "micro": 4, "hidden_dropout": 0.1},
        "tp without sp": base | {"tp": 2, "sequence_parallel": False, "hidden_dropout": 0.1},
        "pp": base | {"pp": 2, "experiment_dir": saved},
        "pp from weights": base | {"pp": 2, "ckpt_dir": saved, "max_steps": 1, "micro": 4},
        "pp resumed": base | {"pp": 2, "experiment_dir": saved, "max_steps": 3, "micro": 4},
        "dp": base | {"lr": 0},
        "dp on a bf16 wire": base | {"lr": 0, "grad_reduce_in_fp32": False},
        "sharded on a bf16 wire": base | {"lr": 0, "grad_reduce_in_fp32": False, "sharding": "grad"},
    }
    return dict(zip(cases, on_ranks(2, local_values, list(cases.values())))) | {"alone": run(base | {"lr": 0})}


@pytest.mark.parametrize(
    ("name", "copied"),
    [
        ("tp", {"head.norm.weight", "layers.0.mlp.fc2.bias", "layers.3.mixer_norm.bias", "embedding.positions"}),
        ("tp without sp", {"head.norm.weight", "layers.0.mlp.fc2.bias", "embedding.positions"}),
        *((name, {"embedding.weight"}) for name in ("pp", "pp from weights", "pp resumed")),
        ("dp", {"embedding.weight", "layers.3.mlp.fc1.weight"}),
    ],
)
def test_copies_stay_bit_identical(bf16_runs, name, copied):
    for step, (first, second) in enumerate(zip(*(rank["held"] for rank in bf16_runs[name]), strict=True)):
        both = first.keys() & second.keys()
        assert copied <= {name for name, _ in both}
        for key in both:
            assert all(map(torch.equal, first[key], second[key])), (step, key)


@pytest.mark.parametrize("name", ["pp from weights", "pp resumed"])
def test_a_load_gives_each_stage_what_it_held_and_so_both_tied_copies(bf16_runs, name):
    for saved, loaded in zip(bf16_runs["pp"], bf16_runs[name], strict=True):
        for key, (master, weight, _) in saved["held"][-1].items():
            assert all(map(torch.equal, loaded["held"][0][key], (master, weight))), key


def test_bf16_gradients_accumulate_and_reduce_in_fp32(bf16_runs):
    """Each micro-batch gives the same bits in both runs, so any rounding to bf16 on the way would show."""
    assert_same_run(bf16_runs["dp"][0], bf16_runs["alone"], 1e-6)


@pytest.mark.parametrize("name", ["dp on a bf16 wire", "sharded on a bf16 wire"])
def test_bf16_reduction_rounds_and_no_more(bf16_runs, name):
    assert_same_run(bf16_runs[name][0], bf16_runs["alone"], 2e-3)
    with pytest.raises(AssertionError):
        assert_same_run(bf16_runs[name][0], bf16_runs["alone"], 1e-6)


DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}


def test_recompute_repeats_dropout_bit_for_bit(data):
    bases = [
        model | DROPOUT | {"data_path": data} | layout for model in (GPT, EVO2) for layout in ({"tp": 2}, {"cp": 2})
    ]
    variants = ({}, {"every": 1}, {"every": 3}, {"selective": True})
    results = iter(on_ranks(2, run, [base | variant for base in bases for variant in variants]))
    for _ in bases:
        plain = next(results)[0]
        for _ in variants[1:]:
            assert_same_run(next(results)[0], plain, 0)


def dropout_seeds(settings):
    from model.batch import MicroBatch

    seeds, real = {}, MicroBatch.dropout

    def spy(batch, rate, *site):
        dropout = real(batch, rate, *site)
        if dropout.rate:
            seeds[batch.dropout_key[1:3], site[:2] if site[0] != "embedding" else site[:1]] = dropout.seed
        return dropout

    MicroBatch.dropout = spy
    observe(settings)
    MicroBatch.dropout = real
    return seeds


def test_masks_differ_where_ranks_hold_different_values(data):
    layouts = [{"tp": 2}, {"cp": 2}, {}, {"tp": 2, "sequence_parallel": False}]
    *apart, together = on_ranks(
        2, dropout_seeds, [LLAMA | DROPOUT | {"data_path": data, "micro": 2} | x for x in layouts]
    )
    for first, second in apart:
        assert len({*first.values(), *second.values()}) == len(first) + len(second) > 50
    first, second = together
    assert all((first[key] == second[key]) == (key[1][0] != "attention") for key in first)


def padded(settings):
    with mock.patch("run.feed.PADDED_ON", {"cpu"}):
        return run(settings)


def test_padding_to_an_aligned_length_changes_nothing(data):
    cases = [settings_of(data, model, {"seq_length": 20} | more) for model, more in [("gpt", {}), ("evo2", DOCUMENTS)]]
    for settings, ranks in zip(cases, on_ranks(4, padded, [case | {"tp": 2, "cp": 2} for case in cases])):
        assert_same_run(ranks[0], run(settings), 1e-10)

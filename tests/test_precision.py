"""The loss scaler, fp16 training, and FP8's bookkeeping (on plain casts that stand in for Transformer Engine)."""

import json
import math
import random
import shutil
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from harness import (
    EVO2,
    GOLDEN,
    GPT,
    ROOT,
    assert_close,
    assert_same_run,
    numbers,
    observe,
    on_ranks,
    ragged_dna,
    run_script,
)
from test_checkpoint_format import read_as_documented
from test_resume import assert_identical, curve, go

import train
from ckpt.directory import find
from errors import UserError
from parallel.bucket import Bucket
from parallel.data import ParameterStore
from precision import engine
from precision.scaler import LossScaler

CASES = json.loads((GOLDEN / "scaler" / "traces.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_scaler_follows_nemo(case):
    """NeMo has no floor. Where it reloads, it forgets its allowance, so we are held to a scaler that never stopped."""

    def new():
        factors = {name: case[name] for name in ("growth_interval", "hysteresis", "growth_factor", "backoff_factor")}
        return LossScaler(case["init_scale"], min_scale=0, **factors)

    scaler, unbroken, reload = new(), new(), case.get("reload_before_step", math.inf)
    for step, overflow in enumerate(case["overflow"]):
        if step == reload:
            state, scaler = json.dumps(scaler.state_dict()), new()
            scaler.load_state_dict(json.loads(state))
        scaler.update(overflow == "1")
        unbroken.update(overflow == "1")
        assert vars(scaler) == vars(unbroken)
        want = [case["nemo"][key][step] for key in ("scale", "growth", "hysteresis", "skipped")]
        assert step >= reload or [scaler.scale, scaler.clean_steps, scaler.allowance, scaler.skipped] == want


def test_scale_follows_from_the_lengths_of_streaks():
    rng = random.Random(0)
    for _ in range(300):
        hysteresis, interval, floor = rng.randint(1, 4), rng.randint(1, 6), rng.randint(0, 5)
        scaler, exponent = LossScaler(2.0**120, interval, hysteresis, min_scale=2.0**floor), 120
        for streak in range(30):
            length, overflow = rng.randint(1, rng.choice([4, 40])), streak % 2 == 0
            for _ in range(length):
                scaler.update(overflow)
            exponent += -max(0, length - hysteresis + 1) if overflow else length // interval
            exponent = min(max(exponent, floor), 127)
            assert (scaler.scale, scaler.skipped) == (2.0**exponent, overflow)


def test_fixed_forced_and_disabled_scales():
    fixed, disabled, forced = LossScaler(8, 1, 1, fixed=True), LossScaler(8, 1, 1, enabled=False), LossScaler(8, 1, 1)
    forced.scale = 64
    for overflow in (False, False, True):
        for scaler in (fixed, disabled, forced):
            scaler.update(overflow)
    fixed.load_state_dict(forced.state_dict() | {"futile_steps": 1})
    assert [(x.scale, x.skipped, x.futile_steps) for x in (fixed, disabled, forced)] == [
        (8, True, 1),
        (1, True, 1),
        (128, True, 0),
    ]
    assert disabled.state_dict() == {}


ALONE = """
import torch
from scaler import LossScaler
torch.manual_seed(0)
x, truth, weight = torch.randn(64, 4), torch.randn(4), torch.zeros(4, requires_grad=True)
optimizer, scaler, skipped = torch.optim.SGD([weight], lr=2e8), LossScaler(2.0**50), 0
for _ in range(80):
    optimizer.zero_grad()
    loss = 1e-9 * ((x.half() @ weight.half()).float() - x @ truth).square().mean()  # its gradient is 0 in fp16
    (loss * scaler.scale).backward()
    scaler.step(optimizer)
    skipped += scaler.skipped
assert 0 < skipped < 20 and (weight - truth).abs().max() < 1e-2, (skipped, weight, truth)
"""


def test_the_scalers_file_works_alone(tmp_path):
    shutil.copy(ROOT / "precision" / "scaler.py", tmp_path)
    result = run_script("-c", ALONE, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {"data_path": ragged_dna(tmp_path_factory.mktemp("data"))}


@pytest.mark.parametrize("model", [GPT, EVO2], ids=["gpt", "evo2"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1e-3), ("bf16", 8e-3)])
def test_half_precision_follows_fp32(data, model, precision, tolerance):
    half = observe(model | data | {"precision": precision, "loss_scale": 512 if precision == "fp16" else None})
    full = observe(model | data)
    for got, want in zip(half["metrics"], full["metrics"]):
        assert_close(got["loss"], want["loss"], tolerance)
        assert_close(got["grad_norm"], want["grad_norm"], 5 * tolerance)
    for bucket in half["store"].trainable:
        assert bucket.weights.element_size() == (2 if bucket.spec.matrix else 4)
        assert bucket.master.dtype == bucket.grads.dtype == torch.float32


@contextmanager
def poisoned(steps, value=math.inf, rank=0):
    """One element of one gradient on one rank, before any reduction."""
    real, calls = ParameterStore.finish_grads, []

    def finish_grads(store):
        calls.append(0)
        if len(calls) in steps and store.grid.world.rank == rank:
            next(b for b in store.of_block[None] if b.trainable and not b.spec.copies).grads[0] = value
        real(store)

    with mock.patch.object(ParameterStore, "finish_grads", finish_grads):
        yield


def overflow_on_the_last_rank(case):
    (settings, transient), bad_steps = case, {2, 4, 5}
    states, optimizers = [], []

    def start_shard_sum(bucket, wire, real=Bucket.start_shard_sum):
        if bucket.transient_grads and bucket.shards.rank == 1 and len(states) + 1 in bad_steps:
            bucket.grads[0] = math.inf  # in the other rank's shard of a buffer that is about to be freed
        real(bucket, wire)

    def make(*arguments, real=train.AdamW, **options):
        optimizers.append(real(*arguments, **options))
        return optimizers[0]

    def update(scaler, overflow, real=LossScaler.update):  # called once per step, after the update
        real(scaler, overflow)
        (optimizer,) = optimizers
        flats = [
            x for b in optimizer.buckets for x in (b.master, b.weight_shard, optimizer.mean[b], optimizer.square[b])
        ]
        states.append(torch.cat([*flats, torch.tensor([optimizer.updates])]))

    with (
        mock.patch.object(Bucket, "start_shard_sum", start_shard_sum) if transient else poisoned(bad_steps, rank=1),
        mock.patch.object(train, "AdamW", make),
        mock.patch.object(LossScaler, "update", update),
    ):
        metrics = observe(settings)["metrics"]
    unchanged = [torch.equal(a, b) for a, b in zip(states, states[1:])]
    return [(m["loss_scale"], m["skipped"]) for m in metrics], unchanged


def test_all_ranks_skip_together(data):
    layouts = [{"tp": 2}, {"pp": 2}, {"cp": 2}, {"sharding": "full"}, {"sharding": "none"}]
    settings = EVO2 | data | {"precision": "fp16", "init_loss_scale": 256, "max_steps": 6}
    cases = [*((settings | layout, False) for layout in layouts), (settings | {"sharding": "full", "micro": 2}, True)]
    for ranks in on_ranks(2, overflow_on_the_last_rank, cases):
        for logged, unchanged in ranks:
            assert logged == [(256, False), (256, True), (256, False), (256, True), (256, True), (128, False)]
            assert unchanged == [True, False, True, True, False]


@pytest.mark.parametrize(
    ("changes", "value", "message"),
    [
        ({"precision": "fp16", "init_loss_scale": 4}, math.inf, "gradient of step 15 is not finite"),
        ({"precision": "bf16"}, math.nan, "gradient of step 3 is not finite"),
    ],
)
def test_a_run_that_cannot_learn_stops(tmp_path, data, changes, value, message):
    with poisoned(range(3, 99), value), pytest.raises(UserError, match=message):
        go(EVO2 | data | changes | {"max_steps": 98, "save_interval": 1, "experiment_dir": tmp_path})
    assert all(x.isfinite().all() for x in read_as_documented(find(tmp_path)).values())


def test_a_run_of_nothing_but_skips_is_no_success(tmp_path, data):
    with pytest.raises(UserError, match="every step overflowed"):
        go(GPT | data | {"precision": "fp16", "experiment_dir": tmp_path})
    assert [(x["skipped"], x["grad_norm"]) for x in curve(tmp_path)] == [(True, None)] * 2


def cast(x, dtype, scale, amax, both_ways):
    assert x.is_contiguous() and x.dtype == torch.bfloat16
    torch.maximum(amax, x.abs().max().float(), out=amax)
    rows = (x.float() * scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    return engine.Float8(rows, rows.T.contiguous() if both_ways else None, 1 / scale, dtype)


def matmul(a, b, bias=None, add_to=None, fast=False):
    assert a.rows.size(1) % 16 == b.columns.size(0) % 16 == 0
    product = (a.rows.float() * a.inverse_scale) @ (b.columns.float() * b.inverse_scale).T
    return add_to.add_(product) if add_to is not None else (product + (0 if bias is None else bias)).bfloat16()


def emulated():
    return mock.patch.multiple(engine, cast=cast, matmul=matmul, require_support=lambda _: None)


BF16 = EVO2 | {"hidden_size": 32, "ffn_hidden_size": 64, "precision": "bf16", "max_steps": 3, "micro": 2}
FP8 = BF16 | {"fp8": True, "fp8_wgrad": True}


def in_fp8(settings):
    with emulated():
        seen = observe(settings)
    return numbers(seen) | {"history": seen["fp8"].history, "scale": seen["fp8"].scale}


def gradient_error(got, want):
    return max(((got["grads"][0][name] - x).norm() / x.norm()).item() for name, x in want["grads"][0].items())


@pytest.mark.parametrize("changes", [{}, {"fp8_wgrad": False}, {"fp8_recipe": "current"}])
def test_fp8_is_close_to_bf16_and_not_the_same(data, changes):
    fp8, bf16 = in_fp8(FP8 | data | changes), observe(BF16 | data)
    assert 0.02 < gradient_error(fp8, bf16) < 0.5
    assert_close(fp8["metrics"][-1]["loss"], bf16["metrics"][-1]["loss"], 1e-2)
    if changes:
        assert fp8["metrics"] != in_fp8(FP8 | data)["metrics"]


def test_delayed_scales_come_from_the_last_sixteen_steps(data):
    seen = in_fp8(FP8 | data | {"max_steps": 18, "global_batch_size": 2})
    weight = seen["final"]["layers.4.mlp.fc2.weight"]
    assert seen["history"].shape == (16, 20, 3) and seen["history"].all()
    assert_close(seen["history"][0, 19, 1], weight.abs().max(), 2e-2)  # one update earlier, and in bf16
    assert_close(seen["scale"] * seen["history"].amax(0), np.tile([448, 448, 57344], (20, 1)), 1e-6)


@pytest.mark.parametrize("changes", [{"every": 2}, {"schedule": "zero-bubble"}, {"val_check_interval": 1}])
def test_recompute_and_validation_leave_fp8_as_it_is(data, changes):
    got, want = in_fp8(FP8 | data | changes), in_fp8(FP8 | data)
    for metrics in got["metrics"][:-1]:
        metrics.pop("val_loss", None)
    assert_same_run(got, want, 0)
    assert torch.equal(got["history"], want["history"]) and (got["history"].amax((1, 2)) > 0).sum() == 3


def test_fp8_under_parallelism(data):
    layouts = [{"tp": 2}, {"tp": 2, "sequence_parallel": False}, {"pp": 2}, {"cp": 2}, {"sharding": "full"}]
    want = in_fp8(FP8 | data)
    for first, second in on_ranks(2, in_fp8, [FP8 | data | layout for layout in layouts]):
        assert torch.equal(first["history"], second["history"]) and gradient_error(first, want) < 0.5
        assert (first["history"][2] / want["history"][2]).log2().abs().max() < 1
        assert_close(first["metrics"][-1]["loss"], want["metrics"][-1]["loss"], 1e-2)


def test_fp8_resumes_and_mixes_with_bf16(tmp_path, data):
    with emulated():
        go(FP8 | data | {"experiment_dir": tmp_path / "a"})
        for stop in (1, None):
            go(FP8 | data | {"experiment_dir": tmp_path / "b", "exit_after_step": stop})
        assert_identical(tmp_path / "a", tmp_path / "b")
        go(BF16 | data | {"experiment_dir": tmp_path / "b", "max_steps": 4})
        go(FP8 | data | {"experiment_dir": tmp_path / "b", "max_steps": 5})
        go(FP8 | data | {"experiment_dir": tmp_path / "c", "max_steps": 1, "ckpt_dir": tmp_path / "a"})
    for name in "bc":  # no scale is left from other weights
        assert (read_as_documented(find(tmp_path / name))["fp8/amax_history"].amax((1, 2)) > 0).sum() == 1
    assert curve(tmp_path / "b")[-1]["val_loss"] < curve(tmp_path / "b")[2]["val_loss"]


def test_fp8_is_never_a_quiet_bf16_run(data):
    with pytest.raises(UserError, match="--fp8 needs a GPU"):
        observe(FP8 | data)
    with emulated(), pytest.raises(UserError, match="multiples of 16, but --ffn-hidden-size / TP is 40"):
        observe(FP8 | data | {"ffn_hidden_size": 40})
    missing = mock.patch.dict("sys.modules", {"transformer_engine.pytorch": None})
    with missing, pytest.raises(UserError, match="--fp8 needs Transformer Engine"):
        engine.library.__wrapped__()

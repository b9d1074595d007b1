"""Runs that stop and go on, under the same layout or another, and runs that start from others' weights."""

import errno
import json
import os
import shutil
import signal
import time
from unittest import mock

import pytest
import torch
from harness import (
    EVO2,
    GOLDEN,
    GPT,
    LLAMA,
    ROOT,
    as_flags,
    assert_close,
    finish,
    numbers,
    observe,
    on_ranks,
    ragged_dna,
    read_metrics,
    run_script,
    spelled_out,
    srun,
    start,
    write_tokens,
)
from test_checkpoint_format import read_as_documented, steps

import run.stop
import train
from ckpt.directory import find
from ckpt.write import RankFile
from data.corpus import Samples
from errors import UserError
from parallel.spec import Spec

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """About ten samples per epoch."""
    documents = torch.randint(1, 257, (12, 17), generator=torch.Generator().manual_seed(0)).tolist()
    prefix = write_tokens(tmp_path_factory.mktemp("data") / "tokens", documents)
    return {"data_path": prefix, "split": "10,2", "dna_loss": False, "eod_mask_loss": False}


def go(settings):
    train.main(spelled_out(settings))


def curve(folder):
    return [
        {
            k: x
            for k, x in record.items()
            if k in ("step", "loss", "grad_norm", "lr", "val_loss", "loss_scale", "skipped")
        }
        for record in read_metrics(folder)
    ]


def assert_identical(a, b):
    assert curve(a) == curve(b)
    torch.testing.assert_close(read_as_documented(find(a)), read_as_documented(find(b)), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_interrupted_run_is_bit_identical(tmp_path, data, precision):
    settings = EVO2 | data | DROPOUT | {"tp": 2, "max_steps": 10, "global_batch_size": 4, "warmup_steps": 3}
    settings |= {"precision": precision, "val_check_interval": 4, "init_loss_scale": 2**21, "growth_interval": 3}
    cases = [{"experiment_dir": tmp_path / "a"}]
    cases += [{"experiment_dir": tmp_path / "b", "exit_after_step": step} for step in (1, 5, 8, None)]
    on_ranks(4, go, [settings | case for case in cases])
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert [record["step"] for record in curve(tmp_path / "b")] == list(range(1, 11))
    if precision == "fp16":
        assert {record["skipped"] for record in curve(tmp_path / "b")} == {True, False}


@pytest.mark.parametrize("model", [GPT, LLAMA | {"num_query_groups": 4}, EVO2], ids=["gpt", "llama", "evo2"])
def test_every_step_under_another_layout(tmp_path, data, model):
    layouts = [
        {"tp": 2, "pp": 2},
        {"tp": 4},
        {"sharding": "full", "micro": 1},
        {"cp": 2, "sharding": "none", "micro": 2},
        {"pp": 2, "v": 2, "optimizer_cpu_offload": True},
    ]
    settings = model | data | {"precision": "fp64", "max_steps": 7, "val_check_interval": 1}
    go(settings | {"experiment_dir": tmp_path / "a"})
    settings |= {"experiment_dir": tmp_path / "b"}
    go(settings | {"exit_after_step": 1})
    on_ranks(4, go, [settings | layout | {"exit_after_step": step} for step, layout in enumerate(layouts, start=2)])
    assert len(list(find(tmp_path / "b").glob("*.safetensors"))) == 4
    for folder in (tmp_path / "b" / "checkpoints").iterdir():
        read_as_documented(folder)  # each value is there once
    go(settings)
    for got, want in zip(curve(tmp_path / "b"), curve(tmp_path / "a"), strict=True):
        assert got == pytest.approx(want, rel=1e-10)
    torch.testing.assert_close(*(read_as_documented(find(tmp_path / x)) for x in "ab"), rtol=1e-8, atol=1e-11)


def samples_read(settings):
    seen, real = [], Samples.__getitem__

    def spy(samples, index):
        seen.append((index, real(samples, index).tolist()))
        return real(samples, index)

    with mock.patch.object(Samples, "__getitem__", spy):
        go(settings)
    return seen


def test_a_longer_run_sees_the_samples_that_come_next(tmp_path):
    settings = GPT | {"data_path": ragged_dna(tmp_path), "limit_val_batches": 0, "max_steps": 4}
    planned = samples_read(settings | {"experiment_dir": tmp_path / "a"})
    settings |= {"experiment_dir": tmp_path / "b"}
    seen = samples_read(settings | {"exit_after_step": 2})
    seen += samples_read(settings | {"max_steps": 500, "exit_after_step": 5})  # which alone would order them otherwise
    seen += samples_read(settings | {"max_steps": 7, "global_batch_size": 4})
    assert seen[:32] == planned and [index for index, _ in seen] == list(range(48))
    assert [window for _, window in seen[32:]] != [window for _, window in seen[:16]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("trained")
    go(LLAMA | data | {"experiment_dir": folder, "rotary_base": 500})
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 32}, "--hidden-size is 32, but .* was trained with 24"),
        ({"rotary_base": 600}, "--rotary-base is 600"),
        ({"seed": 1}, "other data, or with another --seed"),
        ({"data_path": GOLDEN / "dataset" / "lm"}, "other data"),
    ],
)
def test_a_resume_that_disagrees_is_refused(trained, data, change, message):
    before = {path: path.read_bytes() for path in trained.rglob("[!.]*.*") if path.is_file()}
    with pytest.raises(UserError, match=message):
        go(LLAMA | data | {"experiment_dir": trained, "rotary_base": 500, "max_steps": 3} | change)
    assert before == {path: path.read_bytes() for path in trained.rglob("[!.]*.*") if path.is_file()}


@pytest.mark.parametrize("file", ["index.json", "rank-00000.safetensors"])
def test_a_damaged_checkpoint_is_refused_and_kept(tmp_path, trained, data, file):
    shutil.copytree(trained, tmp_path / "run")
    path = find(tmp_path / "run") / file
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    with pytest.raises(UserError, match=f"{path} is damaged"):
        go(LLAMA | data | {"experiment_dir": tmp_path / "run", "rotary_base": 500, "max_steps": 3})
    assert path.exists() and len(read_metrics(tmp_path / "run")) == 2


def test_an_unfinished_first_save_is_swept_with_a_note_and_a_later_one_is_kept(tmp_path, data, capsys):
    settings, folder = LLAMA | data | {"experiment_dir": tmp_path}, tmp_path / "checkpoints"
    unpublished = mock.patch("ckpt.directory.publish")  # as if killed just before the rename
    with unpublished:
        go(settings | {"exit_after_step": 1, "save_top_k": -1})
    assert len(list(folder.glob("*.partial"))) == 1 and "cut short" not in capsys.readouterr().out
    go(settings | {"exit_after_step": 1})
    assert "the beginning, since the first save was cut short" in capsys.readouterr().out
    assert os.listdir(folder) == ["step-00000001"] and len(curve(tmp_path)) == 1

    with unpublished:
        go(settings)
    shutil.rmtree(folder / "step-00000001")
    before = {path: path.read_bytes() for path in folder.glob("*/*")}
    with pytest.raises(UserError, match="step-00000002.*partial is unfinished, and the checkpoints before it are gone"):
        go(settings)
    assert before and before == {path: path.read_bytes() for path in folder.glob("*/*")}


def test_paths_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(UserError, match="typo holds no checkpoint"):
        go(LLAMA | {"ckpt_dir": tmp_path / "typo", "experiment_dir": tmp_path / "run"})
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot write to --experiment-dir .*file/run"):
        go(LLAMA | {"experiment_dir": tmp_path / "file" / "run"})
    with pytest.raises(UserError, match="--seq-length"):
        go(LLAMA | {"data_path": GOLDEN / "dataset" / "lm", "seq_length": 9999, "experiment_dir": tmp_path / "a" / "b"})
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def observed(settings):
    return numbers(observe(settings))


def as_if_initialised(stored, settings):
    """The metrics of a run that loads nothing, but whose initial weights happen to be the stored ones."""
    with mock.patch.object(Spec, "initial_value", lambda _, name, *__: stored[f"weights/{name}"]):
        return observe(settings | {"ckpt_dir": None})["metrics"]


def test_fine_tuning_starts_from_the_loaded_weights(trained, data):
    """The model's settings come with them."""
    settings = data | {"ckpt_dir": trained, "lr": 0, "precision": "bf16", "global_batch_size": 8, "max_steps": 1}
    settings |= {"accelerator": "cpu", "limit_val_batches": 1, "micro": 4}
    stored = read_as_documented(find(trained))
    want = as_if_initialised(stored, LLAMA | settings | {"rotary_base": 500})[0]["loss"]
    for seen in (observed(settings), on_ranks(2, observed, [settings | {"sharding": "full"}])[0][0]):
        assert all(torch.equal(x, stored[f"weights/{name}"]) for name, x in seen["final"].items())
        assert_close(seen["metrics"][0]["val_loss"], curve(trained)[-1]["val_loss"], 1e-3)
        assert seen["metrics"][0]["loss"] == want < curve(trained)[0]["loss"] - 0.2


def test_fine_tuning_starts_its_steps_and_schedule_from_zero(tmp_path, trained, data):
    settings = LLAMA | data | {"ckpt_dir": trained, "rotary_base": 500, "lr": 0.01, "warmup_steps": 5, "max_steps": 9}
    settings |= {"exit_after_step": 2}
    got = observe(settings | {"experiment_dir": tmp_path})["metrics"]
    assert got == as_if_initialised(read_as_documented(find(trained)), settings)
    assert [(x["step"], x["lr"]) for x in curve(tmp_path)] == [(n, pytest.approx(0.01 * n / 6)) for n in (1, 2)]


@pytest.mark.parametrize("moments", [False, True])
def test_moments_come_along_on_request(tmp_path, trained, data, moments):
    source = shutil.copytree(trained, tmp_path / "source")
    settings = LLAMA | data | {"ckpt_dir": source, "experiment_dir": tmp_path / "run", "adam_beta1": 1 - 1e-9, "lr": 0}
    go(settings | {"restore_optimizer_from_ckpt": moments, "exit_after_step": 1})
    shutil.rmtree(source)  # a resume no longer needs it
    go(settings)
    name = "adam_mean/head.weight"
    now, then = read_as_documented(find(tmp_path / "run"))[name], read_as_documented(find(trained))[name]
    torch.testing.assert_close(now, then * moments, rtol=1e-5, atol=1e-9)
    assert (
        json.loads((find(tmp_path / "run") / "index.json").read_text())["counters"]["adam_updates"] == 2 + 2 * moments
    )


def test_mismatched_tensors_are_refused_by_name_unless_allowed(trained, data, capsys):
    settings = LLAMA | data | {"ckpt_dir": trained, "lr": 0, "max_steps": 1}
    with pytest.raises(UserError, match="layers.4.mixer_norm.weight has no place"):
        observe(settings | {"num_layers": 4})
    settings |= {"dist_ckpt_load_strictness": "raise_unexpected"}
    observe(settings | {"num_layers": 4})
    with pytest.raises(UserError, match=r"head.weight is \[257, 24\] there, not \[300, 24\]"):
        observe(settings | {"vocab_size": 300})
    seen = observe(settings | {"num_layers": 6, "dist_ckpt_load_strictness": "log_all"})
    assert "layers.5.mlp.fc1.weight is not there" in capsys.readouterr().out
    stored = read_as_documented(find(trained))
    assert all(
        torch.equal(x, stored.get(f"weights/{name}", seen["initial"][name])) for name, x in seen["final"].items()
    )


def test_weights_only_and_no_checkpoints(tmp_path, data):
    settings = LLAMA | data | {"experiment_dir": tmp_path / "a", "ckpt_save_optimizer": False, "ckpt_async_save": False}
    go(settings)
    assert all(name.startswith("weights/") for name in read_as_documented(find(tmp_path / "a")))
    with pytest.raises(UserError, match="weights only, and so cannot resume"):
        go(settings | {"max_steps": 3})
    for _ in range(2):
        go(LLAMA | data | {"experiment_dir": tmp_path / "b", "disable_checkpointing": True, "tensorboard": False})
    assert {path.name for path in (tmp_path / "b").iterdir()} == {
        ".lock",
        "config.yaml",
        "metrics.jsonl",
        "metrics.1.jsonl",
    }


def test_a_save_in_flight_survives_a_crash(tmp_path, data, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.05))
    monkeypatch.setattr(train, "learning_rate", lambda step, *_: 1e-3 / (2 - step))
    with pytest.raises(ZeroDivisionError):
        go(LLAMA | data | {"experiment_dir": tmp_path, "max_steps": 5, "save_interval": 1, "save_top_k": -1})
    assert steps(tmp_path / "checkpoints") == [1, 2]


def test_the_time_limit_leaves_room_to_save(tmp_path, data, monkeypatch):
    clock = [0.0]

    def learning_rate(*_):
        clock[0] += 100
        return 1e-3

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(train, "learning_rate", learning_rate)
    go(LLAMA | data | {"experiment_dir": tmp_path, "max_steps": 99, "exit_duration_in_mins": 10})
    assert steps(tmp_path / "checkpoints") == [5]


@pytest.mark.parametrize(("grace", "validated"), [(60, True), (0, False)])
def test_sigterm_during_validation(tmp_path, data, monkeypatch, grace, validated):
    settings = LLAMA | data | {"max_steps": 4, "val_check_interval": 2, "limit_val_batches": 3}
    go(settings | {"experiment_dir": tmp_path / "a"})
    with monkeypatch.context() as patch:
        patch.setattr(run.stop, "VALIDATION_GRACE", grace)
        patch.setattr(
            train, "validate", lambda *a, real=train.validate: (signal.raise_signal(signal.SIGTERM), real(*a))[1]
        )
        go(settings | {"experiment_dir": tmp_path / "b"})
    assert steps(tmp_path / "b" / "checkpoints") == [2] and ("val_loss" in curve(tmp_path / "b")[1]) == validated
    go(settings | {"experiment_dir": tmp_path / "b"})
    assert curve(tmp_path / "b")[2:] == curve(tmp_path / "a")[2:]


def wait_for_step(process):
    assert any("| loss" in line for line in process.stdout)


def test_sigterm_to_anyone_saves_and_exits(tmp_path, data):
    settings = LLAMA | data | DROPOUT | {"max_steps": 5000, "val_check_interval": 5000, "tp": 2}
    flags = as_flags(settings | {"experiment_dir": tmp_path / "b"})
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    for launch, send, clean in [
        (lambda: srun(2, "train.py", *flags), lambda job: job[1].terminate(), True),
        (lambda: [start("train.py", *flags, "--devices", 2)], lambda job: job[0].terminate(), True),
        (lambda: [start("train.py", *flags, "--devices", 2)], lambda job: os.killpg(job[0].pid, signal.SIGTERM), True),
        (lambda: [start(*torchrun, "train.py", *flags)], lambda job: job[0].terminate(), False),  # it reports a signal
    ]:
        job = launch()
        wait_for_step(job[0])
        send(job)
        codes, errors = finish(job)
        assert not (clean and any(codes)), errors
        assert steps(tmp_path / "b" / "checkpoints") == [len(curve(tmp_path / "b"))]
    on_ranks(2, go, [settings | {"experiment_dir": tmp_path / "a", "exit_after_step": len(curve(tmp_path / "b"))}])
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_ranks_follow_a_killed_torchrun_and_a_live_run_keeps_its_folder(tmp_path, data, monkeypatch):
    settings = LLAMA | data | {"max_steps": 10**5, "save_interval": 1, "experiment_dir": tmp_path}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    job = start(*torchrun, "train.py", *as_flags(settings))
    try:
        wait_for_step(job)
        with mock.patch("ckpt.directory.LOCK_PATIENCE", 0.2), pytest.raises(UserError, match="another run is using"):
            go(settings)
    finally:
        job.kill()
    finish([job])  # returns once the last rank has closed its output
    done = steps(tmp_path / "checkpoints")[-1]
    go(settings | {"exit_after_step": done + 1})
    assert [record["step"] for record in curve(tmp_path)] == list(range(1, done + 2))


FULL_DISK = f"""
import os, sys, train
def pwrite(*arguments, real=os.pwrite, calls=[]):
    calls.append(0)
    if os.environ["SLURM_PROCID"] == "1" and len(calls) > 1:
        raise OSError({errno.ENOSPC}, "No space left on device")
    return real(*arguments)
os.pwrite = pwrite
train.command_line(sys.argv[1:])
"""


@pytest.mark.parametrize("background", [True, False])
def test_one_ranks_full_disk_stops_all(tmp_path, data, background):
    settings = LLAMA | data | {"max_steps": 50, "save_interval": 1, "experiment_dir": tmp_path}
    codes, errors = finish(srun(2, "-c", FULL_DISK, *as_flags(settings | {"ckpt_async_save": background})))
    assert codes == [2, 2] and errors.count("\n") == 1, errors
    assert "rank-00001.safetensors: No space left on device" in errors
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]
    go(settings | {"exit_after_step": 2})


def test_random_kills():
    result = run_script("benchmarks/kill_campaign.py", "--kills", 3, "--steps", 10, timeout=400)
    assert result.returncode == 0 and "'kills': 3" in result.stdout, result.stderr


def test_a_version_1_checkpoint_resumes(tmp_path):
    """Two ranks wrote it at step 2 of 4; `continued.json` has the losses that they went on to. Never regenerate it."""
    fixture = ROOT / "tests" / "fixtures" / "checkpoint-v1"
    shutil.copytree(fixture, tmp_path / "run")
    go(
        {
            "config": fixture / "settings.yaml",
            "data_path": GOLDEN / "dataset" / "lm",
            "experiment_dir": tmp_path / "run",
        }
    )
    want = json.loads((fixture / "continued.json").read_text())
    assert [record["loss"] for record in curve(tmp_path / "run")] == pytest.approx(want, rel=1e-5)


def test_the_update_waits_for_a_slow_copy(tmp_path, data, monkeypatch):
    settings = LLAMA | data | {"save_interval": 1, "save_top_k": -1}
    go(settings | {"experiment_dir": tmp_path / "a", "exit_after_step": 1})
    monkeypatch.setattr(RankFile, "copy", lambda *a, real=RankFile.copy: (time.sleep(0.5), real(*a)))
    monkeypatch.setattr(RankFile, "write", lambda *a, real=RankFile.write: (time.sleep(0.2), real(*a))[1])
    go(settings | {"experiment_dir": tmp_path / "b"})
    prompt, slow = (tmp_path / name / "checkpoints" / "step-00000001" for name in "ab")
    torch.testing.assert_close(read_as_documented(slow), read_as_documented(prompt), rtol=0, atol=0)
    index = json.loads((slow / "index.json").read_text())  # written after the second update
    assert (index["counters"]["adam_updates"], index["progress"]["step"], index["progress"]["samples"]) == (1, 1, 8)


def test_a_derived_global_batch_survives_another_layout(tmp_path, data):
    settings = LLAMA | data | {"global_batch_size": None, "micro": 2}
    on_ranks(
        2,
        go,
        [
            settings | {"experiment_dir": tmp_path / "a"},
            settings | {"experiment_dir": tmp_path / "b", "exit_after_step": 1},
        ],
    )
    with pytest.raises(UserError, match="makes a global batch of 2, but .* had 4"):
        go(settings | {"experiment_dir": tmp_path / "b", "grad_acc_batches": 1})
    go(settings | {"experiment_dir": tmp_path / "b"})
    assert curve(tmp_path / "b")[1] == pytest.approx(curve(tmp_path / "a")[1], rel=1e-5)


def test_what_pruning_spares(tmp_path, data):
    settings = LLAMA | data | {"experiment_dir": tmp_path, "max_steps": 11, "save_interval": 2, "val_check_interval": 5}
    go(settings | {"exit_after_step": 8})
    assert steps(tmp_path / "checkpoints") == [6, 8], "the first save after a validation is ranked by it"
    with pytest.raises(UserError, match="has got further than --resume-from-path"):
        go(settings | {"resume_from_path": tmp_path / "checkpoints" / "step-00000006"})
    go(settings | {"ckpt_save_optimizer": False, "save_top_k": 0})
    assert steps(tmp_path / "checkpoints") == [8, 11], "the newest that can resume"


def test_a_users_own_config_is_left_alone(tmp_path, data):
    (tmp_path / "config.yaml").write_text("lr: 0.01  # mine")
    go(LLAMA | data | {"config": tmp_path / "config.yaml", "experiment_dir": tmp_path})
    assert (tmp_path / "config.yaml").read_text() == "lr: 0.01  # mine"
    assert "lr: 0.01" in (tmp_path / "config.resolved.yaml").read_text()


def test_nodes_with_separate_disks_are_refused_even_after_earlier_runs(tmp_path, data):
    for rank in "01":
        (tmp_path / rank / "run").mkdir(parents=True)
        (tmp_path / rank / "run" / ".lock").write_text("left by an earlier run")
    script = (
        f"import os, sys, train; os.chdir('{tmp_path}/' + os.environ['SLURM_PROCID']); train.command_line(sys.argv[1:])"
    )
    codes, errors = finish(srun(2, "-c", script, *as_flags(LLAMA | data | {"experiment_dir": "run"})))
    assert codes == [2, 2] and "rank 1 does not see --experiment-dir" in errors

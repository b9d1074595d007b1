"""Trackers, monitors, and running out of memory."""

import gc
import json
import re
import struct
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import EVO2, GPT, LLAMA, observe, on_ranks, read_metrics, spelled_out

import train
from errors import UserError
from run.flags import read_flags
from run.monitors import differing_copies, parameter_table
from run.parse import load
from run.resolve import resolve

QUICK = LLAMA | {"mock_data": True, "num_layers": 1, "max_steps": 5}


def go(folder, flags="", settings=QUICK):
    train.main(settings | {"experiment_dir": folder} | read_flags(flags.split()))


def crash_and_resume(folder, flags="", settings=QUICK):
    """Steps 1 to 3 with a checkpoint after the second, and then 3 to 5."""
    crashing = mock.patch.object(train, "learning_rate", lambda step, *_: 1e-3 / (3 - step))
    with crashing, pytest.raises(ZeroDivisionError):
        go(folder, f"--save-interval 2 {flags}", settings)
    go(folder, flags, settings)


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    crash_and_resume(tmp_path)
    events, records = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload(), read_metrics(tmp_path)
    assert set(events.Tags()["scalars"]) == records[-1].keys() - {"step"}
    for key in ("loss", "lr", "val_loss"):
        want = [(record["step"], pytest.approx(record[key])) for record in records if key in record]
        assert [(event.step, event.value) for event in events.Scalars(key)] == want
    assert len(records) == 5


def test_trackers_are_optional_and_wandb_needs_a_project(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)  # so that importing it fails
    go(tmp_path / "a", "--no-tensorboard --wandb-group g")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    go(tmp_path / "b", "--wandb-project p --no-wandb")
    for name in "ab":
        assert {path.name for path in (tmp_path / name).glob("[!.]*")} == {
            "checkpoints",
            "config.yaml",
            "metrics.jsonl",
        }
    with pytest.raises(UserError, match="--wandb-project p needs the wandb package"):
        go(tmp_path / "c", "--wandb-project p")


@pytest.fixture(scope="module")
def offline_wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        wandb = pytest.importorskip("wandb")
        settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
        wandb.setup(settings)  # these would probe the machine and its surroundings
        yield wandb
        wandb.teardown()


def sent_to_wandb(folder):
    """What the client stored for upload: runs, rows and exit codes. Its files are LevelDB logs of protobufs."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        data, at, message = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            _, size, kind = struct.unpack_from("<IHB", data, at)
            message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # a whole message, or its last part
                records.append(Record.FromString(message))
                message = b""
            at += -at % 2**15 if -at % 2**15 < 7 else 0
    runs, rows, exits = ([getattr(r, kind) for r in records if r.HasField(kind)] for kind in ("run", "history", "exit"))
    rows = [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in row.item} for row in rows]
    return runs, rows, [each.exit_code for each in exits]


def test_wandb_continues_its_run_without_doubled_steps(tmp_path, offline_wandb):
    crash_and_resume(tmp_path, "--wandb-project p --wandb-group g --wandb-job-type j")
    runs, rows, exits = sent_to_wandb(tmp_path)
    assert len({run.run_id for run in runs}) == 1 and exits == [1, 0]
    assert {(run.project, run.run_group, run.job_type) for run in runs} == {("p", "g", "j")}
    assert [(row["_step"], row["loss"]) for row in rows] == [(r["step"], r["loss"]) for r in read_metrics(tmp_path)]


def test_wandb_takes_an_id_and_names_the_run_as_nemo_does(tmp_path, offline_wandb):
    flags = "--model-size test_nv --wandb-project p --wandb-run-id mine --micro-batch-size 2 --no-renormalize-loss"
    go(tmp_path, flags, EVO2 | {"mock_data": True, "max_steps": 1, "min_lr": 3e-5})
    (run, *_), _, _ = sent_to_wandb(tmp_path)
    assert run.run_id == "mine" and {x.key: x.value_json for x in run.config.update}["hidden_size"] == "24"
    assert run.display_name == (
        "evo2-size-test_nv-TP1-PP1-CP1-GBS8-MBS2-SkipLossRenormTrue-NOACTrue-SELACFalse-ACRNLNone-PATSDH*H-F32RTrue"
        "-FCETrue-AICFalse-PEODFalse-BOTrue-GCLP0.05-HDO0.0-ADO0.0-LR0.0003-MINLR3e-05-WUSTEPS0-WD0.01-GRFP32True"
        "-FP8WGFalse-OGRTrue-OPGTrue-NODES1-FP8False"
    )


def test_a_run_outlives_the_wandb_client(tmp_path, offline_wandb, monkeypatch, capsys):
    monkeypatch.setattr(offline_wandb.Run, "log", mock.Mock(side_effect=[None, ConnectionResetError()]))
    monkeypatch.setattr(offline_wandb, "teardown", lambda: None)  # the other tests share the client
    go(tmp_path, "--wandb-project p")
    assert capsys.readouterr().out.count("gets nothing from step 2 on") == 1
    assert (tmp_path / "checkpoints" / "step-00000005").exists()


def test_what_wandb_refuses_is_one_message(tmp_path, offline_wandb):
    with pytest.raises(UserError, match="--wandb-project a/b: .*--no-wandb"):
        go(tmp_path, "--wandb-project a/b")


def test_a_resume_keeps_the_lines_of_an_edited_metrics_file(tmp_path):
    go(tmp_path, "--exit-after-step 3")
    path = tmp_path / "metrics.jsonl"
    path.write_text(path.read_text() + '\n{"step": 4, "lo', "utf-8-sig", newline="\r\n")
    go(tmp_path)
    assert [record["step"] for record in read_metrics(tmp_path)] == [1, 2, 3, 4, 5]


def test_monitors_change_neither_the_result_nor_the_folder(tmp_path):
    flags = "--log-parameters-and-shapes --debug-ddp-parity-freq 1 --gc-interval 4 --torch-profiling --no-tensorboard"
    settings, watched = QUICK | {"hidden_dropout": 0.1}, read_flags(flags.split())
    assert observe(settings | watched)["metrics"] == observe(settings)["metrics"]
    watched |= {"wandb_project": "p", "wandb": False, "log_every_n_steps": 7, "enable_preemption": True}
    plain, same, other = (resolve(load(settings | more), 1, 1).folder for more in ({}, watched, {"seed": 1}))
    assert plain == same != other


def test_validation_leaves_modes_and_randomness_as_it_found_them(tmp_path, monkeypatch):
    unchanged = []

    def validate(s, grid, pipeline, *rest, real=train.validate):
        def state():
            blocks = [pipeline.head, *pipeline.chunks[0][0]]
            return [module.training for block in blocks for module in block.modules()], torch.get_rng_state().tolist()

        before, metrics = state(), real(s, grid, pipeline, *rest)
        unchanged.append(state() == before and torch.is_grad_enabled())
        return metrics

    monkeypatch.setattr(train, "validate", validate)
    go(tmp_path, "--hidden-dropout 0.1 --attention-dropout 0.1 --val-check-interval 2")
    assert unchanged == [True] * 3


def test_garbage_is_collected_only_at_the_interval(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(train, "learning_rate", lambda step, *_: events.append((step + 1, gc.isenabled())) or 0.0)
    monkeypatch.setattr(gc, "collect", lambda: events.append("collect"))
    go(tmp_path, "--gc-interval 2")
    assert events == [(1, False), (2, False), "collect", (3, False), (4, False), "collect", (5, False)]
    assert gc.isenabled()


def trace_events(path):
    return json.loads(path.read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [("--nsys-start-step 1 --nsys-end-step 3", [2, 3]), ("", [1, 2, 3]), ("--nsys-start-step 3", [4, 5])],
)
def test_a_trace_holds_the_chosen_steps(tmp_path, flags, steps):
    go(tmp_path, f"--torch-profiling {flags}")
    names = {event["name"] for event in trace_events(tmp_path / f"trace-step{steps[0]}-rank0.json")}
    assert {name for name in names if name.startswith("step ")} == {f"step {n}" for n in steps} and "aten::mm" in names


@pytest.mark.gpu
def test_both_profilers_on_a_gpu(tmp_path, monkeypatch):
    settings, calls = QUICK | {"accelerator": "cuda", "compile": False, "hidden_size": 64}, []
    go(tmp_path / "a", "--torch-profiling --nsys-start-step 1 --nsys-end-step 2 --debug-ddp-parity-freq 5", settings)
    assert any(event.get("cat") == "kernel" for event in trace_events(tmp_path / "a" / "trace-step2-rank0.json"))
    for name in ("start", "stop"):
        real = getattr(torch.cuda.profiler, name)
        monkeypatch.setattr(torch.cuda.profiler, name, lambda name=name, real=real: (calls.append(name), real()))
    monkeypatch.setattr(train, "learning_rate", lambda *_: calls.append(torch.autograd._profiler_enabled()) or 0.0)
    go(tmp_path / "b", "--nsys-profiling --nsys-start-step 1 --nsys-end-step 3", settings)
    assert calls == [False, "start", True, True, "stop", False, False]


def damage_copies(case):
    """On each of four ranks: train, then let the last one change a value of its own."""
    layout, name, where = case
    settings = spelled_out(GPT | {"mock_data": True, "num_layers": 2, "max_steps": 1, "precision": "bf16"} | layout)
    result = {}

    def finish(log):
        store, s = stores[0], log.s
        result.update(before=differing_copies(s, store), table=parameter_table(s, store))
        if store.grid.world.rank == 3:
            (bucket,) = (bucket for bucket in store.buckets if name in bucket.parameters)
            if where == "weights":
                bucket.parameters[name].data.view(-1)[0] += 1
            else:
                piece = next(piece for piece in bucket.pieces() if piece.name == name)
                piece.view(bucket.master).mul_(1 + 2**-20)  # too little to show in bf16
        result["after"] = differing_copies(s, store)
        result["freed"] = not any(b.weights.untyped_storage().size() for b in store.buckets if b.transient_weights)

    def build(s, grid, real=train.build):
        stores.extend(real(s, grid))
        return stores

    stores = []
    with mock.patch.object(train, "build", build), mock.patch.object(train.Log, "finish", finish):
        train.main(settings | {"disable_checkpointing": True, "limit_val_batches": 0})
    return result


DAMAGE = {
    "replicas": ({"sharding": "none"}, "layers.1.mlp.fc1.weight", "weights", "data-parallel ranks"),
    "masters": (
        {"sharding": "hybrid", "hybrid_shard_size": 2},
        "layers.0.mlp.fc2.weight",
        "master",
        "data-parallel ranks",
    ),
    "gathered": ({"tp": 2}, "layers.0.mixer.qkv.weight", "weights", "data-parallel ranks"),
    "tp": ({"tp": 4}, "layers.1.mlp_norm.bias", "weights", "TP ranks"),
    "tied": ({"tp": 2, "pp": 2}, "embedding.weight", "weights", "pipeline stages"),
}


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    traced = {"torch_profiling": True, "nsys_ranks": [1, 2]}
    cases = [
        (layout | {"experiment_dir": folder / key} | (traced if key == "tp" else {}), name, where)
        for key, (layout, name, where, _) in DAMAGE.items()
    ]
    return dict(zip(DAMAGE, on_ranks(4, damage_copies, cases))) | {"folder": folder}


@pytest.mark.parametrize("case", DAMAGE)
def test_every_rank_learns_which_copy_differs(damaged, case):
    _, name, _, place = DAMAGE[case]
    for rank in damaged[case]:
        assert (rank["before"], rank["after"], rank["freed"]) == ([], [f"{name} between {place}"], True)


def test_only_the_chosen_ranks_are_traced(damaged):
    assert sorted(path.name[-10:] for path in damaged["folder"].glob("tp/trace*")) == ["rank1.json", "rank2.json"]


def test_the_table_covers_all_stages(damaged):
    rows = {name: rest for name, *rest in map(str.split, damaged["tied"][0]["table"].splitlines()[1:])}
    assert len(rows) == 2 + 2 * 12 + 2
    assert rows["layers.1.mlp.fc2.weight"] == ["24x20", "24x10", "bfloat16", "float32", "float32", "0.01"]
    assert rows["head.norm.bias"] == ["24", "24", "float32", "float32", "float32", "0.0"]


@pytest.mark.parametrize(("flags", "last"), [("", 5), ("--exit-after-step 4", 4)])
def test_copies_are_checked_at_the_end_too_and_before_saving(tmp_path, monkeypatch, flags, last):
    monkeypatch.setattr("run.monitors.differing_copies", mock.Mock(side_effect=[[], ["w between TP ranks"]]))
    with pytest.raises(UserError, match=f"after step {last}, which was not saved: w between TP ranks"):
        go(tmp_path, f"--debug-ddp-parity-freq 3 --save-interval 3 {flags}")
    assert [path.name for path in Path(tmp_path, "checkpoints").iterdir()] == ["step-00000003"]


def full_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    ("failure", "flags", "named", "not_named"),
    [
        (full_gpu, "", "GPU .*size than 8; --activation-checkpointing; --optimizer-cpu-offload", "--sharding"),
        (full_gpu, "--micro-batch-size 1 --activation-checkpointing", "--tensor-parallel-size", "--micro|--activ"),
        (lambda *_: torch.empty(2**60, dtype=torch.uint8), "", "host .*--seq-length than 16", "offload"),
    ],
)
def test_out_of_memory_names_what_would_help(tmp_path, monkeypatch, failure, flags, named, not_named):
    monkeypatch.setattr(train, "learning_rate", failure)
    with pytest.raises(UserError, match=f"{named}.*plait plan") as caught:
        go(tmp_path, flags)
    assert not re.search(not_named, str(caught.value))


def test_other_errors_are_not_taken_for_lack_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "learning_rate", lambda *_: torch.zeros(2) + torch.zeros(3))
    with pytest.raises(RuntimeError, match="must match"):
        go(tmp_path)

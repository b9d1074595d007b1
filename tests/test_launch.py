"""train.py as users start it, and how it ends when something goes wrong."""

import io
import json
import multiprocessing
import os
import re
import signal
import sys
import time
from contextlib import redirect_stderr
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import yaml
from harness import (
    EVO2,
    GPT,
    LLAMA,
    ROOT,
    SLURM,
    as_flags,
    finish,
    free_port,
    on_ranks,
    ragged_dna,
    read_metrics,
    run_script,
    srun,
    start,
    write_tokens,
)

import train
from errors import UserError
from run.launch import Place
from run.parse import HINTS
from run.settings import Settings
from run.watchdog import fail_together


def losses(folder):
    return [record["loss"] for record in read_metrics(folder)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Settings, and the losses that one process gets from them."""
    folder = tmp_path_factory.mktemp("job")
    settings = EVO2 | {"data_path": ragged_dna(folder), "max_steps": 3}
    train.main(settings | {"experiment_dir": folder})
    return settings, pytest.approx(losses(folder), rel=1e-5)


def test_the_default_run_learns_and_shows_a_sample(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train.main({"max_steps": 40, "limit_val_batches": 2, "accelerator": "cpu"})
    (folder,) = (tmp_path / "runs").iterdir()
    records, printed = read_metrics(folder), capsys.readouterr().out
    assert [record["step"] for record in records] == list(range(1, 41))
    assert records[0].keys() == {"step", "loss", "grad_norm", "lr", "tokens_per_s", "tflops_per_gpu"}
    first, second = (record["val_loss"] for record in records if "val_loss" in record)
    assert records[0]["loss"] > 6 and second < first < 4
    assert yaml.safe_load((folder / "config.yaml").read_text()).keys() == HINTS.keys()
    lines = [line for line in printed.splitlines() if " | loss" in line]
    assert len(lines) == 40 and len({line.index("left") for line in lines}) == 1
    assert re.search(r"has learned:\n\n    def.*\n        if.*\n    raise.*\n    return", printed, re.DOTALL)


def test_main_can_be_called_again_and_again(tmp_path):
    settings = LLAMA | {"mock_data": True, "hidden_dropout": 0.1, "workers": 2}
    generator = torch.get_rng_state()
    train.main(settings | {"experiment_dir": tmp_path / "a"})
    with pytest.raises(UserError):
        train.main(settings | {"experiment_dir": tmp_path / "x", "lr": 1e12, "max_steps": 9, "clip_grad": 0})
    train.main(settings | {"experiment_dir": tmp_path / "b", "seed": 7})
    train.main(Settings(**settings, experiment_dir=str(tmp_path / "c")))
    assert losses(tmp_path / "a") == losses(tmp_path / "c") != losses(tmp_path / "b")
    assert torch.equal(generator, torch.get_rng_state())


def test_validation_changes_nothing_and_logs_can_be_sparse(tmp_path):
    settings = LLAMA | {"mock_data": True, "hidden_dropout": 0.1, "max_steps": 5, "lr": 0.01}
    train.main(settings | {"experiment_dir": tmp_path / "a", "val_check_interval": 1})
    train.main(settings | {"experiment_dir": tmp_path / "b", "limit_val_batches": 0, "log_every_n_steps": 2})
    assert losses(tmp_path / "b") == [losses(tmp_path / "a")[step - 1] for step in (2, 4, 5)]
    assert not any("val_loss" in record for record in read_metrics(tmp_path / "b"))


def test_a_mistake_is_one_line_and_leaves_nothing(tmp_path):
    result = run_script(ROOT / "train.py", "--data-path", "missing.fa", cwd=tmp_path)
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and "missing.fa" in result.stderr
    assert not list(tmp_path.iterdir())


def test_devices_starts_its_own_ranks(tmp_path, job):
    settings, want = job
    result = run_script("train.py", *as_flags(settings | {"devices": 2, "pp": 2, "experiment_dir": tmp_path}))
    assert (result.returncode, result.stderr) == (0, "")
    assert losses(tmp_path) == want and result.stdout.count("| loss") == 3


def test_two_torchrun_nodes_with_separate_caches(tmp_path, job):
    settings, want = job
    meet = ["--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    flags = as_flags(settings | {"experiment_dir": tmp_path, "sharding": "hybrid", "num_nodes": 2})
    nodes = [
        start("-m", "torch.distributed.run", *meet, "--node-rank", n, "train.py", *flags, "--index-mapping-dir", cache)
        for n, cache in enumerate([tmp_path / "a", tmp_path / "b"])
    ]
    codes, errors = finish(nodes)
    assert codes == [0, 0], errors
    assert losses(tmp_path) == want
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["hybrid_shard_size"] == 2


@pytest.mark.parametrize(("nodes", "first"), [("gpu[07-09,12]", "gpu07"), ("a,b[1-3]", "a"), ("r[1-2]n[3,5]", "r1n3")])
def test_srun_environment(nodes, first):
    env = SLURM | {"SLURM_STEP_NODELIST": nodes, "SLURM_PROCID": "11", "SLURM_LOCALID": "3"}
    assert Place.of(env) == Place(32, 8, 11, 3, f"tcp://{first}:15018")
    assert Place.of({"SLURM_NTASKS": "32", "SLURM_PROCID": "0"}) == Place(), "a batch script is not a rank"
    assert Place.of(env | {"RANK": "1", "WORLD_SIZE": "2"}).rendezvous == "env://", "torchrun under srun"
    assert Place.of(env | {"RANK": "11", "WORLD_SIZE": "32", "LOCAL_RANK": "3"}) == Place(32, 8, 11, 3, "env://")


def test_srun_tasks_are_ranks(tmp_path, job):
    settings, want = job
    codes, errors = finish(srun(2, "train.py", *as_flags(settings | {"experiment_dir": tmp_path, "cp": 2})))
    assert codes == [0, 0], errors
    assert losses(tmp_path) == want


def status_and_message(flags):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")  # a node each, so that each speaks for itself
    with redirect_stderr(io.StringIO()) as errors, pytest.raises(SystemExit) as ended:
        train.command_line(flags)
    return ended.value.code, errors.getvalue()


def test_every_rank_leaves_a_bad_layout_at_once_and_by_itself(tmp_path):
    refusals = {
        r"ranks \(2\) must be a multiple of .* = 4": {"tp": 2, "pp": 2},
        r"size 2 does not divide .*heads \(3\)": {"tp": 2, "num_attention_heads": 3},
        "size 6 must be a multiple of .* 2 x 2 data": {"global_batch_size": 6, "micro": 2},
        "length 18 must be a multiple of 2 x .* 2": {"cp": 2, "seq_length": 18},
    }
    settings = GPT | {"mock_data": True, "experiment_dir": tmp_path / "run"}
    results = on_ranks(2, status_and_message, [as_flags(settings | x) for x in refusals.values()], timeout=60)
    for message, ranks in zip(refusals, results):
        assert all(status == 2 and re.fullmatch(f"error: .*{message}.*\n", text) for status, text in ranks), ranks
    assert not list(tmp_path.iterdir())


SABOTAGE = """
import json, os, sys, time, train
def learning_rate(step, *_):
    if step == 1 and os.environ["SLURM_PROCID"] == "2":
        {action}
    if step == 1 and os.environ["SLURM_PROCID"] == "1":
        time.sleep(600)  # as deaf as a rank inside an NCCL collective
    return 0.0
train.learning_rate = learning_rate
train.main(json.loads(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("action", "cause", "tracebacks"),
    [("1 / 0", "rank 2 failed:", 1), (f"os.kill(os.getpid(), {signal.SIGKILL.value})", "error: rank 2 died", 0)],
    ids=["raises", "is killed"],
)
def test_when_one_rank_fails_all_leave_and_only_the_cause_shows(tmp_path, action, cause, tracebacks):
    settings = LLAMA | {"mock_data": True, "experiment_dir": str(tmp_path), "global_batch_size": 3}
    codes, errors = finish(srun(3, "-c", SABOTAGE.format(action=action), json.dumps(settings)))
    assert all(codes) and errors.count(cause) == 1 and errors.count("Traceback") == tracebacks, errors


def fail_in_turn(rank, folder):
    sys.stderr = (folder / f"stderr-{rank}").open("w")
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=2, rank=rank)
    with fail_together(timedelta(seconds=60)):
        dist.barrier()
        if rank == 0:
            raise RuntimeError("Connection closed by peer")
        time.sleep(0.2)
        raise UserError("the cause")


def test_an_echo_that_arrives_first_does_not_hide_the_cause(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "numpy", "pytest", "torch._dynamo"])
    ranks = [context.Process(target=fail_in_turn, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert "".join(path.read_text() for path in tmp_path.glob("stderr-*")) == "error: the cause\n"
    assert [process.exitcode for process in ranks] == [2, 2]


@pytest.mark.parametrize("layout", [{}, {"devices": 2, "tp": 2}], ids=["one rank", "tp 2"])
def test_a_token_outside_the_vocabulary_stops_the_run(tmp_path, layout):
    data = write_tokens(tmp_path / "tokens", [[5, 257, 9] * 30] * 40)
    result = run_script("train.py", *as_flags(LLAMA | layout | {"data_path": data, "experiment_dir": tmp_path}))
    assert result.returncode == 2 and result.stderr.count("\n") == 1, result.stderr
    assert "id 257" in result.stderr and "vocabulary of 257" in result.stderr


SLOW = """
import json, sys, time, train
train.learning_rate = lambda *_: time.sleep(1) or 0.0
train.main(json.loads(sys.argv[1]))
"""


def test_a_run_may_last_longer_than_the_timeout(tmp_path):
    settings = LLAMA | {"mock_data": True, "experiment_dir": str(tmp_path), "max_steps": 14}
    codes, errors = finish(srun(2, "-c", SLOW, json.dumps(settings | {"distributed_timeout_minutes": 0.2})))
    assert codes == [0, 0], errors

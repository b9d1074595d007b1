"""Ctrl-C saves, and a second one does not wait."""

import os
import signal

import pytest
from harness import LLAMA, as_flags, finish, read_metrics, spelled_out, start

import train
from ckpt.directory import published

ENDLESS = LLAMA | {"mock_data": True, "max_steps": 5000, "val_check_interval": 5000}


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(("step", "presses", "saved"), [(3, 1, ["step-00000003"]), (3, 2, []), (1, 1, [])])
def test_one_process(tmp_path, monkeypatch, step, presses, saved):
    def learning_rate(done, *_):
        for _ in range(presses if done + 1 == step else 0):
            signal.raise_signal(signal.SIGINT)
        return 1e-3

    monkeypatch.setattr(train, "learning_rate", learning_rate)
    with pytest.raises(KeyboardInterrupt):
        train.main(spelled_out(ENDLESS | {"experiment_dir": tmp_path}))
    assert [path.name for path in published(tmp_path / "checkpoints")] == saved
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_terminal_interrupts_all_ranks(tmp_path):
    job = start("train.py", *as_flags(ENDLESS | {"experiment_dir": tmp_path, "devices": 2}))
    assert any(line.startswith("step    3/") for line in job.stdout)
    os.killpg(job.pid, signal.SIGINT)
    codes, errors = finish([job])
    assert codes == [130] and errors.strip() == "finishing this step; Ctrl-C again quits at once"
    assert [path.name for path in published(tmp_path / "checkpoints")] == [f"step-{len(read_metrics(tmp_path)):08}"]


def test_it_saves_though_the_same_key_has_killed_tee(tmp_path):
    job = start("train.py", *as_flags(ENDLESS | {"experiment_dir": tmp_path}))
    assert any(line.startswith("step    3/") for line in job.stdout)
    job.stdout.close()
    job.stderr.close()
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 130
    assert [path.name for path in published(tmp_path / "checkpoints")] == [f"step-{len(read_metrics(tmp_path)):08}"]

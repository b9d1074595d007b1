"""A NeMo run that moves here goes on as it would have there. tests/fixtures/nemo-jobs says how these were made."""

import json
import shutil
import tarfile

import pytest
import torch
from harness import GOLDEN, ROOT, on_ranks, read_metrics
from test_convert import go, tensors_of
from test_golden import gpt_settings

from ckpt.foreign import nemo
from ckpt.foreign.formats import open_source
from errors import UserError

FP32 = ["2.5-tp2-dp2", "2.5-llama-dp2", "2.7-tp2-dp2", "2.7-nv"]
BF16 = ["2.7-pp2-bf16", "2.7-reshardable-bf16"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemo")
    with tarfile.open(ROOT / "tests" / "fixtures" / "nemo-jobs" / "jobs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def moved(jobs, name, run):
    return {"resume_from_path": jobs / name, "data_path": jobs / "dna", "experiment_dir": run, "accelerator": "cpu"}


def assert_nemos_trace(jobs, name, run, tolerance):
    metrics = read_metrics(run)
    assert [step["step"] for step in metrics][:5] == [4, 5, 6, 7, 8]
    for key, values in json.loads((jobs / name / "trace.json").read_text()).items():
        assert [step[key] for step in metrics][:5] == pytest.approx(values[3:], rel=tolerance), key


@pytest.mark.parametrize("name", FP32 + BF16)
def test_the_next_steps_are_nemos(tmp_path, jobs, name):
    go(moved(jobs, name, tmp_path))
    assert_nemos_trace(jobs, name, tmp_path, 1e-5 if name in FP32 else 1e-2)


def test_the_weights_folder_stands_for_its_checkpoint(tmp_path, jobs):
    go(moved(jobs, FP32[0], tmp_path) | {"resume_from_path": jobs / FP32[0] / "weights"})
    assert_nemos_trace(jobs, FP32[0], tmp_path, 1e-5)


def test_it_moves_to_another_layout(tmp_path, jobs):
    on_ranks(2, go, [moved(jobs, "2.7-tp2-dp2", tmp_path) | {"pp": 2}])
    assert_nemos_trace(jobs, "2.7-tp2-dp2", tmp_path, 1e-5)


def test_once_it_has_saved_it_needs_nemos_folder_no_more(tmp_path, jobs):
    settings = moved(jobs, FP32[0], tmp_path / "run")
    settings["resume_from_path"] = shutil.copytree(jobs / FP32[0], tmp_path / "copy")
    go(settings | {"exit_after_step": 5})
    shutil.rmtree(tmp_path / "copy")
    shutil.copytree(tmp_path / "run", tmp_path / "at-5")
    go(settings)
    assert_nemos_trace(jobs, FP32[0], tmp_path / "run", 1e-5)

    go(settings | {"resume_from_path": tmp_path / "at-5", "experiment_dir": tmp_path / "fork"})  # one of ours will do
    assert [x["loss"] for x in read_metrics(tmp_path / "fork")] == [
        x["loss"] for x in read_metrics(tmp_path / "run")[2:]
    ]


def test_more_steps_leave_the_sample_order_as_it_was(tmp_path, jobs, capsys):
    go(moved(jobs, FP32[0], tmp_path) | {"max_steps": 40, "exit_after_step": 4})
    want = json.loads((jobs / FP32[0] / "trace.json").read_text())["loss"][3]
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(want, rel=1e-6)
    assert "--max-steps is 40, where it was 8" in capsys.readouterr().out


@pytest.mark.parametrize("name", BF16)
def test_the_weights_come_unrounded_with_the_optimizer(jobs, name):
    source = open_source(jobs / name)
    rounded = source.tensors(["embedding.weight"])["weights/embedding.weight"].load()
    source.take_adam()
    masters = source.tensors(["embedding.weight"])["weights/embedding.weight"].load()
    assert torch.equal(masters.bfloat16(), rounded) and (masters != rounded).float().mean() > 0.9


def test_buckets_in_another_order_are_refused(tmp_path, jobs, monkeypatch):
    """p and gamma have one shape, so only their values can tell."""
    table = list(nemo.TABLE)
    p, gamma = (next(n for n, rule in enumerate(table) if rule.ours.endswith(x)) for x in (".p", ".gamma"))
    table[p], table[gamma] = table[gamma], table[p]
    monkeypatch.setattr(nemo, "TABLE", table)
    with pytest.raises(UserError, match="in an order that hides .*filter.(p|gamma); .*ckpt_optim_fully_reshardable"):
        go(moved(jobs, "2.7-nv", tmp_path))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("model.yaml", "optimizer: adam", "optimizer: sgd", "optimizer = 'sgd'"),
        ("model.yaml", "hyena_no_weight_decay_cond", "my_rule", "no_weight_decay_cond = 'my_rule'"),
        ("model.yaml", "window_size: null", "window_size: [8, 0]", "window_size = .8, 0."),
        ("model.yaml", "hyena.HyenaModel", "gemma.GemmaModel", "model = 'GemmaModel'"),
        ("io.json", "name='micro_batch_size'", "name='rampup_batch_size'", "rampup_batch_size = 2"),
        ("io.json", "pre_training_data_module", "fine_tuning_data_module", "has no PreTrainingDataModule"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(tmp_path, jobs, file, old, new, message):
    path = shutil.copytree(jobs / FP32[0], tmp_path / "copy") / "context" / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        go(moved(jobs, FP32[0], tmp_path / "run") | {"resume_from_path": tmp_path / "copy"})


def test_another_schedule_is_refused(tmp_path, jobs):
    path = shutil.copytree(jobs / FP32[0], tmp_path / "copy") / "weights" / "common.pt"
    common = torch.load(path)
    common["lr_schedulers"][0]["min_lr"] *= 5  # so a cosine no longer gives the stored rate
    torch.save(common, path)
    with pytest.raises(UserError, match="schedule that is not NeMo's cosine"):
        go(moved(jobs, FP32[0], tmp_path / "run") | {"resume_from_path": tmp_path / "copy"})


def test_nothing_restarts_silently(tmp_path, jobs):
    settings = moved(jobs, FP32[0], tmp_path / "run")
    shutil.copytree(jobs / FP32[0], tmp_path / "nemo" / "default" / "checkpoints" / "last")
    for change, message in [
        ({"seed": 1}, "--seed is 1, where it was 77 .* changes the samples"),
        ({"data_path": None}, "name its token files by --data-path"),
        ({"resume_from_path": GOLDEN / "gpt" / "llama" / "torch_dist_tp2_pp2"}, "weights only, and so cannot resume"),
        ({"resume_from_path": None, "experiment_dir": tmp_path / "nemo"}, "holds NeMo's run; .* --resume-from-path"),
        *(
            ({"resume_from_path": tmp_path / folder}, "holds NeMo's run; .* a folder of .*nemo/default/checkpoints as")
            for folder in ("nemo", "nemo/default", "nemo/default/checkpoints")
        ),
    ]:
        with pytest.raises(UserError, match=message):
            go(settings | change)


def test_a_bare_megatron_checkpoint_needs_its_runs_settings(tmp_path):
    source = GOLDEN / "gpt" / "llama" / "torch_dist_tp1_pp1_with_optimizer"
    settings = gpt_settings("llama")[1] | {"resume_from_path": source, "experiment_dir": tmp_path, "max_steps": 21}
    with pytest.raises(UserError, match="does not state its run's --seed"):
        go({name: value for name, value in settings.items() if name != "seed"})
    go(settings)
    index = json.loads((tmp_path / "checkpoints" / "step-00000021" / "index.json").read_text())
    assert (index["progress"]["samples"], index["counters"]["adam_updates"]) == (21 * 8, 21)
    before = open_source(source).read_adam().square["head.weight"].load()
    assert (tensors_of(tmp_path, "adam_square/")["head.weight"] >= 0.949 * before).all()

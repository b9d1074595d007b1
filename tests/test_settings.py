import random
from dataclasses import asdict

import pytest
import yaml
from harness import ROOT

from errors import UserError
from run.flags import read_flags
from run.layout import chunk_sizes
from run.nccl import nccl_options
from run.parse import HINTS, load
from run.resolve import resolve


def settings(command, world_size=1):
    return resolve(load(read_flags(command.split())), world_size, world_size)


@pytest.mark.parametrize(
    "text",
    [
        b"lr: 3e-4\nadam_eps: 1e-08\nmax_steps: 1e3\nsharding: none\ncompile: no\n",
        b"\xef\xbb\xbf# a comment\r\n\r\nLR: '3E-4'\r\nadam-eps: .00000001\r\nmax_steps: 1_000\r\n"
        b"sharding: None\r\ncompile: False\r\nmodel_size: null",
        "{lr: 0.0003, adam_eps: 1.0e-8, max_steps: 01000, sharding: NONE, compile: off}".encode("utf-16"),
    ],
)
def test_files_and_flags_give_the_same(tmp_path, text):
    (tmp_path / "c.yaml").write_bytes(text)
    s = settings(f"--config {tmp_path}/c.yaml")
    assert (s.lr, s.adam_eps, s.max_steps, s.sharding, s.compile) == (3e-4, 1e-8, 1000, "none", False)
    assert s == settings("--lr 3e-4 --adam-eps=1e-08 --max-steps 1000 --sharding none --no-compile")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: fast", "lr is 'fast'"),
        ("lr: 0,001", "lr is '0,001'"),
        ("lr: .nan", "lr is '.nan'"),
        ("lr:", "lr is ''"),
        ("hiden_size: 8", "hiden_size is not a setting; did you mean hidden_size"),
        ("max_steps: 2.5", "max_steps is '2.5', but must be a whole number"),
        ("lr: 1\nLR: 2", "lr is set twice"),
        ("model:\n  hidden_size: 8", "model is not a setting"),
        ("lr: [1, 2]", "lr takes a single value"),
        ("- lr", "name: value"),
        ("- dataset_prefix: a\n  dataset_split: train\n  dataset_weight: 1", "give it as -d"),
        ("result_dir: out", "did you mean experiment_dir"),
        ("model_size: 1b.", "model_size 1b. is not a preset"),
        ("lr: 1\nwd:\u00a02\nseed: 3", "not valid YAML.*plain spaces"),
        ("", "is empty"),
        ("lr: 1\n\twd: 2", "not valid YAML.*line 2"),
    ],
)
def test_a_bad_file_is_refused_by_key(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=f"c.yaml.*{message}"):
        settings(f"--config {tmp_path}/c.yaml")


def test_damaged_files_never_crash(tmp_path):
    rng, text, refused = random.Random(0), (ROOT / "configs" / "evo2-1b.yaml").read_bytes(), 0
    for _ in range(200):
        damaged = bytearray(text)
        for _ in range(2):
            damaged[rng.randrange(len(text))] = rng.choice(b"0*&![]{}:-#\n '\xff")
        (tmp_path / "c.yaml").write_bytes(damaged)
        try:
            settings(f"--config {tmp_path}/c.yaml")
        except UserError:
            refused += 1
    assert 50 < refused < 200


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "c.yaml").write_text("lr: 0.5\nwd: 0.25\nseq_length: 32")
    s = settings(f"--wd 0.125 --config {tmp_path}/c.yaml --model-size 1b")
    assert (s.hidden_size, s.lr, s.seq_length, s.wd) == (1920, 0.5, 32, 0.125)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_resolved_settings_load_back_unchanged(tmp_path, path):
    s = settings(f"--config {path}", ranks := load({"config": path}).model_parallel_size)
    assert asdict(s).keys() == HINTS.keys()
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(asdict(s)))
    assert settings(f"--config {tmp_path}/c.yaml", ranks) == s


@pytest.mark.parametrize(
    ("command", "world_size", "batches"),
    [
        ("", 1, (24, 24)),
        ("--pipeline-model-parallel-size 2", 4, (24, 3)),
        ("--micro-batch-size 2", 4, (8, 2)),
        ("--micro-batch-size 2 --grad-acc-batches 3", 4, (24, 2)),
        ("--global-batch-size 32 --grad-acc-batches 2", 4, (32, 4)),
        ("--model-size 1b --grad-acc-batches 3", 2, (6, 1)),
    ],
)
def test_batch_sizes(command, world_size, batches):
    s = settings(command, world_size)
    assert (s.global_batch_size, s.micro_batch_size) == batches


def test_stages_are_balanced_by_flops():
    assert sorted(chunk_sizes(settings("--model-size 1b --pipeline-model-parallel-size 4", 4))) == [6, 6, 6, 7]
    assert chunk_sizes(settings("--model-size gpt-124m --pipeline-model-parallel-size 2", 2)) == [8, 4]  # the logits


@pytest.mark.parametrize(
    ("command", "world_size", "message"),
    [
        ("--tensor-parallel-size 2 --context-parallel-size 2", 6, r"ranks \(6\) must be a multiple of .* = 4"),
        ("--model-size 7b --tensor-parallel-size 3", 3, r"size 3 does not divide .*heads \(32\).*try 2 or 4"),
        ("--model-size 1b --tensor-parallel-size 3", 3, r"S filters \(128\).*try 1$"),
        ("--global-batch-size 10 --micro-batch-size 2", 2, "size 10 must be a multiple of .* 2 x 2 data.*try 12"),
        ("--global-batch-size 8 --micro-batch-size 2 --grad-acc-batches 2", 1, "size 8 must equal .*try 4"),
        ("--seq-length 66 --context-parallel-size 2", 2, "length 66 must be a multiple of 2 x .* 2; try 68"),
        ("--seq-length 7 --micro-batch-size 1 --tensor-parallel-size 2", 2, "7 tokens.*--no-sequence-parallel"),
        ("--pipeline-model-parallel-size 8", 8, "needs 8 layers, but the model has 4"),
        ("--pipeline-model-parallel-size 2 --pipeline-layers 1 2", 2, "1 2 must be 2 positive .* add up to 4"),
        ("--pipeline-model-parallel-size 2 --pipeline-schedule interleaved --global-batch-size 3", 2, "makes 3; try 4"),
        ("--pipeline-schedule interleaved", 1, "needs --pipeline-model-parallel-size 2"),
        ("--pipeline-schedule zero-bubble --virtual-pipeline-model-parallel-size 2", 1, "does not go with"),
        ("--sharding hybrid --hybrid-shard-size 3", 4, "size 3 does not divide DP x CP"),
        ("--hybrid-override-pattern SDX", 1, "SDX may hold only"),
        ("--model-size 1b --num-layers 4", 1, "has 25 layers, but --num-layers is 4"),
        ("--num-attention-heads 5", 1, "heads 5 does not divide the hidden size"),
        ("--num-attention-heads 32", 1, "even head size"),
        ("--hidden-dropout 1", 1, "dropout is 1.0, but must be less than 1"),
        ("--max-steps 0", 1, "--max-steps is 0"),
        ("--lr -1", 1, "--lr is '-1'"),
        ("--lr 1e-5 --min-lr 1e-4", 1, "--min-lr 0.0001 is above"),
        ("--precision half", 1, "must be one of fp32, bf16"),
        ("--model-size 2b", 1, "2b is not a preset; choose from .*1b"),
        ("--hiden-size 8", 1, "did you mean --hidden-size"),
        ("--result-dir=out", 1, "did you mean --experiment-dir"),
        ("--config missing.yaml", 1, "cannot read missing.yaml"),
    ],
)
def test_refusal(command, world_size, message):
    with pytest.raises(UserError, match=message):
        settings(command, world_size)


def test_nccl_options(tmp_path):
    path = tmp_path / "nccl.yaml"
    path.write_text("dp: {min_ctas: 1, max_ctas: 8}\ntp: {net_name: socket, is_high_priority_stream: true}\nep: {}")
    options = nccl_options(str(path))
    assert options["dp_cp"] == {"min_ctas": 1, "max_ctas": 8}
    assert options["tp"] == {"net_name": "Socket", "is_high_priority_stream": True}
    for text, message in [("tpp: {}", "did you mean tp"), ("tp: {ctas: 1}", "tp.ctas"), ("tp: {net_name: x}", "IB")]:
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            nccl_options(str(path))

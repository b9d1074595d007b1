"""An index with a right checksum and wrong content gives the right tensors, or a message that names it."""

import copy
import json
import math
import random
import shutil
import zlib

import pytest
import torch
from harness import GOLDEN, ROOT, read_metrics
from test_checkpoint_format import read_as_documented
from test_convert import convert, go

from ckpt.foreign.formats import open_source
from errors import UserError

FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v1"
RUN = {"config": FIXTURE / "settings.yaml", "data_path": GOLDEN / "dataset" / "lm", "tensorboard": False}
STEP = "checkpoints/step-00000002"
EMBEDDING = "weights/embedding.weight"
ODD = [None, True, 0, 1, -1, 7, 2**31, 2**52, 2**64, 10**400, 0.5, math.nan, math.inf, "", "x", "..", "/", "\0", "F16"]
ODD += ["a" * 5000, "{}", [], [0], [-1, -1], [2**40, 2**40], [1] * 60, {}, {"a": 1}, json.loads("[" * 300 + "]" * 300)]


def seal(folder, text):
    """Write an index with the checksum that docs/checkpoints.md asks for."""
    (folder / "index.json").write_text(f'{{"crc32": {zlib.crc32(text[1:].encode()):10},\n{text[1:]}')


def index_of(folder):
    return {key: x for key, x in json.loads((folder / "index.json").read_text()).items() if key != "crc32"}


def mutate(index, rng):
    """Change one place, chosen by a random walk, and return the way there."""
    parent, way = index, [rng.choice([*index, "tensors", "tensors", "tensors"])]
    while isinstance(child := parent[way[-1]], dict | list) and child and rng.random() < 0.9:
        parent = child
        way.append(rng.choice(list(child) if isinstance(child, dict) else range(len(child))))
    how = rng.randrange(5)
    if how == 0:
        del parent[way[-1]]
    elif how == 1:
        parent[way[-1]] = copy.deepcopy(rng.choice(list(parent.values() if isinstance(parent, dict) else parent)))
    elif how == 2 and type(child) is int:
        parent[way[-1]] += rng.choice([-1, 1])
    else:
        parent[way[-1]] = rng.choice(ODD)
    return way


def right_or_refused(folder, work):
    try:
        work()
    except UserError as error:
        assert str(folder) in str(error), error
        return False
    return True


def test_mutated_indices(tmp_path):
    rng, loss, accepted = random.Random(0), json.loads((FIXTURE / "continued.json").read_text())[0], 0

    def converts():
        got = read_as_documented(convert(run / STEP, run / "converted"))
        want = {name: x for name, x in read_as_documented(FIXTURE / STEP).items() if name.startswith("weights/")}
        if way[0] == "tensors" and len(way) == 2:  # one whole entry in the place of another is a sound checkpoint
            want[way[1]] = got[way[1]] = torch.zeros(0)
        torch.testing.assert_close(got, want, rtol=0, atol=0)

    def resumes():
        go(RUN | {"experiment_dir": run, "exit_after_step": 3, "disable_checkpointing": True})
        if way[0] != "progress" and len(way) > 2:
            assert read_metrics(run)[0]["loss"] == pytest.approx(loss, rel=1e-5)

    for number in range(60):
        run = shutil.copytree(FIXTURE, tmp_path / str(number))
        index = index_of(run / STEP)
        way = mutate(index, rng)
        seal(run / STEP, json.dumps(index))
        accepted += right_or_refused(run / STEP, converts) + right_or_refused(run / STEP, resumes)
    assert 0 < accepted < 60


@pytest.mark.parametrize(
    ("way", "value", "message"),
    [
        (["tensors", EMBEDDING, "slices", 1, "offset"], [0, 0], "does not hold each value of .*embedding.weight once"),
        (["tensors", EMBEDDING, "shape"], [2**40, 2**40], "describes more values than its files hold"),
        (["tensors", EMBEDDING, "shape"], [-128, -8], "embedding.weight.shape cannot be -128"),
        (["tensors", EMBEDDING, "dtype"], "BF16", "and rank-00000.safetensors disagree"),
        (["files", "rank-00000.safetensors", "header_size"], 2**40, "header that is longer than the file"),
        (["settings", "num_layers"], 10**9, "tensors for 1000000000 layers"),
        (["counters", "scaler"], {"scale": 2**64}, "scaler.scale cannot be 18446744073709551616"),
        (["progress", "step"], "2", "progress.step cannot be '2'"),
        (["base"], {"paths": ["."], "tensors": [], "fingerprint": 0}, "adapters point to themselves"),
    ],
)
def test_a_wrong_index_is_refused_with_the_cause(tmp_path, way, value, message):
    folder = shutil.copytree(FIXTURE / STEP, tmp_path / "step")
    parent = index = index_of(folder)
    for key in way[:-1]:
        parent = parent[key]
    parent[way[-1]] = value
    seal(folder, json.dumps(index))
    with pytest.raises(UserError, match=f"{folder}.*{message}"):
        open_source(folder).weights["embedding.weight"].load()


def test_a_missing_tensor_and_impossible_settings_are_traced_to_the_index(tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    index = index_of(run / STEP)
    del index["tensors"]["adam_mean/embedding.weight"]
    seal(run / STEP, json.dumps(index))
    with pytest.raises(UserError, match=f"{STEP}/index.json has no adam_mean/embedding.weight"):
        go(RUN | {"experiment_dir": run})
    index["settings"]["num_attention_heads"] = 2**40
    seal(run / STEP, json.dumps(index))
    with pytest.raises(UserError, match=f"--num-attention-heads {2**40} is too large.* come from {run}"):
        convert(run, tmp_path / "out")


def test_a_deep_or_huge_index_is_refused(tmp_path):
    seal(tmp_path, '{"a": ' + "[" * 10**6 + "]" * 10**6 + "}")
    with pytest.raises(UserError, match="cannot read .*index.json"):
        open_source(tmp_path)
    with (tmp_path / "index.json").open("r+b") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(UserError, match="index.json has 1,073,741,825 bytes; the limit is"):
        open_source(tmp_path)

"""From settings to micro-batches: sources, splits, segments, the sampler and the cache."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from data.cache import cached
from data.corpus import LossRule, Samples, open_corpus
from data.indexed import write_index
from data.loader import batches
from data.settings import DataSettings
from data.tokenizer import load_tokenizer
from errors import UserError

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden" / "dataset"
LM, U8, U16 = (str(GOLDEN / name) for name in ("lm", "u8", "u16"))
CASES = {case["name"]: case for case in json.loads((GOLDEN / "samples.json").read_text())["cases"]}


def corpus(*paths, length=16, vocab=2**18, seed=1234, hyena=False, train=(40,), validation=0, **fields):
    settings = DataSettings(data_path=[str(path) for path in paths] or None, **fields)
    settings.check_data()
    sizes = {"seq_length": length, "vocab_size": vocab, "train_samples": train, "validation_samples": validation}
    return open_corpus(settings, load_tokenizer(settings), seed=seed, hyena=hyena, **sizes)


def load(samples, steps, batch, micro=1, rank=0, ranks=1, first=0):
    layout = {"global_batch_size": batch, "micro_batch_size": micro, "dp_rank": rank, "dp_size": ranks}
    return batches(samples, first_sample=first, steps=steps, pin_memory=False, **layout)


def windows(samples):
    return [samples[index].tolist() for index in range(len(samples))]


def write_pair(prefix, documents, dtype="u1"):
    np.concatenate(documents).astype(dtype).tofile(f"{prefix}.bin")
    write_index(Path(f"{prefix}.idx"), np.dtype(dtype), np.array([len(document) for document in documents]))
    return prefix


def write(path, text):
    path.write_text(text)
    return path


def random_dna(length, seed=0):
    return "".join(np.random.default_rng(seed).choice(list("ACGT"), length))


@pytest.mark.parametrize("workers", [0, 3])
def test_batches_are_those_of_upstreams_training_run(workers):
    want = load_file(GOLDEN.parent / "gpt" / "gpt2" / "io.safetensors")
    steps, size, length = want["tokens"].shape
    got = list(load(corpus(LM, length=length, train=[steps * size], workers=workers).train, steps, size, micro=2))
    for key in ("tokens", "labels"):
        assert torch.equal(torch.stack([torch.cat([getattr(b, key) for b in step]) for step in got]), want[key].long())
    batch = got[0][0]
    assert (batch.count, batch.positions, batch.documents) == (2 * length, None, None)
    assert batch.tokens.is_contiguous() and batch.labels.dtype == torch.int64 and batch.weights.dtype == torch.float32


def test_masks_and_resets_at_ends_of_documents_are_megatrons():
    case = CASES["masks"]
    data = corpus(U8, split=case["split"], train=[30], validation=3, **case["options"])
    for samples, split in [(data.train, "train"), (data.validation, "valid")]:
        for (batch,), want in zip(load(samples, len(samples), 1), case["splits"][split]["first"]):
            assert batch.tokens.tolist() == [want["tokens"]]
            assert batch.weights.tolist() == [want["loss_mask"]] and batch.count == sum(want["loss_mask"])
            assert batch.positions.tolist() == [want["position_ids"]]
            assert batch.documents == [sorted(set(want["first_visible"]))]


def test_each_rank_gets_the_samples_of_upstreams_sampler():
    class Numbers:
        def __len__(self):
            return 100

        def read(self, index):
            return np.array([index, index]), "numbers"

    samples = Samples([100], lambda segment, lap: Numbers(), 100, LossRule(), workers=2)
    for case in json.loads((GOLDEN / "sampler.json").read_text())["cases"]:
        if case["kind"] == "single":
            size, first = case["global_batch_size"], case["consumed_samples"]
            steps = (case["total_samples"] - first) // size
            for rank, want in enumerate(case["per_rank"]):
                loader = load(samples, steps, size, case["micro_batch_size"], rank, case["dp"], first)
                got = [batch.tokens[:, 0].tolist() for step in loader for batch in step]
                assert got == want[: steps * size // case["dp"] // case["micro_batch_size"]]


@pytest.mark.parametrize("stop", [2, 5, 7, 10, 14])
def test_a_resume_in_any_epoch_and_layout_sees_the_samples_of_an_unbroken_run(stop, tmp_path):
    prefix = write_pair(tmp_path / "ten", np.array_split(np.arange(41), 5))  # 10 samples, 5 steps of 2, an epoch

    def run(first_step, ranks, micro):
        train = corpus(prefix, length=4, split="1", train=[30]).train
        loaders = [load(train, 15 - first_step, 2, micro, rank, ranks, 2 * first_step) for rank in range(ranks)]
        return [[row for part in step for batch in part for row in batch.tokens.tolist()] for step in zip(*loaders)]

    unbroken = run(0, ranks=1, micro=1)
    assert len(unbroken) == 15 and len({token for step in unbroken for row in step for token in row}) == 41
    assert run(stop, ranks=2, micro=1) == run(stop, ranks=1, micro=2) == unbroken[stop:]


@pytest.mark.parametrize("paths", [[LM], ["1", LM, "3", U8], [LM, U8]])
def test_a_new_segment_keeps_the_earlier_ones_and_does_not_replay_them(paths):
    first = windows(corpus(*paths, train=[50]).train)
    longer = windows(corpus(*paths, train=[50, 50, 50]).train)
    assert longer[:50] == first and longer[:100] == windows(corpus(*paths, train=[50, 50]).train)
    assert len({str(window) for window in longer}) > 135


def test_files_without_weights_are_shuffled_anew_after_an_epoch(tmp_path):
    paths = [write_pair(tmp_path / name, np.split(np.arange(81) + 100 * n, 9)) for n, name in enumerate("ab")]
    got = windows(corpus(*paths, length=4, split="1", train=[120]).train)
    epochs = [got[:40], got[40:80], got[80:]]
    assert epochs[0] != epochs[1] != epochs[2]
    assert all(len({token for window in epoch for token in window}) == 162 for epoch in epochs)


def test_mock_data_is_upstreams_and_validation_is_apart():
    data = corpus(mock_data=True, vocab=512, hyena=True, train=[2, 2], validation=4)
    assert windows(data.train) == [np.random.default_rng(i).integers(512, size=17).tolist() for i in range(4)]
    assert not any(window in windows(data.train) for window in windows(data.validation))
    assert not data.train.rule.dna and not data.builtin


def test_no_data_setting_gives_the_standard_library():
    data = corpus(length=2000, validation=4, hyena=True)
    assert data.builtin and not data.train.rule.dna and "standard library" in data.summary
    assert b"def " in bytes(sum(windows(data.train), []))


def test_closing_the_loader_stops_its_threads():
    loader = load(corpus(mock_data=True, train=[10**9]).train, 10**9, 1)
    next(loader)
    assert any(thread.name.startswith("loader") for thread in threading.enumerate())
    loader.close()
    assert not any(thread.name.startswith("loader") for thread in threading.enumerate())


@pytest.mark.parametrize("token", [300, -1])
def test_an_id_outside_the_vocabulary_stops_the_run_with_file_id_and_limit(token, tmp_path):
    bad = write_pair(tmp_path / "bad", [np.array([299] * 20 + [token] + [5] * 20)], "<i4")
    with pytest.raises(UserError, match=f"bad.bin holds the token id {token}, .* 300"):
        list(load(corpus(1, LM, 1, bad, split="1", vocab=300).train, 10, 4))


@pytest.mark.parametrize(("split", "length"), [("1", 16), ("999,1", 16), ("900,50,50", 200)])
def test_too_little_validation_data_is_refused_unless_validation_is_off(split, length):
    with pytest.raises(UserError, match="validation split of .*lm.bin.*--limit-val-batches 0"):
        corpus(LM, split=split, length=length, validation=8)
    assert corpus(LM, split=split, length=length, validation=0).validation is None


def test_fewer_validation_windows_than_ranks_still_fill_every_batch():
    validation = corpus(LM, length=100, validation=16).validation  # 114 tokens
    for rank in range(8):
        assert [step[0].tokens.shape for step in load(validation, 2, 8, rank=rank, ranks=8)] == [(1, 100)] * 2


BLEND = """\
- Dataset-Prefix: u8
  dataset_split: train
  dataset_weight: 3e-1
- {dataset_prefix: u16.bin, dataset_split: Train, dataset_weight: "7E-1"}

- {dataset_prefix: lm, dataset_split: train, dataset_weight: 0}
- {dataset_prefix: i32, dataset_split: validation, dataset_weight: 1}
"""


def test_a_blend_yaml_as_people_save_it_gives_megatrons_samples(tmp_path):
    (tmp_path / "blend.yaml").write_text(BLEND, encoding="utf-8-sig", newline="\r\n")
    data = corpus(dataset_config=str(tmp_path / "blend.yaml"), dataset_dir=str(GOLDEN), train=[70], validation=10)
    for samples, split in [(data.train, "train"), (data.validation, "valid")]:
        want = [item["tokens"] for item in CASES["per_split"]["splits"][split]["first"]]
        assert [window[:-1] for window in windows(samples)[: len(want)]] == want


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3e-1", "heavy", "entry 1, dataset_weight: 'heavy'"),
        ("3e-1", "-1", "'-1' is not a number of 0 or more"),
        ("dataset_weight: 3", "dataset_wieght: 3", "dataset_wieght"),
        ("Train", "dev", "entry 2: dataset_split is 'dev'"),
        ("i32", "gone", "--dataset-dir.*gone.bin"),
        ("3e-1\n", "3e-1\n  dataset_prefix: lm\n", "line 4: dataset_prefix is set twice"),
        ("validation", "test", "no validation split"),
        ("- {", "{", "blend.yaml is not valid YAML"),
        ("3e-1", "[3, 1]", "line 3: expected a single value"),
        ("3e-1", "1e308", "1e308 is outside"),
        (BLEND, "", "must be a list"),
    ],
)
def test_a_faulty_blend_yaml_is_refused_with_its_cause(old, new, message, tmp_path):
    path = write(tmp_path / "blend.yaml", BLEND.replace(old, new))
    with pytest.raises(UserError, match=message):
        corpus(dataset_config=str(path), dataset_dir=str(GOLDEN), validation=1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data_path": [LM], "mock_data": True}, "--data-path and --mock-data"),
        ({"data_path": []}, "empty"),
        ({"data_path": [LM + "x"]}, "lmx is neither"),
        ({"data_path": [str(GOLDEN)]}, "is a folder"),
        ({"data_path": ["0", LM]}, "every weight is 0"),
        ({"data_path": ["-1", LM, "2", U8]}, "'-1'"),
        ({"dataset_dir": "here"}, "needs --dataset-config"),
        ({"dataset_config": "blend.yaml", "split": "9,1"}, "--split 9,1 cannot apply"),
        ({"split": "90,-5,5"}, "--split 90,-5,5"),
        ({"split": "0,1"}, "--split 0,1"),
        ({"split": "1,1,1,1"}, "--split 1,1,1,1"),
        ({"tokenizer": "gpt2"}, "no file gpt2"),
        ({"vocab_path": "vocab.json"}, "--merges-path"),
    ],
)
def test_faulty_settings_are_refused_before_any_work(fields, message):
    with pytest.raises(UserError, match=message):
        DataSettings(**fields).check_data()


def test_either_half_of_a_pair_names_it():
    want = windows(corpus(LM).train)
    assert windows(corpus(LM + ".bin").train) == windows(corpus(LM + ".bin", LM + ".idx").train) == want


def test_a_blend_may_have_more_files_than_the_soft_limit_on_descriptors():
    script = f"""import resource, test_data_corpus
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
test_data_corpus.corpus(*[{LM!r}] * 100)"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests"})


def test_a_lone_chromosome_validates_on_bases_that_it_never_trains_on(tmp_path):
    bases = random_dna(10_000)
    data = corpus(write(tmp_path / "one.fa", f">chr\n{bases}\n"), length=40, train=[300], validation=20)
    assert "9,001 train, 501 validation, 501 test tokens, DNA loss" in data.summary
    for samples, own in [(data.train, bases[:9000]), (data.validation, bases[9000:9500])]:
        assert all(piece.decode() in own for window in windows(samples) for piece in bytes(window).split(b"\0"))


def test_dna_loss_follows_the_data_unless_it_is_set(tmp_path):
    fasta, prose = (
        write(tmp_path / "a.txt", ">a\n" + "ACGT" * 50),
        write(tmp_path / "b.txt", "> So we say.\nYes\nand no.\n" * 20),
    )
    tokens = write_pair(tmp_path / "c", [np.array(list(b"ACGT" * 50))])
    protein = write(tmp_path / "d.fa", ">p\n" + "MKVLAAGIVSLLPEWQRH" * 9)
    on = [corpus(fasta), corpus(tokens, split="1", hyena=True), corpus(fasta, prose, dna_loss=True)]
    off = [corpus(prose, hyena=True), corpus(tokens, split="1"), corpus(protein, dna_loss=False)]
    assert [data.train.rule.dna for data in on + off] == [True] * 3 + [False] * 3
    for paths in [(fasta, prose), (protein,), (LM,)]:
        with pytest.raises(UserError, match="--no-dna-loss"):
            corpus(*paths, hyena=True)


def test_resets_are_refused_when_the_file_has_another_end_of_document_id(tmp_path):
    prefix = write_pair(tmp_path / "gpt2", [np.array([5, 0, 7, 50256])] * 20, "<u2")
    with pytest.raises(UserError, match="end in id 50256.*--tokenizer"):
        corpus(prefix, reset_attention_mask=True)


def test_the_fingerprint_follows_content_and_order_but_not_place_or_time(tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(LM + suffix, tmp_path)
    base = corpus(LM).fingerprint
    assert corpus(tmp_path / "lm", train=[40, 8], workers=0, validation=4).fingerprint == base
    with open(tmp_path / "lm.bin", "r+b") as file:
        file.seek(1500)
        file.write(b"\xff")
    changes = [{"seed": 1}, {"length": 8}, {"split": "8,1,1"}, {"eod_mask_loss": True}, {"dna_loss": True}]
    others = [corpus(tmp_path / "lm"), corpus(1, LM, 1, U8), corpus(1, LM, 2, U8), *(corpus(LM, **c) for c in changes)]
    assert len({base, *(data.fingerprint for data in others)}) == 1 + len(others)
    copies = [
        write(tmp_path / name, text) for name, text in [("a.fa", ">a\nAC\nGT\n" * 99), ("b.fa", ">b\nACGT\n" * 99)]
    ]
    assert corpus(copies[0]).fingerprint == corpus(copies[1]).fingerprint


def test_fingerprints_are_those_that_checkpoints_of_format_1_hold(tmp_path):
    fasta = write(tmp_path / "a.fa", ">a\nACGTacgt\n>b\nGG\n" * 99)
    got = [corpus(fasta), corpus(1, LM, 2, U8), corpus(mock_data=True)]
    assert [data.fingerprint for data in got] == [
        "3d1f8adb7fcf6dc59a31",
        "afbae9b69cef13ad063d",
        "8f93e5513a8dff893e44",
    ]


def test_the_fingerprint_of_a_large_file_sees_both_its_ends(tmp_path):
    prints = set()
    for first, last in [(0, 0), (1, 0), (0, 1)]:
        tokens = np.zeros(2**24 + 1, np.uint8)
        tokens[[0, -1]] = first, last
        prints.add(corpus(write_pair(tmp_path / "large", [tokens]), split="1", length=4096).fingerprint)
    assert len(prints) == 3


def test_an_edited_file_never_gets_its_old_tokens(tmp_path):
    path = write(tmp_path / "a.fa", ">a\n" + "A" * 200)
    before, status = corpus(path), path.stat()
    write(path, ">a\n" + "C" * 200)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = corpus(path)
    assert set(sum(windows(after.train), [])) == {0, ord("C")} and after.fingerprint != before.fingerprint


def test_another_split_or_key_never_gets_the_old_tokens(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"text": "aaaa", "title": "b"}\n' * 100)
    assert "450 train" in corpus(path).summary
    assert "250 train" in corpus(path, split="1,1").summary
    assert "180 train" in corpus(path, json_key="title").summary


def test_machines_with_caches_of_their_own_agree_and_reuse_them(tmp_path, monkeypatch):
    monkeypatch.setattr("data.cache.WORTH_CACHING", 0)
    path = write(tmp_path / "a.fa", "".join(f">{seed}\n{random_dna(50, seed)}\n" for seed in range(50)))
    want = windows(corpus(path, index_mapping_dir=str(tmp_path / "one")).train)
    assert windows(corpus(path, index_mapping_dir=str(tmp_path / "two")).train) == want
    monkeypatch.setattr("data.cache.flush_files", None)
    assert windows(corpus(path, index_mapping_dir=str(tmp_path / "two")).train) == want
    os.truncate(next(tmp_path.glob("two/order-*/ends.npy")), 140)
    with pytest.raises(UserError, match="damaged.*delete"):
        corpus(path, index_mapping_dir=str(tmp_path / "two"))


BUILDER = """import sys
from pathlib import Path
from data.cache import cached
def build(folder):
    (folder / "value").write_text("half")
    print("building", flush=True)
    sys.stdin.read()
    (folder / "value").write_text("whole")
print((cached(Path(sys.argv[1]), build) / "value").read_text())"""


def test_of_several_ranks_one_builds_and_a_killed_builder_blocks_nobody(tmp_path):
    def start(stdin):
        command = [sys.executable, "-c", BUILDER, str(tmp_path / "entry")]
        return subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, text=True, cwd=ROOT)

    with start(subprocess.PIPE) as victim:
        assert victim.stdout.readline() == "building\n"
        others = [start(subprocess.DEVNULL) for _ in range(3)]
        victim.kill()
    assert sorted(rank.communicate(timeout=60)[0] for rank in others) == ["building\nwhole\n", "whole\n", "whole\n"]
    assert not list(tmp_path.glob("drafts*/*"))


def test_without_locks_the_loser_of_a_race_uses_the_winners_entry(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError("no locks available")

    def lose(folder):
        write(folder / "value", "loser")
        cached(tmp_path / "entry", lambda folder: write(folder / "value", "winner"))

    monkeypatch.setattr("fcntl.flock", no_locks)
    assert (cached(tmp_path / "entry", lose) / "value").read_text() == "winner"
    assert not list(tmp_path.glob("drafts*/*"))


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    path = write(tmp_path / "a.txt", "words " * 100)
    with pytest.raises(UserError, match="a.txt/cache.*--index-mapping-dir"):
        corpus(path, index_mapping_dir=str(path / "cache"))

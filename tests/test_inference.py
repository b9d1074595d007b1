"""`plait score` and `plait generate`, adapter checkpoints, and the commands of docs/fine-tuning.md."""

import csv
import gzip
import random
import re
import shlex
import shutil
from collections import Counter
from itertools import islice
from unittest import mock

import pytest
import torch
import yaml
from harness import (
    EVO2,
    GPT,
    LLAMA,
    ROOT,
    as_flags,
    assert_close,
    logits_of,
    observe,
    on_ranks,
    read_metrics,
    spelled_out,
    write_tokens,
)
from safetensors.torch import load_file
from test_checkpoint_format import read_as_documented
from test_fine_tuning import merged
from test_model import fresh
from test_resume import assert_identical, go

import run.scoring
import tools.__main__
import tools.convert
from ckpt.directory import find
from errors import UserError
from model.cache import Cache
from model.sampling import advance, choose, generate
from run.inference import open_model
from tools import generate as generate_tool
from tools import score as score_tool

RNG = random.Random(0)
GENOME = "".join(RNG.choice(["ACG", "TTGA", "gcc"]) for _ in range(1500))
RECORDS = {"a": GENOME[:301], "=b c": GENOME[7:8], "long": GENOME[:1111], "empty": "", "d": "acgtNNACgt"}
MODEL = EVO2 | {"use_short_conv_bias": False, "add_bias_output": False, "remove_activation_post_first_layer": True}
MODEL |= {"vocab_size": 512, "seq_length": 32, "layernorm_epsilon": 1e-6}


@pytest.mark.parametrize("settings", [GPT, LLAMA, EVO2], ids=["gpt", "llama", "evo2"])
def test_cached_logits_equal_the_full_forward_pass(settings):
    model, tokens = fresh(settings | {"seq_length": 150}), torch.randint(257, (2, 150))
    cache = Cache(150)
    with torch.no_grad():
        pieces = [advance(model, piece, cache)[0] for piece in tokens.split([5, 1, 1, 130, 2, 1, 10], 1)]
        cached = torch.cat([model.head.logits(x).unflatten(0, (2, -1)) for x in pieces], 1)
        assert_close(cached, logits_of(model, tokens), 1e-12)


def test_greedy_generation_is_the_argmax_of_the_full_pass_even_past_the_context():
    model, tokens, start = fresh(LLAMA), [3, 1, 4], 0
    for token in islice(generate(model, tokens, context=8, choices=200, temperature=0), 20):
        start = len(tokens) - 4 if len(tokens) - start > 8 else start
        assert token == logits_of(model, torch.tensor([tokens[start:]]))[0, -1, :200].argmax()
        tokens = [*tokens, token]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "want"),
    [
        (1, None, 1, [0.1, 0.4, 0.2, 0.3]),
        (0.5, None, 1, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1, 2, 1, [0, 4 / 7, 0, 3 / 7]),
        (1, None, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1, 3, 0.75, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_sampling_frequencies(temperature, top_k, top_p, want):
    logits, generator = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), torch.Generator().manual_seed(0)
    counts = Counter(choose(logits, temperature, top_k, top_p, generator) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(want, abs=0.03)
    assert all(want[token] for token in counts)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A trained base model and some files to score."""
    folder = tmp_path_factory.mktemp("inference")
    (folder / "genome.fa").write_text(f">chr1 a genome\n{GENOME}\n")
    (folder / "genes.fa").write_text("".join(f">{name}\n{bases}\n" for name, bases in RECORDS.items()))
    lines = [f"chr1\t100\trs1\t{GENOME[99].upper()}\tA,*,TT\t.\t.\t.", f"chr1\t2\t.\t{GENOME[1:4]}\t{GENOME[1]}"]
    (folder / "calls.vcf").write_text("##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\n" + "\n".join(lines) + "\n")
    go(MODEL | {"data_path": folder / "genome.fa", "max_steps": 20, "lr": 0.02, "experiment_dir": folder / "BASE"})
    return folder


@pytest.fixture(scope="module")
def one_by_one(folder):
    """log p of each token after the first, by the whole forward pass of a record alone."""
    with open_model(str(folder / "BASE"), {"precision": "fp64"}) as loaded:

        def log_p(bases):
            ids = torch.tensor([list(bases.upper().encode())])
            return logits_of(loaded.model, ids)[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]

        yield log_p


def scored(folder, *arguments, checkpoint="BASE", name="out"):
    output = folder / f"{name}.tsv"
    score_tool.main([*map(str, (folder / checkpoint, *arguments, "--output", output, "--precision", "fp64"))])
    with output.open(newline="") as file:
        return list(csv.DictReader(file, dialect="excel-tab"))


def score_with_embeddings(case):
    folder, name, budget = case
    files = ["--per-token", folder / f"{name}.tokens", "--embeddings", folder / f"{name}.embeddings", "--layer", 2]
    with mock.patch.dict(run.scoring.TOKENS_AT_ONCE, cpu=budget):
        score_tool.main([*map(str, (folder / "BASE", folder / "genes.fa", *files, "--output", folder / name))])


def test_scores_do_not_depend_on_batching_pieces_or_tensor_parallelism(folder, one_by_one):
    score_with_embeddings((folder, "batched", 4096))
    score_with_embeddings((folder, "pieces", 100))
    on_ranks(2, score_with_embeddings, [(folder, "tp", 400)])
    embeddings = load_file(folder / "batched.embeddings")
    assert [embeddings[str(i)].shape for i in range(5)] == [(len(bases), 24) for bases in RECORDS.values()]
    for name in ("batched", "pieces", "tp"):
        torch.testing.assert_close(load_file(folder / f"{name}.embeddings"), embeddings, atol=1e-4, rtol=1e-4)
        want = {str(i): one_by_one(x).float() if x else torch.empty(0) for i, x in enumerate(RECORDS.values())}
        torch.testing.assert_close(load_file(folder / f"{name}.tokens"), want, atol=1e-4, rtol=1e-4)


def test_embeddings_are_the_chosen_layers_output(folder):
    scored(folder, folder / "genes.fa", "--embeddings", folder / "mean", "--layer", 1, "--mean")
    with open_model(str(folder / "BASE"), {"precision": "fp64"}) as loaded:
        outputs = []
        loaded.model.layers["2"].mixer_norm.register_forward_hook(lambda _, __, result: outputs.append(result[0]))
        logits_of(loaded.model, torch.tensor([list(RECORDS["a"].upper().encode())]))
    assert_close(load_file(folder / "mean")["0"], outputs[0].mean(0), 1e-10)


def reverse_complement(bases):
    return bases.upper()[::-1].translate(str.maketrans("ACGT", "TGCA"))


def test_the_table(folder, one_by_one):
    rows = scored(folder, folder / "genes.fa", "--both-strands")
    assert [(row["name"], row["tokens"]) for row in rows[:2]] == [("a", "301"), ("'=b c", "1")]
    for row, bases in zip(rows, RECORDS.values(), strict=True):
        want = float(one_by_one(bases).sum() + one_by_one(reverse_complement(bases)).sum()) / 2 if bases else 0
        assert float(row["log_likelihood"]) == pytest.approx(want, rel=1e-8)
        assert len(bases) < 2 or float(row["mean_log_likelihood"]) == pytest.approx(want / (len(bases) - 1), rel=1e-8)
    prefix = write_tokens(folder / "tokens", [list(RECORDS["d"].encode())])
    assert scored(folder, prefix, "--both-strands")[0]["log_likelihood"] == rows[-1]["log_likelihood"]


def test_score_says_what_it_wrote_and_how_many_records_hold_letters_that_training_skips(folder, tmp_path, capsys):
    (tmp_path / "a.fa").write_text(">clean\nacgtACGT\n>gap\nACnnGT\n>first is not scored\nNACGT\n>iupac\nACWGT\n")
    (tmp_path / "b.txt").write_text("Prose is left alone")
    scored(folder, tmp_path / "a.fa", tmp_path / "b.txt", "--per-token", tmp_path / "p")
    note, wrote = capsys.readouterr().err.splitlines()
    assert note.startswith("note: 2 record(s) hold N or other letters")
    assert wrote == f"Wrote {folder / 'out.tsv'}, {tmp_path / 'p'}: 5 row(s)"
    scored(folder, folder / "genome.fa")
    assert capsys.readouterr() == ("", f"Wrote {folder / 'out.tsv'}: 1 row(s)\n")


def test_a_record_of_many_pieces_scores_as_if_whole():
    model = fresh(EVO2 | {"hybrid_override_pattern": "SDH"})
    ids = torch.randint(257, (30_001,), generator=torch.Generator().manual_seed(0))
    ((got, _),) = run.scoring.score(model, [ids])
    with torch.no_grad():
        want = logits_of(model, ids[None])[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    assert len(ids) > 7 * run.scoring.TOKENS_AT_ONCE["cpu"]
    assert_close(got, want, 1e-12)


def test_variants(folder, one_by_one):
    rows = scored(folder, folder / "genome.fa", "--variants", folder / "calls.vcf", "--window", 21)
    cases = [
        (GENOME[89:110], GENOME[89:99] + "A" + GENOME[100:110]),
        (GENOME[89:111], GENOME[89:99] + "TT" + GENOME[100:110]),
        (GENOME[:14], GENOME[:2] + GENOME[4:16]),
    ]
    assert [row["alt"] for row in rows if not row["delta"]] == ["*"]
    for row, (ref, alt) in zip([row for row in rows if row["delta"]], cases, strict=True):
        want = one_by_one(alt).sum() - one_by_one(ref).sum()
        assert float(row["delta"]) == pytest.approx(float(want), abs=1e-6)
    messy = "\ufeff" + (folder / "calls.vcf").read_text().replace("\n", "\r\n\r\n")
    (folder / "messy.vcf.gz").write_bytes(gzip.compress(messy.encode()))
    assert scored(folder, folder / "genome.fa", "--variants", folder / "messy.vcf.gz", "--window", 21) == rows


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chr1\t1\t.\tNN\tA", "line 1: REF is NN, but chr1 has .. at 1"),
        ("1\t1\t.\tA\tC", "no record of the reference is called 1"),
        ("chr1\t99999\t.\tA\tC", "has ended at 99999"),
        ("chr1\t5\t.\tA\t<DEL>", "no ALT allele that is spelled out"),
        ("chr1\t1,5\t.\tA\tC", "POS is '1,5'"),
    ],
)
def test_a_bad_variant_is_refused_and_nothing_is_written(folder, line, message):
    (folder / "bad.vcf").write_text(line)
    with pytest.raises(UserError, match=message):
        scored(folder, folder / "genome.fa", "--variants", folder / "bad.vcf", name="refused")
    assert not list(folder.glob("*refused*"))


def test_an_output_replaces_no_input_folder_or_link(folder, tmp_path):
    genes = shutil.copy(folder / "genes.fa", tmp_path)
    for outputs in ([genes], [tmp_path], ["-"], [tmp_path / "x", "--per-token", tmp_path / "x"]):
        with pytest.raises(UserError, match="given twice|is not a file"):
            score_tool.main([*map(str, (folder / "BASE", genes, "--output", *outputs))])
    (tmp_path / "link").symlink_to("real")
    score_tool.main([str(folder / "BASE"), genes, "--output", str(tmp_path / "link")])
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text().startswith("index")


def test_a_flag_for_training_is_refused_but_a_config_for_training_will_do(folder, tmp_path):
    training = {"cp": 2, "pp": 2, "tp": 2, "devices": 8, "fp8": True, "lora_dim": 4, "freeze": "head.*"}
    for name, value in training.items():
        flags = as_flags({name: value})
        with pytest.raises(UserError, match=f"{flags[0]} is for training; leave it out.*torchrun"):
            scored(folder, folder / "genes.fa", *flags)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(spelled_out(training)))
    harmless = ["--config", tmp_path / "c.yaml", *as_flags({"cp": 1, "tp": 1, "fp8": False})]
    assert scored(folder, folder / "genes.fa", *harmless) == scored(folder, folder / "genes.fa")


def test_generate_continues_the_prompt(folder, capsys):
    def text(*flags):
        generate_tool.main([str(folder / "BASE"), "--prompt", "acgt", "--max-new-tokens", "50", "--top-k", "4", *flags])
        return capsys.readouterr().out

    assert re.fullmatch("ACGT[ACGT]{50}\n", text()) and text() == text() != text("--seed", "1")


def test_a_lora_checkpoint_is_small_resumes_and_reads_as_the_merged_model(folder, tmp_path):
    shutil.copytree(folder / "BASE", tmp_path / "old" / "BASE")
    settings = MODEL | {"data_path": folder / "genome.fa", "ckpt_dir": tmp_path / "old" / "BASE", "max_steps": 4}
    settings |= {"lora_dim": 3, "lora_alpha": 5, "lr": 0.02, "every": 2}
    final = observe(settings | {"experiment_dir": tmp_path / "old" / "a"})["final"]
    for stop in (2, None):
        go(settings | {"experiment_dir": tmp_path / "old" / "b", "exit_after_step": stop})
    assert_identical(tmp_path / "old" / "a", tmp_path / "old" / "b")
    assert all("lora" in name for name in read_as_documented(find(tmp_path / "old" / "a")))
    with pytest.raises(UserError, match="--lora-alpha"):
        go(settings | {"experiment_dir": tmp_path / "old" / "b", "max_steps": 5, "lora_alpha": 6})

    base = MODEL | {"data_path": folder / "genome.fa", "experiment_dir": tmp_path / "old" / "BASE"}
    before = scored(tmp_path / "old", folder / "genes.fa", checkpoint="a")
    go(base | {"max_steps": 21, "save_top_k": 0})  # which would prune the adapters' base
    moved = (tmp_path / "old").rename(tmp_path / "new")
    loaded = observe(MODEL | {"data_path": folder / "genome.fa", "ckpt_dir": moved / "a", "lr": 0})["final"]
    torch.testing.assert_close(loaded, merged(final), atol=1e-6, rtol=0)
    assert scored(moved, folder / "genes.fa", checkpoint="a") == before != scored(moved, folder / "genes.fa")

    shutil.rmtree(moved / "BASE")
    with pytest.raises(UserError, match="adapters for .*BASE.*, which is gone"):
        scored(moved, folder / "genes.fa", checkpoint="a")
    go(MODEL | {"data_path": folder / "genome.fa", "max_steps": 20, "seed": 1, "experiment_dir": moved / "BASE"})
    with pytest.raises(UserError, match="are not the weights that"):
        scored(moved, folder / "genes.fa", checkpoint="a")


def test_a_longer_context_must_state_its_interpolation(folder):
    settings = MODEL | {
        "data_path": folder / "genome.fa",
        "ckpt_dir": folder / "BASE",
        "seq_length": 64,
        "max_steps": 1,
    }
    with pytest.raises(UserError, match="--seq-len-interpolation-factor 2"):
        observe(settings)
    stretched, plain = (observe(settings | {"seq_len_interpolation_factor": x})["metrics"] for x in (2, 1))
    assert stretched[0]["loss"] != plain[0]["loss"]


def test_the_commands_in_the_docs(folder, monkeypatch):
    """The tiny model stands in for Arc's. Its file states its shape, which beats the preset's."""
    monkeypatch.chdir(folder)
    shutil.copytree("BASE", "runs/mine")
    tools.convert.main(["BASE", "evo2_1b_base.pt", "--to", "vortex"])
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "fine-tuning.md").read_text(), re.DOTALL)[1]
    lora, every_weight, *uses = (shlex.split(command, comments=True) for command in commands.splitlines())
    for command in (every_weight, lora):
        shutil.rmtree("tuned", ignore_errors=True)
        monkeypatch.setattr("sys.argv", [*command, "--max-steps", "9", "--val-check-interval", "3", "--workers", "0"])
        tools.__main__.main()
        losses = [record["val_loss"] for record in read_metrics("tuned") if "val_loss" in record]
        assert losses[0] > losses[1] > losses[2]
    for command in uses:
        monkeypatch.setattr("sys.argv", command)
        tools.__main__.main()
    exported = scored(folder, folder / "genes.fa", checkpoint="tuned.pt")
    for row, want in zip(exported, scored(folder, folder / "genes.fa", checkpoint="tuned"), strict=True):
        assert float(row["log_likelihood"]) == pytest.approx(float(want["log_likelihood"]), rel=1e-5)
    assert len((folder / "effects.tsv").read_text().splitlines()) == 5

"""What users do with a run once it exists: reuse its config.yaml, its tokenizer, its weights and its folder."""

import json
import shlex
import shutil

import pytest
import torch
import yaml
from harness import GPT, LLAMA, read_metrics, write_tokens
from test_inference import GENOME, MODEL, scored
from test_resume import go

from ckpt.directory import find, published
from ckpt.foreign.formats import open_source
from ckpt.index import read_index, write_index
from data.records import read_records
from data.tokenizer import gpt2_definition
from errors import UserError
from run.flags import read_flags
from run.parse import load
from tools import convert, generate, plan, prepare, score

SMALL = {"vocab_size": 512, "num_layers": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Runs `a`, `b` and `gpt` on DNA, `bpe` with a tokenizer, and `prose`, a Hyena model, on text."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "g.fa").write_text(f">chr1\n{GENOME}\n")
    (folder / "x.fa").write_text(f">x\n{GENOME[:14]}\n")
    (folder / "t.txt").write_text("a cat sat on a tag " * 200)
    ids = {token: i for i, token in enumerate([*"ACGTacgtsonĠ", "at", "<|endoftext|>", "<stop>"])}
    (folder / "tokenizer.json").write_text(json.dumps(gpt2_definition(json.dumps(ids), "a t")))
    dna, text = SMALL | {"data_path": folder / "g.fa"}, {"data_path": folder / "t.txt"}
    go(LLAMA | dna | {"experiment_dir": folder / "a", "max_steps": 4, "save_interval": 2, "save_top_k": None})
    go(LLAMA | dna | {"experiment_dir": folder / "b", "seed": 1})
    go(GPT | dna | {"experiment_dir": folder / "gpt"})
    go(LLAMA | SMALL | text | {"experiment_dir": folder / "bpe", "tokenizer": folder / "tokenizer.json"})
    go(MODEL | text | {"experiment_dir": folder / "prose"})
    return folder


def short(folder, **settings):
    return {"data_path": folder / "g.fa", "max_steps": 1, "global_batch_size": 2, "limit_val_batches": 0} | settings


def weights(path):
    return {name: x.load() for name, x in open_source(path).weights.items()}


@pytest.mark.parametrize("source", ["b", "a/checkpoints/step-00000002"])
def test_convert_takes_its_source_whichever_run_the_config_names(folder, tmp_path, source):
    convert.main(["--config", *map(str, (folder / "a" / "config.yaml", folder / source, tmp_path / "out"))])
    torch.testing.assert_close(weights(tmp_path / "out"), weights(folder / source), rtol=0, atol=0)


def test_score_passes_over_every_setting_for_training(folder, tmp_path):
    config = yaml.safe_load((folder / "b" / "config.yaml").read_text())
    config |= {"pipeline_schedule": "interleaved", "pipeline_layers": [1, 1], "hybrid_shard_size": 2, "use_sharp": True}
    config |= {"resume_from_path": "gone", "data_path": ["gone.fa"], "grad_acc_batches": 7, "loss_scale": 8}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    want = scored(folder, folder / "x.fa", checkpoint="a")
    assert scored(folder, "--config", tmp_path / "c.yaml", folder / "x.fa", checkpoint="a") == want


def test_a_tokenizer_that_comes_with_the_weights_counts_as_if_it_were_named(folder, tmp_path):
    settings = short(folder, ckpt_dir=folder / "bpe", eod_token="<stop>")
    go(settings | {"experiment_dir": tmp_path / "came"})
    go(settings | {"experiment_dir": tmp_path / "named", "tokenizer": folder / "tokenizer.json"})
    assert read_metrics(tmp_path / "came")[0]["loss"] == read_metrics(tmp_path / "named")[0]["loss"] > 1
    assert open_source(tmp_path / "came").tokenizer == open_source(tmp_path / "named").tokenizer
    for named in ({}, {"tokenizer": folder / "tokenizer.json"}):
        with pytest.raises(UserError, match="--dna-loss needs bytes"):
            go(settings | named | {"experiment_dir": tmp_path / "refused", "dna_loss": True})
    with pytest.raises(UserError, match="--dna-loss needs bytes"):
        scored(folder, folder / "x.fa", "--dna-loss", "--both-strands", checkpoint="bpe")
    with pytest.raises(UserError, match="needs a BPE tokenizer"):
        go(settings | {"experiment_dir": tmp_path / "refused", "ckpt_dir": folder / "a"})


def test_adapters_refuse_a_base_that_differs_in_any_matrix(folder, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    convert.main([str(folder / "a"), str(base)])
    settings = short(folder, ckpt_dir=base, experiment_dir=run, lora_dim=2, lora_targets="layers.1.mlp.fc2")
    go(settings)
    go(settings | {"max_steps": 2})
    convert.main([str(run), str(tmp_path / "merged")])

    early = shutil.copytree(find(run), find(run).with_name("early"))  # as release 0.2 wrote it
    index = {key: x for key, x in read_index(early).items() if key not in ("crc32", "dna", "resumed_from")}
    del index["base"]["row_sums"]
    files, tensors = index.pop("files"), index.pop("tensors")
    slices = [(name, x["shape"], x["dtype"], stored) for name, x in tensors.items() for stored in x["slices"]]
    write_index(early, [{"files": files, "slices": slices}], index)
    torch.testing.assert_close(weights(early), weights(tmp_path / "merged"), rtol=0, atol=0)

    shutil.rmtree(base)
    (tmp_path / "merged").rename(base)
    with pytest.raises(UserError, match="are not the weights that"):
        open_source(run)


def test_resume_from_path_goes_on_only_with_a_run_that_came_from_there(folder, tmp_path, monkeypatch):
    continued = []
    monkeypatch.setattr("run.log.Log._start_trackers", lambda _, step: continued.append(step))
    settings = LLAMA | SMALL | {"data_path": folder / "g.fa", "experiment_dir": tmp_path, "disable_checkpointing": True}
    go(settings | {"max_steps": 6})  # an unrelated run, which leaves only its metrics
    unrelated, settings["disable_checkpointing"] = (tmp_path / "metrics.jsonl").read_text(), False
    for steps, path in ((5, folder / "a"), (6, None), (7, tmp_path), (8, folder / "b" / ".." / "a")):
        go(settings | {"max_steps": steps, "resume_from_path": path})
        with pytest.raises(UserError, match="not known to come from --resume-from-path"):
            go(settings | {"max_steps": 9, "resume_from_path": folder / "b"})
    assert [record["step"] for record in read_metrics(tmp_path)] == [5, 6, 7, 8]
    assert (tmp_path / "metrics.1.jsonl").read_text() == unrelated and continued == [0, 0, 5, 6, 7]


def saved_steps(run):
    return [int(path.name[5:]) for path in published(run / "checkpoints")]


def test_losses_on_other_samples_do_not_displace_a_checkpoint(folder, tmp_path):
    settings = LLAMA | SMALL | {"data_path": folder / "g.fa", "experiment_dir": tmp_path, "save_top_k": 1}
    settings |= {"max_steps": 6, "val_check_interval": 1}
    go(settings | {"exit_after_step": 3})
    go(settings | {"limit_val_batches": 2})
    losses = [record["val_loss"] for record in read_metrics(tmp_path)]
    assert losses == sorted(losses, reverse=True) and saved_steps(tmp_path) == [3, 6]


def test_a_run_that_diverges_in_fp16_keeps_its_last_sound_checkpoint(folder, tmp_path):
    settings = LLAMA | SMALL | short(folder, experiment_dir=tmp_path, precision="fp16", init_loss_scale=64)
    go(settings | {"max_steps": 2})
    go(settings | {"max_steps": 6, "lr": 1e6, "save_interval": 2})
    assert [record["loss"] for record in read_metrics(tmp_path)[3:]] == [None] * 3 and saved_steps(tmp_path) == [2, 6]
    with pytest.raises(UserError, match="predictions are not finite"):
        generate.main([str(tmp_path), "--prompt", "A", "--precision", "fp16"])
    with pytest.raises(UserError, match="try a lower --loss-scale"):
        go(settings | {"experiment_dir": tmp_path / "fixed", "max_steps": 10, "loss_scale": 1e9})


def test_a_validation_in_which_nothing_counts_has_no_loss(tmp_path):
    (tmp_path / "gap.fa").write_text(f">a\n{GENOME[:800]}{200 * 'N'}\n")
    go(LLAMA | SMALL | {"data_path": tmp_path / "gap.fa", "experiment_dir": tmp_path, "eod_pad_in_loss_mask": True})
    assert read_metrics(tmp_path)[-1]["val_loss"] is None


def test_convert_takes_an_optimizer_only_by_its_flag_and_never_that_of_adapters(folder, tmp_path):
    (tmp_path / "c.yaml").write_text("restore_optimizer_from_ckpt: true")
    convert.main([*map(str, (folder / "a", tmp_path / "out", "--config", tmp_path / "c.yaml"))])
    assert open_source(tmp_path / "out").read_adam is None
    go(short(folder, ckpt_dir=folder / "a", experiment_dir=tmp_path / "lora", lora_dim=2))
    with pytest.raises(UserError, match="are its adapters'"):
        convert.main([str(tmp_path / "lora"), str(tmp_path / "merged"), "--restore-optimizer-from-ckpt"])


def test_an_export_keeps_the_token_that_ends_a_document(folder, tmp_path):
    convert.main([str(folder / "bpe"), str(tmp_path / "hf"), "--to", "hf", "--eod-token", "<stop>"])
    assert json.loads(open_source(tmp_path / "hf").tokenizer)["eod_token"] == "<stop>"


def test_a_resume_lists_another_precision_and_dropout(folder, tmp_path, capsys):
    shutil.copytree(folder / "b", tmp_path / "b")
    settings = LLAMA | SMALL | {"data_path": folder / "g.fa", "seed": 1, "experiment_dir": tmp_path / "b"}
    go(settings | {"precision": "bf16", "hidden_dropout": 0.5})
    changes = [line.split("but ")[1] for line in capsys.readouterr().out.splitlines() if "but " in line]
    assert changes == ["--precision is bf16, where it was fp32", "--hidden-dropout is 0.5, where it was 0.0"]


def test_a_runs_own_config_does_not_state_an_interpolation(folder, tmp_path):
    settings = {"config": folder / "a" / "config.yaml", "ckpt_dir": folder / "a", "experiment_dir": tmp_path}
    with pytest.raises(UserError, match="--seq-len-interpolation-factor 2"):
        load(settings | {"seq_length": 32})


def test_letter_case_follows_the_data_that_a_model_was_trained_on(folder, tmp_path, capsys):
    convert.main([str(folder / "prose"), str(tmp_path / "converted")])
    convert.main([str(folder / "prose"), str(tmp_path / "vortex.pt"), "--to", "vortex"])
    convert.main([str(folder / "a"), str(tmp_path / "hf"), "--to", "hf"])
    convert.main([str(folder / "a"), str(tmp_path / "told"), "--no-dna-loss"])
    prompts = dict.fromkeys(
        (folder / "prose", tmp_path / "converted", tmp_path / "vortex.pt", tmp_path / "told"), "cat"
    )
    for model, prompt in (prompts | {folder / "a": "CAT", tmp_path / "hf": "CAT"}).items():
        capsys.readouterr()
        generate.main(["--ckpt-format", "zarr", str(model), "--prompt", "cat", "--max-new-tokens", "0"])
        assert capsys.readouterr().out == f"{prompt}\n"
        pair = write_tokens(tmp_path / "pair", [list(b"cat")])
        (tmp_path / "same.txt").write_text(prompt)
        rows = scored(folder, f"{pair}.bin", f"{pair}.idx", tmp_path / "same.txt", checkpoint=model)
        assert len(rows) == 2 and rows[0]["log_likelihood"] == rows[1]["log_likelihood"]


def test_an_insertion_fits_a_model_with_learned_positions(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    base = GENOME[99].upper()
    (tmp_path / "v.vcf").write_text(f"chr1\t100\t.\t{base}\t{base}GG\n")
    score.main([str(folder / "gpt"), str(folder / "g.fa"), "--variants=~/v.vcf", "--output=~/v.tsv"])
    delta = float((tmp_path / "v.tsv").read_text().split()[-1])
    (tmp_path / "both.fa").write_text(f">ref\n{GENOME[93:108]}\n>alt\n{GENOME[93:100]}GG{GENOME[100:106]}\n")
    ref, alt = (float(row["log_likelihood"]) for row in scored(folder, tmp_path / "both.fa", checkpoint="gpt"))
    assert delta == pytest.approx(alt - ref, abs=1e-4)
    (tmp_path / "v.vcf").write_text(f"chr1\t100\t.\t{base}\t{17 * 'G'}\n")
    with pytest.raises(UserError, match="line 1: an allele has 17 bases, and this model takes 16"):
        scored(folder, folder / "g.fa", "--variants", tmp_path / "v.vcf", checkpoint="gpt")


def test_prepare_leaves_no_split_that_overlaps_the_new_ones(folder, tmp_path):
    command = [str(folder / "g.fa"), "--output", str(tmp_path / "r")]
    prepare.main([str(folder / "x.fa"), "--output", str(tmp_path / "r_test")])  # made apart, and so no part of g.fa
    for split in ("9,1", "9,1", "8,1,1"):
        prepare.main([*command, "--split", split])
    before = (tmp_path / "r_train.bin").read_bytes()
    with pytest.raises(UserError, match="r_test from an earlier split would overlap"):
        prepare.main([*command, "--split", "95,5"])
    assert (tmp_path / "r_train.bin").read_bytes() == before


@pytest.mark.parametrize("comment", ["#comment here", "# a note", "ACGT # human mRNA"])
@pytest.mark.parametrize("block", [8, 12, 2**18])
def test_a_comment_among_bases_is_not_taken_for_bases(tmp_path, monkeypatch, comment, block):
    monkeypatch.setattr("data.records.BLOCK", block)
    (tmp_path / "a.fa").write_text(">a # 1 # 20\nACGT\n#ACGTN#ac\nXX\n")
    assert list(read_records(tmp_path / "a.fa", "")) == [("a # 1 # 20", b"ACGT#ACGTN#acXX")]
    (tmp_path / "a.fa").write_text(f">a\nACGT\n{comment}\nACGT\n")
    with pytest.raises(UserError, match="looks like a comment"):
        list(read_records(tmp_path / "a.fa", ""))


def test_the_flags_that_plan_suggests_can_be_added_to_the_command(capsys):
    flags = "--model-size 1b --devices 2 --grad-acc-batches 4 --micro-batch-size 1 --no-activation-checkpointing"
    flags += " --pipeline-model-parallel-size 2 --pipeline-layers 20 5 --gpu-memory 15"
    flags += " --selective-activation-checkpointing -d blend.yaml"
    plan.main(flags.split())
    verdict, first, *_, advice = capsys.readouterr().out.split("\n\n")[-1].splitlines()
    assert "does not fit" in verdict and "recompute" in first
    plan.main(shlex.split(f"{flags} {advice.removeprefix('For the first:')}"))
    output = capsys.readouterr().out
    assert "This layout fits" in output and f"bf16, {first.split('  ')[1]}\n" in output
    with pytest.raises(UserError, match="nothing to train"):
        plan.main(["--freeze", "*"])


def test_none_unsets_a_list_but_an_empty_word_does_not():
    assert load(read_flags(["--freeze", "none"])).freeze is None
    assert load(read_flags(["--data-path", ""])).data_path == [""]

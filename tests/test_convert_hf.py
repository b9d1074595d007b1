"""Hugging Face folders, in and out. `transformers` is the judge, where it is installed.

The real GPT-2 and SmolLM2 are downloaded only on request:

    PLAIT_REAL_WEIGHTS=1 pytest tests/test_convert_hf.py -k real -s
"""

import json
import os
import shutil

import pytest
import torch
from harness import GPT, LLAMA, on_ranks, ragged_dna, read_metrics
from safetensors.torch import load_file, save_file
from test_convert import GOLDEN, assert_equal, assert_refused, convert, go, gpt_flags, logits, tensors_of

from ckpt.foreign.formats import open_source
from data.tokenizer import tokenizer_from_json
from errors import UserError

SIZES = dict(vocab_size=50, hidden_size=24, num_hidden_layers=2, num_attention_heads=6, max_position_embeddings=32)
LLAMA3 = dict(rope_type="llama3", factor=8.0, original_max_position_embeddings=16, rope_theta=50.0)
LLAMA3 |= dict(low_freq_factor=0.5, high_freq_factor=2.0)
CONFIGS = {
    "gpt2": ("gpt2", {}),
    "gpt2-untied": ("gpt2", dict(n_inner=20, activation_function="gelu", tie_word_embeddings=False)),
    "llama": ("llama", dict(intermediate_size=20, num_key_value_heads=2, tie_word_embeddings=True, rms_norm_eps=1e-2)),
    "llama3": ("llama", dict(intermediate_size=20, num_key_value_heads=3, rope_scaling=LLAMA3)),
    "llama-biased": (
        "llama",
        dict(intermediate_size=20, attention_bias=True, mlp_bias=True, rope_scaling=dict(type="linear", factor=4.0)),
    ),
}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@torch.no_grad()
def their_logits(transformers, folder, tokens, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model(tokens).logits


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_goes_in_and_out_with_transformers_logits(tmp_path, transformers, name):
    family, changes = CONFIGS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES, **changes))
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="10KB")
    tokens = torch.randint(50, (2, 32))
    want = their_logits(transformers, tmp_path / "theirs", tokens)
    torch.testing.assert_close(logits(convert(tmp_path / "theirs", tmp_path / "ours"), tokens), want, atol=1e-4, rtol=0)
    assert_equal(their_logits(transformers, convert(tmp_path / "ours", tmp_path / "out", "--to", "hf"), tokens), want)


@pytest.fixture(scope="module")
def sharded_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    common = {"data_path": ragged_dna(folder), "tp": 2, "pp": 2}
    on_ranks(4, go, [x | common | {"experiment_dir": folder / name} for name, x in (("gpt", GPT), ("llama", LLAMA))])
    return folder


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_a_sharded_run_exports_and_comes_back_identical(tmp_path, sharded_runs, name):
    out, tokens = convert(sharded_runs / name, tmp_path / "out", "--to", "hf"), torch.randint(257, (2, 16))
    back = convert(out, tmp_path / "back")
    assert_equal(tensors_of(back), tensors_of(sharded_runs / name))
    assert_equal(logits(back, tokens), logits(sharded_runs / name, tokens))


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_transformers_gives_a_sharded_runs_logits(tmp_path, transformers, sharded_runs, name):
    out, tokens = convert(sharded_runs / name, tmp_path / "out", "--to", "hf"), torch.randint(257, (2, 16))
    want = logits(sharded_runs / name, tokens)
    torch.testing.assert_close(their_logits(transformers, out, tokens), want, atol=1e-4, rtol=0)


def exported(tmp_path, name, *flags, **changes):
    source = GOLDEN / "gpt" / name / "final.safetensors"
    folder = convert(source, tmp_path / "hf", "--to", "hf", *gpt_flags(name), *flags)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "model_type", "mistral"),
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": 2}),
        ("llama", "head_dim", 16),
        ("llama", "hidden_act", "relu"),
        ("llama", "mlp_bias", True),
        ("llama", "quantization_config", {"bits": 4}),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "relu"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(tmp_path, name, key, value):
    assert_refused(exported(tmp_path, name, **{key: value}), f"config.json has {key.replace('scaling', 'type')} =")


def test_an_old_gpt2_folder_loads(tmp_path):
    """A pickle, with no prefix on its names and with the causal masks in it."""
    folder = exported(tmp_path, "gpt2")
    want = tensors_of(convert(folder, tmp_path / "new"))
    old = {name.removeprefix("transformer."): x for name, x in load_file(folder / "model.safetensors").items()}
    torch.save(old | {"h.0.attn.bias": torch.ones(1, 1, 16, 16, dtype=torch.bool)}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_equal(tensors_of(convert(folder, tmp_path / "old")), want)


def test_a_shard_must_lie_in_the_folder(tmp_path):
    folder = exported(tmp_path, "llama")
    save_file(load_file(shutil.move(folder / "model.safetensors", tmp_path / "moved")), tmp_path / "outside")
    assert_refused(folder, "has no model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "../outside"}}))
    assert_refused(folder, "names ../outside, which is not in its folder")


def test_the_tokenizer_travels_through_a_fine_tuning(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "Ġ": 3, "</s>": 4, "<|endoftext|>": 5}))
    (tmp_path / "merges.txt").write_text("a b\n")
    (tmp_path / "text.txt").write_text("ab ba " * 500)
    bpe = {"vocab_path": tmp_path / "vocab.json", "merges_path": tmp_path / "merges.txt"}
    folder = exported(
        tmp_path, "llama", "--vocab-path", bpe["vocab_path"], "--merges-path", bpe["merges_path"], eos_token_id=4
    )
    settings = {"ckpt_dir": folder, "data_path": tmp_path / "text.txt", "max_steps": 1, "limit_val_batches": 0}
    go(settings | {"experiment_dir": tmp_path / "run", "accelerator": "cpu"})
    out = convert(tmp_path / "run", tmp_path / "out", "--to", "hf")
    tokenizer = tokenizer_from_json(open_source(out).tokenizer)
    assert (tokenizer.encode("ab ba"), tokenizer.eod) == ([2, 3, 1, 0], 4)
    (tmp_path / "merges.txt").write_text("")
    with pytest.raises(UserError, match="the tokenizer differs"):
        go(settings | bpe | {"experiment_dir": tmp_path / "other", "accelerator": "cpu"})


@pytest.mark.skipif(not os.environ.get("PLAIT_REAL_WEIGHTS"), reason="downloads 800 MB; set PLAIT_REAL_WEIGHTS=1")
@pytest.mark.parametrize(
    ("name", "layout"), [("openai-community/gpt2", "tp"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "pp")]
)
def test_real_weights_import_fine_tune_and_export(tmp_path, transformers, name, layout):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"])
    text = (GOLDEN.parent.parent / "LICENSE").read_text()
    ids = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")(text[:1500]).input_ids
    tokens = torch.tensor([ids[:128]])

    def compare(ours, theirs):
        """In fp64: GPT-2's logits reach 300, where fp32 alone is off by more than the tolerance."""
        got, want = logits(ours, tokens, "fp64"), their_logits(transformers, theirs, tokens, torch.float64)
        fp32 = logits(ours, tokens), their_logits(transformers, theirs, tokens)
        gaps = [f"{(a - b).abs().max():.1e}" for a, b in ((got, want), fp32, (fp32[1], want))]
        print(f"\n{name}, {ours.name}: gaps in fp64, in fp32, and between transformers' own two: {gaps}")
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
        return got

    before = compare(convert(folder, tmp_path / "imported"), folder)
    (tmp_path / "text.txt").write_text(text)
    settings = {"ckpt_dir": folder, "data_path": tmp_path / "text.txt", "seq_length": 64, "global_batch_size": 2}
    settings |= {"max_steps": 3, "lr": 1e-4, "warmup_steps": 0, "limit_val_batches": 0, "accelerator": "cpu"}
    settings |= {"hidden_dropout": 0, "attention_dropout": 0, "ckpt_save_optimizer": False, "save_interval": 3}
    go(settings | {"experiment_dir": tmp_path / "alone"})
    on_ranks(2, go, [settings | {"experiment_dir": tmp_path / "split", layout: 2}])
    alone, split = ([step["loss"] for step in read_metrics(tmp_path / run)] for run in ("alone", "split"))
    assert split == pytest.approx(alone, rel=1e-4)
    for run in ("alone", "split"):
        out = convert(tmp_path / run, tmp_path / f"{run}-hf", "--to", "hf")
        assert (compare(tmp_path / run, out) - before).abs().max() > 0.1
        assert transformers.AutoTokenizer.from_pretrained(out)(text[:1500]).input_ids == ids

"""Other projects' weights, in and out, against what NeMo, Megatron and BioNeMo wrote."""

import io
import json
import os
import pickle
import re
import shutil
import subprocess
import tarfile
import weakref
import zipfile

import pytest
import torch
import torch.nn.functional as F
import yaml
from harness import (
    EVO2,
    GOLDEN,
    LLAMA,
    ROOT,
    as_flags,
    assert_close,
    logits_of,
    observe,
    on_ranks,
    ragged_dna,
    spelled_out,
)
from safetensors.torch import load_file, save_file
from test_checkpoint_format import read_as_documented
from test_golden import gpt_settings, known, ours

import tools.__main__
import tools.convert
import tools.score
import train
from ckpt.directory import find
from ckpt.foreign import arc
from ckpt.foreign.files import Span, Stored
from ckpt.foreign.formats import open_source
from data.tokenizer import tokenizer_from_json
from errors import UserError
from parallel.grid import Grid
from run.build import hold, make_model
from run.fit import check_fit
from run.flags import read_flags
from run.inference import open_model
from run.parse import load

HYENA, GPT = GOLDEN / "hyena", GOLDEN / "gpt"
VORTEX = HYENA / "model_arc.vortex.safetensors"


def hyena_flags(name="model_arc"):
    return as_flags(known(json.loads((HYENA / f"{name}.json").read_text())["config"]))


def gpt_flags(name):
    return as_flags(known(gpt_settings(name)[0]["model"]))


def convert(source, dest, *flags):
    tools.convert.main([str(source), str(dest), *map(str, flags)])
    return dest


def tensors_of(checkpoint, prefix="weights/"):
    """Read without any of the code under test."""
    whole = read_as_documented(find(checkpoint))
    return {name.removeprefix(prefix): x.float() for name, x in whole.items() if name.startswith(prefix)}


def logits(checkpoint, tokens, precision="fp32"):
    s, weights = load({"ckpt_dir": checkpoint, "precision": precision, "freeze": "*"}), tensors_of(checkpoint)
    model = make_model(s, Grid())
    hold(model, s, Grid()).fill(lambda name, _: weights[name])
    with torch.no_grad():
        return logits_of(model, tokens)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_golden_logits(checkpoint, name="model_arc"):
    golden = load_file(HYENA / f"{name}.io.safetensors")
    assert_close(logits(checkpoint, golden["tokens"]), golden["logits"], 5e-5)


def assert_refused(source, message, *flags):
    """And nothing is left behind."""
    out = source.with_name("out")
    with pytest.raises(UserError, match=message):
        convert(source, out / "model", *flags)
    assert not list(out.glob("*"))


# Megatron and NeMo


@pytest.mark.parametrize("folder", sorted(GPT.glob("*/torch_dist*")), ids=lambda x: f"{x.parent.name}-{x.name}")
def test_torch_dist_loads_bit_for_bit(tmp_path, folder):
    got = tensors_of(convert(folder, tmp_path / "model", *gpt_flags(folder.parent.name)))
    assert_equal(got, ours(load_file(folder.parent / "final.safetensors")))


def test_moments_are_those_that_pytorchs_own_reader_finds(tmp_path):
    import torch.distributed.checkpoint as dcp

    class Lenient(pickle.Unpickler):
        def find_class(self, module, name):
            return type(name, (), {}) if module.startswith("megatron") else super().find_class(module, name)

    folder = GPT / "llama" / "torch_dist_tp1_pp1_with_optimizer"
    reader = dcp.FileSystemReader(folder)
    reader.read_metadata = lambda *_, **__: Lenient(io.BytesIO((folder / ".metadata").read_bytes())).load()
    key = "optimizer.state.{}.module.decoder.layers.mlp.linear_fc1.weight"
    want = {key.format(kind): torch.empty(2, 96, 32) for kind in ("exp_avg", "exp_avg_sq")}
    with pytest.warns(UserWarning):  # that there is one process
        dcp.load(want, storage_reader=reader, no_dist=True)
    dest = convert(folder, tmp_path / "model", *gpt_flags("llama"), "--restore-optimizer-from-ckpt")
    for prefix, kind in (("adam_mean/", "exp_avg"), ("adam_square/", "exp_avg_sq")):
        assert_equal(tensors_of(dest, prefix)["layers.1.mlp.fc1.weight"], want[key.format(kind)][1])
    assert open_source(dest).read_adam().updates == 20


@pytest.mark.parametrize("name", ["model_arc", "model_nv"])
def test_a_file_under_nemos_names_gives_nemos_logits(tmp_path, name):
    assert_golden_logits(convert(HYENA / f"{name}.weights.safetensors", tmp_path / "model", *hyena_flags(name)), name)


NEMO_1 = dict(num_layers=2, hidden_size=32, ffn_hidden_size=48, num_attention_heads=4, num_query_groups=2, bias=False)
NEMO_1 |= dict(encoder_seq_length=16, normalization="rmsnorm", activation="fast-swiglu", position_embedding_type="rope")
NEMO_1 |= dict(share_embeddings_and_output_weights=False)


def nemo_archive(path, mode="w", plain=False, **changes):
    """The golden Llama, as NeMo 1 packs a model: with a torch_dist folder, or one `plain` file."""
    folder = path.with_name("unpacked")
    shutil.copytree(GPT / "llama" / "torch_dist_tp2_pp2", folder / "model_weights")
    if plain:
        shutil.rmtree(folder / "model_weights")
        weights = load_file(GPT / "llama" / "final.safetensors")
        torch.save({f"model.module.{name}": x for name, x in weights.items()}, folder / "model_weights.ckpt")
    (folder / "model_config.yaml").write_text(yaml.safe_dump(NEMO_1 | changes))
    with tarfile.open(path, mode) as archive:
        archive.add(folder, ".")
    return path


@pytest.mark.parametrize(("mode", "plain"), [("w", False), ("w:gz", False), ("w", True)])
def test_a_nemo_archive_brings_its_settings(tmp_path, mode, plain):
    want = convert(GPT / "llama" / "final.safetensors", tmp_path / "want", *gpt_flags("llama"))
    tokens = load_file(GPT / "llama" / "io.safetensors")["tokens"][0]
    for source in (nemo_archive(tmp_path / "a.nemo", mode, plain), tmp_path / "unpacked"):
        assert_equal(logits(convert(source, source.with_suffix(".plait")), tokens), logits(want, tokens))


def test_a_nemo_archive_brings_its_tokenizer(tmp_path):
    files = {"vocab_file": '{"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}', "merge_file": "a b"}
    archive = nemo_archive(tmp_path / "a.nemo", tokenizer={key: f"nemo:{32 * 'f'}_{key}" for key in files})
    with tarfile.open(archive, "a") as tar:
        for key, text in files.items():
            (tmp_path / key).write_text(text)
            tar.add(tmp_path / key, f"./{32 * 'f'}_{key}")
    assert tokenizer_from_json(open_source(convert(archive, tmp_path / "model")).tokenizer).encode("abb") == [2, 1]


@pytest.mark.parametrize(
    "change", [{"rotary_percentage": 0.5}, {"activation": "squared_relu"}, {"normalization": "layernorm1p"}], ids=str
)
def test_a_nemo_setting_that_we_lack_is_refused_by_name(tmp_path, change):
    ((name, value),) = change.items()
    assert_refused(nemo_archive(tmp_path / "a.nemo", **change), f"model_config.yaml in .*a.nemo has {name} = '?{value}")


def test_a_damaged_torch_dist_folder_is_refused_by_file(tmp_path):
    folder = shutil.copytree(GPT / "llama" / "torch_dist_tp2_pp2", tmp_path / "source")
    shard, flags = folder / "__1_1.distcp", gpt_flags("llama")
    good = shard.read_bytes()
    shard.write_bytes(good[:-100])
    assert_refused(folder, "__1_1.distcp is cut short", *flags)
    shard.unlink()
    assert_refused(folder, "names __1_1.distcp, which is not in its folder", *flags)
    shard.write_bytes(good)
    row = load_file(GPT / "llama" / "final.safetensors")["output_layer.weight"][0].numpy().tobytes()
    (holder,) = (path for path in folder.glob("*.distcp") if row in path.read_bytes())
    holder.write_bytes(holder.read_bytes().replace(row, bytes(len(row))))
    assert_refused(folder, f"{holder.name} is damaged", *flags)
    (folder / ".metadata").unlink()
    assert_refused(folder, "has no .metadata", *flags)
    (tmp_path / "source-unfinished").touch()
    assert_refused(folder, "never finished", *flags)


# Arc


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_vortex_gives_its_logits_and_exports_back_equal(tmp_path, suffix):
    model = convert(VORTEX, tmp_path / "model", *hyena_flags())
    assert_golden_logits(model)
    out = convert(model, tmp_path / f"out{suffix}", "--to", "vortex")
    assert_equal(torch.load(out, mmap=True) if suffix == ".pt" else load_file(out), load_file(VORTEX))
    assert_equal(tensors_of(convert(out, tmp_path / "again")), tensors_of(model))


def test_the_documented_check_gives_nemos_loss(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "convert.md").read_text().partition("## Checking an installation")[2]
    tiny, arcs = (text.replace("\\\n", "").splitlines() for text in re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    golden = load_file(HYENA / "model_arc.io.safetensors")
    tokens = golden["tokens"][:, :52]
    losses = [F.cross_entropy(x[:51], ids[1:]).item() for x, ids in zip(golden["logits"], tokens)]
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    arguments = tiny[0].split()[2:]
    tools.score.main(arguments)
    got = float((tmp_path / "check.tsv").read_text().split()[-1])
    assert got == pytest.approx(-losses[0], abs=1e-5) and f"`{got:.4f}`" in page

    # The commands for Arc's weights, with the tiny model in their place.
    rows = [f"{bytes(ids.tolist()).decode()},name,100%" for ids in tokens]
    (tmp_path / "prompts.csv").write_text("\n".join(["Sequence,Name,Percent", *rows]))
    subprocess.run(arcs[0], shell=True, check=True)
    tools.score.main([arguments[0], "prompts.fa", *arguments[2:4], "--output", "arc.tsv"])
    assert float(subprocess.check_output(arcs[2], shell=True)) == pytest.approx(sum(losses) / 2, abs=1e-4)


def test_nemos_weights_export_as_bionemo_exports_them(tmp_path):
    out = convert(HYENA / "model_arc.weights.safetensors", tmp_path / "out.pt", "--to", "vortex", *hyena_flags())
    torch.testing.assert_close(torch.load(out), load_file(VORTEX), rtol=1e-6, atol=0)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"state_dict": x}, lambda x: {"model": {"module": x}}])
def test_a_dictionary_loads_flat_or_under_wrapper_keys(tmp_path, wrap):
    weights = load_file(VORTEX) | {"blocks.0.projections._extra_state": io.BytesIO(b"fp8")}
    weights["blocks.1.projections._extra_state"] = torch.zeros(3, dtype=torch.uint8)
    torch.save(wrap(weights), tmp_path / "evo2.pt")
    assert_golden_logits(convert(tmp_path / "evo2.pt", tmp_path / "model", *hyena_flags()))


def test_savanna_gives_the_same_logits(tmp_path):
    saved = {}
    for name, x in load_file(HYENA / "model_arc.weights.safetensors").items():
        if name.startswith("decoder.layers."):
            _, _, number, name = name.split(".", 3)
            name = name.replace("self_attention.linear_qkv", "mixer.dense_projection")
            name = name.replace("self_attention.linear_proj", "mixer.dense").replace("linear_fc2", "w3")
            name = name.replace("mixer.dense_projection.layer_norm_", "input_layernorm.")
            parts = {name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."): x}
            if name == "mlp.linear_fc1.weight":  # views of one buffer
                parts = dict(zip(("mlp.w1.weight", "mlp.w2.weight"), x.chunk(2)))
            if name.endswith(("filter.h", "filter.decay")):
                parts = {name: torch.cat([x, torch.ones_like(x)], 1)}
            saved |= {f"sequential.{int(number) + 2}.{name}": x for name, x in parts.items()}
        else:
            saved["sequential.7.norm.weight" if "norm" in name else "sequential.0.word_embeddings.weight"] = x
    torch.save({"module": saved, "args": pytest.approx, "rng": torch.get_rng_state()}, tmp_path / "savanna.pt")
    assert_golden_logits(convert(tmp_path / "savanna.pt", tmp_path / "model", *hyena_flags()))


@pytest.mark.parametrize(("layers", "width", "want"), [(25, 1920, True), (32, 4096, False), (50, 8192, True)])
def test_arcs_1b_and_40b_get_their_fp8_projection(layers, width, want):
    tensors = {f"blocks.{n}.mlp.l3.weight": Stored((width, 8), torch.bfloat16, None) for n in range(layers)}
    assert arc.read_vortex(tensors, None).settings["fp8_hyena_projection"] is want


def test_weights_that_need_the_fp8_projection_warn_in_any_other_precision(tmp_path, capsys):
    warning = "these weights need --fp8-hyena-projection"
    arcs = convert(VORTEX, tmp_path / "arc.pt", "--to", "vortex", *hyena_flags(), "--fp8-hyena-projection")
    for flags, warned in [([], False), (["--no-fp8-hyena-projection"], True)]:
        with open_model(str(arcs), read_flags(flags)):
            assert (warning in capsys.readouterr().err) == warned
    settings = {"ckpt_dir": arcs, "mock_data": True, "seq_length": 16, "global_batch_size": 1, "max_steps": 1}
    observe(settings | {"accelerator": "cpu", "limit_val_batches": 0, "fp8_hyena_projection": False})
    assert f"but {warning}" in capsys.readouterr().out
    s = load(settings | {"fp8": True})
    assert warning in check_fit(open_source(arcs), s, arc.BYTES)[1][0]


def test_rotary_settings_are_never_guessed(tmp_path):
    source = shutil.copy(VORTEX, tmp_path / "evo2.safetensors")
    assert_refused(source, "does not state its heads and rotary settings; name its model by --model-size")
    assert_refused(source, "--rotary-base near 1e.04", *hyena_flags(), "--rotary-base", 1e6)
    assert_refused(source, "heads of width 8", *hyena_flags(), "--num-attention-heads", 2)
    assert_refused(source, r"embedding.weight is \[512, 32\] there, not \[512, 4096\]", "--model-size", "7b")


def go(settings):
    train.main(spelled_out(settings))


def test_a_sharded_run_exports_with_its_rotary_settings(tmp_path):
    settings = EVO2 | {"use_short_conv_bias": False, "add_bias_output": False, "num_groups_hyena": 6, "tp": 2}
    settings |= {"remove_activation_post_first_layer": True, "rotary_base": 50, "seq_len_interpolation_factor": 4}
    on_ranks(2, go, [settings | {"data_path": ragged_dna(tmp_path), "experiment_dir": tmp_path / "run"}])
    back = convert(convert(tmp_path / "run", tmp_path / "evo2.pt", "--to", "vortex"), tmp_path / "back")
    tokens = torch.randint(257, (2, 16))
    assert_close(logits(back, tokens), logits(tmp_path / "run", tokens), 1e-5)


def test_training_starts_straight_from_a_foreign_file():
    settings = {name: LLAMA[name] for name in ("global_batch_size", "accelerator", "limit_val_batches")}
    settings |= known(json.loads((HYENA / "model_nv.json").read_text())["config"]) | {"mock_data": True, "lr": 0}
    seen = observe(settings | {"ckpt_dir": HYENA / "model_nv.weights.safetensors", "max_steps": 1})
    want = ours(load_file(HYENA / "model_nv.weights.safetensors"))
    torch.testing.assert_close(seen["final"], want, rtol=0, atol=0, check_dtype=False)


# Whatever the format


def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path):
    nv = convert(HYENA / "model_nv.weights.safetensors", tmp_path / "nv", *hyena_flags("model_nv"))
    assert_refused(nv, "activation = 'geglu_tanh'.*_nv", "--to", "vortex")
    assert_refused(nv, "try --to vortex", "--to", "hf")
    llama = convert(GPT / "llama" / "final.safetensors", tmp_path / "llama", *gpt_flags("llama"))
    assert_refused(llama, "try --to hf", "--to", "vortex")
    assert_refused(llama, "activation = 'geglu'", "--to", "hf", "--activation", "geglu")


def test_a_tensor_is_never_dropped_or_made_up(tmp_path, capsys):
    source, weights = tmp_path / "evo2.safetensors", load_file(VORTEX)
    cases = {
        "blocks.1.gate has no place in the model": weights | {"blocks.1.gate": torch.ones(2)},
        "layers.2.mlp.fc1.weight is not there": {k: x for k, x in weights.items() if k != "blocks.2.mlp.l2.weight"},
        "unembed.weight .* should be a copy": weights | {"unembed.weight": torch.ones(512, 32)},
        "norm.scale is quantised": weights | {"norm.scale": torch.ones(32, dtype=torch.int8)},
        "log_poles .* not negative": weights | {"blocks.2.filter.log_poles": torch.zeros(32, 16, 1)},
    }
    for message, tensors in cases.items():
        save_file(tensors, source)
        assert_refused(source, message, *hyena_flags())
    save_file(weights | {"blocks.1.gate": torch.ones(2)}, source)
    convert(source, tmp_path / "model", *hyena_flags(), "--dist-ckpt-load-strictness", "raise_unexpected")
    assert "but blocks.1.gate has no place" in capsys.readouterr().out


def test_an_unreadable_file_names_what_was_found_and_what_is_expected(tmp_path):
    source = tmp_path / "evo2.pt"
    torch.save(load_file(VORTEX), source)
    whole = source.read_bytes()
    for data, message in {
        b"": "starts with b'', and so is not a Plait",
        b"version https://git-lfs": "starts with b'version https",
        whole[: len(whole) // 2]: "cannot read .*evo2.pt .*whole, undamaged copy",
        VORTEX.read_bytes()[:-9]: "evo2.pt is cut short",
    }.items():
        source.write_bytes(data)
        assert_refused(source, message, *hyena_flags())
    torch.save({"ema": load_file(VORTEX)}, source)
    assert_refused(source, "holds the keys ema; expected tensors by name")
    torch.save({"conv1.weight": torch.ones(2)}, source)
    assert_refused(source, "such as conv1.weight; expected Vortex's blocks")


def test_a_failed_conversion_exits_with_status_2_and_one_line(tmp_path, monkeypatch, capsys):
    (tmp_path / "evo2.pt").write_bytes(VORTEX.read_bytes()[:-9])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["plait", "convert", "evo2.pt", "model", *hyena_flags()])
    with pytest.raises(SystemExit) as ended:
        tools.__main__.main()
    assert ended.value.code == 2 and os.listdir() == ["evo2.pt"]
    assert re.fullmatch("error: .*evo2.pt is cut short.*\n", capsys.readouterr().err)


def test_nothing_in_a_pickle_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(load_file(VORTEX) | {"args": Trap()}, tmp_path / "evo2.pt")
    convert(tmp_path / "evo2.pt", tmp_path / "model", *hyena_flags())
    folder = shutil.copytree(GPT / "llama" / "torch_dist_tp2_pp2", tmp_path / "source")
    (folder / ".metadata").write_bytes(pickle.dumps(Trap()))
    assert_refused(folder, "cannot read .*source")
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / "evo2.pt", weights_only=False)
    assert (tmp_path / "ran").exists(), "the trap works"


def test_no_name_in_a_file_leads_out_of_its_folder(tmp_path):
    folder = shutil.copytree(GPT / "llama" / "torch_dist_tp2_pp2", tmp_path / "source")
    (folder / "__0_0.distcp").rename(tmp_path / "_0.distcp")
    (folder / ".metadata").write_bytes((folder / ".metadata").read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    assert_refused(folder, "names ../_0.distcp, which is not in its folder", *gpt_flags("llama"))

    archive = nemo_archive(tmp_path / "a.nemo")
    with tarfile.open(archive, "a") as tar:
        link = tarfile.TarInfo("./model_config.yaml")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "_0.distcp")
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo(str(tmp_path / "escaped")))
    convert(archive, tmp_path / "model")
    assert not (tmp_path / "escaped").exists()


def test_a_small_file_cannot_ask_for_much_memory(tmp_path):
    with tarfile.open(tmp_path / "a.nemo", "w:gz") as tar:
        member = tarfile.TarInfo("zeros")
        member.size = 2**25
        tar.addfile(member, io.BytesIO(bytes(member.size)))
    assert_refused(tmp_path / "a.nemo", "inflates to over")
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(2**20))
    assert_refused(tmp_path / "a.pt", "compressed zip")
    torch.save(load_file(VORTEX) | {"norm.scale": torch.ones(1).expand(32)}, tmp_path / "b.pt")
    assert_refused(tmp_path / "b.pt", "stretches 1 values", *hyena_flags())
    assert_refused(nemo_archive(tmp_path / "b.nemo", num_layers=10**9), "tensors for 1000000000 layers")


@pytest.mark.parametrize("to", ["plait", "vortex"])
def test_a_conversion_holds_only_a_few_tensors_at_once(tmp_path, monkeypatch, to):
    alive, most = weakref.WeakSet(), []

    def tensor(span, *arguments, real=Span.tensor):
        values = real(span, *arguments)
        alive.add(values.untyped_storage())
        most.append(sum(storage.nbytes() for storage in alive))
        return values

    monkeypatch.setattr(Span, "tensor", tensor)
    monkeypatch.setattr(tools.convert, "FILE_SIZE", 1)
    assert_golden_logits(convert(convert(VORTEX, tmp_path / "a", "--to", to, *hyena_flags()), tmp_path / "b"))
    assert 2 * 512 * 32 * 4 <= max(most) < VORTEX.stat().st_size * 0.7  # the embedding and its copy are half of it


def test_weights_can_be_rounded_but_long_filters_are_not(tmp_path):
    got = torch.load(convert(VORTEX, tmp_path / "a.pt", "--to", "vortex", "--dtype", "bf16", *hyena_flags()))
    exact = ("log_poles", "residues", "inv_freq")
    assert_equal(got, {name: x if name.endswith(exact) else x.bfloat16() for name, x in load_file(VORTEX).items()})


def test_dest_is_never_overwritten_or_half_written(tmp_path, monkeypatch):
    (tmp_path / "taken").mkdir()
    with pytest.raises(UserError, match="taken exists already"):
        convert(VORTEX, tmp_path / "taken", *hyena_flags())

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    assert_refused(shutil.copy(VORTEX, tmp_path / "evo2"), "cannot write .*No space left", *hyena_flags())

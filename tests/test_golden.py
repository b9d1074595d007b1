"""The model and the loop against values that NeMo and Megatron-Core computed."""

import json
from unittest import mock

import pytest
import torch
from harness import GOLDEN, assert_close, logits_of, observe
from safetensors.torch import load_file

from ckpt.foreign import nemo
from ckpt.foreign.files import Stored
from model.batch import MicroBatch
from model.decoder import Decoder
from parallel.data import ParameterStore
from parallel.grid import Grid
from parallel.pipeline import Pipeline
from parallel.spec import Spec, spec_of
from precision.adamw import learning_rate
from precision.settings import OptimizerSettings
from run.build import count_parameters
from run.parse import HINTS, load
from run.resolve import resolve


def stored(tensors):
    return {name: Stored(tuple(x.shape), x.dtype, x.clone) for name, x in tensors.items()}


def ours(tensors):
    return {name: x.load() for name, x in nemo.rename(stored(tensors)).items()}


def our_name(name):
    (renamed,) = ours({name: torch.empty(1, 1)})
    return renamed


def known(settings):
    return {name: value for name, value in settings.items() if name in HINTS and value is not None}


def model_with(settings, weights, triton=False, device="cpu"):
    s, grid = load(settings), Grid(torch.device(device))
    model = Decoder(s, grid, triton=triton)
    store = ParameterStore(model.named(), model.blocks(), grid, s, torch.float32)
    store.fill(lambda name, spec: weights.get(name, torch.zeros(spec.shape)))
    for bucket in store.buckets:
        bucket.gather_weights()
    return model, store


def gpt_settings(name):
    run = json.loads((GOLDEN / "gpt" / name / "run.json").read_text())
    settings = known(run["model"] | run["optimizer"] | run["data"]) | {"wd": run["optimizer"]["weight_decay"]}
    settings |= run["schedule"] or {"max_steps": 20, "warmup_steps": 0, "min_lr": settings["lr"]}
    return run, settings | {"data_path": GOLDEN / "dataset" / "lm", "limit_val_batches": 0, "accelerator": "cpu"}


def train_from_golden_weights(name, **changes):
    weights = ours(load_file(GOLDEN / "gpt" / name / "init.safetensors"))
    with mock.patch.object(Spec, "initial_value", lambda spec, name, *_: weights[name]):
        return observe(gpt_settings(name)[1] | changes)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_gpt_logits_and_decay_groups(name):
    run, settings = gpt_settings(name)
    model, _ = model_with(settings, ours(load_file(GOLDEN / "gpt" / name / "init.safetensors")))
    io = load_file(GOLDEN / "gpt" / name / "io.safetensors")
    torch.testing.assert_close(logits_of(model, io["tokens"][0, :2]), io["logits"], atol=1e-5, rtol=0)
    decays = {name: spec_of(p).decay * settings["wd"] for name, p in model.named().items()}
    assert decays == {our_name(name): decay for name, decay in run["weight_decay"].items()}


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_gpt_twenty_steps(name):
    seen = train_from_golden_weights(name)
    for key, values in gpt_settings(name)[0]["trace"].items():
        assert [metrics[key] for metrics in seen["metrics"]] == pytest.approx(values, rel=2e-5), key
    grads = ours(load_file(GOLDEN / "gpt" / name / "grads_step0.safetensors"))
    torch.testing.assert_close(seen["grads"][0], grads, atol=1e-5, rtol=0, check_dtype=False)
    for key, weight in ours(load_file(GOLDEN / "gpt" / name / "final.safetensors")).items():
        if not key.endswith("qkv.bias"):  # the keys' bias has no true gradient, so Adam amplifies rounding noise
            torch.testing.assert_close(seen["final"][key].float(), weight, atol=2e-4, rtol=0)


def test_first_loss_with_end_of_document_masked():
    """Later steps differ on purpose: Megatron's gradient is not that of its logged loss."""
    first = train_from_golden_weights("gpt2", eod_mask_loss=True)["metrics"][0]["loss"]
    assert first == pytest.approx(gpt_settings("gpt2")[0]["trace_eod_mask_loss"]["loss"][0], rel=2e-5)


PATHS = [("cpu", False), pytest.param("cuda", True, marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("device", "triton"), PATHS)
@pytest.mark.parametrize("name", ["op_S", "op_S_nv", "op_D", "op_H", "op_attn"])
def test_mixer(name, device, triton):
    sizes = json.loads((GOLDEN / "hyena" / "ops.json").read_text())[name]
    golden = load_file(GOLDEN / "hyena" / f"{name}.safetensors", device)

    def section(prefix):
        return ours(
            {f"decoder.layers.0.{k.removeprefix(prefix)}": x for k, x in golden.items() if k.startswith(prefix)}
        )

    settings = known(sizes) | {"hybrid_override_pattern": sizes["symbol"], "use_short_conv_bias": name == "op_S_nv"}
    settings |= {f"num_groups_hyena{kind}": sizes.get("groups") for kind in ("", "_medium", "_short")}
    model, _ = model_with(settings | {"add_attn_proj_bias": True}, section("weight."), triton, device)
    layer, x = model.layers["0"], golden["input"].requires_grad_()
    tokens = torch.zeros(x.shape[:2])
    y = layer.mixer(MicroBatch(tokens, tokens, tokens, None, None, 0, None), layer.mixer_norm(x.flatten(0, 1))[1])
    y.backward(golden["grad_output"].flatten(0, 1))
    assert_close(y.view_as(x), golden["output"], 5e-5)
    assert_close(x.grad, golden["grad_input"], 5e-5)
    for key, grad in section("grad.").items():
        assert_close(model.named()[key].grad, grad, 5e-5, key)


@pytest.mark.parametrize(("device", "triton"), PATHS)
@pytest.mark.parametrize("name", ["model_arc", "model_nv"])
def test_hyena_model(name, device, triton):
    about = json.loads((GOLDEN / "hyena" / f"{name}.json").read_text())
    weights, io, grads = (
        load_file(GOLDEN / "hyena" / f"{name}.{x}.safetensors", device) for x in ("weights", "io", "grads")
    )
    model, store = model_with(known(about["config"]), ours(weights), triton, device)
    assert model.named().keys() == ours(weights).keys()
    assert count_parameters(load(known(about["config"]))) == about["num_parameters"]
    undecayed = {key for key, p in model.named().items() if p.requires_grad and not spec_of(p).decay}
    assert undecayed == set(map(our_name, about["no_weight_decay"]))
    with torch.no_grad():
        assert_close(logits_of(model, io["tokens"]), io["logits"], 5e-5)

    lower = (io["labels"] >= ord("a")) & (io["labels"] <= ord("z"))
    token_weights = io["loss_mask"] * torch.where(lower, 0.1, 1.0)
    counts = {"weighted": io["loss_mask"].sum(), "normalized_weighted": token_weights.sum()}
    batch = MicroBatch(io["tokens"], io["labels"] - 32 * lower, token_weights, None, None, 0, (None, torch.float32))
    loss = Pipeline(model.chunks, model.head, store, Grid().pp).run([batch], 1 / counts[about["config"]["to_upper"]])
    for mode, count in counts.items():
        assert_close(loss / count, about["loss"][mode], 5e-5)
    for key, grad in ours(grads).items():
        assert_close(model.named()[key].grad, grad, 5e-5, key)


def test_fresh_decay_is_nemos():
    about = json.loads((GOLDEN / "hyena" / "model_arc.json").read_text())
    spec = spec_of(Decoder(load(known(about["config"])), Grid()).named()["layers.1.mixer.decay"])
    want = ours(load_file(GOLDEN / "hyena" / "model_arc.weights.safetensors"))["layers.1.mixer.decay"]
    assert_close(spec.initial_value("", 0, torch.device("cpu")), want, 1e-6)


@pytest.mark.parametrize(("name", "want"), json.loads((GOLDEN / "hyena" / "presets.json").read_text()).items())
def test_preset(name, want):
    s = resolve(load({"model_size": name}), 1, 1)
    if name.startswith("40b"):
        want = want | {"rotary_base": 1e6}  # what the released 40b was trained with
    assert {key: getattr(s, key) for key in known(want)} == known(want)
    assert count_parameters(s) == want["num_parameters"]
    assert s.activation == {"gelu_erf": "geglu", "gelu_tanh": "geglu_tanh"}[want["first_activation"]]


def test_cosine_schedule():
    for case in json.loads((GOLDEN / "schedule" / "cosine.json").read_text())["cases"]:
        settings = OptimizerSettings(**{x: case[x] for x in ("lr", "min_lr", "warmup_steps", "constant_steps")})
        rates = [learning_rate(step, case["max_steps"], settings) for step in case["steps"]]
        assert rates == pytest.approx(case["values"], rel=1e-12, abs=1e-18)

"""Frozen tensors, LoRA, and the FP8 rounding that Arc's weights need."""

import pytest
import torch
import torch.nn.functional as F
from harness import EVO2, GPT, assert_close, assert_same_run, numbers, observe, on_ranks, ragged_dna

from errors import UserError
from parallel.collectives import Group
from precision.rounded import RoundedMatmuls

LORA = {"lora_dim": 3, "lora_alpha": 5, "precision": "fp64", "max_steps": 3, "lr": 0.05}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {"data_path": ragged_dna(tmp_path_factory.mktemp("data"))}


def run(settings):
    return numbers(observe(settings))


def merged(weights):
    plain = {name: x for name, x in weights.items() if "lora" not in name}
    for name in (name.removesuffix("lora_a") for name in weights if name.endswith("lora_a")):
        plain[name + "weight"] = plain[name + "weight"] + 5 / 3 * weights[name + "lora_b"] @ weights[name + "lora_a"]
    return plain


@pytest.mark.parametrize("model", [GPT, EVO2], ids=["gpt", "evo2"])
def test_lora_is_the_merged_model_by_the_chain_rule(data, model, monkeypatch):
    settings = model | data | LORA | {"max_steps": 1, "every": 2}
    start = run(settings)["final"]  # B is no longer zero
    assert len([name for name in start if "lora" in name]) == 8 * (4 if model is GPT else 5)
    monkeypatch.setattr("parallel.spec.Spec.initial_value", lambda _, name, *__: start[name])
    lora = run(settings)
    monkeypatch.setattr("parallel.spec.Spec.initial_value", lambda _, name, *__: merged(start)[name])
    whole = run(settings | {"lora_dim": None, "lora_alpha": None})

    assert_close(lora["metrics"][0]["loss"], whole["metrics"][0]["loss"], 1e-12)
    for name in (name.removesuffix("lora_a") for name in start if name.endswith("lora_a")):
        grad = 5 / 3 * whole["grads"][0][name + "weight"]
        assert_close(lora["grads"][0][name + "lora_a"], start[name + "lora_b"].T @ grad, 1e-10, name)
        assert_close(lora["grads"][0][name + "lora_b"], grad @ start[name + "lora_a"].T, 1e-10, name)
    assert all(torch.equal(x, start[name]) != ("lora" in name) for name, x in lora["final"].items())


FROZEN = {"precision": "fp64", "freeze": ["embedding.*", "layers.[012].*", "*norm*"]}


def test_frozen_tensors_stay_and_the_others_get_the_same_gradients(data):
    frozen, whole = observe(GPT | data | FROZEN), run(GPT | data | {"precision": "fp64"})
    assert {name.split(".")[1] for name in frozen["grads"][0]} == {"3"}
    for name, x in frozen["final"].items():
        assert torch.equal(x, frozen["initial"][name]) != (name in frozen["grads"][0])
    for name, grad in frozen["grads"][0].items():
        assert_close(grad, whole["grads"][0][name], 1e-12, name)
    assert all(b.master is b.weight_shard for b in frozen["store"].buckets if not b.trainable)


def test_every_layout_fine_tunes_alike(data):
    layouts = [{"tp": 2, "cp": 2, "every": 1}, {"tp": 2, "sequence_parallel": False}]
    layouts += [{"pp": 2, "schedule": "zero-bubble", "sharding": "full"}]
    bases = [EVO2 | data | LORA, GPT | data | FROZEN, EVO2 | data | {"precision": "fp64", "fp8_hyena_projection": True}]
    results = iter(on_ranks(4, run, [base | layout for base in bases for layout in layouts]))
    for base in bases:
        want = run(base)
        for _ in layouts:
            assert_same_run(next(results)[0], want, 1e-10)


def test_the_projection_is_rounded_as_a_cast_to_e4m3_rounds():
    torch.manual_seed(0)
    x, weight = torch.randn(9, 16).double() * torch.logspace(-3, 3, 9)[:, None], torch.randn(12, 16).double()

    def three_bits(values):
        mantissa, exponent = values.frexp()
        return torch.ldexp((16 * mantissa).round() / 16, exponent)

    scale = 448 / weight.abs().max()
    y, _ = RoundedMatmuls(Group()).output(x, weight, None, channels_first=True)
    want = F.linear(three_bits(x), three_bits(weight * scale) / scale)
    for row, wanted, exact in zip(y, want, F.linear(x, weight)):
        assert_close(row, wanted, 1e-4)
        assert (row - exact).abs().max() > 5e-3 * exact.abs().max()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"freeze": "layer.0.*"}, r"--freeze layer.0.\* matches nothing; the names are like embedding.weight"),
        ({"freeze": "*"}, "nothing to train"),
        ({"lora_dim": 2, "lora_targets": "*.query"}, "matches nothing; the names are like layers.0.mixer.qkv"),
        ({"lora_alpha": 2}, "need --lora-dim"),
    ],
)
def test_refusal(data, changes, message):
    with pytest.raises(UserError, match=message):
        run(GPT | data | changes)

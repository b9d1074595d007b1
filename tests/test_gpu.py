"""The tuned path: bf16, Triton kernels, CUDA graphs and NCCL. With one GPU, the ranks share it."""

import importlib.util
from itertools import islice
from unittest import mock

import pytest
import torch
from harness import EVO2, GPT, LLAMA, assert_close, numbers, observe, on_ranks, ragged_dna, read_metrics, spelled_out

import train
from model.sampling import generate, log_likelihoods
from run.inference import open_model

pytestmark = pytest.mark.gpu
needs_engine = pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="needs Transformer Engine")

WIDE = {"accelerator": "cuda", "hidden_size": 256, "ffn_hidden_size": 384, "seq_length": 512, "global_batch_size": 4}
WIDE |= {"micro": 2, "max_steps": 6, "lr": 1e-3, "clip_grad": 1.0, "init_method_std": 0.02}
MODELS = {"evo2": EVO2 | WIDE, "gpt": GPT | WIDE, "llama": LLAMA | WIDE}
FP8 = {"fp8": True, "fp8_wgrad": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {"data_path": ragged_dna(tmp_path_factory.mktemp("data"))}


def run(settings):
    return numbers(observe(settings))


def assert_follows(got, want, loss_tolerance, grad_tolerance):
    """The same loss curve, and the same first gradient, tensor by tensor."""
    gaps = [abs(a["loss"] / b["loss"] - 1) for a, b in zip(got["metrics"], want["metrics"], strict=True)]
    scale = got["metrics"][0].get("loss_scale", 1)
    errors = {
        name: float((got["grads"][0][name] / scale - x).norm() / x.norm()) for name, x in want["grads"][0].items()
    }
    worst = max(errors, key=errors.get)
    print(f"loss within {max(gaps):.1e}; gradients within {errors[worst]:.1e} ({worst})")
    assert want["metrics"][-1]["loss"] < 0.8 * want["metrics"][0]["loss"]
    assert all(gap < loss_tolerance for gap in gaps), gaps
    assert all(error < grad_tolerance for error in errors.values()), errors
    assert_close(got["metrics"][-1]["val_loss"], want["metrics"][-1]["val_loss"], loss_tolerance)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("evo2", {}),
        ("evo2", {"precision": "fp16", "init_loss_scale": 1024, "every": 2}),
        ("gpt", {"optimizer_cpu_offload": True}),
        ("llama", {"selective": True}),
    ],
)
def test_tuned_path_follows_plain_fp32(data, model, changes):
    plain = run(MODELS[model] | data | {"precision": "fp32", "kernels": "reference"})
    assert_follows(run(MODELS[model] | data | changes), plain, 1e-2, 5e-2)


@pytest.mark.parametrize("changes", [{}, {"precision": "fp16", "init_loss_scale": 1024, "every": 2}])
def test_the_gate_in_its_matmuls_follows_plain_fp32(data, changes, monkeypatch):
    from model.kernels import fused

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr("model.mlp.LARGE", 0)
    monkeypatch.setattr(fused, "gate_gradients", mock.Mock(wraps=fused.gate_gradients))
    settings = MODELS["evo2"] | data | {"remove_activation_post_first_layer": True}
    assert_follows(run(settings | changes), run(settings | {"precision": "fp32", "kernels": "reference"}), 1e-2, 5e-2)
    assert fused.gate_gradients.called


@pytest.mark.parametrize(
    ("ranks", "model", "layout"),
    [
        (2, "evo2", {"tp": 2}),
        (2, "evo2", {"cp": 2}),
        (2, "evo2", {"pp": 2, "schedule": "zero-bubble"}),
        (2, "evo2", {"sharding": "full", "every": 2}),
        (8, "evo2", {"tp": 2, "cp": 2, "pp": 2, "v": 2}),
        pytest.param(2, "evo2", {"tp": 2} | FP8, marks=needs_engine),
        pytest.param(2, "evo2", {"pp": 2} | FP8, marks=needs_engine),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else None,
)
def test_layout_follows_one_rank(data, ranks, model, layout):
    settings, fp8 = MODELS[model] | data, {name: layout[name] for name in FP8.keys() & layout.keys()}
    want = run(settings | fp8)
    assert_follows(on_ranks(ranks, run, [settings | layout])[0][0], want, 1e-2, 0.3 if fp8 else 5e-2)


def test_nccl_options_and_sharp_are_accepted(data, tmp_path):
    (tmp_path / "nccl.yaml").write_text("dp: {min_ctas: 1, max_ctas: 2, net_name: socket, is_high_priority_stream: on}")
    settings = MODELS["llama"] | data
    options = {"nccl_communicator_config_path": tmp_path / "nccl.yaml", "use_sharp": True}
    assert_follows(on_ranks(2, run, [settings | options])[0][0], run(settings), 1e-2, 5e-2)


@needs_engine
@pytest.mark.parametrize(("model", "fp8"), [("evo2", FP8), ("gpt", {"fp8": True, "fp8_recipe": "current"})])
def test_fp8_follows_bf16(data, model, fp8):
    assert_follows(run(MODELS[model] | data | fp8), run(MODELS[model] | data), 2e-2, 0.3)


@pytest.mark.parametrize("fp8", [{}, pytest.param(FP8, marks=needs_engine)], ids=["bf16", "fp8"])
def test_resume_is_bit_identical_with_deterministic_kernels(data, tmp_path, fp8):
    settings = MODELS["evo2"] | data | fp8 | {"hidden_dropout": 0.1, "attention_dropout": 0.1, "deterministic": True}
    for folder, stop in (("unbroken", None), ("broken", 3), ("broken", None)):
        train.main(spelled_out(settings) | {"experiment_dir": tmp_path / folder, "exit_after_step": stop})
    unbroken, broken = ([x["loss"] for x in read_metrics(tmp_path / name)] for name in ("unbroken", "broken"))
    assert broken == unbroken and not torch.are_deterministic_algorithms_enabled()


def test_odd_lengths_lora_and_nested_recompute(data):
    settings = MODELS["evo2"] | data | {"seq_length": 501, "lora_dim": 8, "lr": 3e-3, "fp8_hyena_projection": True}
    plain = run(settings | {"precision": "fp32", "kernels": "reference"})
    tuned = run(settings | {"every": 2, "nested_recompute": True})
    assert plain["metrics"][-1]["loss"] < plain["metrics"][0]["loss"] - 0.3
    for got, want in zip(tuned["metrics"], plain["metrics"]):
        assert_close(got["loss"], want["loss"], 2e-2)


@pytest.mark.parametrize("model", ["evo2", "llama"])
def test_pieces_and_single_tokens_give_the_cpus_scores(data, tmp_path, model):
    train.main(spelled_out(MODELS[model] | data | {"accelerator": "cpu", "experiment_dir": tmp_path}))
    tokens = torch.tensor(list(b"ACGT"))[torch.randint(4, (2, 389))]
    with open_model(str(tmp_path), {"accelerator": "cpu"}) as loaded:
        want, _ = log_likelihoods(loaded.model, tokens, 389)
    with open_model(str(tmp_path), {}) as loaded:
        for length, piece in ((389, 128), (20, 1)):
            got, _ = log_likelihoods(loaded.model, tokens[:, :length].to(loaded.grid.device), piece)
            assert_close(got, want[:, : length - 1], 2e-2)
        assert max(islice(generate(loaded.model, [65, 67], context=8, choices=257), 12)) < 257


def test_dropout_masks_survive_recompute(data):
    settings = MODELS["gpt"] | data | {"hidden_dropout": 0.1, "attention_dropout": 0.1, "deterministic": True}
    want = run(settings)
    for changes in ({"every": 1}, {"selective": True}):
        assert run(settings | changes)["metrics"] == want["metrics"]
    assert_close(
        want["metrics"][-1]["val_loss"], run(settings | {"kernels": "reference"})["metrics"][-1]["val_loss"], 3e-2
    )


def test_a_replayed_graph_computes_what_the_calls_do(data, tmp_path, monkeypatch):
    settings = MODELS["gpt"] | data | {"reset_position_ids": True, "val_check_interval": 2, "every": 2}
    replays, real = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(real(graph)))
    got = run(settings | {"experiment_dir": tmp_path, "save_interval": 1})  # the saver's thread uses the GPU too
    monkeypatch.setattr("run.replay.SMALL", 0)
    assert_follows(got, run(settings), 1e-3, 1e-2)
    assert len(replays) == 6 * 2 - 1


@needs_engine
def test_fp8_kernels_repeat_under_recompute_and_serve_adapters(data):
    settings = MODELS["gpt"] | data | FP8 | {"deterministic": True}
    got, want = observe(settings | {"every": 2}), observe(settings)
    assert got["metrics"] == want["metrics"] and torch.equal(got["fp8"].history, want["fp8"].history)
    adapted = MODELS["llama"] | data | {"lora_dim": 8, "lora_targets": ["*.fc1"], "lr": 1e-2}
    for ours, bf16 in zip(run(adapted | FP8)["metrics"], run(adapted)["metrics"]):
        assert_close(ours["loss"], bf16["loss"], 3e-2)
        assert_close(ours["grad_norm"], bf16["grad_norm"], 0.3)

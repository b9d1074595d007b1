"""The count against NeMo's, against PyTorch's counter, and as a run reports it."""

import json
import math
import time

import pytest
import torch
from harness import EVO2, GOLDEN, GPT, LLAMA, ROOT, read_metrics, run_script
from torch.utils.flop_counter import FlopCounterMode

import train
from model import flops
from parallel.grid import Grid
from run.build import training_flops
from run.layout import flops_per_token
from run.log import Log
from run.parse import load
from run.resolve import resolve
from run.state import Progress

NEMO = json.loads((GOLDEN / "flops" / "flops.json").read_text())
MODELS = {case["model_name"]: case for case in NEMO["models"]}


def resolved(settings, world_size=1):
    return resolve(load(settings), world_size, world_size)


def per_token(family, c, vocabulary, causal=True):
    """Each family from the terms, with the shapes as NeMo names them. NeMo leaves routers out, so they get 0."""
    depth, d, width, heads = c["num_layers"], c["hidden_size"], c["ffn_hidden_size"], c["num_attention_heads"]
    pattern, length = c.get("hybrid_override_pattern"), c["seq_length"]
    attention = flops.attention(
        d, heads, c["num_query_groups"], length, causal and family != "bert", c.get("kv_channels", 0)
    )
    mlp = flops.mlp(d, width, gated=family in ("llama2", "llama3", "deepseekv3"))
    experts = flops.experts(
        d,
        c.get("moe_ffn_hidden_size", width),
        c.get("moe_router_topk", 0),
        0,
        c.get("moe_shared_expert_intermediate_size", 0),
    )
    blocks = [attention + (experts if family in ("mixtral", "llama4", "qwen3") else mlp)] * depth
    if family == "hyena":
        blocks = flops.layers(pattern, d, width, True, heads, heads, length, causal)
    elif family == "nemotronh":
        mamba = flops.mamba(d, 2 * d, c["mamba_head_dim"], c["mamba_state_dim"], c["mamba_num_groups"])
        blocks = [{"M": mamba, "-": mlp, "*": attention}[kind] for kind in pattern]
    elif family == "deepseekv3":
        sizes = {"qk_size": c["qk_head_dim"], "rope_size": c["qk_pos_emb_head_dim"], "v_size": c["v_head_dim"]}
        attention = flops.latent_attention(
            d, heads, length, q_rank=c["q_lora_rank"], kv_rank=c["kv_lora_rank"], **sizes
        )
        blocks = [attention + (experts if sparse else mlp) for sparse in c["moe_layer_freq"]]
    return flops.language_model(d, vocabulary, blocks, c.get("mtp_num_layers", 0))


def nemo_over_ours(name, version="2.5.0", vocabulary=None, causal=True):
    case = MODELS[name]
    ours = per_token(case["formula"], case["config"], vocabulary or case["vocab_size"], causal)
    return case["flops"][version] / (ours * case["global_batch_size"] * case["config"]["seq_length"])


@pytest.mark.parametrize(
    "name", ["llama2_7b", "llama2_70b", "Llama3_8B", "llama31_405b", "nemotron3_8b", "nemotron4_15b", "mixtral_8x7b"]
)
def test_the_count_is_nemos_where_that_is_right(name):
    assert nemo_over_ours(name) == pytest.approx(1, rel=1e-14)
    assert nemo_over_ours(name, "2.4.0", causal=False) == pytest.approx(1, rel=1e-14)


@pytest.mark.parametrize(
    ("name", "assumed"),
    [
        ("deepseekv3", {}),
        ("gpt3_126m", {"vocabulary": 51200}),
        ("gpt3_175b", {"vocabulary": 51200}),
        ("bert_large", {"vocabulary": 29000}),
        ("transformer_gpt2_xl", {"causal": False}),
    ],
)
def test_the_count_is_nemos_under_its_assumptions(name, assumed):
    assert nemo_over_ours(name, **assumed) == pytest.approx(1, rel=1e-14)


@pytest.mark.parametrize(
    ("name", "ratio"),
    [
        ("llama4_e16", 0.979),
        ("transformer_gpt2_xl_default_topk", 1.349),
        ("qwen3_30b_a3b", 0.777),
        ("nemotronh_8b", 1.274),
    ],
)
def test_nemos_mistakes_are_as_large_as_worked_out_by_hand(name, ratio):
    assert nemo_over_ours(name) == pytest.approx(ratio, abs=5e-4)


@pytest.mark.parametrize("name", ["hyena_1b", "hyena_7b"])
def test_nemos_hyena_adds_the_other_half_of_attention_and_a_guess_for_the_filters(name):
    case, c = MODELS[name], MODELS[name]["config"]
    taps = {"S": 18 + 14, "D": 18 + 256, "H": 18 + 10 * math.log2(c["seq_length"]), "*": 0}
    filters = 3 * c["hidden_size"] * sum(taps[kind] for kind in c["hybrid_override_pattern"])
    assert (per_token("hyena", c, 512, causal=False) + filters) * 8 * 8192 == case["flops"]["2.5.0"]
    assert training_flops(resolved({"model_size": name[-2:]})) == per_token("hyena", c, 512)


def test_multimodal_models_are_sums():
    def frozen_clip(tokens):
        return flops.forward_only(flops.clip(24, 1024, 336, 14, tokens=tokens))

    language = 4096 * per_token("llama2", NEMO["multimodal"][2]["parts"]["llama2"], 32000)
    per_sample = [
        frozen_clip(576),
        frozen_clip(0),
        frozen_clip(576) + 576 * flops.projector(1024, 4096, width=4096) + language,
        frozen_clip(576) + 576 * flops.projector(1024, 4096),
    ]
    assert [128 * x for x in per_sample] == [case["flops"]["2.5.0"] for case in NEMO["multimodal"][:4]]


def test_flux_equals_pytorchs_count_of_its_matmuls():
    def through(rows, *widths):
        x = torch.zeros(rows, widths[0])
        for width in widths[1:]:
            x = x @ torch.zeros(x.size(1), width)

    h, image, text = 8, 11, 5
    with FlopCounterMode(display=False) as counter:
        through(image, 3, h), through(text, 7, h), through(1, 6, h, h), through(1, 9, h, h)
        for joint in (True, True, False, False, False):
            for stream in (image, text) if joint else ():
                through(1, h, 6 * h), through(stream, h, 3 * h), through(stream, h, h), through(stream, h, 4 * h, h)
            if not joint:
                through(1, h, 3 * h), through(image + text, h, 7 * h), through(image + text, 5 * h, h)
            through(image + text, h, image + text, h)  # scores, then values
        through(1, h, 2 * h), through(image, h, 3)
    ours = flops.flux(2, 3, h, image, text, channels=3, text_width=7, conditions=(6, 9))
    assert ours == 3 * counter.get_total_flops()


def test_a_router_and_queries_without_a_rank():
    assert flops.experts(10, 7, 2, count=5) - flops.experts(10, 7, 2, count=0) == 6 * 10 * 5
    sizes = {"kv_rank": 3, "qk_size": 4, "rope_size": 2, "v_size": 5}
    plain, ranked = (flops.latent_attention(10, 2, 16, q_rank=rank, **sizes) for rank in (None, 7))
    assert ranked - plain == 6 * (10 * 7 + 7 * 12 - 10 * 12)


def test_the_module_needs_no_torch():
    result = run_script(
        "-c", "import sys, flops; print(flops.linear(2, 3), 'torch' in sys.modules)", cwd=ROOT / "model"
    )
    assert result.stdout == "36 False\n"


@pytest.mark.parametrize(
    "settings", [GPT, LLAMA, LLAMA | {"freeze": ["*.mlp.fc1.*", "head.weight"]}], ids=["gpt", "llama", "frozen"]
)
def test_a_training_step_costs_what_pytorch_counts(settings, monkeypatch):
    """PyTorch counts attention whole, and has no formula for adding into a gradient."""
    s = resolved(settings | {"vocab_size": 256, "mock_data": True})
    monkeypatch.setattr("model.causal.FASTEST_FIRST", [torch.nn.attention.SDPBackend.MATH])
    store, pipeline, _ = train.build(s, Grid())
    samples = train.open_data(s, train.choose_tokenizer(s, None), Progress(segments=[s.global_batch])).train
    ((batches, _),) = train.feed(samples, 0, range(1), s, Grid(), training=True)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1] * (a[0] > 1)}  # not a bias's
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        pipeline.run(batches, scale=torch.ones(()))
    other_half = len(s.pattern) * 6 * s.seq_length * s.hidden_size
    assert counter.get_total_flops() == s.global_batch * s.seq_length * (training_flops(s) + other_half)


def test_layers_before_the_first_trained_one_count_their_forward_pass():
    settings = LLAMA | {"freeze": ["embedding.*", "layers.[01].*"]}
    costs = flops_per_token(resolved(settings))
    assert training_flops(resolved(settings)) == sum(costs[:2]) / 3 + sum(costs[2:])


def test_lora_counts_its_adapters_and_no_gradient_of_the_frozen_matrices():
    d, width, rank = 24, 20, 3
    shapes = [(d, 3 * d), (d, d), (d, 2 * width), (width, d)]
    layer = sum(4 * m * n + 6 * rank * (m + n) for m, n in shapes)
    assert training_flops(resolved(EVO2 | {"lora_dim": rank})) == 5 * layer + 6 * 16 * d + 4 * d * 257


def log_steps(folder, monkeypatch, seconds, gpu=None, **settings):
    """Llama 3 8B on 8 ranks as the first one logs it, by a clock that the test winds."""
    clock, grid = [0.0], Grid()
    grid.world.ranks = list(range(8))
    given = {"model_size": "llama3-8b", "global_batch_size": 128, "seq_length": 8192, "precision": "bf16"}
    s = resolved(given | {"max_steps": 99, "experiment_dir": folder} | settings, 8)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    if gpu:
        grid.device = torch.device("cuda")
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu)
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 2**30)
    with Log(s, grid, 0, "", []) as log:
        for step, taken in enumerate(seconds, start=1):
            clock[0] += taken
            log.step(step, {"loss": 1.0})
        log.finish()
    return read_metrics(folder)


def test_rates_between_lines_are_nemos(tmp_path, monkeypatch):
    records = log_steps(tmp_path, monkeypatch, NEMO["rate"]["step_seconds"], log_every_n_steps=3)
    want = {line["step"]: line["TFLOPS_per_GPU"] for line in NEMO["rate"]["logged"]}
    assert {record["step"]: record["tflops_per_gpu"] for record in records} == pytest.approx(want, rel=1e-12)


def test_the_steady_rate_is_nemos(tmp_path, monkeypatch, capsys):
    log_steps(tmp_path, monkeypatch, NEMO["rate"]["step_seconds"])
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.endswith(f"| {NEMO['rate']['whole_run_tflops_per_gpu']:.2f} TFLOP/s, over steps 6 to 11")


@pytest.mark.parametrize(
    ("gpu", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", {}, 989e12),
        ("NVIDIA H100 80GB HBM3", {"fp8": True}, 1978e12),
        ("NVIDIA H100 80GB HBM3", {"precision": "fp32"}, None),
        ("Unheard Of", {}, None),
        ("Unheard Of", {"fp8": True}, None),
    ],
)
def test_mfu_uses_the_real_shapes_and_only_a_known_peak(tmp_path, monkeypatch, capsys, gpu, precision, peak):
    monkeypatch.setattr("precision.engine.require_support", lambda _: None)
    (record,) = log_steps(tmp_path, monkeypatch, [10.0], gpu, ffn_hidden_size=12336, **precision)
    weights = 32 * (4096 * (4096 + 2 * 1024) + 4096**2 + 3 * 4096 * 12336) + 4096 * 128256
    per_gpu = 128 * 8192 * 6 * (weights + 32 * 8192 * 4096) / 10 / 8
    printed = capsys.readouterr().out
    assert record["tflops_per_gpu"] == pytest.approx(per_gpu / 1e12)
    assert record.get("mfu") == (peak and pytest.approx(per_gpu / peak))
    assert printed.count("| mfu") == 2 * bool(peak) and "causal attention halved" in printed

"""What the golden values leave out: documents, offsets, rotary scaling, initial values, masked losses."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import (
    EVO2,
    GPT,
    LLAMA,
    assert_close,
    assert_same_run,
    logits_of,
    numbers,
    observe,
    on_ranks,
    ragged_dna,
    write_tokens,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import model.loss
from data.corpus import Samples
from model import flops
from model.batch import MicroBatch
from model.causal import causal_attention
from model.decoder import Decoder
from model.rotary import frequencies
from model.settings import ModelSettings
from parallel.data import ParameterStore
from parallel.grid import Grid
from parallel.spec import spec_of
from precision.policy import Policy
from run.parse import load


def fresh(settings, dtype=torch.float64):
    s = load(settings)
    decoder = Decoder(s, Grid(), Policy(dtype, dtype))
    store = ParameterStore(decoder.named(), decoder.blocks(), Grid(), s, dtype)
    store.fill(lambda name, spec: spec.initial_value(name, 0, torch.device("cpu")))
    return decoder


def attention_by_mask(q, k, v, offset, documents):
    places = torch.arange(k.size(1), device=q.device)
    document = torch.stack([(places[:, None] >= torch.tensor(row, device=q.device)).sum(1) for row in documents])
    visible = (document[:, :, None] == document[:, None]) & (places[:, None] >= places)
    k, v = (x.repeat_interleave(q.size(2) // k.size(2), 2) for x in (k, v))
    scores = torch.einsum("bqhe,bkhe->bhqk", q, k) / math.sqrt(q.size(-1))
    scores = scores.masked_fill(~visible[:, None, offset : offset + q.size(1)], -math.inf)
    return torch.einsum("bhqk,bkhe->bqhe", scores.softmax(-1), v)


@pytest.mark.parametrize(
    ("device", "dtype", "cases", "tolerance"),
    [
        ("cpu", torch.float64, 60, 1e-12),
        pytest.param("cuda", torch.float32, 12, 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 12, 3e-2, marks=pytest.mark.gpu),
    ],
)
def test_attention_with_offsets_and_documents(device, dtype, cases, tolerance):
    rng = random.Random(0)
    torch.manual_seed(0)
    for case in range(cases):
        length = rng.randint(3, 300)
        offset = rng.randrange(length - 1) * (case % 3 > 0)
        count, groups = rng.randint(2, length - offset), rng.choice([1, 2, 4])
        documents = [sorted({0, *rng.sample(range(length), 3)}) for _ in range(2)] if case % 2 else None
        shapes = [(2, count, 4, 64), (2, length, groups, 64), (2, length, groups, 64)]
        inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
        got = causal_attention(*inputs, offset, documents)
        want = attention_by_mask(*(x.double() for x in inputs), offset, documents or [[0], [0]])
        dy = torch.randn_like(got)
        pairs = zip(
            (got, *torch.autograd.grad(got, inputs, dy)), (want, *torch.autograd.grad(want, inputs, dy.double()))
        )
        for name, pair in zip(("output", "dq", "dk", "dv"), pairs):
            assert_close(*pair, tolerance, f"{name} of case {case}")


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [x for x in (result if isinstance(result, tuple) else [result]) if isinstance(x, torch.Tensor)]
        self.largest = max(self.largest, 0, *(x.numel() for x in tensors))
        return result


@pytest.mark.parametrize("documents", [None, [[0, 100, 3500]]])
def test_attention_never_holds_a_square(documents):
    q, k, v = (torch.randn(1, n, heads, 8, requires_grad=True) for n, heads in ((1024, 2), (4096, 1), (4096, 1)))
    with LargestTensor() as watch:
        causal_attention(q, k, v, 3072, documents).sum().backward()
    assert watch.largest <= 2 * k.numel()


def test_llama3_rotary_scaling():
    """By the three bands of wavelengths that Llama 3.1 defines."""
    plain = ModelSettings(hidden_size=512, rotary_base=500000)
    want = []
    for rate in frequencies(plain).tolist():
        wavelength = 2 * math.pi / rate
        smooth = (8192 / wavelength - 1) / 3
        want.append(
            rate if wavelength < 2048 else rate / 8 if wavelength > 8192 else (1 - smooth) * rate / 8 + smooth * rate
        )
    plain.rope_scaling_factor = 8
    assert frequencies(plain).tolist() == pytest.approx(want, rel=1e-12)


@pytest.mark.parametrize("length", [1, 2, 7, 127, 129])
def test_a_prefix_gives_the_start_of_the_whole(length):
    decoder, tokens = (
        fresh(EVO2, torch.float32),
        torch.randint(257, (2, 150), generator=torch.Generator().manual_seed(0)),
    )
    with torch.no_grad():
        decoder.layers["1"].mixer.taps.normal_()  # a fresh D filter is too small to matter
        assert_close(logits_of(decoder, tokens[:, :length]), logits_of(decoder, tokens)[:, :length], 1e-5)


@pytest.mark.parametrize(
    ("settings", "deviations"),
    [
        (GPT, {"embedding.weight": 0.2, "0.mlp.fc1.weight": 0.2, "0.mixer.out.weight": 0.2 / 8**0.5}),
        (
            EVO2,
            {
                "embedding.weight": (2 / (5 * 256)) ** 0.5,
                "0.mixer.out.weight": 2 / (5 * 16),
                "0.mixer.featurizer": 1 / 3,
                "1.mixer.taps": 1e-5 / 128**0.5,
                "2.mixer.residues": 0.025,
                "2.mixer.skip": 1 / 48**0.5,
            },
        ),
    ],
)
def test_initial_deviations(settings, deviations):
    parameters = {name.removeprefix("layers."): p for name, p in fresh(settings | {"hidden_size": 256}).named().items()}
    for name, want in deviations.items():
        assert parameters[name][: spec_of(parameters[name]).shape[0]].std().item() == pytest.approx(want, rel=0.08), (
            name
        )


@pytest.mark.parametrize("settings", [GPT, LLAMA])
def test_flops_equal_pytorchs_count(settings):
    s, tokens = load(settings | {"vocab_size": 256}), torch.zeros(1, 16, dtype=torch.int64)
    decoder = fresh(settings | {"vocab_size": 256}, torch.float32)
    with pytest.MonkeyPatch.context() as patch, FlopCounterMode(display=False) as counter:
        patch.setattr("model.causal.FASTEST_FIRST", [torch.nn.attention.SDPBackend.MATH])
        logits_of(decoder, tokens)
    layers = flops.layers(s.pattern, 24, s.mlp_width, s.gated, 4, s.kv_heads, 16, causal=False)
    assert 3 * counter.get_total_flops() == 16 * (sum(layers) + flops.linear(24, 256))


def test_chunked_loss_ignores_masked_infinities(monkeypatch):
    monkeypatch.setitem(model.loss.LOGITS_AT_ONCE, "cpu", 8 * 320 * model.loss.PLAIN_COST)
    torch.manual_seed(0)
    head = fresh(EVO2).head
    x, labels, weights = torch.randn(37, 24).double(), torch.randint(256, (1, 37)), torch.rand(1, 37).round()
    labels[weights == 0] = 256
    with torch.no_grad():
        head.bias[256] = -math.inf
    loss, dx = head(MicroBatch(labels, labels, weights, None, None, 0, None), x, torch.tensor(0.5))

    counted, leaves = (
        weights[0] > 0,
        [t.detach().clone().requires_grad_() for t in (x, head.weight[:257], head.bias[:257])],
    )
    logits = F.linear(F.rms_norm(leaves[0], [24], eps=1e-5), *leaves[1:])
    want = F.cross_entropy(logits[counted], labels[0, counted], reduction="sum")
    assert_close(loss, want, 1e-12)
    for got, grad in zip((dx, head.weight.grad[:257], head.bias.grad[:257]), torch.autograd.grad(want / 2, leaves)):
        assert_close(got, grad, 1e-12)


def run(settings):
    return numbers(observe(settings))


def two_samples(folder, name, first, second):
    """One document of two 64-token samples, in which so many labels count; all others are N."""
    labels = b"ACGT" * 16
    text = b"A" + labels[:first].ljust(64, b"N") + labels[::-1][:second].ljust(64, b"N")
    settings = {"data_path": write_tokens(folder / name, [list(text)]), "split": "1", "limit_val_batches": 0}
    return EVO2 | settings | {"seq_length": 64, "global_batch_size": 2, "max_steps": 1, "precision": "fp64"}, text


def with_weights(settings, weights):
    decoder = fresh(settings)
    with torch.no_grad():
        for name, parameter in decoder.named().items():
            parameter[: len(weights[name])] = weights[name]
    return decoder


def test_every_counted_token_weighs_the_same(tmp_path):
    settings, text = two_samples(tmp_path, "uneven", 3, 61)
    together = observe(settings)

    decoder = with_weights(settings, together["initial"])
    ids = torch.tensor(list(text))
    tokens, labels = ids[:-1].view(2, 64), ids[1:].view(2, 64)
    loss = (
        F.cross_entropy(
            logits_of(decoder, tokens).flatten(0, 1), labels.flatten(), ignore_index=ord("N"), reduction="sum"
        )
        / 64
    )
    loss.backward()
    assert_close(together["metrics"][0]["loss"], loss, 1e-12)
    for name in ("layers.0.mixer.project.weight", "layers.2.mixer.gamma", "embedding.weight", "head.norm.weight"):
        assert_close(together["grads"][0][name], decoder.named()[name].grad[:257], 1e-10, name)

    assert_same_run(observe(settings | {"micro": 1}), together, 1e-10)
    assert_same_run(on_ranks(2, run, [settings])[0][0], together, 1e-10)


def test_validation_divides_once_by_the_weight_of_all_its_batches(tmp_path, monkeypatch):
    settings = EVO2 | {"data_path": ragged_dna(tmp_path), "precision": "fp64", "max_steps": 1}
    settings |= {"global_batch_size": 2, "micro": 1, "limit_val_batches": 3}
    read, real = [], Samples.__getitem__
    monkeypatch.setattr(Samples, "__getitem__", lambda *a: read.append(real(*a)) or read[-1])
    seen = observe(settings)

    texts = [bytes(window.tolist()) for window in read[2:]]
    weight_of = dict.fromkeys(b"ACGT\0", 1.0) | dict.fromkeys(b"acgt", 0.1) | {ord("N"): 0.0}
    weights = torch.tensor([[weight_of[letter] for letter in text[1:]] for text in texts]).double()
    ids = torch.tensor([list(text.upper()) for text in texts])
    logits = logits_of(with_weights(EVO2, seen["final"]), ids[:, :-1]).detach()
    losses = F.cross_entropy(logits.transpose(1, 2), ids[:, 1:], reduction="none")
    assert len(set(weights.view(3, -1).sum(1).tolist())) > 1, "the batches count unequally"
    assert_close(seen["metrics"][0]["val_loss"], (weights * losses).sum() / weights.sum(), 1e-12)


def test_ranks_steps_and_splits_in_which_little_or_nothing_counts(tmp_path):
    few, none = two_samples(tmp_path, "few", 5, 0)[0], two_samples(tmp_path, "none", 0, 0)[0]
    documents = [list(b"ACGT" * 99), list(b"GATTACA" * 3)]  # the second holds one validation sample, for four ranks
    scarce = EVO2 | {"data_path": write_tokens(tmp_path / "scarce", documents), "split": "1,1", "precision": "fp64"}
    cases = [*(x | {"cp": 4, "micro": 1} for x in (few, none)), scarce]
    sparse, empty, validated = (ranks[0] for ranks in on_ranks(4, run, cases))
    assert_same_run(validated, observe(scarce), 1e-10)
    assert validated["metrics"][-1]["val_loss"] > 0
    assert_same_run(sparse, observe(few), 1e-10)
    assert (empty["metrics"][0]["loss"], empty["metrics"][0]["grad_norm"]) == (0, 0)

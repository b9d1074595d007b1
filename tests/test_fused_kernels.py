"""The kernels for norms, activations, attention, the loss and AdamW, against the plain functions in float64.

Without a GPU they run in Triton's interpreter, which is slow and has no bf16.
"""

from importlib import import_module
from unittest import mock

import pytest
import torch
from harness import GPT, LLAMA, assert_close, assert_same_run, numbers, observe, on_ranks

from model import loss, mlp, norm, rotary
from model.batch import NO_DROPOUT, Dropout
from parallel.collectives import Group
from precision import adamw
from precision.matmul import Cast
from run import build

pytest.importorskip("triton")
kernels = import_module("model.kernels.fused")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
either_dtype = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["fp32", "half"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def compare(plain, *arguments, used=slice(None)):
    """Every output that is `used`, and the gradient of every tensor among the arguments that asks for one."""
    exact = [x.detach().double().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments]
    exact = [torch.float64 if isinstance(x, torch.dtype) else x for x in exact]
    got, want = getattr(kernels, plain.__name__)(*arguments)[used], plain(*exact)[used]
    upstream = [normal(*y.shape, dtype=y.dtype) for y in got]
    leaves = [[x for x in xs if torch.is_tensor(x) and x.requires_grad] for xs in (arguments, exact)]
    got += torch.autograd.grad(got, leaves[0], upstream)
    want += torch.autograd.grad(want, leaves[1], [dy.double() for dy in upstream])
    coarse = arguments[0].dtype  # a stream in half precision rounds all that follows from it
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        assert_close(a.detach(), b.detach(), max(TOLERANCE[a.dtype], TOLERANCE[coarse]), f"result {index}")


@pytest.mark.parametrize(("residual", "dtype"), [(torch.float32, torch.float32), (torch.float32, HALF), (HALF, HALF)])
@pytest.mark.parametrize(("branch", "bias", "width"), [(True, True, 600), (True, False, 64), (False, True, 7)])
def test_add_norm(monkeypatch, residual, dtype, branch, bias, width):
    monkeypatch.setattr("model.kernels.norm.BACKWARD_PROGRAMS", 2)
    x = (normal(5, width, dtype=residual) + 3).requires_grad_()
    branch = normal(5, width, dtype=dtype).requires_grad_() if branch else None
    vectors = normal(width).requires_grad_(), normal(width).requires_grad_() if bias else None
    compare(norm.add_norm, x, branch, NO_DROPOUT, *vectors, 0.1, dtype)
    if branch is None:
        compare(norm.add_norm, x, branch, NO_DROPOUT, *vectors, 0.1, dtype, used=slice(1, 2))  # as in the head


def test_dropout_is_one_independent_mask_for_both_functions_and_both_directions():
    add, add_norm = kernels.add, kernels.add_norm
    x, branch, dropout = normal(24, 1000), normal(24, 1000).requires_grad_(), Dropout(0.3, 2**55 + 1)
    total = add(x, branch, dropout)
    (factors,) = torch.autograd.grad(total, branch, torch.ones_like(x))
    assert_close(total.detach(), x + factors * branch.detach(), 1e-6)
    assert factors.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert torch.equal(add_norm(x, branch, dropout, normal(1000), None, 1e-5, x.dtype)[0], total)

    dropped = (factors == 0).float()
    others = [dropped.roll(by, 1) for by in (1, 2, 3, 4)] + [dropped.roll(1, 0)]
    others += [add(0 * x, 1 + 0 * x, Dropout(0.3, seed)) == 0 for seed in (1, 2**55 + 2)]
    assert dropped.mean().item() == pytest.approx(0.3, abs=0.012)
    assert [(dropped * other).mean().item() for other in others] == pytest.approx([0.09] * 7, abs=0.008)


@either_dtype
@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("activation", "gated"), [("gelu", False), ("gelu", True), ("gelu_tanh", True), ("silu", True), ("none", True)]
)
def test_activation(dtype, activation, gated):
    wide, dh = 3 * normal(70, 72 * (1 + gated), dtype=dtype), normal(70, 72, dtype=dtype)
    wide[0, :2] = torch.tensor([80, -80])
    h, d_wide, sums = mlp.activate_backward(wide.double(), dh.double(), activation, gated, True)
    assert_close(kernels.activate(wide, activation, gated), h, TOLERANCE[dtype])
    got = kernels.activate_backward(wide, dh, activation, gated, True)
    assert_close(got[0][1:], h[1:], TOLERANCE[dtype])
    assert_close(got[1][1:], d_wide[1:], TOLERANCE[dtype])
    assert_close(got[2].sum(0), sums[0], 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("activation", "gated"), [("gelu", False), ("silu", True)])
def test_activation_in_fp8_rounds_saturates_and_notes_its_amax(activation, gated):
    wide, dh = normal(208, 144 * (1 + gated), dtype=HALF), normal(208, 144, dtype=HALF)
    h, d_wide, _ = mlp.activate_backward(wide.double(), dh.double(), activation, gated, False)
    formats = (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2)
    casts = [Cast(f, normal(1) * 0 + torch.finfo(f).max / 2, normal(1) * 0) for f in formats]  # values over 2 saturate
    got = kernels.activate(wide, activation, gated, casts[0])
    again, grad, _ = kernels.activate_backward(wide, dh, activation, gated, False, *casts[1:])
    assert torch.equal(grad.rows.float(), grad.columns.float().T)
    for x, codes, want, cast in zip((got, again, grad), (got.rows, again.columns.T, grad.rows), (h, h, d_wide), casts):
        rounded = (want.clamp(-2, 2).float() * cast.scale).to(cast.dtype)
        assert (codes.float() != rounded.float()).float().mean() < 1e-3  # those on the edge between two codes
        assert_close(torch.cat([cast.amax, x.inverse_scale * cast.scale]), [want.abs().max().item(), 1], 1e-5)


@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(2200, 8, 136), (3, 72, 8), pytest.param(9001, 1928, 2056, marks=pytest.mark.gpu)]
)
def test_the_gate_in_its_matmuls(monkeypatch, tokens, hidden, width):
    monkeypatch.setattr("model.kernels.gate.FORWARD_PROGRAMS", 5)
    x, dy = normal(tokens, hidden, dtype=HALF), normal(tokens, hidden, dtype=HALF)
    fc1, fc2 = normal(2 * width, hidden, dtype=HALF), normal(hidden, width, dtype=HALF)
    wide, h = kernels.widen_and_gate(x, fc1)
    assert_close(wide, x.double() @ fc1.double().T, TOLERANCE[HALF])
    want, d_wide, _ = mlp.activate_backward(wide.double(), dy.double() @ fc2.double(), "none", True, False)
    assert_close(h, want, TOLERANCE[HALF])
    again, got = kernels.gate_gradients(dy, fc2, wide)
    assert torch.equal(again, h)
    assert_close(got, d_wide, TOLERANCE[HALF])


@either_dtype
@pytest.mark.parametrize(
    ("groups", "queries", "size", "turned"), [(3, 2, 12, True), (2, 1, 64, True), (3, 1, 7, False)]
)
def test_split_heads(dtype, groups, queries, size, turned):
    qkv, angles = normal(2, 3, groups, queries + 2, size, dtype=dtype).requires_grad_(), normal(3, 1, size // 2)
    compare(rotary.split_heads, qkv, torch.stack([angles.cos(), angles.sin()]) if turned else None)


@either_dtype
@pytest.mark.parametrize(
    ("width", "real_rows", "ranks"), [(320, 257, 1), (8256, 8250, 1), (320, 257, 2), (64, 500, 2), (64, -3, 2)]
)
def test_cross_entropy(dtype, width, real_rows, ranks):
    """A second rank's statistics are made up; the first may hold all of the vocabulary, a part, or only padding."""
    logits, weights = 5 * normal(4, width, dtype=dtype), torch.tensor([1, 0.1, 0, 3], device=DEVICE).double()
    labels = torch.tensor([0, min(width, real_rows) - 1, 5, -7] if real_rows > 0 else [-9] * 4, device=DEVICE)
    theirs, tp = 5 * normal(1, 2, 4), Group(list(range(ranks)))
    if ranks == 2:
        tp.all_gather = lambda mine: mock.Mock(wait=lambda: torch.cat([mine, theirs]))
    exact, fused = logits.double(), kernels.cross_entropy
    want = loss.cross_entropy(exact, labels, weights, real_rows, tp)
    assert_close(fused(logits, labels, None, real_rows, tp), want, 1e-6)
    assert_close(fused(logits, labels, weights, real_rows, tp), want, 1e-6)
    assert_close(logits, exact, TOLERANCE[dtype])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_without_weight_gets_no_gradient_whatever_its_logits():
    logits, weights = normal(2, 64), torch.tensor([0.0, 1.0], device=DEVICE)
    logits[0, 3:5] = torch.tensor([torch.inf, torch.nan])
    losses = kernels.cross_entropy(logits, torch.tensor([3, 3], device=DEVICE), weights, 64, Group())
    assert losses.isfinite().tolist() == [False, True] and not logits[0].any() and logits[1].isfinite().all()


@either_dtype
def test_adamw(dtype):
    from precision import adamw_kernel

    got = [normal(1088), normal(1088), normal(1088).square(), normal(1088, dtype=dtype), normal(1088)]
    want, rule = [x.double() for x in got], adamw.Rule(0.7, 0.1, 0.05, 0.3, 1.5, 0.01, 0.02)
    adamw.update(*want, rule)
    adamw_kernel.update(*got, rule)
    for a, b in zip(got, want):
        assert_close(a, b, TOLERANCE[a.dtype])


def kept_scores(batch, heads, length, rate):
    """[B, heads, queries, keys], by the rule that the kernel's docstring states."""
    from model.kernels.attention import draw_bits

    queries, keys = (x[..., :length].long() for x in draw_bits(batch, heads, length, DEVICE))
    return (queries[..., None] * keys[..., None, :] + 2**31) % 2**32 >= rate * 2**32


@pytest.mark.parametrize(
    ("batch", "heads", "length"), [(2, 2, 16), (1, 1, 144), pytest.param(3, 5, 1008, marks=pytest.mark.gpu)]
)
def test_attention_with_dropout(batch, heads, length):
    qkv, dy = (
        normal(batch, length, heads, 3, 64, dtype=HALF).requires_grad_(),
        normal(batch, length, heads, 64, dtype=HALF),
    )
    torch.manual_seed(1)
    got = kernels.attention_with_dropout(qkv, 0.25)
    torch.manual_seed(1)
    kept, exact = kept_scores(batch, heads, length, 0.25), qkv.detach().double().requires_grad_()
    q, k, v = exact.permute(3, 0, 2, 1, 4)
    scores = (q @ k.mT / 8).masked_fill(torch.ones_like(kept).triu(1), -torch.inf)
    want = ((scores.softmax(-1) * kept / 0.75) @ v).transpose(1, 2)
    assert_close(got.detach(), want.detach(), TOLERANCE[HALF])
    for a, b in zip(*(torch.autograd.grad(y, x, dy.to(y.dtype))[0].unbind(3) for y, x in ((got, qkv), (want, exact)))):
        assert_close(a, b, 2 * TOLERANCE[HALF])


def test_dropped_scores_look_independent():
    """In pairs along either axis, at the corners of a rectangle, and in how much a row's or a column's count varies."""
    dropped = ~kept_scores(1, 8, 512, 0.1)
    right, below = dropped.roll(1, 3), dropped.roll(1, 2)
    events = dropped, dropped & right, dropped & below, dropped & right & below & below.roll(1, 3)
    for event, chance in zip(events, (0.1, 0.01, 0.01, 0.0001)):
        assert event.float().mean().item() == pytest.approx(chance, abs=4 * (chance / event.numel()) ** 0.5)
    assert [dropped.sum(axis).float().var().item() for axis in (2, 3)] == pytest.approx([512 * 0.09] * 2, rel=0.1)


BRIEF = {"mock_data": True, "global_batch_size": 2, "max_steps": 1, "limit_val_batches": 0, "seq_length": 4}
BRIEF |= {"num_layers": 2, "accelerator": DEVICE, "precision": "fp32", "kernels": "reference"}


def with_kernels(settings):
    """The interpreter lets a CPU run what training chooses only on a GPU."""
    with mock.patch.object(build, "Decoder", lambda *a, real=build.Decoder, **k: real(*a, **k | {"triton": True})):
        return numbers(observe(settings))


@pytest.mark.parametrize(
    "settings",
    [
        GPT | BRIEF | {"schedule": "zero-bubble", "micro": 1, "freeze": ["embedding.weight", "*0.mlp*", "*fc1.bias"]},
        GPT | BRIEF | {"hidden_size": 21, "num_attention_heads": 3, "ffn_hidden_size": 1, "seq_length": 1},
        LLAMA | BRIEF | {"lora_dim": 3, "every": 1},
    ],
    ids=["frozen", "odd", "lora"],
)
def test_a_whole_step_equals_the_plain_one(settings):
    assert_same_run(with_kernels(settings), observe(settings), 1e-5)


def test_a_whole_step_under_tensor_parallelism():
    cases = [GPT | BRIEF | {"tp": 2}, LLAMA | BRIEF | {"tp": 2, "sequence_parallel": False}]
    for case, ranks in zip(cases, on_ranks(2, with_kernels, cases)):
        assert_same_run(ranks[0], observe(case | {"tp": 1}), 1e-5)


def with_gate_kernels(settings):
    """The run, and how often the gate went forward and backward in its matmuls."""
    spies = {name: mock.Mock(wraps=getattr(kernels, name)) for name in ("widen_and_gate", "gate_gradients")}
    with mock.patch.multiple(mlp, LARGE=0, half_on_hopper=lambda _: True), mock.patch.multiple(kernels, **spies):
        return with_kernels(settings), [spy.call_count for spy in spies.values()]


def test_a_whole_step_with_the_gate_in_its_matmuls():
    """Layer 0 has an activation, and so never takes that way; nor do adapted or biased linears."""
    base = LLAMA | BRIEF | {"remove_activation_post_first_layer": True, "ffn_hidden_size": 16, "micro": 2}
    base |= {"precision": "fp16", "loss_scale": 64}
    cases = [base | {"tp": 2}, base | {"tp": 2, "sequence_parallel": False, "schedule": "zero-bubble"}]
    for (run, calls), _ in on_ranks(2, with_gate_kernels, cases):
        assert calls == [1, 1]
        assert_same_run(run, observe(base), 3e-3)
    for change in ({"lora_dim": 2, "lora_targets": "*.fc2"}, {"add_bias_linear": True}, {"ffn_hidden_size": 12}):
        assert with_gate_kernels(base | change)[1] == [0, 0]


def test_recompute_repeats_a_half_precision_stream_to_the_bit():
    settings = LLAMA | BRIEF | {"precision": "fp16", "loss_scale": 64, "fp32_residual_connection": False}
    settings |= {"hidden_dropout": 0.1, "deterministic": True}
    assert_same_run(with_kernels(settings | {"every": 1}), with_kernels(settings), 0)

"""The reference against direct convolutions and the goldens; the Triton kernels against the reference.

Without a GPU the kernels run in Triton's interpreter, which is slow and has no bf16.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from model.kernels import reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TAPS = {"S": 7, "D": 128}
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 1.5e-2}
every_kind = pytest.mark.parametrize("kind", "SDH")


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    from model.kernels import hyena

    return hyena


@pytest.fixture(params=["reference", "kernels"])
def either(request):
    return reference if request.param == "reference" else request.getfixturevalue("kernels")


def draw(kind, length, dtype=torch.float32, width=2, groups=2, batch=1, state=False):
    """An operator's arguments by name."""
    torch.manual_seed(length)
    wide = torch.promote_types(dtype, torch.float32)

    def normal(*shape, dtype=wide):
        return torch.randn(shape, dtype=dtype, device=DEVICE)

    inputs = {"projected": normal(3 * width, batch, length, dtype=dtype), "featurizer": normal(3 * width, 3) / 2}
    if kind == "H":  # memories from a third of a position to a thousand positions
        rates = torch.logspace(-3, 0.5, 16, device=DEVICE) * (normal(groups, 16) / 4).exp()
        inputs |= {"log_poles": -rates, "residues": normal(groups, 16) * rates.sqrt() / 2}
    else:
        inputs["taps"] = normal(groups, TAPS[kind]) / TAPS[kind] ** 0.5
    inputs["skip"] = normal(width)
    if state:  # its first six values were once inputs, so they fit the inputs' dtype
        size = 16 if kind == "H" else TAPS[kind] - 1
        inputs["state"] = torch.cat([normal(width, batch, 6, dtype=dtype), normal(width, batch, size)], -1)
    return inputs


def operator(module, kind):
    return module.modal_operator if kind == "H" else module.finite_operator


def in_pieces(function, lengths):
    def relay(projected, state=None, **parameters):
        outputs = []
        for piece in projected.split(lengths, -1):
            y, state = function(piece, state=state, **parameters)
            outputs.append(y)
        return torch.cat(outputs, -1), state

    return relay


def run(function, inputs, dtype=None, through=("y", "final state")):
    """The outputs and every gradient by name, for fixed random gradients of the outputs named in `through`."""
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items() if x is not None}
    results = dict(zip(("y", "final state"), function(**inputs | leaves)))
    torch.manual_seed(0)
    outputs = [results[name] for name in through]
    upstream = [torch.randn(x.shape, device=DEVICE).bfloat16().to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
    return results | {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients)}


def assert_close(results, expected, tolerance):
    for name, want in expected.items():
        assert results[name].shape == want.shape, name
        error, scale = (results[name] - want).abs().max().item(), want.abs().max().item()
        assert error <= tolerance * scale, f"{name}: off by {error:.2e} at a scale of {scale:.2e}"


def check(module, kind, inputs, **options):
    """Compare with the reference in float64."""
    dtype = inputs["projected"].dtype
    results = run(operator(module, kind), inputs, **options)
    assert results["y"].dtype == dtype and results["y"].is_contiguous()
    assert results["final state"].dtype == torch.float32
    assert_close(results, run(operator(reference, kind), inputs, torch.float64, **options), TOLERANCE[dtype])


def direct(projected, featurizer, skip, taps=None, log_poles=None, residues=None):
    """The definition, one delay at a time."""

    def convolve(x, taps):
        return sum(taps[:, i, None, None] * F.pad(x, (i, 0))[..., : x.size(-1)] for i in range(taps.size(1)))

    if taps is None:
        delays = torch.arange(projected.size(-1), device=DEVICE)
        taps = (residues[..., None] * (log_poles[..., None] * delays).exp()).sum(1)
    features = convolve(projected, featurizer.flip(1))
    z = features[1::3] * features[2::3]
    return (features[0::3] * (convolve(z, taps.repeat_interleave(len(z) // len(taps), 0)) + skip[:, None, None] * z),)


@every_kind
@pytest.mark.parametrize("length", [1, 2, 7, 64, 127, 129, 300])
def test_reference_is_the_direct_convolution(kind, length):
    inputs = draw(kind, length, torch.float64, width=15, groups=5, batch=2)
    assert_close(run(operator(reference, kind), inputs, through=["y"]), run(direct, inputs, through=["y"]), 1e-11)


@pytest.mark.parametrize("name", ["S", "S_nv", "D", "H"])
def test_reference_matches_nemo(name):
    golden = load_file(Path(__file__).parent / f"golden/hyena/op_{name}.safetensors")
    weight = {key.removeprefix("weight.mixer."): x for key, x in golden.items()}
    normed = F.rms_norm(golden["input"], [24], weight["dense_projection.layer_norm_weight"], 1e-6)
    projected = (normed @ weight["dense_projection.weight"].T).permute(2, 0, 1)
    skip = weight.get("mixer.conv_bias")
    if name == "H":
        filters = [-(weight["mixer.filter.p"] + weight["mixer.filter.gamma"]).exp(), weight["mixer.filter.R"]]
    elif name == "D":
        filters = [weight["mixer.filter.h"] * weight["mixer.filter.decay"]]
    else:
        filters = [weight["mixer.short_conv.short_conv_weight"][:, 0].flip(1)]
        skip = None if skip is None else skip.repeat_interleave(24 // len(skip))
    y, _ = operator(reference, name)(projected, weight["hyena_proj_conv.short_conv_weight"], *filters, skip)
    assert_close({"y": y.permute(1, 2, 0)}, {"y": golden["gated"]}, 5e-5)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_reference_in_lower_precision(kind, dtype):
    check(reference, kind, draw(kind, 300, dtype, state=True))


@every_kind
def test_kernels_in_fp32(kernels, kind):
    check(kernels, kind, draw(kind, 523), through=["y"])


@every_kind
def test_kernels_in_fp16_without_skip(kernels, kind):
    check(kernels, kind, draw(kind, 264, torch.float16) | {"skip": None}, through=["y"])


@every_kind
def test_kernels_with_groups_and_a_batch(kernels, kind):
    check(kernels, kind, draw(kind, 21, width=4, groups=2, batch=2, state=True))


@every_kind
@pytest.mark.parametrize("length", [1, 2, 127, 256, 257, 383])
def test_kernels_with_states(kernels, kind, length):
    check(kernels, kind, draw(kind, length, width=1, groups=1, state=True))


@every_kind
def test_kernels_with_a_gradient_through_the_state_alone(kernels, kind):
    check(kernels, kind, draw(kind, 30, width=1, groups=1, state=True), through=["final state"])


@every_kind
def test_pieces_equal_the_whole(either, kind):
    dtype = torch.float64 if either is reference else torch.float32
    inputs = draw(kind, 370, dtype, width=1, groups=1, state=True)
    pieces = run(in_pieces(operator(either, kind), [1, 5, 1, 300, 63]), inputs)
    assert_close(pieces, run(operator(reference, kind), inputs, torch.float64), TOLERANCE[dtype])


@every_kind
@pytest.mark.parametrize("length", [1, 2, 7, 127, 129])
def test_outputs_depend_on_the_past_alone(either, kind, length):
    function, inputs = operator(either, kind), draw(kind, 140, width=1, groups=1)
    whole = function(**inputs)[0][..., :length]
    prefix, _ = function(**inputs | {"projected": inputs["projected"][..., :length]})
    assert_close({"y": prefix}, {"y": whole}, 1e-5)
    inputs["projected"][..., length:] *= -100
    assert torch.equal(function(**inputs)[0][..., :length], whole)


def test_poles_from_very_slow_to_very_fast(either):
    inputs = draw("H", 601, state=True)
    inputs["log_poles"] = -torch.stack([torch.logspace(-12, 4, 16), torch.logspace(-30, 30, 16)]).to(DEVICE)
    check(either, "H", inputs)


@pytest.mark.gpu
def test_modes_that_cancel_in_bf16(kernels):
    inputs = draw("H", 1000, torch.bfloat16)
    inputs["log_poles"][:, 1::2] = inputs["log_poles"][:, ::2] * 1.01
    inputs["residues"][:, 1::2] = -inputs["residues"][:, ::2]
    inputs["skip"].zero_()
    assert_close({"y": kernels.modal_operator(**inputs)[0]}, {"y": direct(**inputs)[0]}, TOLERANCE[torch.bfloat16])


def test_fp16_keeps_a_tiny_filter_and_a_huge_z(either):
    inputs = draw("D", 272, torch.float16) | {"skip": None}
    inputs["taps"] *= 1e-7  # below the smallest fp16 number
    inputs["projected"][1::3] *= 1000  # and z above the largest
    inputs["projected"][2::3] *= 1000
    y, expected = operator(either, "D")(**inputs)[0], direct(**inputs | {"skip": torch.zeros(2, device=DEVICE)})[0]
    assert_close({"y": y}, {"y": expected}, TOLERANCE[torch.float16])


@pytest.mark.parametrize(
    "kind, name, shape",
    [
        ("S", "state", (2, 1, 22)),
        ("S", "skip", (1,)),
        ("S", "taps", (3, 7)),
        ("D", "taps", (2, 300)),
        ("H", "log_poles", (2, 8)),
    ],
)
def test_kernels_refuse_wrong_shapes(kernels, kind, name, shape):
    with pytest.raises(ValueError, match="not"):
        operator(kernels, kind)(**draw(kind, 5) | {name: torch.zeros(shape, device=DEVICE)})


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("length, state", [(1000, False), (3001, False), (8192, True)])
def test_kernels_in_bf16_repeat_to_the_bit(kernels, kind, length, state):
    inputs = draw(kind, length, torch.bfloat16, width=240, groups=16, batch=3, state=state)
    through = ["y", "final state"] if state else ["y"]
    check(kernels, kind, inputs, through=through)
    first, second = (run(operator(kernels, kind), inputs, through=through) for _ in range(2))
    assert_close(first, second, 0)


@pytest.mark.gpu
@every_kind
def test_kernels_beyond_two_to_the_31_elements(kernels, kind):
    """A tensor of many copies of two channels: the last copy lies past 2^31 in y, and must equal the first."""
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    small = draw(kind, 2**18, torch.bfloat16)
    inputs = {name: x.repeat(4097, *[1] * (x.dim() - 1)).requires_grad_() for name, x in small.items()}
    y, _ = operator(kernels, kind)(**inputs)
    for x in y, *torch.autograd.grad(y, list(inputs.values()), y.detach()):
        assert torch.equal(x[: len(x) // 4097], x[-len(x) // 4097 :])
    assert_close({"y": y[-2:]}, {"y": operator(reference, kind)(**small)[0]}, TOLERANCE[torch.bfloat16])

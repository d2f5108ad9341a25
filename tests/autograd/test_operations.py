"""Each operation against the plain composition, and against finite differences, in float64."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from afinar.autograd import attention, loss
from afinar.autograd.lora import linear, lora_linear
from afinar.autograd.pointwise import dropout, gelu, rms_norm, rotate, swiglu
from afinar.kernels import backends
from afinar.kernels.frozen import Dense
from afinar.kernels.plain import attention as in_torch
from afinar.kernels.plain.padded_attention import padded_attention
from afinar.kernels.segments import segments_of

torch.manual_seed(0)
WEIGHT, GAIN = torch.randn(7, 5).double(), torch.randn(5).double()
ANGLES = torch.randn(4, 1, 3).double()
WAVES, WIDE = (torch.cos, torch.sin), torch.randn(64, 48)
TARGETS = torch.tensor([6, 0, 3, 3, 1])
BOUNDS = [2, 3, 8, 11]


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def plain_lora(x, a1, b1, a2, b2):
    return x @ (WEIGHT + 1.5 * torch.cat([b1 @ a1, b2 @ a2])).T


def plain_rotation(x, angles=ANGLES):
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def plain_attention(q, k, v, stem=False):
    sees = torch.zeros(len(q), len(q), dtype=torch.bool)
    sees[:, : BOUNDS[stem]] = True
    for start, stop in itertools.pairwise(BOUNDS):
        sees[start:stop, start:stop] = True
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, sees.tril(), scale=0.7, enable_gqa=True)
    return out.transpose(0, 1)


OPERATIONS = {
    "lora": (
        lambda x, a1, b1, a2, b2: lora_linear(x, Dense(WEIGHT), [(a1, b1), (a2, b2)], scale=1.5),
        plain_lora,
        [(4, 5), (2, 5), (3, 2), (1, 5), (4, 1)],
    ),
    "frozen linear": (
        lambda x: linear(x, WEIGHT),
        lambda x: x @ WEIGHT.T,
        [(4, 5)],
    ),
    "loss": (
        lambda x: 3 * loss.linear_cross_entropy(x, Dense(WEIGHT), TARGETS).total,
        lambda x: 3 * F.cross_entropy(x @ WEIGHT.T, TARGETS, reduction="sum"),
        [(5, 5)],
    ),
    "log-probabilities with a bias and a soft cap": (
        lambda x: loss.linear_log_probs(x, Dense(WEIGHT), TARGETS, WEIGHT[:, 0], 1.5),
        lambda x: (
            -F.cross_entropy(
                1.5 * torch.tanh((x @ WEIGHT.T + WEIGHT[:, 0]) / 1.5), TARGETS, reduction="none"
            )
        ),
        [(5, 5)],
    ),
    "rotation of every head by one angle": (
        lambda x: rotate(x, ANGLES[0, 0].cos(), ANGLES[0, 0].sin()),
        lambda x: plain_rotation(x, ANGLES[0, 0]),
        [(2, 4, 2, 6)],
    ),
    "norm": (lambda x: rms_norm(x, GAIN, 0.1), lambda x: F.rms_norm(x, [5], GAIN, 0.1), [(4, 5)]),
    "norm with a trained gain": (
        lambda x, gain: rms_norm(x, gain, 0.1),
        lambda x, gain: F.rms_norm(x, [5], gain, 0.1),
        [(4, 3, 5), (5,)],
    ),
    "swiglu": (swiglu, lambda x: F.silu(x[:, :3]) * x[:, 3:], [(4, 6)]),
    "rotation": (lambda x: rotate(x, ANGLES.cos(), ANGLES.sin()), plain_rotation, [(4, 2, 6)]),
    "lora with dropout": (
        lambda x, a, b: seeded(lora_linear, x, WEIGHT, [(a, b)], dropout=0.4),
        lambda x, a, b: x @ WEIGHT.T + seeded(F.dropout, x, 0.4) @ a.T @ b.T,
        [(4, 5), (2, 5), (7, 2)],
    ),
    "padded attention": (
        lambda q, k, v: padded_attention(q, k, v, segments_of(tuple(BOUNDS)), 0.7),
        plain_attention,
        [(11, 6, 2), (11, 2, 2), (11, 2, 2)],
    ),
    "attention of two answers to a prompt": (
        lambda q, k, v: attention.packed_attention(q, k, v, BOUNDS, 0.7, parents=[None, 0, 0]),
        partial(plain_attention, stem=True),
        [(11, 6, 2), (11, 2, 2), (11, 2, 2)],
    ),
    "the same, padded": (
        lambda q, k, v: padded_attention(q, k, v, segments_of(tuple(BOUNDS), (None, 0, 0)), 0.7),
        partial(plain_attention, stem=True),
        [(11, 6, 2), (11, 2, 2), (11, 2, 2)],
    ),
    "attention": (
        lambda q, k, v: attention.packed_attention(q, k, v, BOUNDS, 0.7),
        plain_attention,
        [(11, 6, 2), (11, 2, 2), (11, 2, 2)],
    ),
}


@pytest.fixture(autouse=True)
def _several_blocks_and_chunks(monkeypatch):
    monkeypatch.setattr(in_torch, "_QUERIES", 3)
    monkeypatch.setattr(in_torch, "_future", in_torch._future.__wrapped__)
    for name in ("PLAIN", "NUMBA"):
        monkeypatch.setattr(backends, name, replace(getattr(backends, name), chunk_logits=14))


@pytest.mark.parametrize(("ours", "plain", "shapes"), OPERATIONS.values(), ids=OPERATIONS)
def test_values_and_gradients(ours, plain, shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    torch.testing.assert_close(ours(*inputs), plain(*inputs))
    assert torch.autograd.gradcheck(ours, inputs)


def test_the_loss_gives_each_tokens_loss_and_whether_it_was_likeliest():
    x = torch.randn(5, 5).double()
    logits = x @ WEIGHT.T
    targets = torch.cat([logits.argmax(1)[:2], logits.argmin(1)[2:]])
    scores = loss.linear_cross_entropy(x, Dense(WEIGHT), targets)
    torch.testing.assert_close(scores.losses, F.cross_entropy(logits, targets, reduction="none"))
    assert scores.hits.tolist() == [True, True, False, False, False]


def test_the_float32_loss_equals_torchs():
    x, targets = (5 * torch.randn(9, 48)).requires_grad_(), torch.arange(9) * 7
    ours = loss.linear_cross_entropy(x, WIDE, targets)
    expected = F.cross_entropy(x @ WIDE.T, targets, reduction="none")
    torch.testing.assert_close(ours.losses, expected)
    gradients = (torch.autograd.grad(total, x) for total in (ours.total, expected.sum()))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: attention.packed_attention(x, x, x, [0, 5]), "bounds must rise to the 4"),
        (lambda x: attention.packed_attention(x, x, x, [0, 4], parents=[0]), "an earlier row"),
        (lambda x: attention.packed_attention(x, x[:3], x[:3], [0, 4]), "do not fit"),
        (lambda x: lora_linear(x[0], x[0], [(x[0], x[0])]), "are no factors"),
        (lambda x: swiglu(x[0, :, :3]), "no two halves"),
        (lambda x: rotate(x[:, :1], x[:, 0, :8], x[:, 0, :8]), "do not rotate"),
        (lambda x: loss.linear_cross_entropy(x, x[0], x[..., 0].long()), "hidden must be"),
    ],
)
def test_shapes_are_checked_before_a_kernel_runs(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 2, 16))


@pytest.mark.parametrize("size", [16, 6], ids=["fused", "plain"])
@pytest.mark.parametrize("bounds", [[0, 0, 5, 5], [5], torch.tensor([0, 5], dtype=torch.int32)])
def test_bounds_may_have_empty_rows_or_be_a_tensor(size, bounds):
    x = torch.randn(2, 5, size)
    found = attention.packed_attention(*[x.transpose(0, 1)] * 3, bounds).transpose(0, 1)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(x, x, x, is_causal=True))


@pytest.mark.parametrize("spread", [1, 30], ids=["ordinary", "extreme"])
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (lambda x: rms_norm(x, GAIN.repeat(7).to(x.dtype), 0.1), [(9, 35)]),
        (swiglu, [(9, 70)]),
        (lambda x: rotate(x[:, 1:], *(w(ANGLES).to(x.dtype) for w in WAVES)), [(4, 3, 6)]),
        (
            lambda x, *ab: lora_linear(x, WIDE.to(x.dtype), [ab[:2], ab[2:4], ab[4:]], scale=0.7),
            [(53, 48), (3, 48), (32, 3), (0, 48), (16, 0), (18, 48), (16, 18)],
        ),
        (
            lambda q, k, v: attention.packed_attention(q, k, v, [7, 8, 83, 115], 0.1),
            [(115, 6, 32), (115, 2, 32), (115, 2, 32)],
        ),
        (
            partial(
                attention.packed_attention, bounds=[7, 9, 30, 83, 115], parents=[None, None, 1, 1]
            ),
            [(115, 6, 32), (115, 2, 32), (115, 2, 32)],
        ),
        (
            lambda q, k, v: attention.packed_attention(q, k, v, [0, 33], 0.02),
            [(33, 2, 16)] * 3,
        ),
    ],
    ids=[
        "norm",
        "swiglu",
        "rotation",
        "lora",
        "attention",
        "a prompt's answers",
        "attention with no prefix",
    ],
)
def test_float32_kernels_equal_the_float64_operations(operation, shapes, spread):
    torch.manual_seed(0)  # a rare draw has a gradient that is all rounding
    precise = [(spread * torch.randn(shape).double()).requires_grad_() for shape in shapes]
    inputs = [x.detach().float().requires_grad_() for x in precise]
    found, expected = operation(*inputs), operation(*precise)
    upstream = torch.randn_like(expected)
    gradients = zip(
        torch.autograd.grad(found, inputs, upstream.float()),
        torch.autograd.grad(expected, precise, upstream),
        strict=True,
    )
    nodes = found.grad_fn, found.grad_fn.next_functions[0][0]  # it may end in a view
    assert any(node.name().startswith("Fused") for node in nodes)
    for ours, wanted in [(found, expected), *gradients]:
        assert (ours - wanted).norm() <= 2e-6 * spread**2 * wanted.norm()


def test_the_lora_kernel_drops_only_the_adapters_input():
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(53, 48), (3, 48), (64, 3)]]
    x, a, b = inputs
    found = seeded(lora_linear, x, WIDE, [(a, b)], dropout=0.4)
    expected = x @ WIDE.T + seeded(F.dropout, x, 0.4) @ a.T @ b.T
    upstream = torch.randn_like(expected)
    assert found.grad_fn.name().startswith("Fused")
    ours, wanted = ((y, *torch.autograd.grad(y, inputs, upstream)) for y in (found, expected))
    torch.testing.assert_close(ours, wanted, atol=1e-3, rtol=1e-4)


def test_the_gelu_kernel_equals_torch():
    x = torch.linspace(-12, 12, 5 * 37).view(5, 37).requires_grad_()
    ours, theirs = gelu(x), F.gelu(x.double(), approximate="tanh").float()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x.cos()) for y in (ours, theirs)))


def test_dropout_keeps_the_mean_and_masks_the_gradient_alike():
    x = torch.ones(300, 200, requires_grad=True)
    y = seeded(dropout, x, 0.2)
    assert y.unique().tolist() == [0, 1.25]
    assert max((y.mean(axis) - 1).abs().max() for axis in (0, 1)) < 0.15  # about four deviations
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(seeded(dropout, x, 0.2), y)
    assert not torch.equal(dropout(x, 0.2), y)


@pytest.mark.parametrize("width", [48, 47], ids=["in the kernel", "in torch"])
def test_attention_with_dropout_equals_its_formula(width):
    q, k, v = (torch.randn(40, heads, width, requires_grad=True) for heads in (4, 2, 2))

    def ours(values):
        return seeded(attention.packed_attention, q, k, values, [0, 40], 0.1, dropout=0.25)

    kept = ours(torch.eye(40, width)[:, None].repeat(1, 2, 1))[:, :, :40] > 0  # the weights
    assert kept.sum() / (4 * 40 * 41 / 2) == pytest.approx(0.75, abs=0.03)
    scores = 0.1 * torch.einsum("qhd,khd->qhk", q, k.repeat_interleave(2, 1))
    weights = (scores + torch.full((40, 40), -torch.inf).triu(1)[:, None]).softmax(2) * kept / 0.75
    found, expected = ours(v), torch.einsum("qhk,khd->qhd", weights, v.repeat_interleave(2, 1))
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y, [q, k, v], q.cos()) for y in (found, expected))
    torch.testing.assert_close(*gradients)

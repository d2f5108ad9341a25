"""The GPU's kernels beside their formulas in float64: on CUDA, or else in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import afinar
from afinar import autograd, progress
from afinar.calibration.feedback import Feedback
from afinar.codecs import nf4
from afinar.codecs.levels import Levels
from afinar.data.packing import pack
from afinar.kernels.gpu import attention_plan
from afinar.nn.building import build_network
from afinar.nn.kv_cache import KvCache
from afinar.nn.loading import skeleton_of
from afinar.nn.lora import linear_shapes, new_lora
from afinar.nn.pack import Pack, Span
from afinar.nn.precision import choose_compute
from tests.support import gpu_kernels, networks, tiny
from tests.support.gpu_kernels import DEVICE

pytestmark = [pytest.mark.triton, gpu_kernels.needs_triton]

ERRORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
DTYPES = list(ERRORS)[: 3 if DEVICE == "cuda" else 2]  # the interpreter cannot multiply bfloat16
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def news(monkeypatch):
    """A kernel that gave way to the plain operation would pass every comparison."""
    if DEVICE == "cpu":
        gpu_kernels.on_the_cpu(monkeypatch)
    torch.manual_seed(0)
    events = []
    with progress.listening(events.append):
        yield events
    assert [each for each in events if isinstance(each, str)] == []


def assert_near(found, expected, dtype):
    assert found.shape == expected.shape
    assert (found.cpu().double() - expected).norm() <= ERRORS[dtype] * expected.norm()


def compare(ours, formula, shapes, dtype):
    inputs = [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in shapes]
    precise = [x.detach().cpu().double().requires_grad_() for x in inputs]
    found, expected = ours(*inputs), formula(*precise)
    upstream = torch.randn_like(found)
    assert_near(found, expected, dtype)
    gradients = torch.autograd.grad(found, inputs, upstream)
    wanted = torch.autograd.grad(expected, precise, upstream.cpu().double())
    for pair in zip(gradients, wanted, strict=True):
        assert_near(*pair, dtype)


def masked_attention(q, k, v, sees):
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, sees, scale=0.3, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize(
    ("dtype", "bounds", "parents", "heads", "size"),
    [
        (torch.float32, [0, 35, 36, 36, 40], [None] * 4, (1, 1), 16),
        (torch.float32, [7, 9, 44, 47, 50, 54], [None, None, 1, 0, 1], (2, 1), 24),
        (torch.float16, [0, 66, 70], [None, 0], (4, 2), 8),
    ],
    ids=["rows", "a prefix, and answers apart from their prompts", "a prompt first"],
)
def test_attention(monkeypatch, dtype, bounds, parents, heads, size):
    monkeypatch.setattr(attention_plan, "_MOST_READERS", 40)
    rows, tokens = list(map(slice, bounds, bounds[1:])), bounds[-1]
    sees = torch.zeros(tokens, tokens, dtype=torch.bool)
    sees[:, : bounds[0]] = True
    for row, parent in zip(rows, parents, strict=True):
        sees[row, row] = sees[row, row if parent is None else rows[parent]] = True

    def parts(stacked):  # as views, which is how a decoder has them
        return stacked.split([heads[0], heads[1], heads[1]], dim=1)

    compare(
        lambda x: autograd.packed_attention(*parts(x), bounds, 0.3, parents=parents),
        lambda x: masked_attention(*parts(x), sees.tril()),
        [(tokens, heads[0] + 2 * heads[1], size)],
        dtype,
    )


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE == "cpu", reason="too large for the interpreter")
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float16, 256), (torch.float32, 128)],
)
def test_attention_at_real_sizes(monkeypatch, dtype, size):
    test_attention(monkeypatch, dtype, [30, 400, 700, 1100], [None, 0, 0], (8, 2), size)


@pytest.mark.parametrize(("dtype", "window"), [(DTYPES[-1], 0), (torch.float32, 5)])
def test_attention_with_a_cache_that_grows(dtype, window):
    texts = [[torch.randn(90, heads, 24).to(dtype) for heads in (4, 2, 2)] for _ in range(3)]
    back = torch.arange(90)[:, None] - torch.arange(90)
    sees = (back >= 0) & (back < (window or 90))
    expected = [masked_attention(*(x.double() for x in text), sees) for text in texts]
    cache = KvCache(3, 1)
    for step in [
        {2: (0, 9), 0: (0, 3)},
        {2: (9, 80), 1: (0, 2), 0: (3, 4)},
        {0: (4, 5), 2: (80, 81)},
    ]:
        spans = [Span(row, start, [0] * (stop - start)) for row, (start, stop) in step.items()]
        new = (torch.cat([texts[row][i][slice(*step[row])] for row in step]) for i in range(3))
        found = cache.attention(Pack.continuing(spans))(*(x.to(DEVICE) for x in new), 0.3, window)
        assert_near(found, torch.cat([expected[row][slice(*step[row])] for row in step]), dtype)


@each_dtype
@pytest.mark.parametrize("shape", [(3, 2100), (7, 5, 35)])
def test_rms_norm(dtype, shape):
    gain = torch.randn(shape[-1]).to(dtype)
    compare(
        lambda x: autograd.rms_norm(x, gain.to(DEVICE), 0.1),
        lambda x: F.rms_norm(x, shape[-1:], gain.double(), 0.1),
        [shape],
        dtype,
    )


@each_dtype
def test_swiglu(dtype):
    compare(autograd.swiglu, lambda x: F.silu(x[:, :1030]) * x[:, 1030:], [(3, 2060)], dtype)


@each_dtype
def test_rotation(dtype):
    angles = torch.randn(3, 1, 80).double()
    cos, sin = (wave.to(DEVICE, dtype)[..., :40] for wave in (angles.cos(), angles.sin()))

    def formula(x):
        turned = torch.complex(*x[:, 1:].chunk(2, -1)) * (1j * angles[..., :40]).exp()
        return torch.cat([turned.real, turned.imag], -1)

    compare(lambda x: autograd.rotate(x[:, 1:], cos, sin), formula, [(3, 19, 80)], dtype)


@pytest.mark.parametrize("dtype", ERRORS, ids=str)
def test_the_loss(dtype):
    head, targets = (0.3 * torch.randn(4200, 12)).to(dtype), torch.tensor([0, 4199, 7, 4100])
    compare(
        lambda x: autograd.linear_cross_entropy(x, head.to(DEVICE), targets.to(DEVICE)).total,
        lambda x: F.cross_entropy(x @ head.double().T, targets, reduction="sum"),
        [(4, 12)],
        dtype,
    )


def test_a_target_that_is_all_but_certain_keeps_its_gradient_in_bfloat16():
    head, target = torch.tensor([[8.0], [0.0]]).to(DEVICE, torch.bfloat16), torch.tensor([0])
    x = head.new_ones(1, 1, requires_grad=True)
    autograd.linear_cross_entropy(x, head, target.to(DEVICE)).total.backward()
    assert x.grad.item() == pytest.approx(-8 / (1 + np.exp(8)), rel=0.02)


@each_dtype
@pytest.mark.parametrize(("block", "rows"), [(32, 33), (64, 33), (4096, 64)])
def test_nf4_decoding(dtype, block, rows):
    weight = autograd.Nf4Weight.of(torch.randn(rows, 128).to(DEVICE), block)
    codes = torch.stack([weight.codes >> 4, weight.codes & 15], 1).long().view(-1, block).cpu()
    expected = torch.from_numpy(nf4.LEVELS)[codes] * weight.scales.cpu()[:, None]
    assert torch.equal(weight.decode(dtype).cpu(), expected.view(rows, 128).to(dtype))


@pytest.mark.parametrize("table", [None, np.linspace(-8, 8, 16, dtype=np.float32) ** 3 / 64])
def test_gptqs_rounding(table):
    generator, (height, width) = np.random.default_rng(0), (35, 80)
    weight = generator.standard_normal((height, width), np.float32)
    weight[::3, ::5] = 0
    scales = generator.uniform(0.2, 0.4, (height, 5)).astype(np.float32)
    offsets = -8 * scales if table is None else 0 * scales
    x = torch.from_numpy(generator.standard_normal((200, width), np.float32)).cumsum(1)
    feedback = Feedback.of((x.T @ x).to(DEVICE))

    found = feedback.codes(
        torch.from_numpy(weight).to(DEVICE), Levels(scales, offsets, 15, None, table)
    )

    shares, errors = feedback.shares.cpu().double().numpy(), np.zeros((height, width))
    levels, expected = np.arange(16) if table is None else table, np.empty_like(found)
    for j, column in enumerate(feedback.order.tolist()):
        aim = (weight[:, column] + errors @ shares[:, j]) * (weight[:, column] != 0)
        choices = scales[:, [column // 16]] * levels + offsets[:, [column // 16]]
        expected[:, column] = np.abs(choices - aim[:, None]).argmin(1)
        errors[:, j] = weight[:, column] - choices[range(height), expected[:, column]]
    assert (found == expected).all(1).sum() >= height - 1  # a near tie changes the rest of its row


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"], ids=["ours", "transformers'"])
def test_a_whole_network_gives_transformers_loss_and_gradient(tmp_path, model_type):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    built, rows = tiny.model(model_type, num_hidden_layers=1, **sizes), networks.examples()[:2]
    model = afinar.load(tiny.save(built, tmp_path))
    name = "model.layers.0.self_attn.k_proj"
    lora = new_lora({name: linear_shapes(skeleton_of(model))[name]}, 4, 1.5, 0)
    found = networks.losses(
        build_network(model, choose_compute(DEVICE, "float32"), lora), pack(rows)
    )
    found.sum().backward()

    tokens, expected = [torch.from_numpy(row.tokens).long() for row in rows], []
    for row, ids in zip(rows, tokens, strict=True):
        losses = F.cross_entropy(built(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        expected.append(losses[row.supervised[1:]])
    torch.cat(expected).sum().backward()
    torch.testing.assert_close(found.cpu(), torch.cat(expected), atol=1e-4, rtol=1e-4)
    update = lora[name]
    wanted = update.scale * built.get_submodule(name).weight.grad @ update.lora_A.cpu().T
    torch.testing.assert_close(update.lora_B.grad.cpu(), wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(DEVICE == "cuda", reason="it would switch the kernel off for later tests")
def test_a_backward_kernel_that_cannot_be_built_gives_way_in_the_forward_pass(monkeypatch, news):
    class Broken:
        def __getitem__(self, grid):
            raise RuntimeError("at 1:1\nFailed to find C compiler.")

    monkeypatch.setattr("afinar.kernels.gpu.attention._d_keys", Broken())
    for _ in range(2):
        test_attention(monkeypatch, torch.float32, [2, 5, 9], [None, 0], (2, 1), 16)
    assert news == [
        "The fused attention cannot be built, so the plain one runs. "
        "RuntimeError: Failed to find C compiler."
    ]
    news.clear()


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them")
def test_every_kernel_compiles_for_a_gpu(tmp_path):
    settings = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "tests.kernels.compiling"], env=settings, check=True)

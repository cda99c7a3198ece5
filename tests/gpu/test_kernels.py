"""The kernels for experts and adapters, against float64. tests/kernels has those for one matrix."""

import itertools

import pytest
import torch
import transformers

from optlinear import LoRAConfig, kernels
from optlinear.formats import FLOAT_DTYPES, get_format, reference
from optlinear.kernels import gaussian, grouped
from optlinear.kernels.dispatch import backend_for
from optlinear.kernels.groups import Groups
from tests import emulated_gpu
from tests.gpu.twins import assert_alike, twins
from tests.kernels.cases import DEFAULTS, UNUSUAL, assert_product, label, rounding
from tests.kernels.cases import gaussian as sample
from tests.support import NF4, VOCAB, close, save_random

pytestmark = pytest.mark.filterwarnings("error:.*self-check")
# Idle experts, one that fills several tiles, and at the end two rows that have no expert.
CHOSEN = torch.tensor([1] * 70 + [2] + [4] * 17 + [5, 9])
EXPERTS = 5


def groups_of(chosen):
    return Groups.of_sorted(chosen.cuda(), EXPERTS)


def by_row(x, stack, chosen):
    """Each row of `x` times its own expert's matrix."""
    padded = torch.cat([stack.double(), torch.zeros_like(stack[:1])])
    return torch.einsum("ti,tio->to", x.double(), padded[chosen.clamp(max=EXPERTS)])


def assert_near(result, expected, dtype):
    assert (result.cpu() - expected).norm() <= 2 * rounding(dtype, dtype) * expected.norm()


@pytest.mark.parametrize(
    ("fmt", "dtype"), list(zip(DEFAULTS + UNUSUAL[4:7], itertools.cycle(FLOAT_DTYPES))), ids=label
)
def test_packed_experts_multiply_their_own_rows(fmt, dtype, real_grouped_kernels):
    height, width = 70, 150
    packed = reference.encode(sample(EXPERTS * height, width), fmt)
    stack = reference.decode(packed, fmt, width, dtype).view(EXPERTS, height, width)
    for chosen, backward in ((CHOSEN, False), (CHOSEN, True), (CHOSEN[68:], False)):
        x = sample(len(chosen), height if backward else width, dtype)
        y = grouped.packed_matmul(x.cuda(), packed.cuda(), fmt, width, dtype, groups_of(chosen), backward)
        assert y.dtype == dtype
        assert_near(y, by_row(x, stack if backward else stack.mT, chosen), dtype)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=label)
def test_an_adapters_grouped_products(dtype, real_grouped_kernels):
    x, y, stack = sample(len(CHOSEN), 8, dtype), sample(len(CHOSEN), 140, dtype), sample(EXPERTS * 140, 8)
    stack, groups = stack.view(EXPERTS, 140, 8), groups_of(CHOSEN)
    assert_near(
        grouped.matmul(x.cuda(), stack.cuda(), groups, 2, y.cuda()),
        y + 2 * by_row(x, stack.mT, CHOSEN),
        dtype,
    )
    interleaved = stack.permute(1, 2, 0).contiguous().cuda().permute(2, 0, 1)
    assert_near(grouped.matmul(x.cuda(), interleaved, groups), by_row(x, stack.mT, CHOSEN), dtype)
    assert_near(grouped.matmul(y.cuda(), stack.cuda().mT, groups), by_row(y, stack, CHOSEN), dtype)
    expected = torch.stack([3 * y[e == CHOSEN].double().T @ x[e == CHOSEN].double() for e in range(EXPERTS)])
    assert_near(grouped.outer_sums(y.cuda(), x.cuda(), groups, 3), expected, torch.float32)


SMALL = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "vocab_size": VOCAB,
    "head_dim": 8,
}
SMALL |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "initializer_range": 0.1,
}
MIXTURES = {
    "routed": lambda: transformers.MixtralConfig(**SMALL),
    "with biases": lambda: transformers.GptOssConfig(**SMALL, num_experts_per_tok=2),
    "masked": lambda: transformers.Llama4TextConfig(**SMALL, intermediate_size_mlp=40),
    "sorted": lambda: transformers.JetMoeConfig(
        **{
            name: SMALL[name]
            for name in ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
        },
        **{"num_key_value_heads": 2, "kv_channels": 8, "num_local_experts": 4, "initializer_range": 0.1},
    ),
}


@pytest.mark.parametrize("kind", MIXTURES)
@pytest.mark.parametrize("quant", [None, NF4], ids=["dense", "nf4"])
def test_experts_and_their_lora_train_as_on_the_cpu(tmp_path, kind, quant):
    targets = ["input_linear", "output_linear"] if kind == "sorted" else ["experts"]
    assert_alike(
        *twins(save_random(MIXTURES[kind](), tmp_path), LoRAConfig(4, target_mods=targets), quant), 1
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=label)
def test_a_gaussian_draw_and_its_gradients_are_autograds(dtype):
    r, tokens, rows = 70, 140, 150
    hidden, eps, up = sample(tokens, 2 * r, dtype, 1), sample(tokens, r, seed=2), sample(rows, r, dtype, 3)
    gains, row_gains = sample(1, 2 * r, seed=4)[0] / 2, sample(1, rows, seed=5)[0]
    # Variances that are nearly one, and one that passes the limit.
    gains[r : r + 9], hidden[0, -1], gains[-1], eps[0, -1] = 1e-3, 40, 0.5, 1e-3
    grad_z, grad_up, grad_kl = sample(tokens, r, dtype, 6), sample(rows, r, dtype, 7), torch.tensor(1e-2)
    leaves = [tensor.double().requires_grad_() for tensor in (hidden, gains, row_gains)]
    mu, logvar = (leaves[0] * leaves[1]).chunk(2, dim=1)
    logvar = logvar.clamp(max=16)
    z, kl = mu + eps * (logvar / 2).exp(), (mu**2 + logvar.expm1() - logvar).mean() / 2
    scaled = up * leaves[2][:, None]
    expected = torch.autograd.grad((z * grad_z).sum() + kl * grad_kl + (scaled * grad_up).sum(), leaves)

    given = [tensor.cuda() for tensor in (hidden, gains, eps, up)]
    draw = gaussian.draw(*given, row_gains.cuda())
    grads = gaussian.gradients(*given, grad_z.cuda(), grad_kl.cuda(), grad_up.cuda(), 0.5)
    for result, right in ((draw.z, z), (draw.scaled_up, scaled), (grads.hidden, 2 * expected[0])):
        assert_near(result, right, dtype)
    for result, right in (
        (draw.kl_parts.sum(), kl),
        (draw.gains, gains),
        *zip(grads[1:], expected[1:], strict=True),
    ):
        assert_near(result, right, torch.float32)


def test_casts_that_ride_on_decoding_are_exact(monkeypatch):
    if emulated_gpu.is_active():
        monkeypatch.setattr("tests.emulated_gpu.triton_launches.uses_stand_ins", False)
    fmt, x, first, second = get_format("nf4"), sample(9, 300, torch.bfloat16), sample(8, 300), sample(3, 8)
    packed = reference.encode(sample(20, 300), fmt)
    y, *casts = kernels.matmul_and_cast(
        x.cuda(), packed.cuda(), fmt, 300, x.dtype, first.cuda(), second.cuda()
    )
    assert_product(y, x, reference.decode(packed, fmt, 300, x.dtype).T, rounding(x.dtype))
    close([cast.cpu() for cast in casts], [first.bfloat16(), second.bfloat16()], 0)


def test_panels_are_aligned_and_backward_sums_nothing(monkeypatch):
    backend, fmt, shapes = backend_for(torch.device("cuda", 0)), get_format("nf4"), []
    monkeypatch.setattr(backend, "panel_weights", 50_000)
    packed = reference.encode(sample(152, 1096), fmt)
    weights = reference.decode(packed, fmt, 1096, torch.bfloat16)
    x, g, mm = sample(9, 1096, torch.bfloat16), sample(9, 152, torch.bfloat16), torch.mm
    monkeypatch.setattr(
        torch, "mm", lambda a, b, out: shapes.append((*b.shape, out.storage_offset())) or mm(a, b, out=out)
    )
    assert_product(
        kernels.matmul(x.cuda(), packed.cuda(), fmt, 1096, x.dtype), x, weights.T, rounding(x.dtype)
    )
    assert len(shapes) > 2 and all(size % 8 == 0 for shape in shapes for size in shape)
    shapes.clear()
    assert_product(
        kernels.matmul_backward(g.cuda(), packed.cuda(), fmt, 1096, x.dtype), g, weights, rounding(x.dtype)
    )
    assert len(shapes) > 2 and all(
        depth == 152 and width % 8 == start % 8 == 0 for depth, width, start in shapes
    )

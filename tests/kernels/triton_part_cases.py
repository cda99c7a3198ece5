"""The Triton form of a block's parts against float64 formulas, for Triton's interpreter and for a GPU."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from optlinear.formats import Format, dense_format, get_format, reference
from optlinear.kernels.parts.gpu_stack import GpuStack
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import Gate, Mask, Norm, Pairing, Projection, Rotation, Term
from tests.kernels import cases

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CPU = torch.device("cpu")
NF4, INT8 = get_format("nf4"), get_format("int8")
# The low half of the seed wraps round after three tokens.
MASK = Mask(2**62 - 8, 0.3, first_token=5)
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x) ** 2,
}


def random(*shape, dtype=FP32, device=CPU, gap=0):
    """Its rows are `gap` values apart, and what lies between them is NaN."""
    whole = torch.full((*shape[:-1], shape[-1] + gap), torch.nan, dtype=dtype, device=device)
    return whole[..., gap:].copy_(torch.randn(shape))


def exact(tensor):
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_()


def assert_near(result, expected, dtype, roundings=1):
    """Row by row, since one norm over all rows could hide a wrong one."""
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    errors = (result.cpu().double() - expected).norm(dim=-1)
    allowed = roundings * max(torch.finfo(dtype).eps, 3e-6) * expected.norm(dim=-1)
    assert (errors <= allowed).all(), (errors / allowed).max()


def check_norms(parts, device=CPU):
    for spec, m, width, gap, dtype, has_weight in (
        (Norm(0.1, offset=1.0), 11, 96, 8, BF16, True),
        (Norm(1e-5, centers=True), 2, 8200 + 3, 1, FP32, True),
        (Norm(1e-6), 1, 5, 0, FP16, False),
    ):
        x = random(m, width, dtype=dtype, device=device, gap=gap).add_(1)
        grad = random(m, width, dtype=dtype, device=device, gap=2 * gap).add_(x)
        weight = random(width, device=device) if has_weight else None
        bias = random(width, dtype=dtype, device=device) if spec.centers else None
        given = exact(x)
        y = (F.layer_norm if spec.centers else F.rms_norm)(given, (width,), eps=spec.epsilon)
        y = y * (exact(weight) + spec.offset) if has_weight else y
        y = y + exact(bias) if spec.centers else y
        assert_near(parts.norm(x, weight, bias, spec), y, dtype)
        (expected,) = torch.autograd.grad(y, given, exact(grad))
        assert_near(parts.norm_backward(x, weight, grad, spec), expected, dtype)


def _rotated(x, cos, sin, spec):
    def columns(pairing):
        first = torch.arange(spec.pairs) * pairing.step
        return first, first + pairing.gap

    a, b = (x[..., index] for index in columns(spec.reads))
    cos1, cos2, sin1, sin2 = (t[:, :, None, index] for t in (cos, sin) for index in columns(spec.angles))
    turned = torch.cat((a * cos1 - b * sin1, b * cos2 + a * sin2), -1)
    return x.index_copy(-1, torch.cat(columns(spec.writes)), turned)


def check_rotations(parts, device=CPU):
    halves, neighbours = Pairing(1, 136), Pairing(2, 1)
    for spec, heads, width, table_shape, dtype, out_dtype in (
        (Rotation(136, halves, halves, halves), (9, 1), 272, (1, 2, 272), BF16, BF16),
        (Rotation(3, neighbours, Pairing(1, 3), Pairing(1, 0)), (2,), 13, (2, 2, 3), FP32, FP16),
    ):
        tensors = [random(2, count, 2, width, dtype=dtype, device=device, gap=8) for count in heads]
        tensors = [x.transpose(1, 2) for x in tensors]
        cos, sin = (random(*table_shape, device=device) for _ in range(2))
        forward, backward = (parts.rotate(tensors, cos, sin, spec, out_dtype, way) for way in (False, True))
        for x, out, grad in zip(map(exact, tensors), forward, backward, strict=True):
            y = _rotated(x, exact(cos), exact(sin), spec)
            assert_near(out, y, out_dtype)
            assert_near(grad, torch.autograd.grad(y, x, x)[0], out_dtype)


def check_gates(parts, device=CPU):
    for spec, m, width, dtype, has_ups in (
        (Gate("silu", slope=1.7, limit=1.0, shift=1.0), 10, 72, BF16, True),
        (Gate("gelu_tanh"), 2, 1031, FP32, True),
        (Gate("gelu"), 3, 37, FP32, False),
        (Gate("relu"), 3, 37, FP16, True),
        (Gate("relu_squared"), 3, 37, FP16, False),
    ):
        gates, grad = (random(m, width, dtype=dtype, device=device, gap=gap).mul_(2) for gap in (8, 0))
        ups = random(m, width, dtype=dtype, device=device, gap=16) if has_ups else None
        # At a bound, the gradient is torch's.
        gates[0, 0], gates[0, 1] = 0, 1
        inputs = [exact(gates), exact(ups)][: 1 + has_ups]
        y = ACTIVATIONS[spec.activation](spec.slope * inputs[0].clamp(max=spec.limit)) / spec.slope
        y = y * (inputs[1].clamp(-spec.limit, spec.limit) + spec.shift) if has_ups else y
        assert_near(parts.gate(gates, ups, spec), y, dtype)

        expected = torch.cat(torch.autograd.grad(y, inputs, exact(grad)), 1)
        both = gates.new_empty(expected.shape)
        outs = (both[:, :width], both[:, width:], grad) if has_ups else (both, None, None)
        parts.gate_backward(gates, ups, grad, spec, outs)
        assert_near(both, expected, dtype)
        if has_ups:
            assert_near(grad, y, dtype)
        gates[0, 0] = math.nan
        assert parts.gate(gates[:1, :1], None, spec).isnan().all()


def check_masks(parts, device=CPU):
    for mask, m, width in ((MASK, 6, 515), (Mask(1, 0.9), 1, 40)):
        assert torch.equal(parts.kept(mask, m, width, device).cpu(), Parts().kept(mask, m, width, CPU))


@dataclass
class NotedWeight:
    """It notes each use in `uses`. Unless it `is_whole`, its rows are wiped when a use ends."""

    format: Format
    dtype: torch.dtype
    rows: int
    width: int
    is_whole: bool
    packed: torch.Tensor
    uses: list

    @property
    def resident(self):
        return self.packed if self.is_whole else self.packed[:1]

    def use(self, compute):
        self.uses.append(id(self))
        lent = self.packed.clone()
        result = compute(lent)
        lent.zero_()
        return result


@dataclass
class LayerCase:
    rows: int
    ranks: tuple[int, ...] = ()
    fmt: Format = NF4
    scale: float = 0.5
    mask: Mask | None = None
    has_bias: bool = False


@dataclass
class StackCase:
    layers: tuple[LayerCase, ...]
    dtype: torch.dtype = FP16
    factor_dtype: torch.dtype = FP32
    weight_dtype: torch.dtype | None = None
    m: int = 5
    width: int = 32
    is_whole: bool = True
    is_fast: bool = True


# These reach every branch of the kernels.
KERNEL_STACKS = [
    StackCase((LayerCase(3, (2,)), LayerCase(2, (17,), has_bias=True), LayerCase(2, (1,))), BF16),
    StackCase((LayerCase(35, (70,), dense_format(FP16), mask=MASK),), m=131, width=45),
    StackCase(
        (LayerCase(3, (2,), dense_format(FP32), mask=MASK), LayerCase(4, (16,), dense_format(FP32))), FP32
    ),
]
# These reach the other ways to divide the work.
OTHER_STACKS = [
    StackCase((LayerCase(8, (4,)), LayerCase(5), LayerCase(7, (3,), INT8, 2.0)), is_whole=False, m=70),
    StackCase((LayerCase(8, (4,)), LayerCase(8, (2,), scale=3.0)), factor_dtype=FP16, weight_dtype=FP32),
    StackCase((LayerCase(150, (4,)), LayerCase(130, (4,), mask=MASK), LayerCase(8)), is_whole=False),
    StackCase((LayerCase(8, has_bias=True), LayerCase(9, fmt=dense_format(BF16))), weight_dtype=BF16, m=1),
    StackCase((LayerCase(8, (4, 2), mask=MASK),), is_fast=False),
]


def make_layers(case, device, uses):
    layers, weight_dtype = [], case.weight_dtype or case.dtype
    for layer in case.layers:
        packed = reference.encode(cases.gaussian(layer.rows, case.width, seed=len(layers)), layer.fmt)
        shape = layer.rows, case.width
        weight = NotedWeight(layer.fmt, weight_dtype, *shape, case.is_whole, packed.to(device), uses)
        terms = []
        for rank in layer.ranks:
            a = random(rank, case.width, dtype=case.factor_dtype, device=device).div_(4)
            b = random(layer.rows, rank, dtype=case.factor_dtype, device=device).div_(4)
            terms.append(Term(a, b, layer.scale, layer.mask))
        bias = random(layer.rows, dtype=case.dtype, device=device) if layer.has_bias else None
        layers.append(Projection(weight, bias, tuple(terms)))
    return layers


def _projected(x, layers):
    """The outputs side by side, and the factors that they came from."""
    outputs, every_a, every_b = [], [], []
    for weight, bias, terms in layers:
        y = x @ reference.decode(weight.packed.cpu(), weight.format, weight.width, weight.dtype).double().T
        for term in terms:
            every_a.append(exact(term.a))
            every_b.append(exact(term.b))
            kept = 1 if term.mask is None else Parts().kept(term.mask, *x.shape, CPU)
            y = y + term.scale * (x * kept) @ every_a[-1].T @ every_b[-1].T
        outputs.append(y if bias is None else y + exact(bias))
    return torch.cat(outputs, 1), every_a + every_b


def check_stack(parts, case, device=CPU, every_way=True):
    """Without `every_way`, only `forward` and one `backward` run."""
    uses, heights = [], [layer.rows for layer in case.layers]
    layers = make_layers(case, device, uses)
    x = random(case.m, case.width, dtype=case.dtype, device=device)
    grad = random(case.m, sum(heights), dtype=case.dtype, device=device, gap=8)
    given = exact(x)
    y, factors = _projected(given, layers)
    grad_x, *grad_factors = torch.autograd.grad(y, [given, *factors], exact(grad))

    def check_factors(found):
        results = parts.stack(layers, x).a_gradients(x, found.hidden) + found.b
        for result, expected in zip(results, grad_factors, strict=True):
            assert result.is_contiguous() and result.dtype == case.factor_dtype
            assert_near(result.flatten().to(case.dtype), expected.flatten(), case.dtype, 2)

    stack = parts.stack(layers, x)
    assert isinstance(stack, GpuStack) == case.is_fast
    outputs, hidden = stack.forward(x)
    assert_near(torch.cat(outputs, 1), y, case.dtype, 2)
    found = parts.stack(layers, x).backward(hidden, grad.split(heights, 1), True)
    assert_near(found.x, grad_x, case.dtype, 2)
    check_factors(found)
    order = [id(layer.weight) for layer in layers]
    assert case.is_whole or uses == order + order[::-1]
    if every_way:
        assert all(map(torch.equal, stack.outputs(x, stack.hidden(x)), outputs))
        assert_near(torch.cat(stack.infer(x), 1), y, case.dtype, 2)
        uses.clear()
        found = stack.backward(hidden, [own.clone() for own in grad.split(heights, 1)], False)
        assert found.x is None and not uses
        check_factors(found)

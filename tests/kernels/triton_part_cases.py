"""The Triton form of a block's parts against float64 formulas, for Triton's interpreter and for a GPU."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from optlinear.formats import Format, dense_format, get_format, reference
from optlinear.kernels.parts.gpu_stack import GpuStack
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import LoRATerm, Mask, Norm, Pairing, Rotation, StackLayer
from tests.kernels import cases, part_formulas

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CPU = torch.device("cpu")
NF4, INT8 = get_format("nf4"), get_format("int8")
# The low half of the seed wraps round after three tokens.
MASK = Mask(2**62 - 8, 0.3, first_token=5)


class OnDevice:
    """Takes CPU tensors, and runs a part on copies that have the same strides on `device`."""

    def __init__(self, parts, device):
        self._parts, self._device = parts, device

    def __getattr__(self, name):
        def call(*arguments):
            pairs = []

            def moved(x):
                pairs.append(
                    (x, torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=self._device))
                )
                return pairs[-1][1].copy_(x)

            result = getattr(self._parts, name)(*tree_map_only(torch.Tensor, moved, arguments))
            for x, copy in pairs:
                x.copy_(copy)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        return call


def check_elementwise(parts, device=CPU):
    """The norm, the rotation, the gate and the mask. Each has a case that ends within a later tile."""
    on_device = OnDevice(parts, device)
    part_formulas.check_norm(on_device, 11, 96, BF16, Norm(0.1, offset=1.0), 1)
    part_formulas.check_norm(on_device, 1, 8203, FP32, Norm(1e-5, centers=True), 2)
    part_formulas.check_norm(on_device, 1, 5, FP16, Norm(1e-6), 0)
    mixed = Rotation(3, Pairing(2, 1), Pairing(1, 3), Pairing(1, 3))
    part_formulas.check_rotation(on_device, 7, mixed, BF16, FP32, 2)
    _check_many_heads(on_device)
    *plain, limited = part_formulas.ACTIVATIONS
    part_formulas.check_gate(on_device, 10, 72, BF16, limited, True)
    for turn, spec in enumerate(plain[1:]):
        part_formulas.check_gate(on_device, 1, 37 if turn else 1031, (FP32, FP16)[turn // 2], spec, turn % 2)
    part_formulas.check_extreme_gates(on_device)
    assert torch.equal(parts.kept(MASK, 6, 515, device).cpu(), Parts().kept(MASK, 6, 515, CPU))


def _check_many_heads(parts):
    """A lone tensor, whose two sequences share their angles. In halves, a rotation is a complex product."""
    x, angles, halves = torch.randn(2, 1, 9, 272), torch.randn(1, 1, 136), Pairing(1, 136)
    spec = Rotation(136, halves, halves, Pairing(1, 0))
    (found,) = parts.rotate([x], angles.cos(), angles.sin(), spec, FP32, False)
    turned = torch.complex(*x.double().chunk(2, 3)) * torch.exp(1j * angles.double())
    assert_near(found, torch.cat((turned.real, turned.imag), 3), FP32)


def random(*shape, dtype, device, gap=0):
    """Its rows are `gap` values apart, and what lies between them is NaN."""
    whole = torch.full((*shape[:-1], shape[-1] + gap), torch.nan, dtype=dtype, device=device)
    return whole[..., gap:].copy_(torch.randn(shape))


def exact(tensor):
    return tensor.cpu().double().requires_grad_()


def assert_near(result, expected, dtype):
    """Row by row, since one norm over all rows could hide a wrong one."""
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    errors = (result.cpu().double() - expected).norm(dim=-1)
    allowed = 2 * max(torch.finfo(dtype).eps, 3e-6) * expected.norm(dim=-1)
    assert (errors <= allowed).all(), (errors / allowed).max()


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
    StackCase((LayerCase(2, (2,)), LayerCase(1, (15,), has_bias=True), LayerCase(1, (1,))), BF16),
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
            terms.append(LoRATerm(a, b, layer.scale, layer.mask))
        bias = random(layer.rows, dtype=case.dtype, device=device) if layer.has_bias else None
        layers.append(StackLayer(weight, bias, tuple(terms)))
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
            assert_near(result.flatten().to(case.dtype), expected.flatten(), case.dtype)

    stack = parts.stack(layers, x)
    assert isinstance(stack, GpuStack) == case.is_fast
    outputs, hidden = stack.forward(x)
    assert_near(torch.cat(outputs, 1), y, case.dtype)
    found = parts.stack(layers, x).backward(hidden, grad.split(heights, 1), True)
    assert_near(found.x, grad_x, case.dtype)
    check_factors(found)
    order = [id(layer.weight) for layer in layers]
    assert case.is_whole or uses == order + order[::-1]
    if every_way:
        assert all(map(torch.equal, stack.outputs(x, stack.hidden(x)), outputs))
        assert_near(torch.cat(stack.infer(x), 1), y, case.dtype)
        uses.clear()
        found = stack.backward(hidden, [own.clone() for own in grad.split(heights, 1)], False)
        assert found.x is None and not uses
        check_factors(found)

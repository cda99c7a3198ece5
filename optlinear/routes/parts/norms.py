"""Recognising a norm."""

import itertools
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from optlinear.interop.reach import is_library_code
from optlinear.kernels.ops import PLAIN
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import Norm
from optlinear.layers.state import Obstacle
from optlinear.routes.decisions import CallObstacle
from optlinear.routes.parts import trials
from optlinear.routes.parts.inputs import call_obstacle, standing_obstacle
from optlinear.routes.parts.nodes import NormCall
from optlinear.routes.twins import state_of_twin, twin_of

_TRAINED = Obstacle("it is trained")
_NOT_A_LEAF = Obstacle("it has buffers or other modules inside it")
_UNREADABLE = CallObstacle("its weight is split, strided, on another device or of another width")
_OTHER_DTYPE = CallObstacle("its weight has a wider dtype than its input", "Cast no part of the model")
# The sizes of a sample's rows. In the smallest, epsilon is nearly all of the divisor.
_SIZES = (1e-7, 1e-4, 1e-3, 1e-2, 1.0, 30.0)


class _Match(NamedTuple):
    """With the names of the parameters."""

    spec: Norm
    weight: str | None
    bias: str | None


_findings = trials.Findings[_Match]()


def _trial(module: nn.Module, width: int, dims: int, dtype: torch.dtype) -> _Match:
    generator = torch.Generator().manual_seed(0)
    twin = twin_of(module, {}, generator)
    rows = (trials.normal(generator, len(_SIZES), width) + 0.5) * torch.tensor(_SIZES, device="cpu")[:, None]
    x = rows.view((*[1] * dims, 2, len(_SIZES) // 2, width)[-dims:]) if dims > 2 else rows
    before = state_of_twin(twin, [x])
    with trials.PlainArithmetic(is_library_code(type(twin).forward)):
        y = twin.forward(x)
    if state_of_twin(twin, [x]) != before or y.shape != x.shape:
        raise trials.NoMatch
    match = _find_variant(twin, rows, y.reshape(rows.shape))
    for name, parameter in module._parameters.items():
        if parameter is not None:
            twin._parameters[name] = twin._parameters[name].to(parameter.dtype)
    if twin.forward(x.to(dtype)).dtype != dtype:
        raise trials.NoMatch(_OTHER_DTYPE)
    return match


def _find_variant(twin: nn.Module, rows: Tensor, y: Tensor) -> _Match:
    tensors = twin._parameters
    names = [name for name, tensor in tensors.items() if tensor is not None]
    epsilons = [number for number in trials.numbers_of(twin) if 0 <= number < 1]
    variants = itertools.product(itertools.permutations(names), epsilons, (False, True), (0.0, 1.0))
    for order, epsilon, centers, offset in variants if len(names) <= 2 else ():
        weight, bias = (*order, None, None)[:2]
        spec = Norm(epsilon, offset, centers)
        expected = Parts().norm(rows, tensors.get(weight or ""), tensors.get(bias or ""), spec)
        if trials.agrees(y, expected, expected.abs().amax(1, keepdim=True)):
            return _Match(spec, weight, bias)
    raise trials.NoMatch


def obstacle(module: nn.Module, x: Tensor | None) -> Obstacle | None:
    if module._modules or module._buffers:
        return _NOT_A_LEAF
    tensors = [tensor for tensor in module._parameters.values() if tensor is not None]
    if any(tensor.requires_grad for tensor in tensors):
        return _TRAINED
    facts = trials.facts_of([module])
    if isinstance(facts, Obstacle):
        return facts
    if x is None:
        return standing_obstacle(module, tensors[0].device if tensors else None)
    found = call_obstacle(x)
    if found is not None:
        return found
    if not all(_is_readable(tensor, x) for tensor in tensors):
        return _UNREADABLE
    case = x.shape[-1], x.dim(), x.dtype
    found = _findings.obstacle(module, [*facts, *case], partial(_trial, module, *case))
    # `report` cannot repeat this trial, which needs the input's width.
    return found and CallObstacle(*found)


def _is_readable(tensor: Tensor, x: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN and tensor.is_contiguous() and tensor.itemsize in (2, 4)
    return is_plain and tensor.shape == x.shape[-1:] and tensor.device == x.device


def call_of(module: nn.Module, x: Tensor) -> NormCall:
    """For a norm that has had no obstacle."""
    spec, weight, bias = _findings.match(module)
    tensors = module._parameters
    return NormCall(x, tensors.get(weight or ""), tensors.get(bias or ""), spec).checked()

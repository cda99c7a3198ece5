"""Reading a linear layer as the fused projections take it, or finding why they cannot."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optlinear.formats import FLOAT_DTYPES
from optlinear.interop.engines import is_under_zero3
from optlinear.interop.own_code import is_linear_patched
from optlinear.interop.stock_peft import inside_adapters, is_adapted_layer, plain_lora
from optlinear.kernels.ops import PLAIN
from optlinear.kernels.parts.specs import LoRATerm, StackLayer
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.state import Obstacle
from optlinear.routes.decisions import CallObstacle
from optlinear.routes.untouched import patched, touched
from optlinear.weight.frozen import FrozenWeight

_DENSE = Obstacle("it is not frozen by optlinear")
_ZERO3 = Obstacle("ZeRO-3 gathers its parameters when it is called", "Use ZeRO stage 2, and shard the base")
_OTHER_PEFT = Obstacle("stock PEFT's adapter on it is not plain LoRA", "Give the config to Init")
_TRAINED_BIAS = Obstacle("its bias is trained")
_UNREADABLE = CallObstacle("its bias or its adapter is split, strided or on another device")
_CAPTURED = CallObstacle("a CUDA graph would repeat its dropout's mask")


class Dropout(NamedTuple):
    """`owner` is the adapter, by which the tiles of one call find their common seed."""

    probability: float
    owner: nn.Module


class FusedLayer(NamedTuple):
    """The terms have no masks yet. Each has its place in `dropouts`."""

    projection: StackLayer
    dropouts: tuple[Dropout, ...]


class Reading(NamedTuple):
    """`skipped` are the modules whose calls the fused projections leave out."""

    layer: FusedLayer
    skipped: list[nn.Module]


def base_of(module: Any) -> FrozenWeight | None:
    """The weight of a frozen linear layer, also where that is inside one of PEFT's."""
    if not isinstance(module, OptimizedLinear):
        module = inside_adapters(module)
    return module.base if isinstance(module, OptimizedLinear) else None


def layers_of(owner: nn.Module) -> dict[str, nn.Module]:
    """Its children that are frozen linear layers."""
    children = owner._modules.items()
    return {name: child for name, child in children if child is not None and base_of(child) is not None}


def bases_of(owner: nn.Module) -> list[FrozenWeight]:
    """The weights of those."""
    return [base for base in map(base_of, owner._modules.values()) if base is not None]


def read_layer(module: Any) -> Reading | Obstacle:
    """The layer as it is now, whatever hooks it has."""
    stock = None if isinstance(module, OptimizedLinear) else plain_lora(module)
    layer = module if stock is None else stock.base
    if not isinstance(layer, OptimizedLinear):
        return _OTHER_PEFT if is_adapted_layer(module) else _DENSE
    if layer.base is None:
        return _DENSE
    if layer.has_own_forward:
        return Obstacle(f"it is a {type(layer).__name__}, which has a forward of its own")
    bias = layer._parameters["bias"]
    # Beside `adapters`, a child would be an adapter on the bias.
    if len(layer._modules) > 1 or (bias is not None and bias.requires_grad):
        return _TRAINED_BIAS
    skipped: list[nn.Module] = [layer]
    terms, dropouts = [], []
    for adapter in layer.active_adapters():
        own = adapter.plain_terms()
        if own is None:
            return Obstacle(f"its {type(adapter).__name__} adapter multiplies in a node of its own")
        for down, up, scale, drops in own:
            terms.append(LoRATerm(down, up, scale))
            dropouts.append(Dropout(adapter.dropout if drops and adapter.training else 0.0, adapter))
        skipped.append(adapter)
    if stock is not None:
        terms += [LoRATerm(*term[:3]) for term in stock.terms]
        dropouts += [Dropout(*term[3:]) for term in stock.terms]
        skipped += stock.modules
    return Reading(FusedLayer(StackLayer(layer.base, bias, tuple(terms)), tuple(dropouts)), skipped)


def _is_readable(tensor: Tensor, device: torch.device, *shape: int) -> bool:
    is_plain = type(tensor) in PLAIN and tensor.dtype in FLOAT_DTYPES and tensor.is_contiguous()
    return is_plain and tensor.shape == shape and tensor.device == device


def _can_be_read(projection: StackLayer) -> bool:
    weight, bias, terms = projection
    device = weight.resident.device
    if not weight.rows or (bias is not None and not _is_readable(bias, device, weight.rows)):
        return False
    for a, b, _, _ in terms:
        rank = a.shape[0]
        if not rank or a.dtype != b.dtype or not _is_readable(a, device, rank, weight.width):
            return False
        if not _is_readable(b, device, weight.rows, rank):
            return False
    return True


class LayerCall:
    """One call of a layer's owner. The layer is read once."""

    def __init__(self, module: nn.Module) -> None:
        self.reading = read_layer(module)
        self.is_readable = isinstance(self.reading, Reading) and _can_be_read(self.reading.layer.projection)


def obstacle(module: nn.Module, call: LayerCall | None) -> Obstacle | None:
    reading = read_layer(module) if call is None else call.reading
    if isinstance(reading, Obstacle):
        return reading
    found = touched(reading.skipped) or patched(dict.fromkeys(map(type, reading.skipped)))
    if found is not None:
        return _ZERO3 if is_under_zero3(module) else found
    if type(module) is not OptimizedLinear and is_linear_patched():
        return Obstacle("torch's linear has been patched", "Leave that patch out")
    if call is None:
        # An engine may make the tensors whole only for a call.
        return None
    projection, dropouts = reading.layer
    if not call.is_readable:
        return _UNREADABLE
    drops = any(dropout.probability for dropout in dropouts)
    is_captured = drops and projection.weight.resident.is_cuda and torch.cuda.is_current_stream_capturing()
    return _CAPTURED if is_captured else None

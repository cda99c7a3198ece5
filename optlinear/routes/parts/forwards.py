"""The `forward` of a norm, an MLP or an attention: it asks the routes, and runs what they allow.

The parts serve a module in training mode, and a quantized model in `generate`. In any other call a module
runs as it is, so an unquantized model gives transformers' own results, bit for bit.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.interop.attention import attends
from optlinear.interop.own_code import has_global_hooks
from optlinear.layers.state import Obstacle
from optlinear.routes.decisions import decide
from optlinear.routes.parts import gates, nodes, norms, owners
from optlinear.routes.parts.generation import generation_of
from optlinear.routes.parts.inputs import NO_INPUT, is_plain, is_recorded
from optlinear.routes.parts.layers import FusedLayer, LayerCall, layers_of
from optlinear.routes.table import FUSED_GATE, FUSED_LAYER, FUSED_NORM, FUSED_ROTATION, SHARED_INPUT
from optlinear.routes.untouched import class_forward, touched
from optlinear.routes.widening import widened_call, widened_forward

# It takes the module and its arguments.
Forward = Callable[..., Any]
# Chooses that for a module, its input, and all its arguments.
_Choose = Callable[[nn.Module, Tensor, tuple[Any, ...], dict[str, Any]], Forward]


def _run(
    choose: _Choose, stock: Forward, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if torch.compiler.is_compiling():
        return type(module).forward(module, *args, **kwargs)
    generation = generation_of(module)
    if generation is None and not module.training:
        return stock(module, *args, **kwargs)
    x = args[0] if args else next(iter(kwargs.values()), None)
    x = kwargs.get("hidden_states", x)
    if not is_plain(x):
        return choose(module, NO_INPUT, args, kwargs)(module, *args, **kwargs)
    if generation is None or is_recorded() or has_global_hooks():
        return choose(module, x, args, kwargs)(module, *args, **kwargs)
    kind = x.dtype, x.device, x.shape[-1], x.dim(), len(args), len(kwargs)
    forward = generation.recall(module, kind) or generation.keep(
        module, kind, choose(module, x, args, kwargs)
    )
    return forward(module, *args, **kwargs)


def norm_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _run(_choose_for_norm, class_forward, module, args, kwargs)


def owner_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _run(_choose_for_owner, _stock_forward, module, args, kwargs)


def _stock_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return (widened_forward if attends(module) else class_forward)(module, *args, **kwargs)


def _lone(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return x if len(args) == 1 and not kwargs else NO_INPUT


def _choose_for_norm(module: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Forward:
    if not decide(FUSED_NORM, module, _lone(x, args, kwargs)).is_taken:
        return class_forward
    # An engine's hooks may free the weight as soon as this module has run.
    may_repeat = touched([module]) is None
    tensors = norms.call_of(module, x)[1:]
    return lambda _, x: nodes.norm(nodes.NormCall(x, *tensors), may_repeat)


def _choose_for_owner(module: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Forward:
    if not attends(module) and decide(FUSED_GATE, module, _lone(x, args, kwargs)).is_taken:
        return _fused_mlp(gates.wiring_of(module), _fused_layers(module))
    code = owners.code_of(module)
    rotates = bool(code.rotaries) and decide(FUSED_ROTATION, module, x).is_taken
    shares = decide(SHARED_INPUT, module, x).is_taken
    forward: Forward | None = code.rotating if rotates else code.plain
    if forward is None or not (rotates or shares):
        return _stock_forward
    layers = _fused_layers(module) if shares else {}
    if layers:
        groups = owners.groups_of(module, x, args, kwargs)
        forward = partial(owners.run_with_shares, forward, owners.shares_of(layers, groups))
    return partial(widened_call, forward) if attends(module) and not code.has_table else forward


def _fused_layers(module: nn.Module) -> dict[str, FusedLayer]:
    found = {}
    for name, child in layers_of(module).items():
        call = LayerCall(child)
        if decide(FUSED_LAYER, child, call).is_taken:
            if isinstance(call.reading, Obstacle) or not call.is_readable:
                raise nodes.changed_since_forward()
            found[name] = call.reading.layer
    return found


def _fused_mlp(wiring: gates.Wiring, layers: Mapping[str, FusedLayer]) -> Forward:
    fused = [name for name in wiring.first if name in layers]
    first = owners.share_of(layers, fused) if fused else None
    last = owners.share_of(layers, [wiring.last]) if wiring.last in layers else None

    def forward(module: Any, x: Tensor) -> Tensor:
        outputs = {}
        if first is not None and first.takes(x):
            outputs = dict(zip(first.names, first.projector([x]), strict=True))
        sources = [outputs[name] if name in outputs else module._modules[name](x) for name in wiring.first]
        if len(outputs) < len(sources) and not _are_alike(sources, module, wiring):
            return _with_outputs(module, x, dict(zip(wiring.first, sources, strict=True)))
        if last is not None and sources[0].device == last.device:
            return last.projector(sources, wiring.gating)[0]
        return module._modules[wiring.last](nodes.gate(wiring.gating, sources))

    return forward


def _are_alike(sources: list[Tensor], module: nn.Module, wiring: gates.Wiring) -> bool:
    """Whether the kernels can take these outputs. A hook on a layer may have given anything."""
    if not all(map(is_plain, sources)):
        return False
    width = module._modules[wiring.last].in_features * wiring.gating.pieces // len(sources)  # type: ignore[union-attr, operator]
    return len({(y.shape, y.dtype, y.device) for y in sources}) == 1 and sources[0].shape[-1] == width


def _with_outputs(module: nn.Module, x: Tensor, outputs: Mapping[str, Any]) -> Tensor:
    """The module's own code, with these layers already run."""
    twin = object.__new__(type(module))
    twin.__dict__ = vars(module) | {name: partial(lambda y, _: y, y) for name, y in outputs.items()}
    return class_forward(twin, x)

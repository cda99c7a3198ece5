"""The `forward` of a norm, an MLP or an attention: it asks the routes, and runs what they allow.

The parts serve a module in training mode, and a quantized model in `generate`. In any other call a module
runs as it is, so an unquantized model gives transformers' own results, bit for bit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optlinear.interop.attention import attends
from optlinear.interop.own_code import has_global_hooks
from optlinear.kernels.parts.choice import parts_for
from optlinear.kernels.parts.specs import Step
from optlinear.layers.state import Obstacle
from optlinear.routes.decisions import decide
from optlinear.routes.parts import gates, nodes, norms, owners
from optlinear.routes.parts.generation import generation_of
from optlinear.routes.parts.inputs import NO_INPUT, is_recorded, kind_of
from optlinear.routes.parts.layers import FusedLayer, LayerCall, layers_of
from optlinear.routes.parts.mlps import FusedMlp
from optlinear.routes.parts.sharing import SharingForward
from optlinear.routes.parts.steps import Stepper
from optlinear.routes.table import FUSED_GATE, FUSED_LAYER, FUSED_NORM, FUSED_ROTATION, SHARED_INPUT
from optlinear.routes.untouched import class_forward, touched
from optlinear.routes.widening import widened_call, widened_forward

# It takes the module and its arguments.
Forward = Callable[..., Any]


class _Call(NamedTuple):
    """`x` is the input. With `repeats`, the `forward` that is chosen serves many steps of `generate`."""

    x: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    repeats: bool

    @property
    def lone_input(self) -> Tensor:
        return self.x if len(self.args) == 1 and not self.kwargs else NO_INPUT


def _run(
    choose: Callable[[nn.Module, _Call], Forward],
    stock: Forward,
    module: nn.Module,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if torch.compiler.is_compiling():
        return type(module).forward(module, *args, **kwargs)
    generation = generation_of(module)
    if generation is None and not module.training:
        return stock(module, *args, **kwargs)
    x = args[0] if args else kwargs.get("hidden_states")
    if not isinstance(x, Tensor):
        x = NO_INPUT
    if generation is None or is_recorded() or has_global_hooks():
        return choose(module, _Call(x, args, kwargs, False))(module, *args, **kwargs)
    kind = kind_of(x), len(args), len(kwargs)
    forward = generation.recall(module, kind)
    if forward is None:
        forward = generation.keep(module, kind, choose(module, _Call(x, args, kwargs, True)))
    return forward(module, *args, **kwargs)


def norm_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _run(_choose_for_norm, class_forward, module, *args, **kwargs)


def owner_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _run(_choose_for_owner, _stock_forward, module, *args, **kwargs)


def _stock_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return (widened_forward if attends(module) else class_forward)(module, *args, **kwargs)


def _of_one_input(call: _Call, prepare: Callable[[Tensor], Step | None], general: Step) -> Forward:
    run = Stepper(prepare, general) if call.repeats else general
    return lambda _, x: run(x)[0]


def _choose_for_norm(module: nn.Module, call: _Call) -> Forward:
    if not decide(FUSED_NORM, module, call.lone_input).is_taken:
        return class_forward
    # An engine's hooks may free the weight as soon as this module has run.
    may_repeat = touched([module]) is None
    _, weight, bias, spec = norms.call_of(module, call.x)
    return _of_one_input(
        call,
        lambda x: parts_for(x.device).norm_step(x, weight, bias, spec),
        lambda x: [nodes.norm(nodes.NormCall(x, weight, bias, spec), may_repeat)],
    )


def _choose_for_owner(module: nn.Module, call: _Call) -> Forward:
    if module._forward_pre_hooks:
        nodes.forget_norm(call.x)
    if not attends(module) and decide(FUSED_GATE, module, call.lone_input).is_taken:
        mlp = FusedMlp(module, gates.wiring_of(module), _fused_layers(module))
        return _of_one_input(call, mlp.step, mlp)
    code = owners.code_of(module)
    rotates = bool(code.rotaries) and decide(FUSED_ROTATION, module, call.x).is_taken
    shares = decide(SHARED_INPUT, module, call.x).is_taken
    forward: Forward | None = code.rotating if rotates else code.plain
    if forward is None or not (rotates or shares):
        return _stock_forward
    layers = _fused_layers(module) if shares else {}
    if layers:
        groups = owners.groups_of(module, call.x, call.args, call.kwargs)
        forward = SharingForward(forward, module, layers, groups, call.repeats)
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

"""Giving a transformers model's norms, MLPs and attention modules their fused `forward`."""

import torch
from torch import nn

from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.attention import attends
from optlinear.interop.reach import is_library_code
from optlinear.layers.state import marks_of
from optlinear.routes.parts.finding import norms_in, owners_in
from optlinear.routes.parts.forwards import norm_forward, owner_forward
from optlinear.routes.parts.replays import block_forward
from optlinear.routes.tiling import Tiled
from optlinear.routes.untouched import StandIn, has_own_forward
from optlinear.selection.structure import find_blocks
from optlinear.training.hand_over import device_of


class _Forwards:
    """A hook that gives them again before a pass. transformers may take them at `train()` and `eval()`."""

    def __init__(self) -> None:
        self._forwards: list[StandIn] | None = None

    def renew(self, model: nn.Module) -> None:
        functions = dict.fromkeys(norms_in(model), norm_forward) | dict.fromkeys(
            owners_in(model), owner_forward
        )
        forwards = []
        for module, function in functions.items():
            marks_of(module).fused_forward = function
            forwards.append(StandIn(function, module))
            # A tiled part finds the function in its marks.
            if not has_own_forward(module) and not isinstance(vars(module).get("forward"), Tiled):
                vars(module)["forward"] = forwards[-1]
        self._forwards = forwards

    def __call__(self, model: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self._forwards is None:
            self.renew(model)
        for forward in self._forwards or ():
            module = forward.module()
            if module is not None:
                module.__dict__.setdefault("forward", forward)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Forwards, ()


def install_parts(model: nn.Module) -> None:
    """Call this again after any change to the model's layers."""
    device = device_of(model)
    for block in find_blocks(model).values() if device is not None and device.type == "cpu" else ():
        if is_library_code(type(block).forward) and any(map(attends, block.children())):
            vars(block).setdefault("forward", StandIn(block_forward, block))
    # Trainers also call the models inside a model directly.
    for inner in filter(is_transformers_model, model.modules()):
        hook = next((h for h in inner._forward_pre_hooks.values() if isinstance(h, _Forwards)), None)
        if hook is None:
            hook = _Forwards()
            inner.register_forward_pre_hook(hook)
        hook.renew(inner)

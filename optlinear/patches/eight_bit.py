"""bitsandbytes' settings for one parameter, by which `Trainer` keeps an embedding's optimizer in 32 bits."""

from collections.abc import Mapping
from types import SimpleNamespace

from torch import nn

from optlinear.layers.overlays import Overlaid, copies
from optlinear.layers.parameters import registered_tensors
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function

IS_OVERLAID = Gate(
    "A module with trained rows or an adapter's copy", lambda module: isinstance(module, Overlaid), "module"
)


def register_module_override(stock: Function) -> Function:
    """bitsandbytes looks for the tensor that it reads from the module, which an adapter makes anew."""

    def register(self: object, module: nn.Module, param_name: str, config: Mapping[str, object]) -> None:
        with registered_tensors():
            original = SimpleNamespace(**{param_name: getattr(module, param_name)})
        for holder in (original, *copies(module)):
            if hasattr(holder, param_name):
                stock(self, holder, param_name, config)

    return register

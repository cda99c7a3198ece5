"""What a model's shape says about its parts."""

from typing import Any

from torch import nn

from optlinear.layers.host import AdapterHost
from optlinear.selection.names import ancestors


def is_transformers_model(module: nn.Module) -> bool:
    return any(c.__name__ == "PreTrainedModel" for c in type(module).__mro__)


def _has_parts(module: nn.Module) -> bool:
    return any(not (isinstance(module, AdapterHost) and name == "adapters") for name in module._modules)


def _is_stack(module: Any) -> bool:
    if isinstance(module, nn.Sequential):
        return len({type(child) for child in module}) == 1
    return isinstance(module, nn.ModuleList)


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The repeated blocks, such as decoder layers: the outermost members of a stack that have parts."""
    blocks: dict[str, nn.Module] = {}

    def visit(path: str, module: nn.Module) -> None:
        for name, child in module.named_children():
            child_path = f"{path}.{name}" if path else name
            if _is_stack(module) and _has_parts(child) and not isinstance(child, nn.ModuleList):
                blocks[child_path] = child
            else:
                visit(child_path, child)

    visit("", model)
    return blocks


def block_of(path: str, blocks: dict[str, nn.Module]) -> str | None:
    return next((above for above in ancestors(path) if above in blocks), None)

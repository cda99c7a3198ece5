"""What a model's shape says about its parts."""

from collections.abc import Mapping

from torch import nn

from optlinear.layers.host import AdapterHost
from optlinear.selection.names import ancestors


def has_parts(module: nn.Module) -> bool:
    ours = ("adapters", *module.added_children()) if isinstance(module, AdapterHost) else ()
    return any(name not in ours for name in module._modules)


def _is_stack(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential):
        return len({type(child) for child in module}) == 1
    return isinstance(module, nn.ModuleList)


def find_blocks(model: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """The repeated blocks, such as decoder layers: the outermost members of a stack that have parts."""
    blocks: dict[str, nn.Module] = {}
    is_stack = _is_stack(model)
    for name, child in model.named_children():
        child_path = f"{path}.{name}" if path else name
        if is_stack and has_parts(child) and not isinstance(child, nn.ModuleList):
            blocks[child_path] = child
        else:
            blocks |= find_blocks(child, child_path)
    return blocks


def block_of(path: str, blocks: dict[str, nn.Module]) -> str | None:
    return next((above for above in ancestors(path) if above in blocks), None)


def caller_of(path: str, modules: Mapping[str, nn.Module]) -> nn.Module:
    """The nearest module above `path` that is more than a list or a dict of modules."""
    above = (modules[outer] for outer in reversed(["", *ancestors(path)]))
    return next((m for m in above if not isinstance(m, nn.ModuleList | nn.ModuleDict)), modules[""])


def stacks_of(blocks: dict[str, nn.Module]) -> list[list[str]]:
    """The paths of the blocks, in one list for each stack."""
    stacks: dict[str, list[str]] = {}
    for path in blocks:
        stacks.setdefault(path.rpartition(".")[0], []).append(path)
    return list(stacks.values())

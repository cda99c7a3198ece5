"""A tree of empty modules that holds a model's parameters where a `PeftModel` would have them.

PEFT's optimizers decide how to treat a parameter by its name and by the classes of the modules around it.
Given this tree, their own code treats ours as it treats PEFT's.
"""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from optlinear.adapters.mirror import Mirror
from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint.peft_keys import TOKEN_ROWS, key, slots
from optlinear.interop.engines import unwrap
from optlinear.interop.stock_peft import is_adapted_layer
from optlinear.layers.host import named_adapters, plain_modules
from optlinear.layers.overlays import Copy
from optlinear.layers.parameters import OwnBias, parameter_host
from optlinear.layers.sites import Site
from optlinear.selection.candidates import adapted_sites

# A parameter, its name in a `PeftModel`, and the module whose class its owner would have there.
Entry = tuple[Tensor, str, nn.Module | None]


def without_lora(name: str) -> str:
    """PEFT's optimizers take "lora" anywhere in a name for their own word."""
    return name.replace("lora", "lo-ra")


def stand_in(model: nn.Module) -> nn.Module:
    """The tree for a model with our adapters. It shares the parameters, and cannot be run."""
    model, root = unwrap(model), nn.Module()
    targets = adapted_sites(model)
    entries: dict[Tensor, Entry] = {}
    for entry in (*_base_entries(model, targets), *_method_entries(targets), *_overlay_entries(model)):
        entries.setdefault(entry[0], entry)
    for parameter in model.parameters():
        _, name, owner = entries[parameter]
        path, _, field = name.rpartition(".")
        node = _node(root, path)
        node._parameters[field] = parameter
        _take_class(node, owner)
    _mark_layers(root, model, targets)
    # LoRA-FA looks at these two, but takes the scales from the layers.
    vars(root).update(active_adapters=[], peft_config={})
    return root


def _node(root: nn.Module, path: str) -> nn.Module:
    """The module at that path, which is made if it is missing."""
    node = root
    for name in path.split("."):
        child = node._modules.get(name)
        if child is None:
            child = node._modules[name] = nn.Module()
        node = child
    return node


def _take_class(node: nn.Module, owner: nn.Module | None) -> None:
    """LoRA+ leaves a norm without weight decay, and keeps an embedding's state in 32 bits."""
    from transformers.pytorch_utils import ALL_LAYERNORM_LAYERS

    for kind in (nn.Embedding, *ALL_LAYERNORM_LAYERS):
        if isinstance(owner, kind) and "weight" in node._parameters:
            node.__class__ = kind


def _mark_layers(root: nn.Module, model: nn.Module, targets: list[Site]) -> None:
    """Give each adapted layer its adapters' scales, and to an embedding PEFT's class for one."""
    from peft.tuners.lora import Embedding

    for site, slot in zip(targets, slots(targets), strict=True):
        node = _node(root, slot.prefix)
        scales = {without_lora(name): getattr(own, "scale", None) for name, own in site.adapters.items()}
        vars(node)["scaling"] = scales
        if slot.is_embedding:
            node.__class__ = Embedding
    # Stock PEFT may have put layers of its own over ours.
    for path, module in plain_modules(model).items():
        if is_adapted_layer(module):
            node = _node(root, key(path))
            vars(node)["scaling"] = getattr(module, "scaling", {})
            if isinstance(module, Embedding):
                node.__class__ = Embedding


def _base_entries(model: nn.Module, targets: list[Site]) -> Iterator[Entry]:
    """The base's dense parameters, and the adapters' own biases."""
    wrappers = Counter(site.path for site in targets)
    for path, module in plain_modules(model).items():
        for field, parameter in module._parameters.items():
            if parameter is None:
                continue
            name = key(path, *["base_layer"] * wrappers[path], field)
            host = parameter_host(module, field)
            adapters = () if host is None else host.adapters.items()
            biases = {adapter: own.bias for adapter, own in adapters if isinstance(own, OwnBias)}
            # PEFT trains the bias itself, so the default adapter's version takes its name.
            yield parameter, f"{name}_original" if biases else name, module
            for adapter, bias in biases.items():
                yield bias, name if adapter == "default" else f"{name}_of_{without_lora(adapter)}", module


def _method_entries(targets: list[Site]) -> Iterator[Entry]:
    for site, slot in zip(targets, slots(targets), strict=True):
        for adapter, own in site.adapters.items():
            # A tied head only borrows the embedding's parameters.
            for field, parameter in () if isinstance(own, Mirror) else own.named_parameters():
                yield parameter, f"{slot.prefix}.{_in_layer(field, adapter, slot.is_embedding)}", None


def _in_layer(field: str, adapter: str, is_embedding: bool) -> str:
    """The name that PEFT's layer has for one of a method's parameters."""
    adapter = without_lora(adapter)
    if is_embedding and field in ("lora_A", "lora_B"):
        return f"{field.replace('lora', 'lora_embedding')}.{adapter}"
    return f"{field}.{adapter}.weight" if field.startswith("lora_") else f"{field}.{adapter}"


def _overlay_entries(model: nn.Module) -> Iterator[Entry]:
    """The copies of `modules_to_save`, and the token rows."""
    for path, host, adapter, copy in named_adapters(model, Copy):
        group = path if copy.group is None else copy.group
        inside = path.removeprefix(group).lstrip(".")
        for field, parameter in copy.named_parameters():
            yield parameter, key(group, "modules_to_save", without_lora(adapter), inside, field), host
    for path, _, adapter, rows in named_adapters(model, TokenRows):
        yield rows.token_rows, key(path, TOKEN_ROWS, without_lora(adapter)), None

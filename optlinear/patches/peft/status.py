"""Our adapters, described as PEFT's `get_layer_status` describes its own."""

from collections import defaultdict
from typing import TYPE_CHECKING, Literal

from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.adapters.mirror import Mirror
from optlinear.layers.host import AdapterHost, plain_modules, selected_names
from optlinear.layers.overlays import Copy, Overlaid
from optlinear.layers.sites import Site
from optlinear.selection.candidates import adapted_sites

if TYPE_CHECKING:
    from peft.peft_model import TunerLayerStatus


def _kind(site: Site) -> str:
    """What PEFT's layer in that place calls itself."""
    first = next(iter(site.adapters.values()))
    method: Adapter = first.source if isinstance(first, Mirror) else first
    layer = "ParamWrapper" if site.is_parameter else "Embedding" if site.kind == "embedding" else "Linear"
    return f"{method.peft_type.lower()}.{layer}"


def _trains(part: nn.Module) -> bool | Literal["irregular"]:
    answers = {parameter.requires_grad for parameter in part.parameters()}
    return any(answers) if len(answers) < 2 else "irregular"


def layer_status(model: nn.Module, prefix: str = "") -> list["TunerLayerStatus"]:
    """An entry for each adapted matrix, each module with a copy, and each table with trained rows."""
    from peft.peft_model import TunerLayerStatus

    found: dict[str, list[tuple[str, AdapterHost | None]]] = defaultdict(list)
    for site in adapted_sites(model):
        found[site.path].append((_kind(site), site.adapter_host))
    active, entries = selected_names(model), []
    for path, module in plain_modules(model).items():
        if isinstance(module, Overlaid) and module.adapters:
            has_copy = any(isinstance(part, Copy) for part in module.adapters.values())
            found[path].append(("ModulesToSaveWrapper" if has_copy else "TrainableTokensLayer", module))
        for kind, host in found[path]:
            assert host is not None
            parts = host.adapters.items()
            entries.append(
                TunerLayerStatus(
                    name=prefix + path,
                    module_type=kind,
                    enabled=not host.disabled,
                    active_adapters=list(active),
                    merged_adapters=list(host.merged),
                    requires_grad={name: _trains(part) for name, part in parts},
                    available_adapters=sorted(host.adapters),
                    devices={
                        name: sorted({p.device.type for p in part.parameters()}) for name, part in parts
                    },
                    quantization_backend=None,
                )
            )
    return entries

"""The entry by which a state dict says which base and settings it belongs to.

It is a tensor of bytes, so that every saver keeps it.
"""

import json
import math
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.adapters.method import Adapter
from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.calibrated_base import check_calibrated_base, live_digest
from optlinear.checkpoint.files import (
    MAX_HEADER_BYTES,
    check_version,
)
from optlinear.checkpoint.same_base import (
    check_same_base,
    fingerprint_of_tensors,
    format_difference,
    live_fingerprint,
)
from optlinear.errors import CheckpointError
from optlinear.interop.engines import is_dtensor
from optlinear.layers.arrangement import arrangement_of
from optlinear.layers.host import adapter_names, named_adapters, selected_names
from optlinear.layers.sites import frozen_weights, packed_sites, quantized_formats
from optlinear.layers.state import loaded_states, state_of
from optlinear.layers.unfrozen import dense_parameters, mark_trained, unfrozen_parameters
from optlinear.loading.postinit import activate
from optlinear.weight.digests import digest

# torch.distributed.checkpoint wants every key to name an attribute, and the model has one of this name.
RECORD_KEY = "_optlinear"
_ANOTHER = "To load it all the same, give Init allow_other_base=True."


def install_state_hooks(model: nn.Module) -> None:
    """For each module that `Init` loaded as a whole. Idempotent."""
    for module in map(model.get_submodule, loaded_states(model)):
        if _add_record not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_add_record)
            module.register_load_state_dict_pre_hook(_check_record)


def _adapter_settings(model: nn.Module) -> dict[str, dict[str, Any]]:
    """For each adapter, what decides its outputs beside the values of its parameters."""
    found: dict[str, dict[str, set[Any]]] = {}
    for _, _, name, part in named_adapters(model, nn.Module):
        own = {
            "rank": getattr(part, "r", None),
            "scale, alpha over the rank,": getattr(part, "scale", None),
            "projection_prng_key": getattr(getattr(part, "config", None), "projection_prng_key", None),
            "rank of its PiSSA or OLoRA start": _offset_rank(part) if isinstance(part, Adapter) else None,
            "set of token rows": digest(part.ids) if isinstance(part, TokenRows) else None,
        }
        for setting, value in own.items():
            if value is not None:
                found.setdefault(name, {}).setdefault(setting, set()).add(value)
    return {name: {setting: sorted(values) for setting, values in own.items()} for name, own in found.items()}


def _offset_rank(adapter: Adapter) -> int:
    offset = adapter.offset_factors()
    return 0 if offset is None else len(offset[0])


def _block_origins(model: nn.Module) -> dict[str, list[int | None]]:
    return {path: [block.origin for block in blocks] for path, blocks in arrangement_of(model).items()}


def _add_record(model: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: object) -> None:
    # Loaders for FSDP2 take each entry for a parameter or a buffer, and shard it.
    if not frozen_weights(model) or any(map(is_dtensor, model.parameters())):
        return
    record = {
        "format_version": names.FORMAT_VERSION,
        "formats": {names.without_wrappers(key): spec for key, spec in quantized_formats(model).items()},
        names.CALIBRATED_BASE: live_digest(model),
        names.BLOCKS: _block_origins(model),
        "trained": sorted(unfrozen_parameters(model)),
        "settings": _adapter_settings(model),
        "active": list(state_of(model).references.policy or selected_names(model)),
        **live_fingerprint(model).entries(),
    }
    data = zlib.compress(json.dumps(record, sort_keys=True).encode())
    state_dict[prefix + RECORD_KEY] = torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def _read_record(value: Tensor) -> dict[str, Any]:
    try:
        data = value.cpu().numpy().tobytes()
        record = json.loads(zlib.decompressobj().decompress(data, MAX_HEADER_BYTES))
    except (TypeError, ValueError, zlib.error):
        raise CheckpointError(
            f"The state dict's entry {RECORD_KEY} is damaged. It says which base the state dict belongs to, "
            "and must not be cast or averaged. Without that entry the state dict loads unchecked."
        ) from None
    check_version(record, names.FORMAT_VERSION, "The state dict")
    return record


def _check_record(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """It runs before any of the model's tensors is written."""
    if prefix + RECORD_KEY in state_dict:
        _follow(model, _read_record(state_dict.pop(prefix + RECORD_KEY)))
    keys = [site.key for site in packed_sites(model)]
    if any(prefix + key in state_dict for key in keys):
        # The state dict replaces the base.
        given = {key: state_dict.get(prefix + key) for key in (*keys, *dense_parameters(model))}
        tensors = {key: tensor for key, tensor in given.items() if isinstance(tensor, Tensor)}
        state_of(model).base.digests.update(fingerprint_of_tensors(model, _fitting(model, tensors)))


def _fitting(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out the weights that `load_state_dict` is going to refuse."""
    shapes = {site.key: site.stored_shape for site in packed_sites(model)}
    fits = (
        key
        for key, t in tensors.items()
        if key not in shapes or (t.shape == shapes[key] and t.isfinite().all())
    )
    return {key: tensors[key] for key in fits}


def _follow(model: nn.Module, record: dict[str, Any]) -> None:
    if not state_of(model).base.allows_other:
        check_same_base(live_fingerprint(model), record, None, getattr(model, "name_or_path", None), _ANOTHER)
        check_calibrated_base(live_digest(model), {names.CALIBRATED_BASE: record[names.CALIBRATED_BASE]})
        difference = format_difference(model, record["formats"])
        if difference is not None:
            raise CheckpointError(f"The state dict {difference}. Give Init the same quant_config. {_ANOTHER}")
        if record[names.BLOCKS] != (blocks := _block_origins(model)):
            raise CheckpointError(
                f"The state dict was trained with the blocks {record[names.BLOCKS] or 'of the checkpoint'}, "
                f"and this model has {blocks or 'those of the checkpoint'}. Arrange them as in training."
            )
    for name, live in _adapter_settings(model).items():
        for setting, then in record["settings"].get(name, {}).items():
            now = live.get(setting, then)
            if len(now) != len(then) or not all(map(math.isclose, now, then)):
                raise CheckpointError(
                    f"In the state dict, adapter {name!r} has another {setting} than here: {then} and {now}. "
                    "Give Init the adapter's config and tokens of training."
                )
    parameters = dense_parameters(model)
    for key in parameters.keys() & record["trained"]:
        mark_trained(parameters[key])
    active = record["active"]
    if active and active != selected_names(model) and {*active} <= {*adapter_names(model)}:
        activate(model, active)

"""The entry by which a state dict says which base and settings it belongs to.

It is a tensor of bytes, so that every saver keeps it.
"""

import json
import math
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.calibrated_base import check_calibrated_base, live_digest
from optlinear.checkpoint.files import (
    MAX_HEADER_BYTES,
    PathLike,
    WeightFiles,
    check_version,
    read_json,
    write_json,
)
from optlinear.checkpoint.same_base import (
    check_same_base,
    fingerprint_of_tensors,
    format_difference,
    keep_fingerprint,
    live_fingerprint,
)
from optlinear.errors import CheckpointError
from optlinear.interop.engines import is_dtensor
from optlinear.layers.arrangement import arrangement_of
from optlinear.layers.host import adapter_names, named_adapters, selected_names
from optlinear.layers.sites import frozen_weights, packed_sites, quantized_formats
from optlinear.layers.state import ModelState, state_of
from optlinear.layers.unfrozen import dense_parameters, mark_trained, unfrozen_parameters
from optlinear.loading.postinit import activate
from optlinear.log import is_first_rank
from optlinear.patches.patching import Function, Patch, given_arguments
from optlinear.weight.digests import digest

# torch.distributed.checkpoint wants every key to name an attribute, and the model has one of this name.
_KEY = "_optlinear"
# The config names this file, which never exists, so that transformers stops and shows the reason.
_STOP_FILE = (
    "this-state-dict-has-no-base--give-it-to-load_state_dict-of-a-model-from-optlinear.Init.safetensors"
)
# A state dict from FSDP2 has only the adapters to show that it is ours.
_OUR_KEY = re.compile(rf"^{_KEY}$|\.adapters\.[\w-]+\.(lora_A|pvera_lambda_b)$")
_ANOTHER = "To load it all the same, give Init allow_other_base=True."


def install_state_hooks(model: nn.Module) -> None:
    """For each module that `Init` loaded as a whole. Idempotent."""
    for module in model.modules():
        if state_of(module) is not None and _add_record not in module._state_dict_hooks.values():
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
            "set of token rows": digest(part.ids) if isinstance(part, TokenRows) else None,
        }
        for setting, value in own.items():
            if value is not None:
                found.setdefault(name, {}).setdefault(setting, set()).add(value)
    return {name: {setting: sorted(values) for setting, values in own.items()} for name, own in found.items()}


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
        "active": list((state_of(model) or ModelState()).policy or selected_names(model)),
        **live_fingerprint(model).entries(),
    }
    data = zlib.compress(json.dumps(record, sort_keys=True).encode())
    state_dict[prefix + _KEY] = torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def _read_record(value: Tensor) -> dict[str, Any]:
    try:
        data = value.cpu().numpy().tobytes()
        record = json.loads(zlib.decompressobj().decompress(data, MAX_HEADER_BYTES))
    except (TypeError, ValueError, zlib.error):
        raise CheckpointError(
            f"The state dict's entry {_KEY} is damaged. It says which base the state dict belongs to, and "
            "must not be cast or averaged. Without that entry the state dict loads unchecked."
        ) from None
    check_version(record, names.FORMAT_VERSION, "The state dict")
    return record


def _check_record(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """It runs before any of the model's tensors is written."""
    if prefix + _KEY in state_dict:
        _follow(model, _read_record(state_dict.pop(prefix + _KEY)))
    state, keys = state_of(model), [site.key for site in packed_sites(model)]
    if state is not None and any(prefix + key in state_dict for key in keys):
        # The state dict replaces the base.
        given = {key: state_dict.get(prefix + key) for key in (*keys, *dense_parameters(model))}
        tensors = {key: tensor for key, tensor in given.items() if isinstance(tensor, Tensor)}
        keep_fingerprint(state, fingerprint_of_tensors(model, _fitting(model, tensors)))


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
    if not (state_of(model) or ModelState()).allows_other_base:
        check_same_base(live_fingerprint(model), record, None, getattr(model, "name_or_path", None), _ANOTHER)
        check_calibrated_base(live_digest(model), {names.CALIBRATED_BASE: record[names.CALIBRATED_BASE]})
        if (difference := format_difference(model, record["formats"])) is not None:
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


def _stop_plain_loads(folder: PathLike) -> None:
    """Beside a config, transformers would open our state dict, and make up the packed layers."""
    config = Path(folder, "config.json")
    files = [
        file for stem in ("model*.safetensors", "pytorch_model*.bin") for file in Path(folder).glob(stem)
    ]
    for file in files if config.is_file() else ():
        with suppress(CheckpointError), WeightFiles([file]) as opened:
            if any(map(_OUR_KEY.search, opened.sources)):
                write_json(config, read_json(config) | {"transformers_weights": _STOP_FILE})
                return


def _then_stop_plain_loads(stock: Function) -> Function:
    def save(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if is_first_rank():
            _stop_plain_loads(given_arguments(stock, *args, **kwargs)["save_directory"])
        return result

    return save


def config_patches(module: Any) -> list[Patch]:
    return [Patch(module.PreTrainedConfig, "save_pretrained", "save_directory", _then_stop_plain_loads)]


def accelerate_patches(accelerate: Any) -> list[Patch]:
    return [Patch(accelerate.Accelerator, "save_model", "save_directory", _then_stop_plain_loads)]


def _with_room_for_record(stock: Function) -> Function:
    """torch.distributed.checkpoint loads into the model's own state dict, so the two must agree."""

    def create_local_plan(self: Any) -> Any:
        stored = self.metadata.state_dict_metadata
        for key in [key for key in self.state_dict if str(key).rpartition(".")[2] == _KEY]:
            if key in stored and math.prod(stored[key].size) <= MAX_HEADER_BYTES:
                self.state_dict[key].resize_(stored[key].size)
            elif key not in stored:
                del self.state_dict[key]
        return stock(self)

    return create_local_plan


def planner_patches(module: Any) -> list[Patch]:
    return [Patch(module.DefaultLoadPlanner, "create_local_plan", "self", _with_room_for_record)]

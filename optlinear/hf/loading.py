"""Filling a model that transformers built on meta: this rank's rows packed, the rest dense, all checked."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import logger as transformers_logger
from transformers.utils.loading_report import LoadStateDictInfo, log_state_dict_report
from transformers.utils.logging import tqdm

from optlinear.checkpoint.packed_base import combine_parts
from optlinear.checkpoint.prequantized import check_method, combine
from optlinear.checkpoint.sources import Source, Staging
from optlinear.config import LoRAConfig, Settings
from optlinear.errors import CheckpointError, ConfigError, NonFiniteError, UnsupportedError
from optlinear.formats import Format, dense_format
from optlinear.hf.routing import Routes, needed_shape, read_dense, route, site_rows
from optlinear.layers.sites import Site, find_sites
from optlinear.log import is_first_rank
from optlinear.selection.decision import decide
from optlinear.selection.packing import Packing
from optlinear.weight import ranks
from optlinear.weight.frozen import CHUNK_ELEMENTS

_TASKS = ("Classification", "QuestionAnswering", "MultipleChoice")


def take_quantization(config: Any) -> dict[str, Any] | None:
    """Remove a checkpoint's `quantization_config` from `config`, and return it if it can be loaded."""
    found = None
    for holder in (config.get_text_config(decoder=True), config):
        value = vars(holder).pop("quantization_config", None)
        found = found if value is None else value if isinstance(value, dict) else value.to_dict()
    if found is not None:
        check_method(found)
    return found


def route_checkpoint(
    model: Any, sources: dict[str, Source], transforms: Sequence[Any], quantization: Any, metadata: Any
) -> Routes:
    dtype = model.config.dtype or model.dtype
    if quantization is not None and check_method(quantization) == "optlinear":
        combine_parts(sources, quantization, metadata, dtype)
        return route(model, sources, [])
    combine(sources, quantization, dtype)
    routes = route(model, sources, transforms)
    model._weight_conversions = [transform for transform in transforms if transform.was_used()]
    return routes


def task_heads(model: Any) -> tuple[str, ...]:
    """The modules that a task class puts on top of its base model."""
    if model.base_model is model or not type(model).__name__.endswith(_TASKS):
        return ()
    return tuple(n for n, m in model.named_children() if m is not model.base_model and list(m.parameters()))


@contextmanager
def seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside the block, and leave the caller's generators as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def set_tensor(model: nn.Module, key: str, value: Tensor) -> None:
    path, _, name = key.rpartition(".")
    module = model.get_submodule(path)
    if name in module._parameters:
        value = value if isinstance(value, nn.Parameter) else nn.Parameter(value, value.is_floating_point())
    value._is_hf_initialized = True  # type: ignore[attr-defined]
    setattr(module, name, value)


def check_finite(key: str, tensor: Tensor) -> None:
    for part in (
        tensor.view(-1).split(CHUNK_ELEMENTS) if tensor.is_floating_point() and tensor.numel() else ()
    ):
        if not all(math.isfinite(bound) for bound in part.aminmax()):
            raise NonFiniteError(f"{key} holds NaN or infinite values as {tensor.dtype}.")


def find_missing(model: Any, found: set[str]) -> tuple[set[str], set[str]]:
    """The keys that are absent and tied to none that is present: all, and those the model does not excuse."""
    families: dict[str, set[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        families[target] = families.setdefault(source, {source})
        families[source].add(target)
    absent = {key for key in model.state_dict() if not families.get(key, {key}) & found}
    info = _info(absent, set())
    model._adjust_missing_and_unexpected_keys(info)
    return absent, info.missing_keys


def missing_error(keys: set[str]) -> CheckpointError:
    listed = ", ".join(sorted(keys)[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
    return CheckpointError(f"The checkpoint lacks {listed}. It is incomplete, or is for another model.")


def _info(missing: set[str], unexpected: set[str]) -> Any:
    return LoadStateDictInfo(set(missing), set(unexpected), set(), [], {}, set())


class Loader:
    def __init__(self, model: Any, packing: Packing, load_config: Any, quantization: Any) -> None:
        self.model, self.packing, self.config, self.quantization = model, packing, load_config, quantization
        self.expected: Mapping[str, Tensor] = model.state_dict(keep_vars=True)
        self.sites = {site.key: site for site in find_sites(model)}
        self.staging = Staging()

    def load(self, sources: dict[str, Source]) -> Any:
        """Everything that can be wrong without reading a weight is found before the first is read."""
        model, config = self.model, self.config
        routes = route_checkpoint(
            model, sources, config.weight_mapping or [], self.quantization, config.sharded_metadata
        )
        found = routes.sources()
        info = _info(set(), routes.unexpected)
        heads = self._check(routes, found, info)
        self._decide(found, heads)
        frozen = {site.key for site in self.packing.decision.frozen}
        formats = {key: self._stored_format(self.sites[key], found[key]) for key in frozen}
        for key, source in tqdm(found.items(), desc="Loading weights", disable=not is_first_rank()):
            if key in frozen:
                self._pack(self.sites[key], source, formats[key])
            else:
                self._load_dense(key, source)
        info.missing_keys = self.expected.keys() - found.keys() - {key for key, _, _ in info.mismatched_keys}
        self._finish(info)
        return info

    def _check(self, routes: Routes, found: dict[str, Source], info: Any) -> tuple[str, ...]:
        """Only a task head may be absent or of another size. Returns the modules to train whole."""
        heads = task_heads(self.model)
        saved_as = self.model.config.architectures or ()
        is_new_task = type(self.model).__name__ not in saved_as

        def head_of(key: str) -> str | None:
            before, pooler, _ = f".{key}".partition(".pooler.")
            return (
                f"{before}.pooler"[1:]
                if pooler
                else next((h for h in heads if key.startswith(f"{h}.")), None)
            )

        for key, source in list(found.items()):
            needed = needed_shape(self.sites.get(key), source, self.expected[key])
            if tuple(source.shape) != needed:
                if not (self.config.ignore_mismatched_sizes and head_of(key)):
                    raise routes.misfit(key, source.shape, needed)
                info.mismatched_keys.add((key, found.pop(key).shape, needed))
        _, missing = find_missing(self.model, {*found, *(key for key, _, _ in info.mismatched_keys)})
        if fatal := {key for key in missing if not (is_new_task and head_of(key))}:
            raise missing_error(fatal)
        return tuple(dict.fromkeys([*heads, *(str(head_of(key)) for key in sorted(missing))]))

    def _decide(self, found: dict[str, Source], heads: tuple[str, ...]) -> None:
        settings = self.packing.settings
        if settings.compute_dtype not in (None, self.config.dtype):
            raise ConfigError(
                f"bnb_4bit_compute_dtype is {settings.compute_dtype}, but layers compute in the model's "
                f"dtype, {self.config.dtype}. Pass dtype={settings.compute_dtype} to from_pretrained."
            )
        keep = {site.name: "not in the checkpoint" for key, site in self.sites.items() if key not in found}
        if self.quantization is not None and check_method(self.quantization) == "optlinear":
            unpacked = (site for key, site in self.sites.items() if key in found and not found[key].packed())
            keep |= {site.name: "dense in the saved base" for site in unpacked}
        if settings.freezes or self.quantization is not None:
            self.packing.decision = decide(self.model, settings, heads, keep)

    def _stored_format(self, site: Site, source: Source) -> Format | None:
        """The format to keep a weight in, if the checkpoint has settled that."""
        rows = site_rows(site, source)
        fmt, settings = (rows.packed() or (None, None))[0], self.packing.settings
        if fmt is None and rows.is_quantized():
            raise UnsupportedError(
                f"{site.key} is quantized along another axis than this model multiplies by, so it would be "
                "quantized twice. Load the unquantized checkpoint."
            )
        if fmt is None:
            # Whoever quantized this checkpoint chose to spare the layer, but could not pack fused experts.
            return dense_format(site.dtype) if self.quantization is not None and not site.is_experts else None
        if fmt.is_dense:
            return None
        _check_same_format(site, fmt, settings)
        return fmt

    def _pack(self, site: Site, source: Source, fmt: Format | None) -> None:
        rows = site_rows(site, source)
        if fmt is not None and (packed := rows.packed()) is not None:
            self.packing.allocate(site, fmt).fill_packed(packed[1].row_reader(self.staging))
        else:
            self.packing.encode(site, rows.row_reader(self.staging), fmt)
        self.expected[site.key]._is_hf_initialized = True  # type: ignore[attr-defined]

    def _load_dense(self, key: str, source: Source) -> None:
        ranks.current_task().poll()
        like = self.expected[key]
        dtype = planned_dtype(self.config.dtype_plan, key, like)
        tensor = read_dense(self.sites.get(key), source, dtype, self.packing.device)
        # Buffers may hold infinities by design, as masks and clipping bounds do.
        if isinstance(like, nn.Parameter):
            check_finite(key, tensor)
        set_tensor(self.model, key, tensor)

    def _finish(self, info: Any) -> None:
        """transformers' own last steps, less its ZeRO-3 and FSDP variants. Packed layers stay on meta."""
        model, device = self.model, self.packing.device
        model.mark_tied_weights_as_initialized(info)
        model._move_missing_keys_from_meta_to_device(info.missing_and_mismatched(), {"": device}, None, self)
        with seeded_rng(self.packing.seed, device):
            model.initialize_weights()
        model.tie_weights(missing_keys=info.missing_keys, recompute_mapping=False)
        model._adjust_missing_and_unexpected_keys(info)
        if is_first_rank():
            log_state_dict_report(
                model=model,
                pretrained_model_name_or_path=self.config.pretrained_model_name_or_path,
                ignore_mismatched_sizes=True,
                loading_info=info,
                logger=transformers_logger,
            )


def planned_dtype(plan: Mapping[str, torch.dtype], key: str, like: Tensor) -> torch.dtype:
    """The dtype that transformers loads a tensor in, which is fp32 for `_keep_in_fp32_modules`."""
    planned = (dtype for pattern, dtype in plan.items() if re.search(pattern.replace("*", ".*"), key))
    return next(planned, like.dtype) if like.is_floating_point() else like.dtype


def _check_same_format(site: Site, stored: Format, settings: Settings) -> None:
    wanted = settings.quant
    if isinstance(settings.adapter, LoRAConfig) and settings.adapter.init == "loftq":
        raise ConfigError(f"init='loftq' needs the original weights, and {site.key} is quantized already.")
    if wanted is not None and (
        wanted.format != stored.name.removeprefix("bnb_")
        or wanted.group_size not in (None, stored.group_size)
    ):
        raise ConfigError(
            f"{site.key} is stored as {stored.name} in groups of {stored.group_size}, but quant_config asks "
            f"for {wanted.format} with group_size={wanted.group_size}. That would quantize it twice: leave "
            "quant_config out, or load the unquantized checkpoint."
        )

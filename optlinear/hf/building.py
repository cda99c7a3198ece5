"""Models from a config alone: bare on meta, or initialised and packed one block at a time."""

import copy
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, initialization
from transformers.modeling_utils import set_quantized_state
from transformers.pytorch_utils import Conv1D

from optlinear.errors import ConfigError, UnsupportedError
from optlinear.hf.loading import seeded_rng, set_tensor, task_heads
from optlinear.hf.scope import suspended
from optlinear.selection.decision import decide
from optlinear.selection.names import ancestors
from optlinear.selection.packing import Packing
from optlinear.selection.structure import find_blocks

_SMALL = 1 << 14


def on_meta() -> ExitStack:
    """A context in which transformers builds without storage, and without DeepSpeed's `zero.Init`."""
    stack = ExitStack()
    for context in (
        torch.device("meta"),
        initialization.meta_device_safe_creation_ops(),
        set_quantized_state(),
    ):
        stack.enter_context(context)
    return stack


def skeleton(
    config: Any, dtype: Any = None, class_name: str | None = None, trust_remote_code: bool = False
) -> Any:
    """The plain model on meta. Its class is `class_name`, else the config's own, else its causal LM."""
    config = copy.deepcopy(config)
    options = {"dtype": dtype or config.dtype or torch.float32}
    name = class_name or next(iter(config.architectures or ()), None)
    cls: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    with suspended(), on_meta():
        if PreTrainedModel in getattr(cls, "__mro__", ()) and not trust_remote_code:
            wants_text = cls.config_class is config.sub_configs.get("text_config")
            return cls._from_config(config.get_text_config() if wants_text else config, **options)
        try:
            return transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trust_remote_code, **options
            )
        except ValueError as error:
            raise ConfigError(
                f"No model class is known for this config: {str(error).splitlines()[0]}"
            ) from None


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _slots(modules: Iterable[tuple[str, nn.Module]]) -> list[tuple[str, dict[str, Any], str]]:
    """`(key, table, name)` for each parameter and buffer that has no storage yet."""
    return [
        (_join(path, name), table, name)
        for path, module in modules
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None and tensor.is_meta
    ]


class _LargeOnMeta(TorchFunctionMode):
    """Large tensors are made without storage, and small ones as usual."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn):
            shaped = func(*args, **kwargs | {"device": "meta"})
            if shaped.dim() > 1 and shaped.numel() > _SMALL:
                return shaped
        return func(*args, **kwargs)


class _Initializer:
    """Runs the model's own `_init_weights` with one part real and the rest on meta.

    A part is a whole block, because parents initialise their children again, and it is seeded by its name.
    """

    def __init__(self, model: Any, packing: Packing, build: Callable[[], Any]) -> None:
        self.model, self.packing, self.build = model, packing, build
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.frozen = {site.key: site for site in packing.decision.frozen}
        self.dense: dict[str, Tensor] = {}

    def run(self, name: str, members: list[str], above: list[str]) -> None:
        slots = _slots((path, self.modules[path]) for path in members)
        placeholders = [table[own] for _, table, own in slots]
        for (_, table, own), like in zip(slots, placeholders, strict=True):
            # NaN shows what the model's initialisation never reached.
            value = torch.full_like(like, torch.nan if like.is_floating_point() else 0, device="cpu")
            table[own] = nn.Parameter(value, like.requires_grad) if isinstance(like, nn.Parameter) else value
        with seeded_rng(self.packing.seed + zlib.crc32(name.encode()), torch.device("cpu")), torch.no_grad():
            for path in [*_children_first(members), *reversed(above)]:
                self._owner(path)._init_weights(self.modules[path])
            for key, table, own in slots:
                self._ensure_set(key, table, own)
        for (key, table, own), like in zip(slots, placeholders, strict=True):
            if key in self.frozen:
                self.packing.encode_dense(self.frozen[key], table[own])
            else:
                self.dense[key] = table[own].detach().to(self.packing.device)
            table[own] = like

    def _owner(self, path: str) -> Any:
        lineage = (self.modules[p] for p in reversed([*ancestors(path), path]))
        return next(module for module in lineage if isinstance(module, PreTrainedModel))

    def _ensure_set(self, key: str, table: dict[str, Any], name: str) -> None:
        def is_unset() -> bool:
            return table[name].is_floating_point() and table[name].numel() and table[name].max().isnan()

        module = self.modules[key.rpartition(".")[0]]
        if not is_unset() or key in self.model.all_tied_weights_keys:
            return
        # What `_init_weights` leaves alone keeps the value that its constructor gave it.
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        elif isinstance(module, Conv1D):
            table[name].copy_(getattr(Conv1D(module.nf, module.nx), name))
        elif not (value := self._constructed[key]).is_meta:
            table[name].copy_(value)
        if is_unset():
            raise UnsupportedError(
                f"{type(self.model).__name__}._init_weights does not set {key}, so it cannot be built a "
                "block at a time. Build it outside Init, save it, and load that inside Init."
            )

    @cached_property
    def _constructed(self) -> dict[str, Tensor]:
        with initialization.no_init_weights(), set_quantized_state(), torch.device("cpu"), _LargeOnMeta():
            twin = self.build()
        return dict(twin.named_parameters(remove_duplicate=False)) | dict(
            twin.named_buffers(remove_duplicate=False)
        )


def _children_first(paths: list[str]) -> list[str]:
    """From parents first to children first, keeping the order of siblings."""
    done: list[str] = []
    open_: list[str] = []
    for path in paths:
        while open_ and open_[-1] not in ancestors(path):
            done.append(open_.pop())
        open_.append(path)
    return done + open_[::-1]


def build_in_blocks(build: Callable[[], Any], packing: Packing) -> Any:
    """The model that `build` makes, with random weights: the same for one seed, however it is sharded."""
    with on_meta():
        model = build()
    if packing.settings.freezes:
        packing.decision = decide(model, packing.settings, task_heads(model))
    if packing.device.type == "meta":
        for site in packing.decision.frozen:
            packing.encode_dense(site, getattr(site.module, site.parameter))
        return model
    initializer = _Initializer(model, packing, build)
    members: dict[str, list[str]] = {path: [] for path in (*find_blocks(model), "")}
    for path in initializer.modules:
        members[next((p for p in (*ancestors(path)[1:], path) if p in members), "")].append(path)
    for name, paths in members.items():
        initializer.run(name, paths, ancestors(name))
    for key, tensor in initializer.dense.items():
        set_tensor(model, key, tensor)
    model.tie_weights()
    return model

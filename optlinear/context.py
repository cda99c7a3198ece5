"""`Init` and `init_lora`. This is the only place that patches anything."""

import copy
import dataclasses
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Self

import torch
from torch import nn

from optlinear import postinit
from optlinear.config import Settings, Sharding
from optlinear.errors import ConfigError, StateError
from optlinear.foreign import make_settings
from optlinear.hf.scope import blocks, current_block, suspended
from optlinear.hf.version import moved
from optlinear.layers.frozen import draw_seed
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.sites import find_sites, frozen_weights
from optlinear.layers.state import find_state, state_of, unwrap
from optlinear.log import warn
from optlinear.manage import load_adapter
from optlinear.selection.packing import Packing
from optlinear.tokens import repair_tokens
from optlinear.weight import ranks
from optlinear.weight.placement import Placement, default_device, start_ranks

# Linear layers that these make are adapters or resized heads, not parts of a model being built.
_PLAIN_CALLERS = ("peft.", "transformers.modeling_utils")
_WORTH_COLLECTING = 32 << 20


class _Patches:
    """In place while any thread is inside a block. Each asks whether its own thread is."""

    lock = threading.Lock()
    users = 0
    originals: tuple[tuple[Any, str, Any], ...] = ()

    @classmethod
    def acquire(cls) -> None:
        with cls.lock:
            if cls.users == 0:
                patches = _replacements()
                cls.originals = tuple((owner, name, vars(owner)[name]) for owner, name, _ in patches)
                for owner, name, value in patches:
                    setattr(owner, name, value)
            cls.users += 1

    @classmethod
    def release(cls) -> None:
        with cls.lock:
            cls.users -= 1
            for owner, name, value in cls.originals if cls.users == 0 else ():
                setattr(owner, name, value)


def _replacements() -> list[tuple[Any, str, Any]]:
    try:
        from transformers import PreTrainedModel

        from optlinear.hf import building, methods, seams  # noqa: F401
    except ImportError as error:
        raise moved(str(error)) from error

    def entry(name: str, inside: Callable[..., Any]) -> tuple[Any, str, Any]:
        if not isinstance(vars(PreTrainedModel).get(name), classmethod):
            raise moved(f"PreTrainedModel.{name}")
        original = vars(PreTrainedModel)[name].__func__

        @wraps(original)
        def patched(cls: type, *args: Any, **kwargs: Any) -> Any:
            block = current_block()
            with suspended(), seams.running(None):
                if block is None:
                    return original(cls, *args, **kwargs)
                return inside(block, lambda *a, **k: original(cls, *a, **k), *args, **kwargs)

        return PreTrainedModel, name, classmethod(patched)

    return [
        (nn.Linear, "__init__", _patched_linear(nn.Linear.__init__)),
        entry("from_pretrained", Init._from_pretrained),
        entry("_from_config", Init._from_config),
        *seams.replacements(),
    ]


def _patched_linear(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def __init__(self: nn.Linear, *args: Any, **kwargs: Any) -> None:
        block = current_block()
        ours = block is not None and type(self) is nn.Linear and block.settings.freezes
        if not ours or sys._getframe(1).f_globals.get("__name__", "").startswith(_PLAIN_CALLERS):
            return original(self, *args, **kwargs)
        rng_state = torch.get_rng_state()
        original(self, *args, **kwargs)
        layer = OptimizedLinear.adopt(self)
        layer.wait(block.settings, rng_state)
        _born_in[layer] = block

    return __init__


_born_in: "weakref.WeakKeyDictionary[OptimizedLinear, Init]" = weakref.WeakKeyDictionary()
_large_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Init:
    """Models loaded or built inside this block get frozen, packed linear layers with adapters.

    Args:
        lora_config: A `LoRAConfig` or `PVeRAConfig`: ours, DeepSpeed's or PEFT's.
        quant_config: A `QuantizationConfig`, ours or DeepSpeed's, or a 4-bit `BitsAndBytesConfig`.
        tokenizer: With it the pad token and untrained tokens are repaired, and `new_tokens` are added.
        train_dataset: Untrained tokens that it uses are repaired too.
        skip_modules: More modules to leave dense, by whole name segments.
        base_weight_sharding: For a base with no adapter; an adapter's config has its own.
        device: Where weights land. By default this rank's accelerator, else the CPU.
        local: Wait for no other rank, for a model that only this one builds.
    """

    def __init__(
        self,
        lora_config: Any = None,
        quant_config: Any = None,
        *,
        tokenizer: Any = None,
        new_tokens: Iterable[str] = (),
        train_dataset: Any = None,
        skip_modules: Iterable[str] = (),
        base_weight_sharding: Sharding | None = None,
        device: torch.device | str | int | None = None,
        local: bool = False,
    ) -> None:
        self.settings = make_settings(
            lora_config, quant_config, skip_modules, base_weight_sharding, device, local
        )
        if isinstance(new_tokens, str):
            raise ConfigError(f"new_tokens={new_tokens!r}, but it must be a list of strings.")
        self.tokenizer, self.new_tokens, self.train_dataset = tokenizer, tuple(new_tokens), train_dataset
        if tokenizer is None and (self.new_tokens or train_dataset is not None):
            raise ConfigError("new_tokens and train_dataset have no effect without tokenizer=.")

    def __enter__(self) -> Self:
        _Patches.acquire()
        blocks.set((*blocks.get(), self))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        blocks.set(blocks.get()[:-1])
        _Patches.release()
        if self in blocks.get():
            return
        waiting = [
            layer for layer, block in list(_born_in.items()) if block is self and _is_unreported(layer)
        ]
        for layer in waiting:
            vars(layer)["_reported"] = True
        if waiting and error_type is None:
            warn(f"{len(waiting)} linear layer(s) built inside Init cannot run before init_lora(model).")

    @contextmanager
    def _packing(self, purpose: str, settings: Settings, together: bool) -> Iterator[Packing]:
        if _large_models:
            # A model's own methods refer to it, so one that was dropped is only freed by the collector.
            gc.collect()
        device = settings.device or default_device()
        start_ranks(settings, device)
        with ranks.alone(not together), ranks.together(purpose, settings.facts(), draw_seed()) as task:
            yield Packing(settings, device, Placement.create(settings, device), task.seed)

    def _finish(self, model: nn.Module, packing: Packing) -> None:
        layout = [(base.name, base.rows, base.width, base.format.spec) for base in packing.bases.values()]
        facts = ranks.current_task().meet({"the model's layers and formats": postinit.digest(layout)})
        ranks.require_equal("the loaded model", facts)
        postinit.finish(model, packing)
        if sum(base.nbytes for base in packing.bases.values()) > _WORTH_COLLECTING:
            _large_models.add(model)

    def _complete(self, model: nn.Module, settings: Settings) -> None:
        if self.tokenizer is not None:
            with ranks.alone(settings.local):
                repair_tokens(model, self.tokenizer, self.new_tokens, self.train_dataset)
            postinit.refresh(model)
        if settings.quant is not None or settings.sharding != 1:
            postinit.warn_if_mostly_dense(model)

    def _from_pretrained(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from optlinear.hf import arguments, seams

        path = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        try:
            settings, refusal = arguments.apply_arguments(self.settings, kwargs), None
        except ConfigError as error:
            settings, refusal = self.settings, error
        with self._packing("Loading a model", settings, together=settings.sharding != 1) as packing:
            if refusal is not None:
                # Only here do the other ranks hear of it.
                raise refusal
            arguments.check_config_file(path, kwargs.get("subfolder") or "")
            job = seams.Job(packing)
            with seams.running(job):
                result = load(*args, **kwargs)
            if not job.loaded:
                raise moved("from_pretrained, or this model class loads its weights another way")
            model = result[0] if isinstance(result, tuple) else result
            self._finish(model, packing)
        if (state := state_of(model)) is not None and kwargs.get("revision") not in (None, "main"):
            state.revision = str(kwargs["revision"])
        if job.adapter_path is not None:
            load_adapter(model, job.adapter_path, kwargs.get("adapter_name", "default"))
        self._complete(model, settings)
        return result

    def _from_config(self, build: Callable[..., Any], config: Any, **kwargs: Any) -> Any:
        from optlinear.hf import building

        settings = self.settings
        if settings.device is None and torch.get_default_device().type == "meta":
            settings = dataclasses.replace(settings, device=torch.device("meta"))
        with self._packing("Building a model", settings, together=not settings.local) as packing:
            config = copy.deepcopy(config)
            vars(config).pop("quantization_config", None)
            model = building.build_in_blocks(lambda: build(config, **kwargs), packing)
            self._finish(model, packing)
        self._complete(model, settings)
        return model


def _is_unreported(layer: Any) -> bool:
    return getattr(layer, "waiting", None) is not None and "_reported" not in vars(layer)


def init_lora(model: nn.Module) -> nn.Module:
    """The post-init step for a model built by hand inside `Init`, or from layers with `delay_lora_init`.

    It freezes and packs the base and creates the adapters. A second call changes nothing. In a launch
    every rank must call it, and all end with rank 0's weights.
    """
    root = unwrap(model)
    waiting = postinit.waiting_layers(root)
    block = next((_born_in[layer] for layer in waiting.values() if layer in _born_in), None)
    if not waiting:
        if frozen_weights(root) or find_state(root) is not None:
            postinit.refresh(root)
            return model
        if (block := current_block()) is None or not block.settings.freezes:
            if not find_sites(root):
                raise StateError(f"This {type(root).__name__} has no linear layer for init_lora to prepare.")
            warn("init_lora changed nothing: no layer was built inside an Init with an adapter or a format.")
            return model
    groups = dict.fromkeys(layer.waiting for layer in waiting.values()) or {block.settings: None}  # type: ignore[union-attr]
    with suspended():
        for settings in groups:
            assert settings is not None
            left_out = {
                site.name: "built outside this Init"
                for site in find_sites(root)
                if (getattr(site.module, "waiting", None) or settings) != settings
                or (waiting and site.host is None and _is_ready_and_plain(site.module))
            }
            postinit.freeze_existing(root, settings, left_out, "init_lora")
        for layer in waiting.values():
            vars(layer).pop("_reported", None)
        if block is not None:
            block._complete(root, block.settings)
    return model


def _is_ready_and_plain(module: nn.Module) -> bool:
    return type(module) is nn.Linear or (isinstance(module, OptimizedLinear) and module.waiting is None)

"""`Init` and `init_lora`."""

import copy
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import nn

from optlinear.basics.checks import check_names
from optlinear.checkpoint.base_source import source_of_load
from optlinear.checkpoint.calibrated_base import live_digest
from optlinear.checkpoint.overrides import fields_of
from optlinear.checkpoint.peft_keys import NEEDS_BASE_FILES
from optlinear.checkpoint.writers.base_files import stored_digest
from optlinear.config import ActivationConfig, Settings, Sharding
from optlinear.errors import ConfigError, StateError
from optlinear.foreign import make_settings
from optlinear.interop.engines import unwrap
from optlinear.layers.arrangement import rearrange
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.sites import find_sites, frozen_weights
from optlinear.layers.state import loaded_states, state_of
from optlinear.layers.token_rows import attach_named_rows, named_rows
from optlinear.loading import postinit
from optlinear.loading.existing import freeze_existing, waiting_layers
from optlinear.loading.pipeline import Load, loading
from optlinear.loading.scope import blocks, current_block, suspended
from optlinear.log import warn
from optlinear.model.adapter_loading import load_active
from optlinear.model.manage import ready_for
from optlinear.model.refresh import refresh
from optlinear.patches.patch import When
from optlinear.patches.trl import trainer_setup
from optlinear.routes.activations import switch_on
from optlinear.selection.sensitive import BUILT_OUTSIDE
from optlinear.selection.skip_names import SkipNames
from optlinear.tokens import repair_tokens
from optlinear.tokens.sample import take_sample
from optlinear.weight import ranks
from optlinear.weight.devices import default_device

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from optlinear.layers.state import AnyTokenizer, BaseSource
    from optlinear.patches.transformers.adapter_folders import Opened


class Init:
    """A `with` block in which models are loaded frozen, quantized, sharded and with an adapter.

    Inside the block, `from_pretrained` and `from_config` of any transformers class return that same class.
    Its linear layers hold a frozen base, and an adapter named "default". The dense model is never in memory
    whole. For a model that you build by hand, call `init_lora` afterwards.

    `from_pretrained` of an adapter's folder gives the model that was trained: what you leave unsaid, such as
    the format and the dtype, is as it was then.

    With no adapter, format or sharding the model stays plain and trainable, and only gets the checked load
    and the token repairs. A block can be reused, and nested, where the innermost decides. It affects only its
    own thread.

    Args:
        lora_config: The adapter: a `LoRAConfig` or `PVeRAConfig`, or DeepSpeed's or PEFT's equivalent.
        quant_config: The base's format: a `QuantizationConfig`, DeepSpeed's, or a `BitsAndBytesConfig`. With
            None the base is not quantized, unless its checkpoint is or the adapter being opened was trained
            so. "none" opens such an adapter on the unquantized base.
        tokenizer: With it, a bad pad token and untrained tokens are repaired. It is changed in place, and
            saved with the adapter.
        new_tokens: Tokens to add to the tokenizer and the model. Their rows are trained.
        train_dataset: The training data, so that untrained tokens in it are repaired too.
        skip_modules: More modules to leave as they are. Each entry is one or more whole parts of a dotted
            name, and must match in one of the block's models.
        base_weight_sharding: How many ranks share one copy of the base, or "auto" for all. It is for a base
            with no adapter, since an adapter's config has the same field.
        device: Where the weights go. By default this process's GPU, or the CPU if there is none.
        local: Do not wait for other ranks. This is for a model that only this rank builds.
        activations: Switches gradient checkpointing on, and says how to tile and where to keep checkpoints.
        embedding_format: Shard and offload the embedding and the head too. "dense" keeps their values, and a
            format's name quantizes them.
        calibration: Texts, token ids, a data set or a `CalibrationConfig`, to fit the quantized weights to.
        allow_other_base: Let the model take adapters and state dicts that were trained on other weights.
        expert_parallel: Give each rank whole experts with their adapters, and send tokens to those ranks. The
            rest is sharded, by default over all ranks.

    Raises:
        ConfigError: A setting is wrong, or contradicts another. Loading raises it too, for a target that
            matches no layer or a config that contradicts the adapter being opened. So does the end of the
            block, for a name in `skip_modules` that has matched nothing.
        CheckpointError: While loading: a file is damaged or lacks a tensor, or an adapter's base has changed.
        UnsupportedError: While loading: the checkpoint's quantization is not one that optlinear reads.
        DistributedError: While loading: another rank has failed, is absent or has other settings.

    Examples:
        >>> lora = optlinear.LoRAConfig(lora_r=16)
        >>> nf4 = optlinear.QuantizationConfig(format="nf4")
        >>> with optlinear.Init(lora, nf4, tokenizer=tokenizer):
        ...     model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    """

    def __init__(
        self,
        lora_config: object = None,
        quant_config: object = None,
        *,
        tokenizer: "AnyTokenizer | None" = None,
        new_tokens: Iterable[str] = (),
        train_dataset: object = None,
        skip_modules: Iterable[str] = (),
        base_weight_sharding: Sharding | None = None,
        device: torch.device | str | int | None = None,
        local: bool = False,
        activations: ActivationConfig | None = None,
        embedding_format: str | None = None,
        calibration: object = None,
        allow_other_base: bool = False,
        expert_parallel: bool = False,
    ) -> None:
        skipped = check_names("skip_modules", skip_modules)
        self._skip_names = SkipNames(skipped)
        self._arguments = (lora_config, quant_config, skipped, base_weight_sharding, device, local)
        self._options: dict[str, Any] = {"activations": activations, "embedding_format": embedding_format}
        self._options["calibration"] = take_sample(calibration, tokenizer)
        self._options |= {"allow_other_base": allow_other_base, "expert_parallel": expert_parallel}
        # A wrong setting fails here, before the block.
        _ = self.settings
        if isinstance(new_tokens, str):
            raise ConfigError(f"new_tokens={new_tokens!r}, but it must be a list of strings.")
        self.tokenizer, self.new_tokens, self.train_dataset = tokenizer, tuple(new_tokens), train_dataset
        if tokenizer is None and (self.new_tokens or train_dataset is not None):
            raise ConfigError("new_tokens and train_dataset have no effect without tokenizer=.")
        # The layers that were built by hand in this block, and those of them that it has not yet warned of.
        self._layers: weakref.WeakSet[OptimizedLinear] = weakref.WeakSet()
        self._new_layers: weakref.WeakSet[OptimizedLinear] = weakref.WeakSet()

    @property
    def settings(self) -> Settings:
        """Read from the configs anew for each model, since their fields can be assigned."""
        return make_settings(*self._arguments, **self._options)

    def __enter__(self) -> Self:
        # It imports transformers, which takes seconds, so `import optlinear` leaves it alone.
        from optlinear.patches import table

        table.install(When.FIRST_INIT)
        table.install(When.INSIDE_INIT)
        blocks.set((*blocks.get(), self))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        from optlinear.patches import table

        blocks.set(blocks.get()[:-1])
        table.leave_init()
        if self in blocks.get():
            return
        waiting = sum(getattr(layer, "waiting", None) is not None for layer in self._new_layers)
        self._new_layers.clear()
        if waiting and error_type is None:
            warn(f"{waiting} linear layer(s) built inside Init cannot run before init_lora(model).")
        elif error_type is None:
            self._skip_names.check()

    def _check_late_model(self, model: nn.Module) -> None:
        """Check `skip_modules` if `model` is the last that this block built, and the block has ended."""
        self._skip_names.note(model)
        inside = set(model.modules())
        others = [layer for layer in self._layers if layer not in inside]
        if self not in blocks.get() and not any(getattr(layer, "waiting", None) for layer in others):
            self._skip_names.check()

    def _note_layer(self, layer: OptimizedLinear) -> None:
        self._layers.add(layer)
        self._new_layers.add(layer)

    def _loading(self, purpose: str, settings: Settings, together: bool) -> AbstractContextManager[Load]:
        return loading(purpose, settings, settings.device or default_device(), together)

    def _from_pretrained(self, stock: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        from optlinear.loading.hf import arguments, version
        from optlinear.patches.transformers import adapter_folders, seams

        _before_loading(cls)
        try:
            settings, refusal = arguments.apply_arguments(self._settings_for_load(), kwargs), None
        except ConfigError as error:
            settings, refusal = self.settings, error
        with self._loading("Loading a model", settings, together=settings.involves_all_ranks) as load:
            if refusal is not None:
                # Raised inside the load, so that the other ranks get the error too.
                raise refusal
            with adapter_folders.redirected(args, kwargs, settings) as (args, kwargs, opened, gguf):
                arguments.check_config_file(args[0], kwargs.get("subfolder") or "")
                job = seams.LoadCall(load, opened and opened.adapter)
                with seams.running(job):
                    result = stock(cls, *args, **kwargs)
            if not job.loaded:
                raise version.changed("from_pretrained, or this model class loads its weights another way")
            model = result[0] if isinstance(result, tuple) else result
            postinit.finish(model, load)
        _note_origin(model, kwargs, job.files, opened, gguf)
        name = kwargs.get("adapter_name", "default")
        if opened is not None:
            rearrange(model, opened.adapter.arrangement)
            state_of(model).tokens.tokenizer = self._tokenizer_for_load()
            wanted = settings.adapter if name == "default" else None
            load_active(ready_for(model, name), opened.adapter, name, wanted=wanted)
        self._complete(model, settings, is_fresh=opened is None or name != "default")
        trainer_setup.note_loaded(model)
        return result

    def _settings_for_load(self) -> Settings:
        settings = self.settings
        if not trainer_setup.is_loading_other():
            return settings
        return dataclasses.replace(settings, adapter=None, frozen=settings.freezes)

    def _tokenizer_for_load(self) -> "AnyTokenizer | None":
        return None if trainer_setup.is_loading_other() else self.tokenizer

    def _from_config(
        self, stock: Callable[..., Any], cls: type, /, config: "PreTrainedConfig", **kwargs: Any
    ) -> "PreTrainedModel":
        from optlinear.loading.hf.config_limits import check_sizes
        from optlinear.loading.hf.random_weights import RandomWeights

        _before_loading(cls)
        settings = self.settings
        if settings.device is None and torch.get_default_device().type == "meta":
            settings = dataclasses.replace(settings, device=torch.device("meta"))
        with self._loading("Building a model", settings, together=not settings.local) as load:
            check_sizes(config.to_dict(), "The model", ConfigError)
            config = copy.deepcopy(config)
            vars(config).pop("quantization_config", None)
            origin = RandomWeights(cls, lambda: stock(cls, config, **kwargs), load)
            load.run(origin)
            postinit.finish(origin.model, load)
        self._complete(origin.model, settings)
        return origin.model

    def _complete(self, model: nn.Module, settings: Settings, is_fresh: bool = True) -> None:
        self._skip_names.note(model)
        if settings.activations is not None:
            switch_on(model, settings.activations)
        refresh(model)
        tokenizer = self._tokenizer_for_load()
        if tokenizer is not None:
            with ranks.alone(settings.local):
                repair_tokens(model, tokenizer, self.new_tokens, self.train_dataset)
            refresh(model)
        # The adapter's rows are attached only now, because they may be those of the new tokens.
        if is_fresh and (config := settings.adapter) is not None and config.trainable_token_indices:
            attach_named_rows(
                "default", named_rows(model, config.tokens_by_table(), config.ensure_weight_tying)
            )
            postinit.activate(model, ["default"])
            refresh(model)
        if settings.quant is not None or settings.sharding != 1:
            postinit.warn_if_mostly_dense(model)


def _before_loading(model_class: type) -> None:
    from optlinear.patches import table

    check_transformers()
    # transformers asks the model for its device, and ties its weights, before the load has ended.
    table.install(When.FIRST_MODEL, model_class)


def _note_origin(
    model: "PreTrainedModel",
    options: dict[str, Any],
    files: Sequence[str],
    opened: "Opened | None",
    gguf: "BaseSource | None",
) -> None:
    """Record where `from_pretrained` has taken the model from, for the adapters that will be saved."""
    from optlinear.loading.hf.model_config import stored_settings

    state = state_of(model)
    state.base.stored_settings, state.base.built_settings = (
        stored_settings(model, options),
        fields_of(model.config),
    )
    if gguf is not None:
        model.name_or_path = model.config.name_or_path = gguf.name
    state.base.loaded_name = model.name_or_path
    if not files:
        return
    source = gguf or source_of_load(model.name_or_path, options, files)
    is_local = os.path.isabs(source.name)
    if live_digest(model) is not None and stored_digest(Path(files[0]).parent) is not None:
        state.base.saved_in = Path(files[0]).parent.absolute()
        source = dataclasses.replace(source, is_packed_on_hub=not is_local)
    state.base.source = state.base.named_source = source
    if opened is not None and opened.path != opened.named_base.name:
        state.base.named_source = opened.named_base
        state.base.needs_files = bool(opened.adapter.notes.get(NEEDS_BASE_FILES))
    elif opened is not None and not is_local:
        # The commit was asked for on the adapter's behalf.
        state.base.source = state.base.named_source = dataclasses.replace(
            source, revision=opened.named_base.revision
        )


class _Freezing(Init):
    @property
    def settings(self) -> Settings:
        return dataclasses.replace(super().settings, frozen=True)


def check_transformers() -> None:
    """Refuse a version of transformers that the tests have not seen, if it loads differently."""
    from optlinear.loading.hf.self_check import check_behaviour

    check_behaviour(lambda: _Freezing(device="cpu", local=True))


def init_lora(model: nn.Module) -> nn.Module:
    """Freeze, pack and adapt a model that was built by hand inside `Init`.

    It also completes layers that were made with `delay_lora_init`. Until it is called, such layers accept
    `nn.init.*` and other writes, and refuse to run. A second call changes nothing. In a launch every rank
    must call it, and all end with rank 0's weights.

    Args:
        model: Any module that contains linear layers.

    Returns:
        The same model.

    Raises:
        StateError: The model has no linear layer, or neither it nor this call is inside `Init`.
        ConfigError: A target of the adapter matches no layer.

    Examples:
        >>> with optlinear.Init(optlinear.LoRAConfig(4), optlinear.QuantizationConfig(format="int8")):
        ...     net = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 8))
        ...     net = optlinear.init_lora(net)
    """
    root = unwrap(model)
    waiting = waiting_layers(root)
    born_in = dict.fromkeys(layer.born_in for layer in waiting.values())
    owners = [owner for owner in born_in if isinstance(owner, Init)]
    block = owners[0] if owners else None
    if not waiting:
        if frozen_weights(root) or loaded_states(root):
            refresh(root)
            return model
        block = cast("Init | None", current_block())
        if block is None or not block.settings.freezes:
            if not find_sites(root):
                raise StateError(f"This {type(root).__name__} has no linear layer for init_lora to prepare.")
            if block is None:
                raise StateError(
                    f"No layer of this {type(root).__name__} was built inside an Init with an adapter or a "
                    "format, so init_lora has nothing to give it. Call init_lora inside such a block."
                )
            block._complete(root, block.settings)
            return model
    for owner in owners:
        owner._check_late_model(root)
    groups = dict.fromkeys(layer.waiting for layer in waiting.values()) or {block.settings: None}  # type: ignore[union-attr]
    with suspended():
        for settings in groups:
            assert settings is not None
            left_out = {
                site.name: BUILT_OUTSIDE
                for site in find_sites(root)
                if (getattr(site.module, "waiting", None) or settings) != settings
                or (waiting and site.host is None and _is_ready_and_plain(site.module))
            }
            freeze_existing(root, settings, left_out, "init_lora")
        if block is None:
            refresh(root)
        else:
            block._complete(root, block.settings)
    return model


def _is_ready_and_plain(module: nn.Module) -> bool:
    return type(module) is nn.Linear or (isinstance(module, OptimizedLinear) and module.waiting is None)

"""Following a script from its loads to its first step: which models are ours, and which of them it trains."""

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from optlinear.errors import ConfigError, NotOursError, StateError
from optlinear.foreign import adapter_config
from optlinear.layers.host import adapter_names, selected_names
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.ownership import ownership
from optlinear.layers.sites import packed_sites
from optlinear.model.manage import add_adapter, delete_adapter
from optlinear.model.report import report
from optlinear.patches import scripts
from optlinear.patches.patch import Function
from optlinear.patches.peft import as_peft
from optlinear.patches.scripts import Arguments
from optlinear.patches.trl import trainer_setup
from optlinear.running.options import RunOptions
from optlinear.running.summary import Summary, describe_adapter, describe_base
from optlinear.running.tokens import TokenRepairs
from optlinear.selection.decision import require_experts
from optlinear.selection.skip_names import SkipNames

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, Trainer

_WHICH_MODELS = (
    "A model goes through it if the script's from_pretrained is given a BitsAndBytesConfig, if its "
    "checkpoint is quantized, or if you add --format or --shard. For an unquantized base add --format none."
)


@dataclass
class _Loaded:
    """What is known of one of our models.

    Attributes:
        number: Its place among all that the script has loaded, from 1.
        is_trained: Whether the script has shown that it trains this one, or the user has said so.
        has_options_adapter: Whether its adapter is made from the options alone.
        follows_options: Whether the options' adapter settings have reached it.
        has_stock_adapter: A learned prompt leaves no trace in the model itself.
    """

    number: int
    name: str
    is_trained: bool = False
    has_options_adapter: bool = False
    follows_options: bool = False
    has_stock_adapter: bool = False
    has_started: bool = False

    def __str__(self) -> str:
        return f"Model {self.number} ({self.name})"


class Session:
    """One run of a script. The patches of `patches/scripts.py` call these methods."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.summary, self.tokens = Summary(), TokenRepairs(options)
        self._skip_names = SkipNames(options.skip_modules)
        self._models = weakref.WeakKeyDictionary[nn.Module, _Loaded]()
        self._without_adapter = weakref.WeakSet[nn.Module]()
        self._loads = self._our_loads = 0
        self._has_trained_model = False
        # Whether the trainer that is being made will ask PEFT for an adapter.
        self._expects_adapter = False

    # Loading

    def load(self, stock: Function, in_block: Function, path: object, keywords: Arguments) -> Any:
        from optlinear.running.hf.loads import plan_load

        self._loads += 1
        loaded = _Loaded(self._loads, str(path))
        is_named = self.options.trained == loaded.number
        is_policy = trainer_setup.is_loading_policy()
        planned = plan_load(self.options, path, keywords, is_named)
        if planned is None:
            if is_named or is_policy:
                self._refuse_options(f"{loaded}, which is trained,")
            result = stock(**keywords)
            trainer_setup.note_loaded(result)
            return result
        # Our load draws a seed. The script's later draws stay what they are without optlinear.
        with planned.block, torch.random.fork_rng(devices=[]):
            result = in_block(**planned.keywords)
        model = result[0] if isinstance(result, tuple) else result
        self._our_loads += 1
        self._models[model] = loaded
        self._skip_names.note(model)
        model.register_forward_pre_hook(scripts.before_pass)
        self.summary.say(f"{loaded} has {describe_base(model)}.", *planned.notes)
        if not adapter_names(model):
            self._without_adapter.update(m for m in model.modules() if isinstance(m, OptimizedLinear))
        if is_named and self.options.adapter_fields:
            self._note_options_adapter(model)
        if is_policy:
            self._ready_for_trainer(model)
        elif is_named:
            self._take_as_trained(model)
        return result

    def note_tokenizer(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokens.note_tokenizer(tokenizer)
        for model, loaded in list(self._models.items()):
            if loaded.is_trained and not loaded.has_started:
                self._repair(model)

    def stands_for_bitsandbytes(self, layer: object) -> bool:
        return isinstance(layer, OptimizedLinear) and layer in self._without_adapter

    # Adapting

    def adapt(self, stock: Function, given: Arguments) -> nn.Module:
        from optlinear.running.hf.adapters import add_scripts_adapter

        model, theirs = given["model"], scripts.adapter_config_in(given)
        if model not in self._models:
            return stock()
        loaded, name = self._models[model], f"the script's {type(theirs).__name__}"
        self._take_as_trained(model)
        self._take_back_adapter(model)
        self._without_adapter.difference_update(model.modules())
        try:
            if given["mixed"] or ownership(model).adapters != "none":
                raise NotOursError("The script combines it with other adapters.")
            add_scripts_adapter(model, self.options.adapter(adapter_config(theirs)), given)  # type: ignore[arg-type]
        except NotOursError as error:
            if self.options.adapter_fields:
                raise ConfigError(
                    f"The options cannot change {name}, which needs stock PEFT. {error}"
                ) from None
            self.summary.say(f"{loaded} gets stock PEFT's adapter for {name}. {_cause(error)}")
            return stock()
        loaded.follows_options = True
        notes = [f"It stands for {name}."]
        if self.options.adapter_fields:
            notes.append(f"The options replace its {_listed(self.options.adapter_fields)}.")
        if not given["autocast_adapter_dtype"]:
            notes.append("It is float32, whatever autocast_adapter_dtype says.")
        self.summary.say(f"{loaded} gets {describe_adapter(model, given['adapter_name'])}.", *notes)
        return as_peft(model)

    def open_adapter(self, stock: Function, given: Arguments) -> nn.Module:
        from optlinear.running.hf.adapters import load_scripts_adapter

        model = given["model"]
        if model not in self._models or given["key_mapping"] or ownership(model).has_stock_adapters:
            return stock()
        loaded = self._models[model]
        self._take_back_adapter(model)
        try:
            load_scripts_adapter(model, given)
        except NotOursError as error:
            self.summary.say(f"{loaded} gets stock PEFT's adapter from {given['model_id']}. {_cause(error)}")
            return stock()
        self._without_adapter.difference_update(model.modules())
        if given["is_trainable"]:
            self._take_as_trained(model)
        adapter = describe_adapter(model, selected_names(model)[0])
        self.summary.say(f"{loaded} gets {adapter}, from {given['model_id']}.")
        return as_peft(model)

    def note_stock_adapter(self, model: nn.Module) -> None:
        for inner in self._models_in(model):
            self._without_adapter.difference_update(inner.modules())
            self._models[inner].has_stock_adapter = True

    def _take_as_trained(self, model: nn.Module) -> None:
        self._models[model].is_trained = self._has_trained_model = True
        self._repair(model)

    def _repair(self, model: nn.Module) -> None:
        for change in self.tokens.repair(model):
            self.summary.say(f"{self._models[model]}: {change}")

    def _note_options_adapter(self, model: nn.Module) -> None:
        loaded = self._models[model]
        loaded.has_options_adapter = loaded.follows_options = True
        adapter = describe_adapter(model, "default")
        self.summary.say(
            f"{loaded} gets {adapter}, from the options' {_listed(self.options.adapter_fields)}."
        )

    def _take_back_adapter(self, model: nn.Module) -> None:
        """Make room for the script's own adapter."""
        loaded, config = self._models[model], self.options.adapter()
        if config is None or not loaded.has_options_adapter or loaded.has_started:
            return
        if start := config.start_from_error():
            raise ConfigError(
                f"The options' {start} was computed as the model loaded, so the script cannot add an adapter "
                "of its own. Switch the script's off, and give all its settings in the options."
            )
        delete_adapter(model, "default")
        loaded.has_options_adapter = loaded.follows_options = False

    # Training

    def note_trainer(self, given: Arguments) -> None:
        self._expects_adapter = scripts.adapter_config_in(given) is not None
        self.tokens.note_trainer(given.get("processing_class"), given.get("train_dataset"))
        models = self._models_in(given["model"])
        # In a wrapper around several, the trained one is the one to which the script gives an adapter.
        for model in models:
            if len(models) == 1 or self._models[model].is_trained:
                self._ready_for_trainer(model)

    def _ready_for_trainer(self, model: nn.Module) -> None:
        config = self.options.adapter()
        self._take_as_trained(model)
        if self._expects_adapter:
            self._take_back_adapter(model)
        elif config is not None and not self._has_adapter(model):
            add_adapter(model, config, "default")
            self._note_options_adapter(model)

    def check_trainer(self, trainer: "Trainer") -> None:
        self._check_loads()
        models = self._models_in(trainer.model)
        if not ownership(trainer.model).has_base:
            self._refuse_options("The trainer's model")
        for model in [model for model in models if self._has_adapter(model)] or models:
            self._start(model, trainer.train_dataset)

    def check_step(self, model: nn.Module) -> None:
        """For a script with a loop of its own."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        loaded = self._models.get(model)
        if loaded is None or loaded.has_started:
            return
        # A script that trains only some of the weights may leave its model in eval mode.
        is_unfrozen = not self._has_adapter(model) and any(p.requires_grad for p in model.parameters())
        if model.training or is_unfrozen:
            self._start(model)

    def _start(self, model: nn.Module, dataset: object = None) -> None:
        loaded = self._models[model]
        if not self._has_adapter(model):
            raise StateError(f"{loaded} is about to train with no adapter. {self._adapter_advice(loaded)}")
        if self.options.adapter_fields and not loaded.follows_options:
            raise ConfigError(
                f"The options' {_listed(self.options.adapter_fields)} cannot change the adapter of model "
                f"{loaded.number}, which the script has loaded or added by itself. Leave them out."
            )
        self._skip_names.check()
        require_experts(self.options.expert_parallel, packed_sites(model))
        self.tokens.check(model, dataset)
        loaded.has_started = self._has_trained_model = True
        if self.options.report:
            self.summary.say(f"{loaded}:\n{report(model)}")

    def _adapter_advice(self, loaded: _Loaded) -> str:
        if self.options.adapter_fields:
            return f"To give it the options' adapter as it loads, add --trained {loaded.number}."
        return (
            "The script means to train the model's own weights, and optlinear holds those frozen. Switch on "
            "the script's LoRA, as with TRL's use_peft, or give an adapter in the options, such as --rank 16."
        )

    def finish(self) -> None:
        """Call this when the script has ended well. Raises if an option has had no effect."""
        self._check_loads()
        self._skip_names.check()
        if self.options.trained is not None and self.options.trained > self._loads:
            raise ConfigError(f"--trained is {self.options.trained}, but the script loaded {self._loads}.")
        if (self.options.adapter_fields or self.options.changes_tokens) and not self._has_trained_model:
            raise ConfigError(
                "The script has trained no model, so the options for its adapter and tokens had no effect. "
                "Leave them out, or name the model with --trained."
            )

    def _check_loads(self) -> None:
        if not self._our_loads:
            raise StateError(f"No model has gone through optlinear. {_WHICH_MODELS}")

    def _refuse_options(self, subject: str) -> None:
        """For a trained model that is not ours. That is right only if the options are not meant for it."""
        options = self.options
        if options.takes_every_model:
            raise StateError(
                f"{subject} does not come straight from from_pretrained, so the options' format and sharding "
                "have not reached it. If the script merges or builds it, save it and train from that folder."
            )
        if options.adapter_fields or options.changes_tokens:
            raise StateError(f"{subject} has not gone through optlinear. {_WHICH_MODELS}")

    def _has_adapter(self, model: nn.Module) -> bool:
        return self._models[model].has_stock_adapter or ownership(model).adapters != "none"

    def _models_in(self, wrapper: object) -> list[nn.Module]:
        if not isinstance(wrapper, nn.Module):
            return []
        return [module for module in wrapper.modules() if module in self._models]


def _listed(fields: Arguments) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in fields.items())


def _cause(error: NotOursError) -> str:
    """The error's first sentence. Its advice is for code that uses `Init`."""
    return str(error).partition(". ")[0].removesuffix(".") + "."

"""Building one of TRL's trainers on a frozen model.

TRL takes the model for PEFT's, and so asks it for a frozen copy of its adapter in place of a second model.
"""

import hashlib
import inspect
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.basics.scoped import scoped
from optlinear.errors import UnsupportedError
from optlinear.interop.engines import unwrap
from optlinear.layers.host import named_adapters, selected_names
from optlinear.layers.ownership import ownership
from optlinear.layers.sites import frozen_weights, is_sharded
from optlinear.layers.state import state_of
from optlinear.model import references
from optlinear.model.manage import changes_nothing
from optlinear.patches import scripts
from optlinear.patches.gates import Gate
from optlinear.patches.installing import is_patched
from optlinear.patches.patch import Function, given_arguments, subclasses
from optlinear.patches.peft.recognition import pass_as_plain, passing_as_plain
from optlinear.weight import ranks
from optlinear.weight.frozen import row_chunks

if TYPE_CHECKING:
    from transformers import Trainer


@dataclass
class _Build:
    """One trainer that is being made.

    Attributes:
        given: The constructor's arguments.
        chooses_reference: Whether the caller has left the reference model to TRL.
        is_checked_early: Whether that model was looked at before log-probabilities were precomputed.
        has_policy: Whether the model to train is there. Given its path, the trainer loads that one first.
    """

    trainer: "Trainer"
    given: dict[str, Any]
    chooses_reference: bool
    has_policy: bool
    is_checked_early: bool = False


_build: ContextVar[_Build | None] = ContextVar("optlinear_trainer", default=None)

IN_CONSTRUCTOR = Gate("One of TRL's trainers is being made", lambda _: _build.get() is not None)


def is_trls(cls: type) -> bool:
    return cls.__module__.startswith("trl.")


def with_constructor(base: type, model_class: type | None) -> list[type]:
    """TRL's trainers that have their own constructor, less those that only hand their arguments on."""
    own = [cls for cls in subclasses(base) if is_trls(cls) and "__init__" in vars(cls)]
    return [cls for cls in own if not _only_hands_on(vars(cls)["__init__"])]


def _only_hands_on(constructor: Function) -> bool:
    parameters = inspect.signature(constructor).parameters.values()
    return any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)


def that_precompute(base: type, model_class: type | None) -> list[type]:
    return [cls for cls in subclasses(base) if is_trls(cls) and "_precompute_ref_logps" in vars(cls)]


def _modules_of(trainer: type) -> list[ModuleType | None]:
    return [sys.modules.get(cls.__module__) for cls in trainer.__mro__ if is_trls(cls)]


def _require_weight_sync(trainer: type) -> None:
    generations = [getattr(module, "VLLMGeneration", None) for module in _modules_of(trainer)]
    if not any(is_patched(generation, "sync_weights") for generation in generations):
        raise UnsupportedError(
            f"With use_vllm=True, this version of {trainer.__name__} would send vLLM none of the packed "
            "weights. Set use_vllm=False."
        )


def _differs_from_its_files(policy: nn.Module) -> bool:
    whose = ownership(policy)
    if not whose.has_base:
        return False
    return whose.adapters != "none" or any(not weight.format.is_dense for weight in frozen_weights(policy))


def _wrong_reference(trainer: "Trainer", finding: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(trainer).__name__} {finding} a second, unquantized model as its reference, which is not the "
        "model that training starts from. Pass ref_model=optlinear.reference_model(model) if it takes one. "
        "Otherwise give the model an adapter, or install an earlier version of TRL."
    )


def _check_reference(trainer: "Trainer") -> None:
    """Raise if TRL has loaded the checkpoint a second time, where it should have used the policy's base."""
    reference = getattr(trainer, "ref_model", None)
    # Any frozen base passes, since online DPO copies the policy.
    is_plain = isinstance(reference, nn.Module) and not ownership(reference).has_base
    if is_plain and _differs_from_its_files(trainer.model):
        raise _wrong_reference(trainer, "has loaded")


def _check_copies(trainer: "Trainer") -> None:
    """Raise if TRL will switch the adapters off for its reference, though they have been trained."""
    switches = any(hasattr(module, "use_adapter") for module in _modules_of(type(trainer)))
    has_reference = getattr(trainer, "ref_model", trainer) is None and getattr(trainer.args, "beta", None)
    if not (switches and has_reference and ownership(trainer.model).is_adapter_model):
        return
    model = unwrap(trainer.model)
    if not state_of(model).references.copies and not changes_nothing(model, selected_names(model)):
        raise UnsupportedError(
            f"{type(trainer).__name__} would take the bare base as its reference, which is not the model "
            "that training starts from. Pass ref_model=optlinear.reference_model(model, "
            "keep=model.active_adapters) if it takes one. Otherwise install an earlier version of TRL."
        )


def _check_after_building(build: _Build) -> None:
    trainer = build.trainer
    _check_reference(trainer)
    _check_copies(trainer)
    # Under FSDP, TRL drops the model with which it has precomputed.
    may_have_dropped = trainer.is_fsdp_enabled and getattr(trainer.args, "precompute_ref_log_probs", False)
    if may_have_dropped and not build.is_checked_early and _differs_from_its_files(trainer.model):
        raise _wrong_reference(trainer, "may have used")


def _hidden_models(given: dict[str, Any]) -> list[object]:
    """The models whose adapters TRL must not see, since it would refuse them."""
    model, reference = given["model"], given.get("ref_model")
    hidden = [reference] if ownership(reference).is_adapter_model else []
    return [*hidden, model] if _gives_way(model, given) else hidden


def _gives_way(model: Any, given: dict[str, Any]) -> bool:
    """PEFT's adapter can take the place of an untrained one of ours."""
    if not given.get("peft_config") or not ownership(model).is_adapter_model:
        return False
    own = unwrap(model)
    return changes_nothing(own, selected_names(own))


def is_loading_policy() -> bool:
    """Whether a load that begins now is that of the model which one of TRL's trainers will train."""
    build = _build.get()
    return build is not None and not build.has_policy


def is_loading_other() -> bool:
    """Whether it is that trainer's reward model, teacher or reference, which gets no adapter or tokens."""
    build = _build.get()
    return build is not None and build.has_policy


def note_loaded(model: nn.Module) -> None:
    """Call this after each load."""
    build = _build.get()
    if build is not None and not build.has_policy:
        build.has_policy = True
        if _gives_way(model, build.given):
            pass_as_plain(model)


def building(stock: Function) -> Function:
    def __init__(self: "Trainer", *args: Any, **kwargs: Any) -> None:
        outer = _build.get()
        if outer is not None and outer.trainer is self:
            # Only the constructor that the user called knows what the user gave.
            return stock(self, *args, **kwargs)
        given = {"model": None} | given_arguments(stock, self, *args, **kwargs)
        if getattr(given.get("args"), "use_vllm", False) and ownership(given["model"]).has_base:
            _require_weight_sync(type(self))
        scripts.note_trainer(self, given)
        build = _Build(self, given, given.get("ref_model") is None, isinstance(given["model"], nn.Module))
        with scoped(_build, build), passing_as_plain(*_hidden_models(given)), references.making():
            stock(self, *args, **kwargs)
        if build.chooses_reference:
            _check_after_building(build)
        if ownership(self.model).is_adapter_model:
            references.drop_if_idle(unwrap(self.model))

    return __init__


def checking_reference_first(stock: Function) -> Function:
    def precompute(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        build = _build.get()
        if build is not None and build.trainer is self and build.chooses_reference:
            _check_reference(self)
            build.is_checked_early = True
        return stock(self, *args, **kwargs)

    return precompute


def on_plain_model(stock: Function) -> Function:
    """Hide the adapters from a method that would read `base_model.model`, which is too deep in our models."""

    def call(self: "Trainer", unwrapped_model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        own = unwrap(unwrapped_model)
        with passing_as_plain(own):
            return stock(self, own, *args, **kwargs)

    return call


def never_zero(stock: Function) -> Function:
    """TRL looks only at an adapter called "default". A copy that has no effect is dropped again later."""
    return lambda *args, **kwargs: False


def hash_with_base(stock: Function) -> Function:
    """TRL caches a reference's log-probabilities under this hash of its state dict, which lacks the base."""

    def hash_module(module: nn.Module) -> str:
        weights = frozen_weights(module)
        if not weights:
            return stock(module)
        model, digest = unwrap(module), hashlib.sha256()
        for weight in weights:
            digest.update(weight.format.spec.encode())
            for start, stop in row_chunks(range(len(weight.own)), weight.width):
                digest.update(weight.own_packed(start, stop).cpu().numpy().tobytes())
        with ranks.alone(not is_sharded(module)):
            shards = ranks.exchange("Hashing the base", digest.hexdigest())
        settings = [(repr(adapter), host.active) for _, host, _, adapter in named_adapters(model, Adapter)]
        return hashlib.sha256(repr((stock(module), shards, settings)).encode()).hexdigest()

    return hash_module

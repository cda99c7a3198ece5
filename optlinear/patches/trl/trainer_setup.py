"""Building one of TRL's trainers on a frozen model.

TRL takes the model for PEFT's, and so asks it for a frozen copy of its adapter in place of a second model.
"""

import hashlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from optlinear.adapters.method import Adapter
from optlinear.errors import UnsupportedError
from optlinear.interop.engines import is_under_zero3, unwrap
from optlinear.layers.host import named_adapters, selected_names
from optlinear.layers.sites import frozen_weights, is_prepared
from optlinear.model import references
from optlinear.model.manage import changes_nothing
from optlinear.patches.patching import Function, Patch, Redirect, given_arguments, is_installed
from optlinear.patches.peft.recognition import adapter_model, passing_as_plain
from optlinear.patches.trl import fused_head
from optlinear.weight import ranks
from optlinear.weight.frozen import row_chunks

# Each trainer's module, and its class.
_TRAINERS = {
    "trainer.dpo_trainer": "DPOTrainer",
    "trainer.grpo_trainer": "GRPOTrainer",
    "trainer.kto_trainer": "KTOTrainer",
    "trainer.rloo_trainer": "RLOOTrainer",
    "trainer.sft_trainer": "SFTTrainer",
    "trainer.reward_trainer": "RewardTrainer",
    "trainer.distillation_trainer": "DistillationTrainer",
    "trainer.async_grpo_trainer": "AsyncGRPOTrainer",
    "experimental.cpo.cpo_trainer": "CPOTrainer",
    "experimental.orpo.orpo_trainer": "ORPOTrainer",
    "experimental.online_dpo.online_dpo_trainer": "OnlineDPOTrainer",
}


def _require_weight_sync(trainer: type) -> None:
    generation = getattr(sys.modules[trainer.__module__], "VLLMGeneration", None)
    if not is_installed(generation, "_iter_named_params"):
        raise UnsupportedError(
            f"With use_vllm=True, this version of {trainer.__name__} would send vLLM none of the packed "
            "weights. Set use_vllm=False."
        )


def _check_reference(trainer: Any, policy: object) -> None:
    """Raise if TRL has loaded the checkpoint a second time, where it should have used the policy's base."""
    reference = getattr(trainer, "ref_model", None)
    if not isinstance(reference, nn.Module) or not isinstance(policy, nn.Module) or frozen_weights(reference):
        return
    is_quantized = any(not weight.format.is_dense for weight in frozen_weights(policy))
    if is_quantized or adapter_model(policy) is not None:
        raise UnsupportedError(
            f"{type(trainer).__name__} has loaded a second, unquantized model as its reference, which is not "
            "the model that training starts from. Pass ref_model=optlinear.reference_model(model) if it "
            "takes one. Otherwise give the model an adapter, or install an earlier version of TRL."
        )


def _building(trainer: type, stock: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = given_arguments(stock, self, *args, **kwargs)
        model, plain = given.get("model"), [adapter_model(given.get("ref_model"))]
        if (
            getattr(given.get("args"), "use_vllm", False)
            and isinstance(model, nn.Module)
            and is_prepared(model)
        ):
            _require_weight_sync(trainer)
        own = adapter_model(model)
        if own is not None and given.get("peft_config") and changes_nothing(own, selected_names(own)):
            # TRL refuses to add a second adapter, but an untrained one of ours can simply be switched off.
            plain.append(own)
        with passing_as_plain(*plain), references.making():
            stock(self, *args, **kwargs)
        if given.get("ref_model") is None:
            _check_reference(self, model)
        if (own := adapter_model(getattr(self, "model", None))) is not None:
            references.drop_if_idle(own)

    return __init__


def _on_plain_model(stock: Function) -> Function:
    """Hide the adapters from a method that would read `base_model.model`, which is too deep in our models."""

    def call(self: Any, unwrapped_model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        own = adapter_model(unwrapped_model)
        with passing_as_plain(own):
            return stock(self, unwrapped_model if own is None else own, *args, **kwargs)

    return call


def _trainer_patches(name: str, module: Any) -> list[Patch]:
    trainer = getattr(module, name)
    found = [Patch(trainer, "__init__", "model args", partial(_building, trainer))]
    if name == "DistillationTrainer":
        found.append(Patch(trainer, "_get_last_hidden_state", "unwrapped_model", _on_plain_model))
    return found


def _hash_module(stock: Function) -> Function:
    """TRL caches a reference's log-probabilities under this hash of its state dict, which lacks the base."""

    def hash_module(module: nn.Module) -> str:
        if not (weights := frozen_weights(module)):
            return stock(module)
        model, digest = unwrap(module), hashlib.sha256()
        for weight in weights:
            digest.update(weight.format.spec.encode())
            for start, stop in row_chunks(range(len(weight.own)), weight.width):
                digest.update(weight.own_packed(start, stop).cpu().numpy().tobytes())
        with ranks.alone(all(weight.placement.shards == 1 for weight in weights)):
            shards = ranks.exchange("Hashing the base", digest.hexdigest())
        settings = [(repr(adapter), host.active) for _, host, _, adapter in named_adapters(model, Adapter)]
        return hashlib.sha256(repr((stock(module), shards, settings)).encode()).hexdigest()

    return hash_module


def _gathering_head(stock: Function) -> Function:
    """Skip TRL's ZeRO-3 gather of the head's weight, which fails if an adapter has gathered it already."""

    def gather(*params: Tensor | None) -> Any:
        held = (p.source if isinstance(p, fused_head.WidenedTable) else p for p in params)
        return stock(*(p if p is not None and is_under_zero3(p) else None for p in held))

    return gather


def _utils_patches(utils: Any) -> list[Patch]:
    return [
        Redirect(utils, "hash_module", "module", _hash_module),
        Redirect(utils, "maybe_gather_lm_head_ctx", "params", _gathering_head),
        *fused_head.patches(utils),
    ]


MODULES: list[tuple[str, Callable[[Any], list[Patch]]]] = [
    *((f"trl.{module}", partial(_trainer_patches, name)) for module, name in _TRAINERS.items()),
    ("trl.trainer.utils", _utils_patches),
    ("trl.trainer.distillation_trainer", fused_head.distillation_patches),
]

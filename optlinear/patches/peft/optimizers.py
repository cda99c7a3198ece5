"""PEFT's optimizers on a model with our adapters. PEFT's own code makes them, and takes their steps."""

import re
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from optlinear.errors import CheckpointError
from optlinear.layers.ownership import ownership
from optlinear.model.checkpoints import START_ANEW
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function
from optlinear.patches.peft.stand_in import stand_in, without_lora

HAS_OUR_ADAPTERS = Gate(
    "A module with our adapters", lambda model: ownership(model).adapters in ("ours", "both"), "model"
)

_FACTOR = re.compile(r"(?P<layer>.*)\.(?P<field>lora_(embedding_)?[AB])\.(?P<adapter>[^.]+)(\.weight)?")
# The lists in a group of LoRA-FA's, which have an item for each parameter.
_LISTS = ("params", "names", "scaling_factors")


class _Member(NamedTuple):
    """One item of each of those lists."""

    parameter: Tensor
    name: str
    scale: float | None


def on_stand_in(stock: Function) -> Function:
    def create(model: nn.Module, *args: Any, **kwargs: Any) -> Optimizer:
        return stock(stand_in(model), *args, **kwargs)

    return create


def create_lorafa_optimizer(stock: Function) -> Function:
    def create(model: nn.Module, *args: Any, **kwargs: Any) -> Optimizer:
        optimizer = stock(stand_in(model), *args, **kwargs)
        for group in optimizer.param_groups:
            members = _in_pairs(_members(group))
            group.update(zip(_LISTS, map(list, zip(*members, strict=True)), strict=True))
        optimizer.register_load_state_dict_pre_hook(_match_by_name)
        return optimizer

    return create


def _members(group: dict[str, Any]) -> list[_Member]:
    # ZeRO puts one flat tensor in the place of all parameters.
    return list(map(_Member._make, zip(*(group[name] for name in _LISTS), strict=False)))


def _in_pairs(members: list[_Member]) -> list[_Member]:
    """Order and name the parameters so that a step finds each A with its B.

    A step takes any two parameters in a row that have "lora" in their names for such a pair, and keeps their
    state under what comes before that word. DoRA's magnitudes or a second adapter would upset both.
    """
    others: list[_Member] = []
    pairs: dict[str, list[_Member]] = {}
    for member in members:
        factor = _FACTOR.fullmatch(member.name)
        if factor is None or member.scale is None:
            others.append(member._replace(name=without_lora(member.name)))
            continue
        layer, adapter = factor["layer"], factor["adapter"]
        owner = layer if adapter == "default" else f"{layer}.{adapter}"
        name = without_lora(owner) + member.name.removeprefix(layer)
        pairs.setdefault(owner, []).append(member._replace(name=name))
    return [*others, *(member for pair in pairs.values() for member in pair)]


def _state_key(name: str) -> str:
    before, word, _ = name.partition("lora")
    return before + word


def _bare(key: object) -> str:
    """Without the prefix of a `PeftModel`, which transformers' own `add_adapter` does not give."""
    return re.sub(r"^(base_model\.model\.)+", "", str(key))


def _match_by_name(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Fit a saved state to this optimizer, though that run may have had other frozen parameters.

    torch would take over the saved names by position, and leave a state that is kept by name on its device.
    """
    members = [member for group in optimizer.param_groups for member in _members(group)]
    # B comes last in its pair, and the state is B's.
    known = {_bare(_state_key(member.name)): member for member in members}
    state = {}
    for key, values in saved["state"].items():
        # Looking a parameter up, as ZeRO does, leaves an empty entry.
        if not values:
            continue
        member = known.get(_bare(key))
        moments = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        if member is None or any(moment.shape != member.parameter.shape for moment in moments.values()):
            raise CheckpointError(
                f"The saved optimizer has a state for {key!r}, which fits none of the parameters that "
                f"LoRA-FA has here. {START_ANEW}"
            )
        moved = {name: moment.to(member.parameter) for name, moment in moments.items()}
        state[_state_key(member.name)] = values | moved
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        # torch refuses this itself.
        return saved
    pairs = zip(saved["param_groups"], optimizer.state_dict()["param_groups"], strict=True)
    groups = [old | {name: own[name] for name in _LISTS} for old, own in pairs]
    return {"state": state, "param_groups": groups}

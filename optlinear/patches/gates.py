"""The questions that decide whether a patch acts on a call. Other models never reach a patch's code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optlinear.layers.ownership import ownership
from optlinear.loading.scope import blocks


@dataclass(frozen=True)
class Gate:
    """Which calls a patch acts on.

    Attributes:
        text: Those calls, in the manual's words.
        is_open: The test, which is given the subject. None if the patch can only tell as the call goes on.
        subject: A parameter of the target, or an attribute of one, such as "self.model".
    """

    text: str
    is_open: Callable[[Any], bool] | None = None
    subject: str = ""


INSIDE_INIT = Gate("This thread is inside `Init`", lambda _: bool(blocks.get()))


def has_base(subject: str) -> Gate:
    return Gate("A frozen base", lambda model: ownership(model).has_base, subject)


def is_from_init(subject: str) -> Gate:
    return Gate("A model from `Init`", lambda model: ownership(model).is_from_init, subject)


def has_role(subject: str) -> Gate:
    return Gate("A frozen model, or a part of one", lambda model: ownership(model).role is not None, subject)


def is_whole(subject: str) -> Gate:
    return Gate("A frozen model", lambda model: ownership(model).role == "whole", subject)


def is_adapter_model(subject: str) -> Gate:
    return Gate("A model with our adapters", lambda model: ownership(model).is_adapter_model, subject)

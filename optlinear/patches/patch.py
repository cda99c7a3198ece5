"""What a row of the table of patches says."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from optlinear.patches.gates import Gate

Function = Callable[..., Any]


class When(Enum):
    """When a patch is installed. Each value is a heading in the manual."""

    INSIDE_INIT = "While any thread is inside `Init`"
    FIRST_MODEL = "From the first model that is loaded or frozen"
    FIRST_INIT = "From the first `Init` or frozen model, as soon as the library is imported"
    EXPERT_PARALLEL = "From the first model with `expert_parallel=True`, as soon as the library is imported"
    SCRIPT = "Under `optlinear run`, as soon as the library is imported"


class How(Enum):
    """What a patch changes.

    Attributes:
        ATTRIBUTE: A function, method or property is replaced on its owner.
        CODE: A function's code is replaced, since others have imported the function by name.
        NEW_NAME: A class gets a name that it does not have.
        AUTOGRAD_FUNCTION: A module gets a stand-in for a function of which it calls only `apply`.
        CLASS: A module gets a stand-in for a class.
    """

    ATTRIBUTE, CODE, NEW_NAME, AUTOGRAD_FUNCTION, CLASS = range(5)


@dataclass(frozen=True, eq=False)
class Patch:
    """One change to another library.

    Attributes:
        targets: Names such as "peft:PeftModel.load_adapter". They are text, so that no library is imported.
        parameters: The names, between spaces, that each target's signature must have.
        gate: The calls on which it acts. All others go straight to the original.
        wrap: Makes the replacement from the original. For a new name it gets the class and that name.
        why: One sentence for the manual.
        check: How it would show that the patch no longer has its effect, though its target looks the same.
        owners: Gives the classes to patch, from the one that the target names and from the model's class.
        doors: For `FIRST_INIT`, what refuses a frozen model if a target has changed, beside the target
            itself and its class's constructor. With None there is only a warning, and `check` says why.
        needs_ranks: It matters only in a launch, so in one process a changed target is passed over.
        since: For `FIRST_INIT`, the first version of the library that has the targets, if not all have.
    """

    targets: tuple[str, ...]
    parameters: str
    when: When
    gate: Gate
    wrap: Callable[..., object]
    why: str
    check: str = ""
    how: How = How.ATTRIBUTE
    owners: Callable[[type, type | None], Iterable[type]] | None = None
    doors: tuple[str, ...] | None = ()
    needs_ranks: bool = False
    since: str = ""


def subclasses(cls: type) -> list[type]:
    """The class, and all that derive from it."""
    found = [cls]
    for known in found:
        children: list[type] = known.__subclasses__()
        found += [child for child in children if child not in found]
    return found


def given_arguments(function: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by name, with the defaults. A wrong call is left for the function to refuse."""
    parameters = inspect.signature(function).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return defaults | dict(zip(parameters, args, strict=False)) | kwargs

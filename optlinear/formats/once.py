"""Caching memory whose address native code holds."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def one_for_all(make: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like `functools.cache`, but all threads get the same result.

    Under `functools.cache`, threads that miss together each get their own, and only one of those is kept.
    This takes no lock, so a fork cannot leave one held.
    """
    made: dict[Hashable, _Result] = {}

    @wraps(make)
    def get(*arguments: Hashable) -> _Result:
        if arguments in made:
            return made[arguments]
        return made.setdefault(arguments, make(*arguments))  # type: ignore[arg-type, call-arg]

    get.cache_clear = made.clear  # type: ignore[attr-defined]
    return cast(Callable[_Arguments, _Result], get)

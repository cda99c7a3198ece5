"""The error for a transformers version whose internals have moved."""

from importlib.metadata import version

from optlinear.errors import UnsupportedError

TESTED = "5.27"


def moved(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"transformers {version('transformers')} has changed {what}, which optlinear relies on, so a load "
        f"could be wrong. Install transformers=={TESTED}.*, or upgrade optlinear."
    )

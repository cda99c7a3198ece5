"""Which `Init` block, if any, this thread is in."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# Innermost last. None means that the blocks beneath it are suspended.
blocks: ContextVar[tuple[Any, ...]] = ContextVar("optlinear_blocks", default=())


def current_block() -> Any:
    stack = blocks.get()
    return stack[-1] if stack else None


@contextmanager
def suspended() -> Iterator[None]:
    """Build plain modules, as outside any block."""
    token = blocks.set((*blocks.get(), None))
    try:
        yield
    finally:
        blocks.reset(token)

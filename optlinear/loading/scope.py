"""Which `Init` block, if any, this thread is in."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from optlinear.basics.scoped import scoped
from optlinear.config import Settings
from optlinear.layers.linear import OptimizedLinear

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class Block(Protocol):
    """What the patches hand over to."""

    @property
    def settings(self) -> Settings: ...

    def _note_layer(self, layer: OptimizedLinear) -> None: ...

    def _from_pretrained(self, stock: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any: ...

    def _from_config(
        self, stock: Callable[..., Any], cls: type, /, config: "PreTrainedConfig", **kwargs: Any
    ) -> "PreTrainedModel": ...


# Innermost last. None means that the blocks beneath it are suspended.
blocks: ContextVar[tuple[Block | None, ...]] = ContextVar("optlinear_blocks", default=())


def current_block() -> Block | None:
    stack = blocks.get()
    return stack[-1] if stack else None


def suspended() -> AbstractContextManager[None]:
    """Build plain modules, as outside any block."""
    return scoped(blocks, (*blocks.get(), None))

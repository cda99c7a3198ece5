"""The tile of tokens that this thread is working on, for the layers that must know."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Shared:
    """What the tiles of one call share: each layer's random seed, and the noise that was drawn from it."""

    tokens: int
    seeds: dict[object, int] = field(default_factory=dict)
    noise: dict[object, Tensor] = field(default_factory=dict)


@dataclass
class Tile:
    """Tokens `[start, start + size)`. With `is_replay` it is being run again, for its backward."""

    start: int
    size: int
    shared: Shared
    is_replay: bool
    _calls: Counter[int] = field(default_factory=Counter)

    def noise(self, layer: object, new_seed: Callable[[], int], draw: Callable[[int, int], Tensor]) -> Tensor:
        """This tile's rows of `draw(seed, tokens)`: the noise that `layer` would get with no tiles."""
        self._calls[id(layer)] += 1
        key, shared = (id(layer), self._calls[id(layer)]), self.shared
        if self.start == 0:
            shared.seeds[key] = new_seed()
        if key not in shared.seeds:
            return draw(new_seed(), self.size)
        if key not in shared.noise:
            shared.noise[key] = draw(shared.seeds[key], shared.tokens)
        return shared.noise[key][self.start : self.start + self.size]


class _Current(threading.local):
    tile: Tile | None = None


_current = _Current()
# What each tile runs in, inside its own checkpoint. A block that keeps its activations sets it.
around_tiles: ContextVar[Callable[[], AbstractContextManager[object]]] = ContextVar(
    "optlinear_around_tiles", default=nullcontext
)


def current_tile() -> Tile | None:
    return None if torch.compiler.is_compiling() else _current.tile


def in_replayed_tile() -> bool:
    tile = current_tile()
    return tile is not None and tile.is_replay


@contextmanager
def working_on(tile: Tile) -> Iterator[None]:
    outer, _current.tile = _current.tile, tile
    try:
        with around_tiles.get()():
            yield
    finally:
        _current.tile = outer

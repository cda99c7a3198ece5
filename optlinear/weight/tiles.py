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
    _calls: Counter[tuple[int, str]] = field(default_factory=Counter)

    def seed(self, layer: object, purpose: str, new_seed: Callable[[], int]) -> int | None:
        """The seed that this call would get with no tiles. None if the first tile had no such call."""
        self._calls[id(layer), purpose] += 1
        key = id(layer), purpose, self._calls[id(layer), purpose]
        if self.start == 0:
            self.shared.seeds[key] = new_seed()
        return self.shared.seeds.get(key)

    def noise(self, layer: object, new_seed: Callable[[], int], draw: Callable[[int, int], Tensor]) -> Tensor:
        """This tile's rows of `draw(seed, tokens)`: the noise that `layer` would get with no tiles."""
        seed, noise = self.seed(layer, "noise", new_seed), self.shared.noise
        if seed is None:
            return draw(new_seed(), self.size)
        if seed not in noise:
            noise[seed] = draw(seed, self.shared.tokens)
        return noise[seed][self.start : self.start + self.size]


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

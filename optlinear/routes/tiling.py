"""Running an MLP, experts or a norm (a "part") on a few hundred tokens (a "tile") at a time.

The part's inputs are saved once, before anything is computed, and each tile is a checkpoint of its own. So a
block that ends with the part is recomputed only up to it, and backward holds one tile's activations at a
time. The graph is the part's own, so hooks on parameters, engines and `torch.autograd.grad` see no change.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from optlinear.config import ActivationConfig
from optlinear.interop.checkpoints import has_inner_hooks, is_selective
from optlinear.interop.engines import is_under_zero3
from optlinear.interop.own_code import has_global_hooks, runs_own_code
from optlinear.interop.transforms import may_be_transformed
from optlinear.layers.host import WeaklyBound
from optlinear.layers.sites import find_sites, frozen_weights
from optlinear.log import warn
from optlinear.routes.modes import Modes
from optlinear.routes.token_parts import in_one_row, keeps_tokens_apart, token_dims
from optlinear.weight.tiles import Shared, Tile, current_tile, working_on

DEFAULTS = ActivationConfig()


@dataclass
class BlockTiles:
    """How one call of a block is tiled. Its recomputation must do the same, whatever has changed since.

    Attributes:
        obstacles: For each part that has been called, what `_obstacle` said then.
    """

    config: ActivationConfig
    obstacles: dict[nn.Module, str | None] = field(default_factory=dict)


class _Scope(threading.local):
    block: BlockTiles | None = None


_scope = _Scope()


@contextmanager
def tiling(block: BlockTiles) -> Iterator[None]:
    """Parts that are called inside the block are tiled."""
    outer, _scope.block = _scope.block, block
    try:
        yield
    finally:
        _scope.block = outer


def is_tiled(tokens: int) -> bool:
    """Whether a block's parts would now take so many tokens on a CPU in several tiles."""
    size = None if _scope.block is None else _scope.block.config.tile_size(on_gpu=False)
    return size is not None and tokens > size


class _Split(torch.autograd.Function):
    """Saves the inputs whole, and gives all tiles of the first, then all of the second, and so on."""

    @staticmethod
    def forward(ctx: Any, sizes: list[int], dim: int, *wholes: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*wholes)
        ctx.count, ctx.dim, ctx.unpacked = len(sizes), dim, None
        tiles = [whole.split(sizes, dim) for whole in wholes]
        constant = (own for own, needs in zip(tiles, ctx.needs_input_grad[2:], strict=True) if not needs)
        ctx.mark_non_differentiable(*itertools.chain(*constant))
        return tuple(itertools.chain(*tiles))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.unpacked, count = None, ctx.count
        needs = enumerate(ctx.needs_input_grad[2:])
        return (
            None,
            None,
            *(torch.cat(grads[i * count : (i + 1) * count], ctx.dim) if n else None for i, n in needs),
        )


class _Call:
    """One call of a part, in tiles of `sizes` along `dim`."""

    def __init__(self, function: Callable[..., Tensor], sizes: list[int], dim: int, modes: Modes) -> None:
        self.function, self.sizes, self.dim, self.modes = function, sizes, dim, modes
        self.starts, self.shared = [0, *itertools.accumulate(sizes)], Shared(sum(sizes))
        self.tiles: Sequence[Tensor] = ()
        self.node: Any = None
        self.is_done = False

    def run(self, wholes: Sequence[Tensor]) -> Tensor:
        self.tiles = _Split.apply(self.sizes, self.dim, *wholes)
        self.node = next((tile.grad_fn for tile in self.tiles if tile.requires_grad), None)
        # It tells `checkpoint` which device's random numbers to replay.
        marker = wholes[0].new_empty(0)
        outputs = []
        for index in range(len(self.sizes)):
            # Save the marker outside the block's own checkpoint, which would otherwise recompute up to this
            # point.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                outputs.append(checkpoint(partial(self._tile, index), marker, use_reentrant=False))
        self.is_done, self.tiles = True, self.tiles if self.node is None else ()
        self.shared.noise.clear()
        return torch.cat(outputs, self.dim)

    def _tile(self, index: int, marker: Tensor) -> Tensor:
        start, size, node = self.starts[index], self.sizes[index], self.node
        if self.tiles:
            inputs = self.tiles[index :: len(self.sizes)]
        else:
            # A checkpoint gives each recomputed tensor only once, so keep them for the other tiles.
            node.unpacked = node.unpacked or [whole.detach() for whole in node.saved_tensors]
            pairs = zip(node.unpacked, node.needs_input_grad[2:], strict=True)
            inputs = [whole.narrow(self.dim, start, size).requires_grad_(needs) for whole, needs in pairs]
        with working_on(Tile(start, size, self.shared, self.is_done)), self.modes.restored():
            return self.function(*inputs)


def _with_tensors(module: nn.Module, values: list[Any], names: Sequence[str], *tensors: Tensor) -> Tensor:
    """Call `module` with `tensors` wherever `values` has `...`. The last values are passed by `names`."""
    fed, count = iter(tensors), len(values) - len(names)
    values = [next(fed) if value is ... else value for value in values]
    return type(module).forward(module, *values[:count], **dict(zip(names, values[count:], strict=True)))


def _obstacle(module: nn.Module) -> str | None:
    """The reason why the module cannot be called once for each tile, or None."""
    if is_under_zero3(module):
        return "ZeRO-3 would gather its parameters for each tile"
    inner = [m for m in module.modules() if m is not module]
    if has_inner_hooks(inner) or not all(is_replaceable(m) for m in inner):
        return "a module inside it has a hook or a forward of its own, which would see single tiles"
    if inner and has_global_hooks():
        return "a hook on all modules would see single tiles"
    if not all(map(runs_own_code, {type(m) for m in module.modules()})):
        return "its code has been patched, and the patch would see single tiles"
    spans = {w.bucket.span if w.bucket else w.tag for w in frozen_weights(module) if w.placement.shards > 1}
    return "its sharded weights are too many to hold at once" if len(spans) > 1 else None


def _own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def is_replaceable(module: nn.Module) -> bool:
    """Whether the module runs its class's `forward`, tiled or not."""
    forward = module.__dict__.get("forward")
    is_stock = isinstance(forward, MethodType) and forward.__func__ is type(module).forward
    is_ours = isinstance(forward, Tiled) or (
        isinstance(forward, WeaklyBound) and forward.function is _own_forward
    )
    return forward is None or is_stock or is_ours


class Tiled:
    """The `forward` of a part. It is the part's own, except in a `tiling` block with more than one tile.

    Attributes:
        config: For a part outside the blocks, what stands in for the `tiling` block while it trains.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.config: ActivationConfig | None = None
        self._experts = max((site.shape[0] for site in find_sites(module)), default=1)
        self._verdicts: dict[object, bool] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module.training and not torch.compiler.is_compiling() and current_tile() is None:
            block = _scope.block
            if block is None and self.config is not None and torch.is_grad_enabled():
                block = BlockTiles(self.config)
            if block is not None and (y := self._in_tiles(module, block, args, kwargs)) is not None:
                return y
        return type(module).forward(module, *args, **kwargs)

    def _in_tiles(
        self, module: nn.Module, block: BlockTiles, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        config, given = block.config, [*args, *kwargs.values()]
        tensors = [value for value in given if not isinstance(value, bool | None)]
        if not tensors or any(type(value) is not Tensor for value in tensors) or may_be_transformed():
            return None
        dims, size = token_dims(tensors[0]), config.tile_size(not tensors[0].is_cpu, self._experts)
        leading = tensors[0].shape[:dims]
        if (
            dims < 1
            or size is None
            or leading.numel() <= size
            or any(t.shape[:dims] != leading for t in tensors)
        ):
            return None
        values = [... if isinstance(value, Tensor) else value for value in given]
        kinds = [(t.shape[dims:], t.is_floating_point()) for t in tensors]
        key = (*values, *kwargs, dims, *kinds, *map(type, module.modules()))
        if module not in block.obstacles:
            block.obstacles[module] = _obstacle(module)
        if (obstacle := block.obstacles[module]) is not None:
            if config is not DEFAULTS:
                warn(f"{type(module).__name__} is not tiled, since {obstacle}.")
            return None
        if key not in self._verdicts:
            self._verdicts[key] = keeps_tokens_apart(module, args, kwargs)
        if not self._verdicts[key] or is_selective():
            return None
        count = -(-leading.numel() // size)
        sizes = [len(range(index, leading.numel(), count)) for index in range(count)]
        call = _Call(
            partial(_with_tensors, module, values, list(kwargs)), sizes, dims - 1, Modes(module.modules())
        )
        y = call.run([in_one_row(tensor, dims) for tensor in tensors])
        return y.view(*leading, *y.shape[dims:])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # While unpickling the module is incomplete, so it gets a plain `forward`. The next checkpointed pass
        # tiles it again.
        return WeaklyBound, (_own_forward, self.module())

"""Running an MLP, experts or a norm (a "part") on a few hundred tokens (a "tile") at a time.

The part's inputs are saved once, before anything is computed, and each tile is a checkpoint of its own. So a
block that ends with the part is recomputed only up to it, and backward holds one tile's activations at a
time. The graph is the part's own, so hooks on parameters, engines and `torch.autograd.grad` see no change.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from optlinear.config import ActivationConfig
from optlinear.layers.sites import find_sites
from optlinear.layers.state import find_marks
from optlinear.log import warn
from optlinear.routes.decisions import CallObstacle, decide
from optlinear.routes.table import TILES
from optlinear.routes.tile_obstacles import PartCall, Trials
from optlinear.routes.token_parts import in_one_row
from optlinear.routes.untouched import StandIn, class_forward
from optlinear.weight.pass_log import Modes, PassLog, current_log
from optlinear.weight.tiles import Shared, Tile, current_tile, working_on

DEFAULTS = ActivationConfig()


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
        self.logs = [PassLog(None) for _ in sizes]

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
        tile, log = Tile(start, size, self.shared, self.is_done), self.logs[index]
        with working_on(tile), self.modes.restored(), log.running(self.is_done):
            return self.function(*inputs)


def untiled_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    marks = None if torch.compiler.is_compiling() else find_marks(module)
    forward = class_forward if marks is None or marks.fused_forward is None else marks.fused_forward
    return forward(module, *args, **kwargs)


def _with_tensors(module: nn.Module, values: list[Any], names: Sequence[str], *tensors: Tensor) -> Tensor:
    """Call `module` with `tensors` wherever `values` has `...`. The last values are passed by `names`."""
    fed, count = iter(tensors), len(values) - len(names)
    values = [next(fed) if value is ... else value for value in values]
    return untiled_forward(module, *values[:count], **dict(zip(names, values[count:], strict=True)))


class Tiled(StandIn):
    """The `forward` of a part. It tiles only a long batch in a checkpointed block.

    Attributes:
        config: For a part outside the blocks, how it is tiled while it trains.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(untiled_forward, module)
        self.config: ActivationConfig | None = None
        self._experts = max((site.shape[0] for site in find_sites(module)), default=1)
        self._trials = Trials()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        config = self._present_config() if module.training else None
        if config is None:
            return untiled_forward(module, *args, **kwargs)
        call = PartCall(config, args, kwargs, self._experts, self._trials)
        obstacle = decide(TILES, module, call).obstacle
        if obstacle is None:
            return _in_tiles(module, call)
        # Someone who has asked for tiles should hear that a part cannot have them.
        if config is not DEFAULTS and not isinstance(obstacle, CallObstacle):
            warn(f"{type(module).__name__} is not tiled, since {obstacle.reason}.")
        return untiled_forward(module, *args, **kwargs)

    def _present_config(self) -> ActivationConfig | None:
        if torch.compiler.is_compiling() or current_tile() is not None:
            return None
        log = current_log()
        if log is not None:
            return log.config
        return self.config if torch.is_grad_enabled() else None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # While unpickling the module is incomplete, so it gets an untiled `forward`. The next checkpointed
        # pass tiles it again.
        return StandIn, (untiled_forward, self.module())


def _in_tiles(module: nn.Module, call: PartCall) -> Tensor:
    leading, size = call.leading, call.tile_size
    assert size is not None
    count = math.ceil(leading.numel() / size)
    # Even tiles, so that the last is not a tiny one.
    each, extra = divmod(leading.numel(), count)
    sizes = [each + 1] * extra + [each] * (count - extra)
    function = partial(_with_tensors, module, call.values, list(call.kwargs))
    tiles = _Call(function, sizes, len(leading) - 1, Modes(module.modules()))
    y = tiles.run([in_one_row(tensor, len(leading)) for tensor in call.tensors])
    return y.view(*leading, *y.shape[len(leading) :])

"""Why a part of a block is not run in tiles. The cheap tests come first."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.config import ActivationConfig
from optlinear.interop import checkpoints
from optlinear.interop.engines import is_under_zero3
from optlinear.interop.trainers import is_stock_module
from optlinear.interop.transforms import may_be_transformed
from optlinear.layers.experts import owned_experts
from optlinear.layers.sites import frozen_weights
from optlinear.layers.state import Obstacle, marks_of
from optlinear.routes.decisions import CallObstacle
from optlinear.routes.parts import norms
from optlinear.routes.token_parts import candidates, is_norm, keeps_tokens_apart, token_dims
from optlinear.routes.untouched import has_own_forward, patched, touched
from optlinear.selection.structure import find_blocks

_ZERO3 = Obstacle("ZeRO-3 would gather its parameters for each tile", "Use ZeRO stage 2, and shard the base")
_OWN_FORWARD = Obstacle("it has a forward of its own", "Remove that")
_MANY_SPANS = Obstacle("its sharded weights are too many to hold at once")
_ODD_ARGUMENTS = CallObstacle("it is given something other than plain tensors with a row for each token")
_IN_ROUNDS = CallObstacle("its tokens go to other ranks, in rounds of at most two tiles")
_SWITCHED_OFF = CallObstacle("tile_tokens is None")
_SHORT = CallObstacle("the batch fits in one tile")
_FUSED = CallObstacle("it is fused, and so keeps only its input anyway")
_SELECTIVE = CallObstacle("selective checkpointing counts its operations")
_MIXES_TOKENS = CallObstacle("in a trial it did not treat each token on its own")


class PartCall:
    """One call of a part.

    Attributes:
        tensors: The arguments that are not flags or None.
        values: All arguments, with `...` for each tensor.
        experts: How many experts share the part's tokens.
    """

    def __init__(
        self,
        config: ActivationConfig,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        experts: int,
        trials: "Trials",
    ) -> None:
        self.config, self.args, self.kwargs, self.experts, self.trials = config, args, kwargs, experts, trials
        given = [*args, *kwargs.values()]
        self.tensors = [value for value in given if not isinstance(value, bool | None)]
        self.values = [... if isinstance(value, Tensor) else value for value in given]

    @property
    def leading(self) -> torch.Size:
        """The sizes that count tokens."""
        return self.tensors[0].shape[: token_dims(self.tensors[0])]

    @property
    def tile_size(self) -> int | None:
        return self.config.tile_size(not self.tensors[0].is_cpu, self.experts)


class Trials:
    """One part's trials. Each holds for one kind of call, and for the code that it ran."""

    def __init__(self) -> None:
        # The verdict, and the most tokens that it holds for.
        self._known: dict[object, tuple[bool, float]] = {}

    def pass_for(self, part: nn.Module, call: PartCall) -> bool:
        dims, tokens = len(call.leading), call.leading.numel()
        kinds = [(tensor.shape[dims:], tensor.is_floating_point()) for tensor in call.tensors]
        code = [type(module).forward for module in part.modules()]
        key = (*call.values, *call.kwargs, dims, *kinds, *code)
        passes, most_tokens = self._known.get(key, (True, 0))
        if passes and tokens > most_tokens:
            # A user's own code may treat later tokens differently, so it is tried at this batch's length.
            is_stock = all(map(is_stock_module, part.modules()))
            length = None if is_stock else 1 << (tokens - 1).bit_length()
            passes = keeps_tokens_apart(part, call.args, call.kwargs, length)
            self._known[key] = passes, length or math.inf
        return passes


def checkpointed_parts(model: nn.Module) -> list[nn.Module]:
    blocks = find_blocks(model).values()
    return [part for block in blocks if _is_checkpointed(block) for part in candidates(block)]


def _is_checkpointed(block: nn.Module) -> bool:
    return checkpoints.checkpoint_attribute(block) is not None


def _input_obstacle(call: PartCall) -> Obstacle | None:
    if not call.tensors or any(type(value) is not Tensor for value in call.tensors) or may_be_transformed():
        return _ODD_ARGUMENTS
    leading, size = call.leading, call.tile_size
    if call.tensors[0].dim() < 2 or any(tensor.shape[: len(leading)] != leading for tensor in call.tensors):
        return _ODD_ARGUMENTS
    if size is None:
        return _SWITCHED_OFF
    return _SHORT if leading.numel() <= size else None


def _part_obstacle(part: nn.Module) -> Obstacle | None:
    if is_under_zero3(part):
        return _ZERO3
    if owned_experts(part):
        return _IN_ROUNDS
    modules = list(part.modules())
    # The part's own hooks run around all its tiles. Those inside would see single tiles.
    obstacle = touched(modules[1:]) if len(modules) > 1 else None
    obstacle = obstacle or patched(dict.fromkeys(map(type, modules)))
    if obstacle is not None:
        return obstacle
    sharded = [weight for weight in frozen_weights(part) if weight.placement.shards > 1]
    spans = {weight.bucket.span if weight.bucket else weight.tag for weight in sharded}
    return _MANY_SPANS if len(spans) > 1 else None


def of_tiles(part: nn.Module, call: PartCall | None) -> Obstacle | None:
    if call is None:
        return _OWN_FORWARD if has_own_forward(part) else _part_obstacle(part)
    obstacle = _input_obstacle(call) or _part_obstacle(part)
    if obstacle is not None:
        return obstacle
    if checkpoints.is_selective():
        return _SELECTIVE
    if marks_of(part).fused_forward and is_norm(part) and norms.obstacle(part, call.tensors[0]) is None:
        return _FUSED
    return None if call.trials.pass_for(part, call) else _MIXES_TOKENS

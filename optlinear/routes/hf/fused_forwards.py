"""The `forward` of a known decoder block: in training, and for the length of a call of `generate`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from optlinear.interop import checkpoints
from optlinear.interop.own_code import runs_own_code
from optlinear.kernels.decoder_block import FusedBlock
from optlinear.layers.host import WeaklyBound
from optlinear.layers.linear import OptimizedLinear
from optlinear.routes.block_obstacles import code_obstacle
from optlinear.routes.block_step import BlockCall, is_checkpointed_with_cache
from optlinear.routes.decisions import PassLog, current_log, decide
from optlinear.routes.head import decoding_head_forward, head_forward
from optlinear.routes.table import FUSED_BLOCK, FUSED_DECODING
from optlinear.weight import forks
from optlinear.weight.passes import in_backward

# A checkpoint that the user's own code makes has no log. So each block gets one for each pass, which is
# known by its rotary cosines.
_logs_by_pass = WeakIdKeyDictionary()
_turn = forks.Lock()
_replacements: WeakKeyDictionary[nn.Module, "_Replacement"] = WeakKeyDictionary()


def _with_log(block: nn.Module, options: dict[str, Any]) -> AbstractContextManager[None]:
    if current_log() is not None:
        return nullcontext()
    logs = _logs_by_pass.setdefault(options["position_embeddings"][0], defaultdict(partial(PassLog, None)))
    return logs[id(block)].running(is_repeat=in_backward())


def _training_step(own_forward: Callable[..., Any], block: nn.Module, /, *args: Any, **options: Any) -> Any:
    call = BlockCall(block, args, options)
    with _with_log(block, options):
        verdict = decide(FUSED_BLOCK, block, call)
    return call.run() if verdict.is_taken else own_forward(block, *args, **options)


def training_forward(block: nn.Module, *args: Any, **options: Any) -> Any:
    """A known block's `forward`. In eval mode it is the model's own."""
    own = type(block).forward
    if torch.compiler.is_compiling() or not block.training or options.get("position_embeddings") is None:
        return own(block, *args, **options)
    checkpoint = checkpoints.checkpoint_in_forward(block)
    if checkpoint is None or is_checkpointed_with_cache(block, options):
        return _training_step(own, block, *args, **options)
    # The class's `forward` is wrapped in its checkpoint, which must go around the fused step too.
    if not runs_own_code(type(block)) or not hasattr(own, "__wrapped__"):
        return own(block, *args, **options)
    return checkpoint(partial(_training_step, own.__wrapped__, block, **options), *args)


class _Decoding:
    """A known block's `forward` for one call of `generate`."""

    def __init__(self) -> None:
        self._last: FusedBlock | None = None

    def __call__(self, block: nn.Module, /, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return training_forward(block, *args, **options)
        call = BlockCall(block, args, options, self._last)
        if not decide(FUSED_DECODING, block, call).is_taken:
            return type(block).forward(block, *args, **options)
        fused = call.fused
        if fused is not None and fused is not self._last:
            fused.outlast()
            self._last = fused
        return call.run()


@dataclass
class _Replacement:
    """A module's `forward` while `users` calls of `generate` run, and the one that it had before."""

    forward: WeaklyBound
    before: object
    users: int = 0


def _replace(module: nn.Module, known: set[type]) -> _Replacement | None:
    before = vars(module).get("forward")
    replacement = _replacements.get(module)
    if replacement is not None and replacement.forward is before:
        return replacement
    function = getattr(before, "function", None)
    if type(module) in known and (before is None or function is training_forward):
        forward = WeaklyBound(_Decoding(), module)
    elif function is head_forward:
        forward = WeaklyBound(decoding_head_forward, module)
    else:
        return None
    vars(module)["forward"] = forward
    replacement = _replacements[module] = _Replacement(forward, before)
    return replacement


def _restore(module: nn.Module, replacement: _Replacement) -> None:
    if _replacements.get(module) is replacement:
        del _replacements[module]
    if vars(module).get("forward") is not replacement.forward:
        return
    if replacement.before is None:
        del vars(module)["forward"]
    else:
        vars(module)["forward"] = replacement.before


@contextmanager
def fused_decoding(model: PreTrainedModel) -> Iterator[None]:
    """Inside the block, the model's known blocks and its head take the cheaper route where they can.

    Of calls that overlap, the last to end restores the modules, so that none changes its route midway.
    """
    modules = list(model.modules()) if model.device.type == "cpu" else []
    bases = (module.base for module in modules if isinstance(module, OptimizedLinear))
    # An unquantized model gives transformers' own results, bit for bit.
    if all(base is None or base.format.is_dense for base in bases):
        yield
        return
    known = {cls for cls in {*map(type, modules)} if code_obstacle(cls) is None}
    used: list[tuple[nn.Module, _Replacement]] = []
    try:
        with _turn:
            for module in modules:
                replacement = _replace(module, known)
                if replacement is not None:
                    replacement.users += 1
                    used.append((module, replacement))
        yield
    finally:
        with _turn:
            for module, replacement in used:
                replacement.users -= 1
                if not replacement.users:
                    _restore(module, replacement)

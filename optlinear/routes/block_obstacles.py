"""Why a decoder block is not fused, in training or in `generate`. The cheap tests come first."""

import torch
from torch import Tensor, nn

from optlinear import kernels
from optlinear.interop import decoder_blocks
from optlinear.interop.engines import is_under_fsdp2, is_under_zero3
from optlinear.layers.host import WeaklyBound
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.state import Obstacle
from optlinear.routes.block_parts import BlockParts, read_parts
from optlinear.routes.block_step import BlockCall, is_checkpointed_with_cache, passes_trial
from optlinear.routes.decisions import CallObstacle, current_log
from optlinear.routes.untouched import patched, touched
from optlinear.training.hand_over import device_of

# On a CPU where torch's own matmul is the faster one for many rows, the kernels take no more than these.
_FEW_TOKENS = 16

_OTHER_FAMILY = Obstacle(f"only the blocks of {', '.join(decoder_blocks.FAMILIES)} are fused")
_NOT_ON_CPU = Obstacle("blocks are fused only on a CPU")
_NO_KERNELS = Obstacle("the C++ kernels are not in use", "`optlinear env` says why")
_FAST_TORCH = Obstacle("torch's own bf16 matmul is faster on this CPU, or the kernels lack its instructions")
_SPLIT = Obstacle("ZeRO-3 or FSDP2 has split it", "Use DDP, or ZeRO stage 1 or 2")
_OWN_FORWARD = Obstacle("it has a forward of its own", "Remove that")
_MOVED = Obstacle("the model was loaded on another device", "Load it on the CPU")
_TRAINS_MORE = Obstacle("one of its norms or biases is trained", "Leave those frozen")
_ODD_CALL = CallObstacle("it is not called as its model calls it")
_ODD_INPUT = CallObstacle("its input is not plain bf16", "Use no autocast to fp16, and no torch.func")
_UNREADABLE = CallObstacle("a norm or an adapter has another dtype or layout", "Cast no part of the model")
_UNTRIED = CallObstacle("it has not matched the block's own forward", 'Use attn_implementation="sdpa"')
_MANY_TOKENS = CallObstacle(f"on this CPU it serves at most {_FEW_TOKENS} tokens at a time")
_KEEPS_CACHE = CallObstacle("it is checkpointed and given a cache", "Pass use_cache=False")


def code_obstacle(cls: type) -> Obstacle | None:
    """Why no block of this class is fused: it is not a known one, or some of its code has been replaced."""
    if not decoder_blocks.is_known(cls):
        return _OTHER_FAMILY
    function = decoder_blocks.patched_function(cls)
    if function is not None:
        return Obstacle(f"{function} has been patched", "Leave that patch out")
    return patched([*decoder_blocks.classes_of(cls), OptimizedLinear])


def _place_obstacle(block: nn.Module) -> Obstacle | None:
    """What a call would show, for a block that has none."""
    device = device_of(block)
    if device is None or device.type != "cpu":
        return _NOT_ON_CPU
    if is_under_zero3(block) or is_under_fsdp2(block):
        return _SPLIT
    if not isinstance(vars(block).get("forward"), WeaklyBound | None):
        return _OWN_FORWARD
    return _NO_KERNELS if kernels.cpp_backend(torch.ones(1, device=device)) is None else None


def _parts_obstacle(parts: BlockParts | Obstacle) -> Obstacle | None:
    return parts if isinstance(parts, Obstacle) else touched(parts.skipped)


def _input_obstacle(call: BlockCall) -> Obstacle | None:
    if len(call.args) != 1 or call.args[0].dim() != 3 or call.options.get("position_embeddings") is None:
        return _ODD_CALL
    return _ODD_INPUT if call.backend is None else None


def _kernel_obstacle(call: BlockCall) -> Obstacle | None:
    if call.fused is None:
        return _UNREADABLE
    return None if passes_trial(call) else _UNTRIED


def _tokens(x: Tensor) -> int:
    return x.shape[0] * x.shape[1]


def _tiled(tokens: int) -> Obstacle | None:
    log = current_log()
    size = None if log is None or log.config is None else log.config.tile_size(on_gpu=False)
    if size is None or tokens <= size:
        return None
    return CallObstacle(
        f"a checkpointed batch of more than {size} tokens is tiled instead",
        "For speed at the cost of memory, give Init activations=ActivationConfig(tile_tokens=None)",
    )


def _trained_constant(parts: BlockParts | Obstacle) -> Obstacle | None:
    """The fused block gives gradients only to its input and its adapters."""
    if isinstance(parts, Obstacle):
        return parts
    constants = [layer.bias for layer in parts.layers] + [norm[0] for norm in parts.norms if norm]
    return _TRAINS_MORE if any(t is not None and t.requires_grad for t in constants) else None


def in_training(block: nn.Module, call: BlockCall | None) -> Obstacle | None:
    if call is None:
        return _before_training(block)
    obstacle = _input_obstacle(call) or _tiled(_tokens(call.args[0]))
    if obstacle is not None:
        return obstacle
    if kernels.fusing_backend(call.args[0]) is None:
        return _FAST_TORCH
    if is_checkpointed_with_cache(block, call.options):
        return _KEEPS_CACHE
    if any(angles.requires_grad for angles in call.options["position_embeddings"]):
        return _ODD_CALL
    return (
        code_obstacle(type(block))
        or _parts_obstacle(call.parts)
        or _trained_constant(call.parts)
        or _kernel_obstacle(call)
    )


def _before_training(block: nn.Module) -> Obstacle | None:
    obstacle = _place_obstacle(block) or code_obstacle(type(block))
    if obstacle is not None:
        return obstacle
    if kernels.fusing_backend(torch.ones(1, device="cpu")) is None:
        return _FAST_TORCH
    parts = read_parts(block, as_in_training=True)
    obstacle = _parts_obstacle(parts) or _trained_constant(parts)
    return obstacle or (None if "forward" in vars(block) else _MOVED)


def in_decoding(block: nn.Module, call: BlockCall | None) -> Obstacle | None:
    """The block's code is looked at once, when `generate` begins. Its modules are at every step."""
    if call is None:
        return _place_obstacle(block) or code_obstacle(type(block)) or _parts_obstacle(read_parts(block))
    obstacle = _input_obstacle(call)
    if obstacle is not None:
        return obstacle
    if call.backend is not None and not call.backend.fuses and _tokens(call.args[0]) > _FEW_TOKENS:
        return _MANY_TOKENS
    return _parts_obstacle(call.parts) or _kernel_obstacle(call)

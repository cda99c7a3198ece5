"""One step of a fused decoder block, and the trial that compares it with the block's own.

All but the attention is done in two native calls. The cache is transformers' own, and the attention is
torch's or transformers'.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear import kernels
from optlinear.errors import StateError
from optlinear.interop import checkpoints, decoder_blocks
from optlinear.interop.transforms import may_be_transformed
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.decoder_block import FusedBlock
from optlinear.kernels.self_checks import sample
from optlinear.layers.state import Obstacle
from optlinear.log import warn
from optlinear.routes import block_nodes
from optlinear.routes.block_parts import BlockParts, read_parts
from optlinear.routes.widening import widened_in_training

# For each class of block that has been tried, whether the fused step agreed with its own.
_trials: dict[type, bool] = {}


def backend_for(x: Tensor) -> CpuBackend | None:
    """The kernels, if `x` is bf16 and stays so, and no tangent or batch dimension would be lost in them."""
    is_cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != x.dtype
    if x.dtype != torch.bfloat16 or is_cast or may_be_transformed():
        return None
    return kernels.cpp_backend(x)


def is_checkpointed_with_cache(block: nn.Module, options: dict[str, Any]) -> bool:
    """Then only the block's own `forward` knows whether the cache may be used."""
    has_cache = any(options.get(name) is not None for name in ("cache", "past_key_values"))
    return has_cache and checkpoints.checkpoint_in_forward(block) is not None


class BlockCall:
    """One call of a known block. The block is read only when that is needed, and then once.

    Attributes:
        last: The description that the call before used, which serves again if nothing has changed.
        backend: None if the kernels cannot take the input.
    """

    def __init__(
        self, block: nn.Module, args: tuple[Any, ...], options: dict[str, Any], last: FusedBlock | None = None
    ) -> None:
        self.block, self.args, self.options, self.last = block, args, options, last
        self.backend = backend_for(args[0]) if len(args) == 1 else None
        # Not `cached_property`, which in Python 3.11 takes one lock for all threads.
        self._parts: BlockParts | Obstacle | None = None
        self._fused: FusedBlock | None = None

    @property
    def parts(self) -> BlockParts | Obstacle:
        if self._parts is None:
            self._parts = read_parts(self.block)
        return self._parts

    @property
    def fused(self) -> FusedBlock | None:
        """None if the kernels cannot read the block's tensors."""
        if self._fused is None:
            self._fused = self._describe()
        return self._fused

    def _describe(self) -> FusedBlock | None:
        parts = self.parts
        if self.backend is None or isinstance(parts, Obstacle):
            return None
        if self.last is not None and self.last.is_still(parts.layers, parts.norms, parts.head_width):
            fused = self.last
        else:
            fused = FusedBlock(self.backend, parts.layers, parts.norms, parts.head_width)
        return fused if fused.is_readable and fused.width == self.args[0].shape[2] else None

    def run(self) -> Tensor:
        fused = self.fused
        if fused is None:
            raise StateError(
                "A block's layers or adapters were changed between its forward and its backward."
            )
        return _run(fused, self.block, self.args[0], self.options)


def _is_plain_sdpa(
    attend: Callable[..., Any], mask: Tensor | None, keys: Tensor, options: dict[str, Any]
) -> bool:
    """Whether `attend` would only call torch's attention, with one mask for all heads."""
    has_extras = any(options.get(name) is not None for name in ("position_bias", "softcap"))
    if has_extras or not decoder_blocks.is_stock_sdpa(attend):
        return False
    return mask is None or mask.shape[1:] == (1, 1, keys.shape[2])


def _attend_once(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attention for one token, with the heads that share their keys as the rows of one matrix.

    torch's bf16 product with a single row is up to ten times slower than with a few.
    """
    batch, groups, _, width = keys.shape
    rows = queries.reshape(batch, groups, -1, width)
    if rows.shape[2] > 1:
        return F.scaled_dot_product_attention(rows, keys, values, mask, scale=scale).reshape(batch, 1, -1)
    twice = F.scaled_dot_product_attention(rows.expand(-1, -1, 2, -1), keys, values, mask, scale=scale)
    return twice[:, :, 0].reshape(batch, 1, -1)


def _run(fused: FusedBlock, block: Any, x: Tensor, options: dict[str, Any]) -> Tensor:
    """Like the block's own `forward`, it passes unused options on to the attention."""
    attention, options = block._modules["self_attn"], dict(options)
    queries, keys, values = block_nodes.before_attention(fused, x, *options.pop("position_embeddings"))
    mask = options.pop("attention_mask", None)
    # Later versions have renamed the cache, and tell it of the other options.
    cache, older_cache = options.pop("cache", None), options.pop("past_key_values", None)
    if cache is not None:
        keys, values = cache.update(keys, values, attention.layer_idx, kwargs=options)
    elif older_cache is not None:
        keys, values = older_cache.update(keys, values, attention.layer_idx)
    options |= decoder_blocks.window_options(attention)
    attend = decoder_blocks.attention_function(attention)
    if x.shape[1] == 1 and not torch.is_grad_enabled() and _is_plain_sdpa(attend, mask, keys, options):
        return fused.after_attention(x, _attend_once(queries, keys, values, mask, attention.scaling))
    with widened_in_training(attention, F.scaled_dot_product_attention):
        attended, _ = attend(
            attention, queries, keys, values, mask, dropout=0.0, scaling=attention.scaling, **options
        )
    return block_nodes.after_attention(fused, x, attended.reshape(*x.shape[:2], -1))


class _Recorder:
    """Stands in for a cache: it keeps what it is given, and puts two made-up tokens before that."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.given = keys, values
        earlier_keys, earlier_values = sample(2, *keys.shape[:2], 2, keys.shape[3]).to(keys)
        all_keys = torch.cat([earlier_keys * keys.std(), keys], 2)
        all_values = torch.cat([earlier_values * values.std(), values], 2)
        return all_keys, all_values


@torch.no_grad()
def _agrees(block: Any, like: Tensor, cache_name: str) -> bool | None:
    """Whether the fused step gives what the block's own does, in this version of transformers.

    None if this block cannot show it, since its own result is not finite.
    """
    # The input is small, so that what the block adds to it shows.
    x = (sample(1, 1, like.shape[-1]) / 1024).to(like)
    angles, results = sample(1, 1, block.self_attn.head_dim), []
    for is_fused in (False, True):
        recorder = _Recorder()
        options = {"position_embeddings": (angles.cos().to(x), angles.sin().to(x)), cache_name: recorder}
        y = BlockCall(block, (x,), options).run() if is_fused else type(block).forward(block, x, **options)
        results.append([part.float() for part in (y, *recorder.given)])
    if not all(part.isfinite().all() for part in results[0]):
        return None
    return all((own - its).norm() <= 0.05 * its.norm() for its, own in zip(*results, strict=True))


def passes_trial(call: BlockCall) -> bool:
    """Whether a block of this class has given the same result both ways. The first that can is tried."""
    block, cls = call.block, type(call.block)
    if cls in _trials:
        return _trials[cls]
    # The trial calls the attention on made-up input, which other implementations may not allow.
    if decoder_blocks.attention_implementation(block.get_submodule("self_attn")) not in ("sdpa", "eager"):
        return False
    try:
        agrees = _agrees(block, call.args[0], "cache" if "cache" in call.options else "past_key_values")
        problem = "the results differ"
    # Whatever a changed block raises, its own `forward` can still serve.
    except Exception as error:
        agrees, problem = False, f"{type(error).__name__}: {error}"
    if agrees is None:
        return False
    _trials[cls] = agrees
    if not agrees:
        warn(f"{cls.__name__} has changed in this transformers ({problem}), so it runs unfused and slower.")
    return agrees

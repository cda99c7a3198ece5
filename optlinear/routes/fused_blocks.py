"""A cheaper route through the known decoder blocks of a quantized bf16 model on a CPU.

In training and in `generate`, such a block does all but its attention in two native calls. The cache is
transformers' own, and the attention is torch's or transformers'. Each call looks at the modules again, and a
block that has anything unusual in it, such as a hook, runs its own `forward`.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers.activations import SiLUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from optlinear import kernels
from optlinear.interop import checkpoints
from optlinear.interop.own_code import has_global_hooks, is_written_in, runs_own_code
from optlinear.interop.transforms import may_be_transformed
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.decoder_block import BlockLayer, BlockNorm, FusedBlock
from optlinear.kernels.self_checks import sample
from optlinear.layers.linear import OptimizedLinear
from optlinear.log import warn
from optlinear.routes import block_nodes
from optlinear.routes.tiling import is_replaceable, is_tiled
from optlinear.routes.widening import Widened, attention_forward
from optlinear.weight.passes import in_backward

# What the names of each family's classes start with, by the module that has them.
_FAMILIES = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}": name
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
}
_ATTENTION_LAYERS, _MLP_LAYERS = (
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("gate_proj", "up_proj", "down_proj"),
)
# For each class of block that has been checked, whether the fused step agreed with its own.
_verdicts: dict[type, bool] = {}
# For each pass in training, known by its rotary cosines, whether each block was fused. A checkpoint must
# recompute a block the same way, even if hooks have come or gone since.
_routes = WeakIdKeyDictionary()


def is_known(cls: type) -> bool:
    return cls.__module__ in _FAMILIES and cls.__name__ == f"{_FAMILIES[cls.__module__]}DecoderLayer"


def is_unchanged(cls: type) -> bool:
    """Whether it is a known block, none of whose code has been replaced."""
    if not is_known(cls):
        return False
    family, home = _FAMILIES[cls.__module__], sys.modules[cls.__module__]
    names = (f"{family}{part}" for part in ("DecoderLayer", "Attention", "MLP", "RMSNorm"))
    classes = [*(getattr(home, name, object) for name in names), SiLUActivation, nn.SiLU, OptimizedLinear]
    rotary = (getattr(home, name, None) for name in ("apply_rotary_pos_emb", "rotate_half"))
    return (
        all(map(runs_own_code, classes))
        and all(is_written_in(function, home.__name__) for function in rotary)
        and is_written_in(F.silu, F.__name__)
        and isinstance(torch.rsqrt, BuiltinFunctionType)
    )


def _are_quiet(modules: Iterable[nn.Module]) -> bool:
    """Whether these modules have no hooks and no replaced `forward`, so that their calls can be skipped."""
    for module in modules:
        own = module.__dict__
        if own["_forward_hooks"] and not all(
            map(checkpoints.is_idle_recorder, own["_forward_hooks"].values())
        ):
            return False
        if own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
            return False
        if "_compiled_call_impl" in own:
            return False
        if "forward" in own and getattr(own["forward"], "function", None) is not attention_forward:
            if not is_replaceable(module):
                return False
    return not has_global_hooks()


def _layer(module: Any, skipped: list[nn.Module]) -> BlockLayer | None:
    if type(module) is not OptimizedLinear:
        return None
    base, active = module.base, module.active
    children: Any = module._modules
    if base is None or base.format.is_dense or base.dtype != torch.bfloat16 or not base.is_whole:
        return None
    # Another child would be an adapter on the bias.
    if len(active) > 1 or len(children) > 1:
        return None
    skipped.append(module)
    low_rank = None
    if active:
        skipped.append(adapter := children["adapters"]._modules[active[0]])
        if (low_rank := adapter.plain_factors()) is None:
            return None
    return BlockLayer(base.resident, base.format, base.width, module._parameters["bias"], low_rank)


def _norm(module: Any) -> BlockNorm | None:
    return None if module is None else (module._parameters["weight"], module.variance_epsilon)


def backend_for(x: Tensor) -> CpuBackend | None:
    """The kernels, if `x` is bf16 and stays so, and no tangent or batch dimension would be lost in them."""
    if may_be_transformed():
        return None
    is_cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != x.dtype
    return None if x.dtype != torch.bfloat16 or is_cast else kernels.cpp_backend(x)


def _fuse(
    block: Any, x: Tensor, minds_hooks: bool = True, last: FusedBlock | None = None
) -> FusedBlock | None:
    backend = backend_for(x)
    if backend is None or x.dim() != 3 or (x.shape[0] * x.shape[1] > 16 and not backend.fuses):
        return None
    children, home = block._modules, type(block).__module__
    attention, mlp = children["self_attn"], children["mlp"]
    heads = attention._modules.get("q_norm"), attention._modules.get("k_norm")
    norms = children["input_layernorm"], *heads, children["post_attention_layernorm"]
    skipped = [part for part in (attention, mlp, *norms) if part is not None]
    if any(type(part).__module__ != home for part in skipped):
        return None
    skipped.append(activation := mlp._modules.get("act_fn"))
    if type(activation) not in (SiLUActivation, nn.SiLU) or (
        attention.training and attention.attention_dropout
    ):
        return None
    layers: list[Any] = [_layer(attention._modules[name], skipped) for name in _ATTENTION_LAYERS]
    layers += [_layer(mlp._modules[name], skipped) for name in _MLP_LAYERS]
    if not all(layers) or (minds_hooks and not _are_quiet(skipped)):
        return None
    parts = layers, [_norm(norm) for norm in norms], attention.head_dim
    fused = last if last is not None and last.is_still(*parts) else FusedBlock(backend, *parts)
    return fused if fused.is_readable and fused.width == x.shape[2] else None


def _is_plain_sdpa(attend: Any, mask: Any, keys: Tensor, options: dict[str, Any]) -> bool:
    """Whether `attend` would only call torch's attention, with one mask for all heads."""
    if attend is not sdpa_attention_forward or not is_written_in(attend, attend.__module__):
        return False
    has_extras = any(options.get(name) is not None for name in ("position_bias", "softcap"))
    return not has_extras and (mask is None or mask.shape[1:] == (1, 1, keys.shape[2]))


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
    """Run the fused block. Like the block's own `forward`, it passes unused options on to the attention."""
    attention, home = block._modules["self_attn"], sys.modules[type(block).__module__]
    options = dict(options)
    queries, keys, values = block_nodes.before_attention(fused, x, *options.pop("position_embeddings"))
    mask = options.pop("attention_mask", None)
    # Later versions have renamed the cache, and tell it of the other options.
    if (cache := options.pop("cache", None)) is not None:
        keys, values = cache.update(keys, values, attention.layer_idx, kwargs=options)
    elif (cache := options.pop("past_key_values", None)) is not None:
        keys, values = cache.update(keys, values, attention.layer_idx)
    if (family := _FAMILIES[home.__name__]) != "Llama":
        options["sliding_window"] = (attention.config if family == "Mistral" else attention).sliding_window
    attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, home.eager_attention_forward
    )
    if x.shape[1] == 1 and not torch.is_grad_enabled() and _is_plain_sdpa(attend, mask, keys, options):
        return fused.after_attention(x, _attend_once(queries, keys, values, mask, attention.scaling))
    with Widened(F.scaled_dot_product_attention) if attention.training else nullcontext():
        attended, _ = attend(
            attention, queries, keys, values, mask, dropout=0.0, scaling=attention.scaling, **options
        )
    return block_nodes.after_attention(fused, x, attended.reshape(*x.shape[:2], -1))


class _Recorder:
    """Stands in for a cache: it keeps what it is given, and puts two made-up tokens before that."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.given = keys, values
        earlier = sample(2, *keys.shape[:2], 2, keys.shape[3]).to(keys)
        return torch.cat([earlier[0] * keys.std(), keys], 2), torch.cat(
            [earlier[1] * values.std(), values], 2
        )


@torch.no_grad()
def _agrees(block: Any, like: Tensor, cache_name: str) -> bool | None:
    """Whether the fused step gives what the block's own does, in this version of transformers.

    None if this block cannot show it, since its own result is not finite.
    """
    # The input is small, so that what the block adds to it shows.
    x = (sample(1, 1, like.shape[-1]) / 1024).to(like)
    angles, results = sample(1, 1, block.self_attn.head_dim), []
    for fused in (None, _fuse(block, x)):
        recorder = _Recorder()
        options = {"position_embeddings": (angles.cos().to(x), angles.sin().to(x)), cache_name: recorder}
        y = type(block).forward(block, x, **options) if fused is None else _run(fused, block, x, options)
        results.append([part.float() for part in (y, *recorder.given)])
    if not all(part.isfinite().all() for part in results[0]):
        return None
    return all((own - its).norm() <= 0.05 * its.norm() for its, own in zip(*results, strict=True))


def _is_checked(block: Any, x: Tensor, cache_name: str) -> bool:
    cls = type(block)
    if cls not in _verdicts:
        # The check calls the attention on made-up input, which other implementations may not allow.
        if block.self_attn.config._attn_implementation not in ("sdpa", "eager"):
            return False
        try:
            if (agrees := _agrees(block, x, cache_name)) is None:
                return False
            problem = "" if agrees else "the results differ"
        # Whatever a changed block raises, its own `forward` can still serve.
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        _verdicts[cls] = not problem
        if problem:
            warn(
                f"{cls.__name__} has changed in this transformers ({problem}), so it runs unfused and slower."
            )
    return _verdicts[cls]


def _offered(
    block: Any, args: tuple[Any, ...], options: dict[str, Any], last: FusedBlock | None = None
) -> FusedBlock | None:
    if len(args) != 1 or options.get("position_embeddings") is None:
        return None
    fused, cache_name = _fuse(block, args[0], last=last), "cache" if "cache" in options else "past_key_values"
    return fused if fused is not None and _is_checked(block, args[0], cache_name) else None


class Decoding:
    """A known block's `forward` for one call of `generate`."""

    def __init__(self) -> None:
        self._last: FusedBlock | None = None

    def __call__(self, block: Any, /, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return training_forward(block, *args, **options)
        if (fused := _offered(block, args, options, self._last)) is None:
            return type(block).forward(block, *args, **options)
        if fused is not self._last:
            fused.outlast()
            self._last = fused
        return _run(fused, block, args[0], options)


def _for_training(block: Any, args: tuple[Any, ...], options: dict[str, Any]) -> FusedBlock | None:
    fused = _offered(block, args, options) if is_unchanged(type(block)) else None
    if fused is None or is_tiled(args[0].shape[0] * args[0].shape[1]) or not kernels.fusing_backend(args[0]):
        return None
    constants = [layer.bias for layer in fused.layers] + [norm[0] for norm in fused.norms if norm]
    trains_more = any(
        t is not None and t.requires_grad for t in (*constants, *options["position_embeddings"])
    )
    return None if trains_more else fused


def _training_step(own_forward: Callable[..., Any], block: Any, /, *args: Any, **options: Any) -> Any:
    routes = _routes.setdefault(options["position_embeddings"][0], {})
    if in_backward() and id(block) in routes:
        fused = _fuse(block, args[0], minds_hooks=False) if routes[id(block)] else None
    else:
        fused = _for_training(block, args, options)
        routes[id(block)] = fused is not None
    return own_forward(block, *args, **options) if fused is None else _run(fused, block, args[0], options)


def training_forward(block: Any, *args: Any, **options: Any) -> Any:
    """A known block's `forward`. In eval mode it is the model's own."""
    own = type(block).forward
    if torch.compiler.is_compiling() or not block.training or options.get("position_embeddings") is None:
        return own(block, *args, **options)
    if (checkpoint := checkpoints.checkpoint_in_forward(block)) is None:
        return _training_step(own, block, *args, **options)
    # With a cache, leave it to the model's own `forward`, which decides whether the cache may be used.
    has_cache = any(options.get(name) is not None for name in ("cache", "past_key_values"))
    if has_cache or not is_unchanged(type(block)) or not hasattr(own, "__wrapped__"):
        return own(block, *args, **options)
    return checkpoint(partial(_training_step, own.__wrapped__, block, **options), *args)

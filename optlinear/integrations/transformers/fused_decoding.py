"""Cheaper steps of `generate` for a quantized bf16 model on a CPU, where most of a step's time was Python's.

While `generate` runs, each known block does all but its attention in two native calls, and the head uses
the fused dot. The cache and the attention are transformers' own. Each step looks at the modules again, and
a block that has anything unusual in it, such as a hook, runs its own `forward`.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation

from optlinear import kernels
from optlinear.adapters.method import Adapter
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.decoder_block import BlockLayer, BlockNorm, FusedBlock
from optlinear.kernels.self_checks import sample
from optlinear.layers.host import WeaklyBound
from optlinear.layers.linear import OptimizedLinear
from optlinear.log import warn
from optlinear.training.attention import attention_forward
from optlinear.training.loss import head_forward
from optlinear.training.tiling import is_replaceable

# Beyond this many tokens in a step, the time is in the matmuls.
MAX_TOKENS = 64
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


def _package_of(function: Any) -> str:
    """By its globals, which `functools.wraps` does not copy."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def _is_original(function: Any) -> bool:
    """Whether it and all its wrappers are our own, transformers', or those that hub kernels hang on."""
    function = function.forward if isinstance(function, nn.Module) else function
    while _package_of(function) in ("optlinear", "transformers", "kernels"):
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False


def _is_known(cls: type) -> bool:
    """Whether it is a block of a known family, none of whose code has been replaced."""
    family = _FAMILIES.get(cls.__module__)
    if family is None or cls.__name__ != f"{family}DecoderLayer" or not _verdicts.get(cls, True):
        return False
    home = sys.modules[cls.__module__]
    parts = (
        getattr(home, f"{family}{part}", None) for part in ("DecoderLayer", "Attention", "MLP", "RMSNorm")
    )
    functions = [getattr(part, "forward", None) for part in (*parts, SiLUActivation, OptimizedLinear)]
    functions += [getattr(home, name, None) for name in ("apply_rotary_pos_emb", "rotate_half")]
    return all(map(_is_original, functions))


def _is_quiet(module: Any) -> bool:
    """Whether calling it does what its class's `forward` says, and nobody is watching."""
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or "_compiled_call_impl" in own:
        return False
    forward = own.get("forward")
    return (
        forward is None or getattr(forward, "function", None) is attention_forward or is_replaceable(module)
    )


def _layer(module: Any) -> BlockLayer | None:
    if type(module) is not OptimizedLinear or not _is_quiet(module):
        return None
    base, active = module.base, module.active
    children: Any = module._modules
    if base is None or base.format.is_dense or base.dtype != torch.bfloat16 or not base.is_whole:
        return None
    # Another child would be an adapter on the bias.
    if len(active) > 1 or len(children) > 1:
        return None
    low_rank = None
    if active:
        adapter = children["adapters"]._modules[active[0]]
        if not _is_quiet(adapter) or (low_rank := adapter.plain_factors()) is None:
            return None
    return BlockLayer(base.resident, base.format, base.width, module._parameters["bias"], low_rank)


def _norm(module: Any) -> BlockNorm | None:
    return None if module is None else (module._parameters["weight"], module.variance_epsilon)


def _backend(x: Tensor) -> CpuBackend | None:
    """The kernels, if `x` is the few bf16 tokens of a step that nothing records."""
    if torch.is_grad_enabled() or x.dtype != torch.bfloat16 or x.numel() > MAX_TOKENS * x.shape[-1]:
        return None
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != x.dtype:
        return None
    return kernels.cpp_backend(x)


def _fuse(block: Any, x: Tensor) -> FusedBlock | None:
    backend = _backend(x)
    if backend is None or torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return None
    if x.dim() != 3 or (x.shape[0] * x.shape[1] > 16 and not backend.fuses):
        return None
    children, home = block._modules, type(block).__module__
    attention, mlp = children["self_attn"], children["mlp"]
    heads = attention._modules.get("q_norm"), attention._modules.get("k_norm")
    norms = children["input_layernorm"], *heads, children["post_attention_layernorm"]
    for part in (attention, mlp, *norms):
        if part is not None and not (type(part).__module__ == home and _is_quiet(part)):
            return None
    activation = mlp._modules.get("act_fn")
    if type(activation) not in (SiLUActivation, nn.SiLU) or not _is_quiet(activation):
        return None
    if attention.training and attention.attention_dropout:
        return None
    layers: list[Any] = [_layer(attention._modules[name]) for name in _ATTENTION_LAYERS]
    layers += [_layer(mlp._modules[name]) for name in _MLP_LAYERS]
    if not all(layers):
        return None
    return FusedBlock.of(backend, x, layers, [_norm(norm) for norm in norms], attention.head_dim)


def _run(fused: FusedBlock, block: Any, options: dict[str, Any]) -> Tensor:
    """As the block's own `forward` and its attention's, which pass on the options that they do not use."""
    attention, home = block._modules["self_attn"], sys.modules[type(block).__module__]
    options = dict(options)
    queries, keys, values = fused.before_attention(*options.pop("position_embeddings"))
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
    attended, _ = attend(
        attention, queries, keys, values, mask, dropout=0.0, scaling=attention.scaling, **options
    )
    return fused.after_attention(attended)


class _Recorder:
    """Stands in for a cache: it keeps what it is given, and puts two made-up tokens before that."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.given = keys, values
        earlier = sample(2, *keys.shape[:2], 2, keys.shape[3]).to(keys)
        return torch.cat([earlier[0] * keys.std(), keys], 2), torch.cat(
            [earlier[1] * values.std(), values], 2
        )


def _agrees(block: Any, like: Tensor, cache_name: str) -> bool:
    """Whether the fused step gives what the block's own does, in this version of transformers."""
    # The input is small, so that what the block adds to it shows.
    x = (sample(1, 1, like.shape[-1]) / 1024).to(like)
    angles, results = sample(1, 1, block.self_attn.head_dim), []
    for fused in (None, _fuse(block, x)):
        recorder = _Recorder()
        options = {"position_embeddings": (angles.cos().to(x), angles.sin().to(x)), cache_name: recorder}
        y = type(block).forward(block, x, **options) if fused is None else _run(fused, block, options)
        results.append([part.float() for part in (y, *recorder.given)])
    return all((own - its).norm() <= 0.05 * its.norm() for its, own in zip(*results, strict=True))


def _is_checked(block: Any, x: Tensor, cache_name: str) -> bool:
    cls = type(block)
    if cls not in _verdicts:
        try:
            problem = "" if _agrees(block, x, cache_name) else "the results differ"
        # Whatever a changed block raises, its own `forward` can still serve.
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        _verdicts[cls] = not problem
        if problem:
            warn(
                f"{cls.__name__} is not as optlinear knows it ({problem}), so generate takes a slower route."
            )
    return _verdicts[cls]


def _block_forward(block: Any, *args: Any, **options: Any) -> Any:
    if (
        not torch.compiler.is_compiling()
        and len(args) == 1
        and options.get("position_embeddings") is not None
    ):
        cache_name = "cache" if "cache" in options else "past_key_values"
        if (fused := _fuse(block, args[0])) is not None and _is_checked(block, args[0], cache_name):
            return _run(fused, block, options)
    return type(block).forward(block, *args, **options)


def _head_forward(head: Any, input: Tensor) -> Tensor:
    backend = None if torch.compiler.is_compiling() or type(head) is not nn.Linear else _backend(input)
    if backend is None or head.weight.dtype != input.dtype or not kernels.cpp_backend(head.weight, head.bias):
        return head_forward(head, input)
    logits = backend.multiply(
        [(input.reshape(-1, input.shape[-1]), head.weight.T, 1.0)], input.dtype, head.bias
    )
    return logits.view(*input.shape[:-1], -1)


@contextmanager
def fused_decoding(model: PreTrainedModel) -> Iterator[None]:
    """Inside the block, the model's known blocks and its head take the cheaper route where they can."""
    modules = list(model.modules()) if model.device.type == "cpu" else []
    bases = (module.base for module in modules if isinstance(module, OptimizedLinear))
    # An unquantized model gives transformers' own results, bit for bit.
    if all(base is None or base.format.is_dense for base in bases):
        yield
        return
    classes = {*map(type, modules)}
    has_own_adapters = all(_is_original(cls.forward) for cls in classes if issubclass(cls, Adapter))
    known = {cls for cls in classes if has_own_adapters and _is_known(cls)}
    changed = [
        (m, None, WeaklyBound(_block_forward, m))
        for m in modules
        if type(m) in known and "forward" not in vars(m)
    ]
    head: Any = model.get_output_embeddings()
    if getattr(own := getattr(head, "forward", None), "function", None) is head_forward:
        changed.append((head, own, WeaklyBound(_head_forward, head)))
    try:
        for module, _, forward in changed:
            vars(module)["forward"] = forward
        yield
    finally:
        for module, before, forward in changed:
            if vars(module).get("forward") is forward:
                vars(module).pop("forward") if before is None else vars(module).update(forward=before)

"""Finding the parts of a block that treat each token on its own: by their structure, and then by trial."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optlinear.interop.architectures import is_called_norm, is_mamba_mixer, is_router
from optlinear.interop.engines import full_shape, own_class
from optlinear.layers.host import AdapterHost, plain_modules
from optlinear.layers.sites import find_sites
from optlinear.selection.sensitive import ROUTER_NAME, is_plain_linear

_SAMPLE_TOKENS = 8
_MOST_SAMPLE_VALUES = 1 << 24
# A long trial stops at this many values for an input, since tiles are there to save memory.
_MOST_LONG_VALUES = 1 << 22
_CONTAINERS = (list, dict, set)


def is_norm(module: nn.Module) -> bool:
    """torch's own LayerNorm is left out, since it keeps nothing but its input."""
    is_stock = own_class(module).forward is nn.LayerNorm.forward
    return is_called_norm(module) and not is_stock and not find_sites(module)


def _routes_or_attends(module: nn.Module) -> bool:
    """Whether it holds a router or attention.

    Neither can be tiled: a router's logits may also feed a loss.
    """
    names = module._modules
    has_gate = any("expert" in name for name in names) and any(map(ROUTER_NAME.fullmatch, names))
    attends = "is_causal" in vars(module) or is_mamba_mixer(module)
    return has_gate or attends or is_router(module) or "router" in names


def _is_feed_forward(module: nn.Module) -> bool:
    return len(find_sites(module)) > 1 and not any(map(_routes_or_attends, module.modules()))


def candidates(block: nn.Module) -> list[nn.Module]:
    """The norms in `block`, and what is made of two or more projections with no router or attention."""
    inner = [m for m in plain_modules(block).values() if not isinstance(m, nn.ModuleList | nn.ModuleDict)]
    return [
        module for module in inner if module is not block and (is_norm(module) or _is_feed_forward(module))
    ]


def token_dims(x: Tensor) -> int:
    """How many leading dimensions count tokens: the batch and the position, or one for both."""
    return min(2, x.dim() - 1)


def in_one_row(x: Tensor, dims: int) -> Tensor:
    """With the batch's tokens as one sequence."""
    return x.reshape(1, -1, *x.shape[2:]) if dims == 2 else x


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **kwargs or {})


def _stand_in(width: int, x: Tensor, *_: object) -> Tensor:
    """A projection that needs no weight."""
    return x[..., torch.arange(width, device="cpu") % x.shape[-1]] + x.mean(-1, keepdim=True)


def _sample_like(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    if torch.Size(shape).numel() > _MOST_SAMPLE_VALUES:
        raise ValueError("The part is too large to try.")
    if tensor.is_floating_point():
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.25
    return torch.randint(2, tuple(shape), generator=generator, device="cpu").to(tensor.dtype)


def _twin(module: nn.Module, widths: Mapping[nn.Module, int], generator: torch.Generator) -> Any:
    """A CPU copy with made-up values, so that trying it changes nothing and involves no other rank."""
    twin: Any = object.__new__(own_class(module))
    vars(twin).update({n: copy.copy(v) if isinstance(v, _CONTAINERS) else v for n, v in vars(module).items()})
    vars(twin).pop("forward", None)
    if module in widths:
        vars(twin)["forward"] = partial(_stand_in, widths[module])
        return twin
    if isinstance(module, AdapterHost):
        twin.active = ()
    for table in ("_parameters", "_buffers"):
        own = vars(module)[table].items()
        vars(twin)[table] = {n: t if t is None else _sample_like(t, full_shape(t), generator) for n, t in own}
    twin._modules = {n: m if m is None else _twin(m, widths, generator) for n, m in module._modules.items()}
    return twin


def _state(twin: nn.Module, inputs: Sequence[Tensor]) -> list[object]:
    """The module's state, which a call must not change."""
    objects = [v for m in twin.modules() for v in (*vars(m).values(), *m._buffers.values())] + [*inputs]
    counts: list[object] = [v._version for v in objects if isinstance(v, Tensor)]
    counts += [len(v) for v in objects if isinstance(v, _CONTAINERS)]
    return [*counts, *map(id, objects), torch.get_rng_state().numpy().tobytes()]


def _gives_equal_rows(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], length: int | None
) -> bool:
    generator, given = torch.Generator().manual_seed(0), [*args, *kwargs.values()]
    sites = [
        site for site in find_sites(module) if site.host or (not site.is_experts and is_plain_linear(site))
    ]
    twin = _twin(module, {site.host or site.module: site.shape[1] for site in sites}, generator)
    tensors = [value for value in given if isinstance(value, Tensor)]
    dims = token_dims(tensors[0])
    samples = [_sample_like(t, (_SAMPLE_TOKENS, *t.shape[dims:]), generator) for t in tensors]

    def run(rows: list[Tensor], leading: tuple[int, ...]) -> Tensor:
        inputs = [row.view(*leading[-dims:], *row.shape[1:]) for row in rows]
        fed, before = iter(inputs), _state(twin, inputs)
        values = [next(fed) if isinstance(value, Tensor) else value for value in given]
        y = twin.forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        if y.shape[:dims] != inputs[0].shape[:dims] or y.dim() <= dims or _state(twin, inputs) != before:
            raise ValueError("The part does more than give each token an output.")
        return y.flatten(0, dims - 1)

    whole = run(samples, (2, _SAMPLE_TOKENS // 2) if dims == 2 else (_SAMPLE_TOKENS,))
    # Some of the tokens, in another order and between others. NaN shows even a mixing that is scaled by zero.
    order = torch.tensor([0, 6, 0, 1, 0, 4, 0], device="cpu")
    mixed = [sample[order] for sample in samples]
    for sample in filter(torch.is_floating_point, mixed):
        sample[::2] = torch.nan
    apart = run(mixed, (1, len(order)))[1::2]
    if not _are_alike(apart, whole[order[1::2]]):
        return False
    if length is None:
        return True
    # In a long row too, each token must give what it gave in the short one, wherever it stands.
    widest = max(sample[0].numel() for sample in samples)
    length = min(length, max(_SAMPLE_TOKENS, _MOST_LONG_VALUES // widest))
    order = torch.arange(length, device="cpu") % _SAMPLE_TOKENS
    return _are_alike(run([sample[order] for sample in samples], (1, length)), whole[order])


def _are_alike(found: Tensor, expected: Tensor) -> bool:
    tolerance = max(1e-4, 2 * torch.finfo(expected.dtype).eps)
    return torch.allclose(found, expected, tolerance, tolerance * float(expected.abs().mean()))


def keeps_tokens_apart(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], length: int | None = None
) -> bool:
    """Whether, for inputs like these, each token's output depends on that token alone.

    A module that keeps anything from its call, writes to its input, or draws random numbers other than
    dropout's does not pass either.

    Args:
        length: Try a row of so many tokens too, beside a short one.
    """
    # Hide these operations from modes that count or record the model's.
    unseen = torch._C._DisableTorchDispatch()
    with (
        unseen,
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        _NoDropout(),
    ):
        try:
            return _gives_equal_rows(module, args, kwargs, length)
        except Exception:
            # A part that fails when it is given only a list of tokens cannot be tiled.
            return False

"""Finding the parts of a block that treat each token on its own: by their structure, and then by trial."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optlinear.interop.architectures import is_called_norm, is_mamba_mixer, is_router
from optlinear.interop.attention import attends
from optlinear.interop.engines import own_class
from optlinear.layers.host import plain_modules
from optlinear.layers.sites import find_sites
from optlinear.routes.twins import sample_like, state_of_twin, twin_of, unseen
from optlinear.selection.sensitive import ROUTER_NAME, is_plain_linear

_SAMPLE_TOKENS = 8
# A long trial stops at this many values for an input, since tiles are there to save memory.
_MOST_LONG_VALUES = 1 << 22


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
    mixes_tokens = attends(module) or is_mamba_mixer(module)
    return has_gate or mixes_tokens or is_router(module) or "router" in names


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


def _state(twin: nn.Module, inputs: Sequence[Tensor]) -> list[object]:
    return [*state_of_twin(twin, inputs), torch.get_rng_state().numpy().tobytes()]


def _gives_equal_rows(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], length: int | None
) -> bool:
    generator, given = torch.Generator().manual_seed(0), [*args, *kwargs.values()]
    sites = [
        site for site in find_sites(module) if site.host or (not site.is_experts and is_plain_linear(site))
    ]
    forwards = {site.host or site.module: partial(_stand_in, site.shape[1]) for site in sites}
    twin = twin_of(module, forwards, generator)
    tensors = [value for value in given if isinstance(value, Tensor)]
    dims = token_dims(tensors[0])
    samples = [sample_like(t, (_SAMPLE_TOKENS, *t.shape[dims:]), generator) for t in tensors]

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
    with unseen(), torch.random.fork_rng([]), _NoDropout():
        try:
            return _gives_equal_rows(module, args, kwargs, length)
        except Exception:
            # A part that fails when it is given only a list of tokens cannot be tiled.
            return False

"""A dense weight whose adapter has dropout or noise, for code that reads it and does not call its module.

Dropout and noise differ for each token, so no weight can hold them. But the module's output is

    x @ mean.T + inputs @ columns.T

where `inputs` is what a draw adds to the adapter's hidden values, and `columns` is its last factor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from optlinear.adapters.fused import dropout_mask
from optlinear.adapters.method import Adapter
from optlinear.adapters.mirror import Mirror
from optlinear.errors import UnsupportedError
from optlinear.interop.engines import within_call
from optlinear.interop.torch_versions import run_body
from optlinear.interop.transforms import is_in_function
from optlinear.weight.view import MATMULS, is_transpose

_CASTS = (
    *(Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16),
    *(Tensor.contiguous, Tensor.clone),
)
_PRODUCTS = (
    *(F.linear, *MATMULS, Tensor.__rmatmul__, torch.bmm, Tensor.bmm, torch.einsum, torch.tensordot),
    *(torch.addmm, Tensor.addmm, Tensor.addmm_, torch.baddbmm, torch._grouped_mm),
)
# Keeps the rows of both operands aligned for cuBLAS.
COLUMN_MULTIPLE = 8


@runtime_checkable
class _Sampler(Protocol):
    def deviation(self, x: Tensor) -> tuple[Tensor, Tensor]: ...


def _dropout(adapter: Adapter) -> float:
    # During the call of a module that multiplies by a bare parameter, the weight has the dropout in it.
    if not adapter.training or adapter.in_owners_call:
        return 0.0
    return adapter.source.dropout if isinstance(adapter, Mirror) else adapter.dropout


def _samples(adapter: Adapter) -> bool:
    return adapter.sampling is not None and (adapter.training or adapter.sampling)


def is_random(adapter: Adapter) -> bool:
    """Whether a call of the adapter would now use dropout or noise."""
    return _samples(adapter) or _dropout(adapter) > 0


def _refuse(how: str) -> NoReturn:
    raise UnsupportedError(
        f"A weight whose adapter has dropout or noise is used {how}, which would leave those out. Call its "
        "module or F.linear(x, weight), or give that module no adapter, or LoRA without dropout."
    )


def _deviation(adapter: Adapter, x: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 `(inputs, columns)` of one adapter, for fp32 `x` `[tokens, in]`."""
    if isinstance(adapter, _Sampler):
        return within_call(adapter, adapter.deviation, x)
    if _samples(adapter):
        _refuse(f"directly, and {type(adapter).__name__} draws its noise only when it is called")
    probability = _dropout(adapter)
    mask = dropout_mask(adapter, x, probability, training=True)
    assert mask is not None
    change = x * mask / (1 - probability) - x
    factors = within_call(adapter, adapter.term_factors)
    if factors is not None:
        left, right = factors
        return F.linear(change, right), left
    base = base.float()
    return change, within_call(adapter, adapter.adapted_weight, base) - base


@dataclass(frozen=True, eq=False)
class _Source:
    """The active adapters on the weight `base`. With `is_tracked` it was read with gradients on."""

    adapters: Sequence[Adapter]
    base: Tensor
    is_tracked: bool

    def deviation(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """One draw for `x` `[tokens, in]`: fp32 `(inputs [tokens, k], columns [out, k])`."""
        if len(self.adapters) > 1 and not all(adapter.is_additive for adapter in self.adapters):
            _refuse("directly, together with an adapter that rescales it")
        with torch.autocast(x.device.type, enabled=False):
            parts = [_deviation(one, x.float(), self.base) for one in self.adapters if is_random(one)]
        inputs, columns = zip(*parts, strict=True)
        return torch.cat(inputs, dim=1), torch.cat(columns, dim=1)


class DrawnWeight(Tensor):
    """The adapted weight's mean. `F.linear(x, w)` and `x @ w.T` add a draw of the dropout and the noise.

    Casts and views are `DrawnWeight`s too, so that a product that cannot have a draw raises.

    Attributes:
        plain: The same values as an ordinary tensor.
        flipped: False for the matrix itself, True for its transpose, None for any other view.
    """

    plain: Tensor
    source: _Source
    flipped: bool | None

    @staticmethod
    def of(mean: Tensor, base: Tensor, adapters: Sequence[Adapter]) -> "DrawnWeight":
        source = _Source(adapters, base, torch.is_grad_enabled())
        return _wrap(source, False if mean.dim() == 2 else None, mean)

    def joined(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` `[tokens, in]` and the weight, each with more columns, so that their product has a draw."""
        inputs, columns = self.source.deviation(x)
        padding = (0, -inputs.shape[1] % COLUMN_MULTIPLE)
        wider_x = torch.cat([x, F.pad(inputs.to(x.dtype), padding)], dim=1)
        return wider_x, torch.cat([self.plain, F.pad(columns.to(self.plain.dtype), padding)], dim=1)

    def _with_draw(self, x: Tensor, y: Tensor) -> Tensor:
        inputs, columns = self.source.deviation(x.reshape(-1, x.shape[-1]))
        return y + F.linear(inputs, columns).view(y.shape).to(y.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            # It is written with `F.linear`.
            return run_body(func, types, args, kwargs)
        plain_args, plain_kwargs = tree_map_only(cls, lambda weight: weight.plain, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if func in _PRODUCTS:
            return _product(func, args, kwargs, result)
        if args and isinstance(args[0], cls):
            return tree_map_only(Tensor, partial(_derived, func, args), result)
        return result


def _wrap(source: _Source, flipped: bool | None, plain: Tensor) -> DrawnWeight:
    weight = plain.as_subclass(DrawnWeight)
    weight.plain, weight.source, weight.flipped = plain, source, flipped
    return weight


def _derived(func: Any, args: Sequence[Any], result: Tensor) -> Tensor:
    """What `func` gives for the weight `args[0]`, where it gives `result` for the plain one."""
    weight = args[0]
    if func in _CASTS:
        return _wrap(weight.source, weight.flipped, result)
    if weight.flipped is not None and is_transpose(func, args):
        return _wrap(weight.source, not weight.flipped, result)
    return _wrap(weight.source, None, result) if result._is_view() else result


def _product(func: Any, args: Sequence[Any], kwargs: dict[str, Any], mean: Tensor) -> Tensor:
    """The product with a draw, where `mean` is that without one."""
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    weights = [tensor for tensor in tensors if isinstance(tensor, DrawnWeight)]
    if len(weights) == len(tensors):
        # A product of weights alone, as in a regulariser, has no input to drop.
        return mean
    weight, given = weights[0], dict(zip(("input", "weight"), args, strict=False)) | kwargs
    if weight.source.is_tracked and is_in_function():
        _refuse("inside another library's autograd function, such as a fused loss")
    is_linear = func is F.linear and weight.flipped is False
    is_matmul = func in MATMULS and weight.flipped is True and not kwargs
    if (is_linear or is_matmul) and len(weights) == 1 and given.get("weight") is weight:
        return weight._with_draw(given["input"], mean)
    if weight.source.is_tracked:
        _refuse(f"in parts, or in another product than F.linear (here {func.__name__})")
    return mean

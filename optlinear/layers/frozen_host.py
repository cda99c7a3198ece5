"""A module that holds a `FrozenWeight`, and carries it through torch's moves, casts and loads."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from optlinear.adapters.method import merge_into
from optlinear.errors import NonFiniteError, StateError
from optlinear.interop.engines import within_call
from optlinear.layers.host import AdapterHost
from optlinear.weight import ranks
from optlinear.weight.frozen import FrozenWeight, row_chunks
from optlinear.weight.matmul import Matrix, linear
from optlinear.weight.view import WeightView


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


def as_rows(dense: Tensor, transposed: bool) -> Tensor:
    """A stored weight, or a stack of them, as one `[rows, in]` matrix."""
    return (dense.mT if transposed else dense).flatten(0, -2)


def as_stored(rows: Tensor, stored_shape: tuple[int, ...], transposed: bool) -> Tensor:
    """The inverse of `as_rows`."""
    if not transposed:
        return rows.view(stored_shape)
    *stack, in_features, out_features = stored_shape
    return rows.view(*stack, out_features, in_features).mT.contiguous()


def from_first_rank(dense: Tensor, device: torch.device) -> Tensor:
    """Rank 0's values. No engine broadcasts a frozen weight, so ranks seeded apart would differ."""
    if not ranks.has_peers() or dense.is_meta:
        return dense
    ranks.current_task().meet()
    dense = dense.detach().to(device).contiguous()
    dist.broadcast(dense, 0)
    return dense


@torch.no_grad()
def load_rows(
    base: Matrix, key: str, dense: Tensor, stored_shape: tuple[int, ...], transposed: bool, errors: list[str]
) -> None:
    """Fill `base` for `load_state_dict`. A bad weight changes nothing."""
    if tuple(dense.shape) != stored_shape:
        errors.append(f"size mismatch for {key}: got {tuple(dense.shape)}, needed {stored_shape}.")
        return
    rows = as_rows(dense.produce() if isinstance(dense, WeightView) else dense, transposed)
    for start, stop in row_chunks(range(len(rows)), base.width):
        if not rows[start:stop].to(base.dtype).isfinite().all():
            raise NonFiniteError(f"{key} holds NaN or infinite values as {base.dtype}.")
    base.fill(lambda start, stop: rows[start:stop])
    base.note_change(rows)


class FrozenHost(AdapterHost):
    """A module whose weight is packed.

    Attributes:
        base: The packed weight, or None while the module still has a dense parameter.
        stored_shape, transposed: How a plain model's state dict holds that weight.
    """

    base: FrozenWeight | None = None
    stored_shape: tuple[int, ...]
    transposed = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.base is not None:
            self.base.follow(fn)
        return super()._apply(fn, recurse)

    def _replicate_for_data_parallel(self) -> Self:
        raise StateError(
            "nn.DataParallel cannot copy a packed base. Launch with torchrun, or expose one GPU."
        )

    def view(self) -> WeightView:
        """The weight with the active adapters: `[out, in]`, or for fused experts in the plain layout."""
        base = self.base
        assert base is not None
        is_stack = len(self.stored_shape) == 3
        shape = self.stored_shape if is_stack else (base.rows, base.width)
        transposed = is_stack and self.transposed
        like = torch.empty(shape, dtype=base.dtype, device="meta")

        def produce() -> Tensor:
            return as_stored(self._adapted_rows(base.dense()), shape, transposed)

        view = WeightView(base, like, produce, None if is_stack else False, self)
        view.is_tracked = torch.is_grad_enabled()
        return view

    def _adapted_rows(self, rows: Tensor) -> Tensor:
        if not self.active or rows.is_meta:
            return rows
        matrix = rows.float()
        with torch.autocast(rows.device.type, enabled=False):
            for adapter in self.active_adapters():
                matrix = within_call(adapter, adapter.adapted_weight, matrix)
        return matrix.to(rows.dtype)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`F.linear(x, self.weight, bias)`. The adapters run as in a call, with their dropout and noise."""
        assert self.base is not None
        y = linear(x, self.base, bias, not self.training)
        for adapter in self.active_adapters():
            y = adapter(x, self.base, bias, y)
        return y

    def stored_weight(self) -> Tensor:
        """The decoded base in the plain model's layout. Every rank must call this."""
        assert self.base is not None
        return as_stored(self.base.dense(), self.stored_shape, self.transposed)

    def merge(self, safe_merge: bool = False, adapter_names: Iterable[str] | None = None) -> None:
        """`merge_adapters` for this one layer."""
        from optlinear.layers.merge import merge_adapters

        merge_adapters(self, adapter_names, safe_merge)

    def unmerge(self) -> None:
        """`unmerge_adapters` for this one layer."""
        from optlinear.layers.merge import unmerge_adapters

        unmerge_adapters(self)

    @torch.no_grad()
    def get_delta_weight(self, adapter: str = "default") -> Tensor:
        """What merging `adapter` adds to the weight: fp32, in the shape of `weight` or of the fused experts.

        For DoRA that includes the rescaling, so with a sharded base every rank must call this.
        """
        from optlinear.layers.merge import require_unmerged, resolve_names

        own: Any = self.adapters[resolve_names(self, adapter)[0]]
        assert self.base is not None
        if own.is_additive:
            before = torch.zeros(
                self.base.rows, self.base.width, dtype=torch.float32, device=self.base.device
            )
        else:
            require_unmerged(self, "find what an adapter that rescales the base adds")
            before = self.base.dense().float()
        delta = merge_into(before.clone(), [own]).sub_(before)
        return as_stored(delta, self.stored_shape, self.transposed) if len(self.stored_shape) == 3 else delta

    def load_dense(self, key: str, dense: Tensor, errors: list[str]) -> None:
        assert self.base is not None
        if self.merged:
            raise StateError(f"{key} has merged adapters. Call unmerge_adapters before loading weights.")
        load_rows(self.base, key, dense, self.stored_shape, self.transposed, errors)

    def hold(self, base: FrozenWeight, stored_shape: Sequence[int], transposed: bool) -> None:
        self.base, self.stored_shape, self.transposed = base, tuple(stored_shape), transposed

"""The reference backend. The others subclass it, and replace what they can do faster."""

import torch
from torch import Tensor

from optlinear.formats import Format, reference
from optlinear.kernels.hardware import compute_dtype

# The reference makes several temporaries for each weight, so it works through a matrix in pieces.
_PIECE_WEIGHTS = 1 << 18


def dense_view(packed: Tensor, fmt: Format, dtype: torch.dtype) -> Tensor | None:
    """`packed` as a `dtype` matrix, if that is what its bytes already are."""
    if fmt.is_dense and fmt.scale_dtype == dtype and packed.storage_offset() % dtype.itemsize == 0:
        return packed.view(-1).view(dtype).view(packed.shape[0], -1)
    return None


class Backend:
    """Kernels for one kind of device.

    Arguments arrive checked: contiguous, detached, not empty, and on one device. Every matmul is
    written with `out=`, which autocast leaves alone. A matmul may return its result in `into`.
    """

    name = "torch reference"
    panel_weights = 1 << 21

    def encode(self, rows: Tensor, fmt: Format, out: Tensor) -> bool:
        """Fills `out`, and returns whether every weight was finite."""
        if (dense := dense_view(out, fmt, fmt.scale_dtype)) is not None:
            return all(bound.isfinite() for bound in dense.copy_(rows).aminmax())
        step = max(1, _PIECE_WEIGHTS // rows.shape[1])
        for piece, target in zip(rows.split(step), out.split(step), strict=True):
            if not (piece.to(fmt.scale_dtype) if fmt.is_dense else piece).isfinite().all():
                return False
            target.copy_(reference.encode(piece, fmt))
        return True

    def decode(self, packed: Tensor, fmt: Format, width: int, out: Tensor) -> None:
        if (dense := dense_view(packed, fmt, fmt.scale_dtype)) is not None:
            out.copy_(dense)
            return
        step = max(1, _PIECE_WEIGHTS // width)
        for piece, target in zip(packed.split(step), out.split(step), strict=True):
            target.copy_(reference.decode(piece, fmt, width, out.dtype))

    def matmul(
        self,
        x: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        into: Tensor | None = None,
    ) -> Tensor:
        work = x.to(compute_dtype(x.device, x.dtype))
        out = work.new_empty(x.shape[0], packed.shape[0])
        step = self._panel_rows(packed, fmt, width, dtype, work.dtype)
        for piece, target in zip(packed.split(step), out.split(step, dim=1), strict=True):
            torch.mm(work, self._panel(piece, fmt, width, dtype, work.dtype).T, out=target)
        return out.to(x.dtype)

    def matmul_backward(
        self,
        g: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        into: Tensor | None = None,
    ) -> Tensor:
        work = g.to(compute_dtype(g.device, g.dtype))
        step = self._panel_rows(packed, fmt, width, dtype, work.dtype)
        product = work.new_empty(g.shape[0], width)
        if step >= packed.shape[0]:
            return torch.mm(work, self._panel(packed, fmt, width, dtype, work.dtype), out=product).to(g.dtype)
        total = torch.zeros_like(product, dtype=torch.float32)
        for piece, columns in zip(packed.split(step), work.split(step, dim=1), strict=True):
            total += torch.mm(columns, self._panel(piece, fmt, width, dtype, work.dtype), out=product)
        return total.to(g.dtype)

    def _panel_rows(
        self, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, work: torch.dtype
    ) -> int:
        if dtype == work and dense_view(packed, fmt, dtype) is not None:
            return packed.shape[0]
        return max(1, self.panel_weights // width)

    def _panel(
        self, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, work: torch.dtype
    ) -> Tensor:
        """The rows of `packed` as a `work` matrix, rounded through `dtype`."""
        panel = dense_view(packed, fmt, dtype)
        if panel is None:
            panel = packed.new_empty(packed.shape[0], width, dtype=dtype)
            self.decode(packed, fmt, width, panel)
        return panel.to(work)

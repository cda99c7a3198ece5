"""The reference backend. The others subclass it, and replace what they can do faster."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optlinear.formats import Format, reference
from optlinear.kernels.groups import Groups
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.self_checks import SelfChecks

# The reference makes several temporaries for each weight, so it works through a matrix in pieces.
_PIECE_WEIGHTS = 1 << 18
# On a GPU most layers are one panel, and one launch.
GPU_PANEL_WEIGHTS = 1 << 26
# Up to this many rows of input, a GPU multiplies by packed weights and by LoRA's matrices as they are stored.
GPU_FEW_ROWS = 64
# cuBLAS keeps its fast kernels for operands whose rows start at multiples of 16 bytes.
_PANEL_ALIGNMENT = 16

# None, or two `(source, target)` pairs of contiguous tensors. The sources have one dtype, as do the targets.
Copies = Sequence[tuple[Tensor, Tensor]]


class LoRAFactors(NamedTuple):
    """The term `scale * x @ a.T @ b.T`."""

    a: Tensor
    b: Tensor
    scale: float


def dense_view(packed: Tensor, fmt: Format, dtype: torch.dtype) -> Tensor | None:
    """`packed` as a `dtype` matrix, if that is what its bytes already are."""
    if fmt.is_dense and fmt.scale_dtype == dtype and packed.storage_offset() % dtype.itemsize == 0:
        return packed.view(-1).view(dtype).view(packed.shape[0], -1)
    return None


class Backend:
    """Kernels for one kind of device.

    Arguments arrive checked: contiguous, detached, not empty, and on one device. Every matmul is
    written with `out=`, which autocast leaves alone. A matmul may return its result in `into`.

    Attributes:
        checks: Set by a backend that can run Triton kernels.
    """

    name = "torch reference"
    panel_weights = 1 << 21
    checks: SelfChecks | None = None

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

    def encode_and_flag(self, rows: Tensor, fmt: Format, out: Tensor, non_finite: Tensor) -> None:
        """`encode`, which sets `non_finite` to 1 in place of returning False."""
        if not self.encode(rows, fmt, out):
            non_finite.fill_(1)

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
        return self._by_panels(x, packed, fmt, width, dtype)

    def matmul_and_copy(
        self, x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, copies: Copies
    ) -> Tensor:
        copy_all(copies)
        return self.matmul(x, packed, fmt, width, dtype)

    def adapted_matmul(
        self,
        x: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        lora: LoRAFactors,
        bias: Tensor | None,
    ) -> Tensor:
        y = self.matmul(x, packed, fmt, width, dtype)
        return self.add_lora(y if bias is None else y.add_(bias), x, lora)

    def add_lora(self, y: Tensor | None, x: Tensor, lora: LoRAFactors) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            term = lora.scale * (x.float() @ lora.a.float().T) @ lora.b.float().T
        return (term if y is None else term + y).to(x.dtype)

    def experts_matmul(
        self, x: Tensor, packed: Tensor, fmt: Format, width: int, groups: Groups, backward: bool
    ) -> Tensor | None:
        """`grouped.packed_matmul` of a quantized format in one launch, or None if there is no such kernel."""
        return None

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
        step = self.panel_rows(packed, fmt, width, dtype, work.dtype)
        product = work.new_empty(g.shape[0], width)
        if step >= packed.shape[0]:
            return torch.mm(work, self.panel(packed, fmt, width, dtype, work.dtype), out=product).to(g.dtype)
        total = torch.zeros_like(product, dtype=torch.float32)
        for piece, columns in zip(packed.split(step), work.split(step, dim=1), strict=True):
            total += torch.mm(columns, self.panel(piece, fmt, width, dtype, work.dtype), out=product)
        return total.to(g.dtype)

    def scaled_product(self, a: Tensor, b: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        product = (a @ b).to(dtype)
        return product if scale == 1 else product.mul_(scale)

    def _decode_and_copy(self, packed: Tensor, fmt: Format, width: int, out: Tensor, copies: Copies) -> None:
        copy_all(copies)
        self.decode(packed, fmt, width, out)

    def _by_panels(
        self, x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, copies: Copies = ()
    ) -> Tensor:
        work = x.to(compute_dtype(x.device, x.dtype))
        out = work.new_empty(x.shape[0], packed.shape[0])
        step = self.panel_rows(packed, fmt, width, dtype, work.dtype)
        for piece, target in zip(packed.split(step), out.split(step, dim=1), strict=True):
            torch.mm(work, self.panel(piece, fmt, width, dtype, work.dtype, copies).T, out=target)
            copies = ()
        return out.to(x.dtype)

    def _panel_length(self, across: int, multiple: int) -> int:
        return max(1, self.panel_weights // (across * multiple)) * multiple

    def panel_rows(
        self, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, work: torch.dtype
    ) -> int:
        """The most rows of `packed` for one `panel`."""
        if dtype == work and dense_view(packed, fmt, dtype) is not None:
            return packed.shape[0]
        return self._panel_length(width, _PANEL_ALIGNMENT)

    def panel(
        self,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        work: torch.dtype,
        copies: Copies = (),
    ) -> Tensor:
        """The rows of `packed` as a `work` matrix, rounded through `dtype`."""
        panel = dense_view(packed, fmt, dtype)
        if panel is None:
            panel = packed.new_empty(packed.shape[0], width, dtype=dtype)
            self._decode_and_copy(packed, fmt, width, panel, copies)
        else:
            copy_all(copies)
        return panel.to(work)


def copy_all(copies: Copies) -> None:
    for source, target in copies:
        target.copy_(source)

"""The C++ backend, and its choice among three ways to multiply.

- `ol_dot` decodes in registers. It serves a few rows of input, where memory bandwidth is the limit.
- `ol_gemm` decodes cache-sized tiles straight into its own fp32 matmul.
- Panels are decoded into a reused buffer for torch's matmul, which has the bf16 instructions.

The choice follows from the CPU's features and the shapes, never from a timing, so runs repeat exactly.
"""

import ctypes
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from optlinear.errors import StateError
from optlinear.formats import Format
from optlinear.kernels import library
from optlinear.kernels.backend import Backend, dense_view
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.library import TYPES

_CPU = torch.device("cpu")
# A panel is at most this deep, and otherwise as wide as fits. Deeper products are summed in fp32.
_PANEL_DEPTH = 8192
_PANEL_BYTES = 8 << 20
# Up to this many rows of input, copying weights costs a BLAS more than its faster inner loop gains.
_FEW_ROWS = 32

_buffers = threading.local()


class _Plan(NamedTuple):
    address: int
    # The most rows of input that go to `ol_dot`.
    dot_rows: int
    layout: library.Layout


class CpuBackend(Backend):
    """The kernels of csrc/ for one instruction set.

    Attributes:
        gemm_rows: The most rows of fp32 input that go to `ol_gemm` rather than to panels.
    """

    def __init__(self, kernels: ctypes.CDLL, instruction_set: str) -> None:
        self.name = f"C++ {instruction_set}"
        self._kernels = kernels
        self._isa = library.INSTRUCTION_SETS[instruction_set]
        self._plans: dict[tuple[int, str, int, torch.dtype], _Plan] = {}
        # MKL holds its best code back from AMD's processors, which alone have SSE4a.
        slow_blas = torch.cpu.get_capabilities().get("sse4a") and instruction_set != "portable"
        self.gemm_rows = float("inf") if slow_blas and kernels.ol_threaded() else _FEW_ROWS

    def encode(self, rows: Tensor, fmt: Format, out: Tensor) -> bool:
        weight = self._weight(out, fmt, rows.shape[1], rows.dtype)
        status = self._kernels.ol_encode(*weight, rows.data_ptr(), TYPES[rows.dtype])
        if status not in (library.OK, library.NON_FINITE):
            raise _failure(status)
        return status == library.OK

    def decode(self, packed: Tensor, fmt: Format, width: int, out: Tensor) -> None:
        self._decode_columns(packed, fmt, width, out.dtype, 0, out)

    def matmul(
        self,
        x: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        into: Tensor | None = None,
    ) -> Tensor:
        m, rows = x.shape[0], packed.shape[0]
        layout, dot_rows, _ = self._plan(fmt, width, dtype)
        if m > dot_rows:
            return self._multiply(x, packed, fmt, width, dtype, into, transposed=True)
        out = x.new_empty((m, rows))
        weight = (self._isa, torch.get_num_threads(), layout, packed.data_ptr(), rows, TYPES[dtype])
        if status := self._kernels.ol_dot(*weight, x.data_ptr(), TYPES[x.dtype], m, out.data_ptr()):
            raise _failure(status)
        return out

    def matmul_backward(
        self,
        g: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        into: Tensor | None = None,
    ) -> Tensor:
        return self._multiply(g, packed, fmt, width, dtype, into, transposed=False)

    def _multiply(
        self,
        x: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        into: Tensor | None,
        transposed: bool,
    ) -> Tensor:
        """`x @ W.T` if `transposed`, else `x @ W`."""
        m, n = x.shape[0], packed.shape[0] if transposed else width
        # A panel is rounded only once, so bf16 weights meet fp16 input, and the reverse, in fp32.
        work = compute_dtype(_CPU, x.dtype) if dtype in (x.dtype, torch.float32) else torch.float32
        if work != torch.float32 or m > self.gemm_rows:
            return self._multiply_panels(x.to(work), packed, fmt, width, dtype, transposed).to(x.dtype)
        out = (
            into
            if into is not None and x.dtype == torch.float32
            else x.new_empty((m, n), dtype=torch.float32)
        )
        weight = (*self._weight(packed, fmt, width, dtype), TYPES[dtype])
        if status := self._kernels.ol_gemm(
            *weight, x.data_ptr(), TYPES[x.dtype], m, out.data_ptr(), transposed
        ):
            raise _failure(status)
        return out.to(x.dtype)

    def _multiply_panels(
        self, x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, transposed: bool
    ) -> Tensor:
        m, depth = x.shape
        n = packed.shape[0] if transposed else width
        dense = dense_view(packed, fmt, dtype) if dtype == x.dtype else None
        if dense is not None:
            return torch.mm(x, dense.T if transposed else dense, out=x.new_empty((m, n)))

        def panel(outer: slice, inner: slice) -> Tensor:
            rows, columns = (outer, inner) if transposed else (inner, outer)
            piece = packed[rows]
            weights = _panel_buffer(piece.shape[0], len(range(width)[columns]), x.dtype)
            self._decode_columns(piece, fmt, width, dtype, columns.start, weights)
            return weights.T if transposed else weights

        out = x.new_empty((m, n))
        inners = _slices(depth, _PANEL_DEPTH)
        for outer in _slices(n, _PANEL_BYTES // (inners[0].stop * x.element_size())):
            target = out[:, outer]
            torch.mm(x[:, inners[0]], panel(outer, inners[0]), out=target)
            if len(inners) > 1:
                total = target.to(torch.float32, copy=True)
                for inner in inners[1:]:
                    total += torch.mm(x[:, inner], panel(outer, inner), out=target)
                target.copy_(total)
        return out

    def _decode_columns(
        self, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, first: int, out: Tensor
    ) -> None:
        through = dtype if out.dtype == torch.float32 else out.dtype
        weight = (*self._weight(packed, fmt, width, dtype), TYPES[through])
        if status := self._kernels.ol_decode(*weight, first, out.shape[1], out.data_ptr(), TYPES[out.dtype]):
            raise _failure(status)

    def _weight(self, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype) -> tuple[int, ...]:
        """The arguments that every kernel starts with."""
        layout = self._plan(fmt, width, dtype).address
        return self._isa, torch.get_num_threads(), layout, packed.data_ptr(), packed.shape[0]

    def _plan(self, fmt: Format, width: int, dtype: torch.dtype) -> _Plan:
        # A plan points into the format's column orders, so it must go when they do.
        key, plans = (self._isa, fmt.spec, width, dtype), fmt.orders.kept if fmt.orders else self._plans
        plan = plans.get(key)
        if plan is None:
            layout = library.layout(fmt, width)
            address = ctypes.addressof(layout)
            plan = _Plan(address, self._kernels.ol_dot_limit(self._isa, address, TYPES[dtype]), layout)
            # Never replaced: another thread may be in a kernel with the first plan's address.
            plan = plans.setdefault(key, plan)
        return plan


def _slices(total: int, longest: int) -> list[slice]:
    """Nearly equal parts of `range(total)` that start at multiples of 64, which `longest` is cut down to."""
    parts = -(-total // (longest // 64 * 64))
    step = -(-total // (64 * parts)) * 64
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def _panel_buffer(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    if not hasattr(_buffers, "panel"):
        # Views of a tensor made in inference mode could not be used by the training that follows.
        with torch.inference_mode(False):
            _buffers.panel = torch.empty(_PANEL_BYTES, dtype=torch.uint8, device=_CPU)
    return _buffers.panel.view(dtype)[: rows * columns].view(rows, columns)


def _failure(status: int) -> Exception:
    if status == library.NO_MEMORY:
        return MemoryError(
            "The C++ kernels could not allocate their scratch memory. Free some, and try again."
        )
    return StateError(
        "The C++ kernels were given a tensor with no memory. Check that its storage was not freed."
    )

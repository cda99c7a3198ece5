"""The C++ backend, and its choice among three ways to multiply.

- The fused dot decodes in registers. It serves a few rows of input, where memory bandwidth is the limit.
- Tiles are decoded straight into a matmul of our own: in 16-bit integers for bf16 on x86, otherwise in fp32.
- Panels are decoded into a reused buffer for torch's matmul, which has the bf16 instructions.

The choice follows from the CPU's features and the shapes, never from a timing, so runs repeat exactly.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from optlinear.errors import StateError
from optlinear.formats import Format
from optlinear.interop.torch_versions import cpu_features
from optlinear.kernels import library
from optlinear.kernels.backend import Backend, dense_view
from optlinear.kernels.groups import Groups
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.library import TYPES
from optlinear.kernels.products import Packed, Term, describe_product

_CPU = torch.device("cpu")
# A panel is at most this deep, and otherwise as wide as fits. Deeper products are summed in fp32.
_PANEL_DEPTH = 8192
_PANEL_BYTES = 8 << 20
# For up to this many rows of input, our tiles beat a BLAS, which must first copy the weights.
_FEW_ROWS = 32

_buffers = threading.local()


class _Plan(NamedTuple):
    address: int
    # The most rows of input that go to the fused dot.
    dot_rows: int
    row_bytes: int
    layout: library.Layout


class CpuBackend(Backend):
    """The kernels of csrc/ for one instruction set.

    Attributes:
        gemm_rows: The most rows of fp32 input that go to tiles rather than to panels.
        fuses: Whether `multiply` beats torch's matmul at any size, on this CPU and for bf16.
    """

    def __init__(self, kernels: ctypes.CDLL, instruction_set: str) -> None:
        self.name = f"C++ {instruction_set}"
        self._kernels = kernels
        self._isa = library.INSTRUCTION_SETS[instruction_set]
        self._plans: dict[tuple[int, str, int, torch.dtype], _Plan] = {}
        # MKL is slower on AMD's processors, which are recognised by SSE4a.
        slow_blas = "sse4a" in cpu_features() and instruction_set != "portable"
        self.gemm_rows = float("inf") if slow_blas and kernels.ol_threaded() else _FEW_ROWS
        has_integers = instruction_set in ("avx2", "avx512") and kernels.ol_threaded()
        self.fuses = bool(has_integers) and compute_dtype(_CPU, torch.bfloat16) == torch.float32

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
        return self._multiply(x, packed, fmt, width, dtype, into, transposed=True)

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
        # A panel is rounded only once, so bf16 weights meet fp16 input, and the reverse, in fp32.
        work = compute_dtype(_CPU, x.dtype) if dtype in (x.dtype, torch.float32) else torch.float32
        if (
            (transposed and len(x) <= self.plan(fmt, width, dtype).dot_rows)
            or (self.fuses and x.dtype == dtype == torch.bfloat16)
            or (work == torch.float32 and len(x) <= self.gemm_rows)
        ):
            return self.multiply(
                [(x, Packed(packed, fmt, width, dtype, transposed), 1.0)], x.dtype, into=into
            )
        return self._multiply_panels(x.to(work), packed, fmt, width, dtype, transposed).to(x.dtype)

    def multiply(
        self,
        terms: Sequence[Term],
        dtype: torch.dtype,
        addend: Tensor | None = None,
        groups: Groups | None = None,
        splits_depth: bool = False,
        into: Tensor | None = None,
    ) -> Tensor:
        """`addend` plus one or two terms, summed in fp32 and rounded once to `dtype`.

        Args:
            groups: Each expert has its own rows, and its own right sides. With `splits_depth` it has its own
                part of the one term's depth instead, and the result is `[experts, m, n]`.
            into: Contiguous memory of the result's shape and dtype.
        """
        product, held = describe_product(terms, dtype, addend, groups, splits_depth, into, self._layout)
        if status := self._kernels.ol_multiply(self._isa, torch.get_num_threads(), product):
            raise _failure(status)
        return held[0]

    def run(self, function: str, *arguments: Tensor | bytes | int | None) -> None:
        """Call a function of the C interface. Each tensor must be contiguous, and is given by its address."""
        given = [value.data_ptr() if isinstance(value, Tensor) else value for value in arguments]
        if status := getattr(self._kernels, function)(self._isa, torch.get_num_threads(), *given):
            raise _failure(status)

    def bind(self, function: str, *first: bytes | int) -> Callable[..., None]:
        """`run` for a call that is repeated. It takes the remaining arguments, with addresses for tensors."""
        call = partial(getattr(self._kernels, function), self._isa, torch.get_num_threads(), *first)

        def checked(*rest: int) -> None:
            if status := call(*rest):
                raise _failure(status)

        return checked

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
        """The arguments that encoding and decoding start with."""
        layout = self._layout(fmt, width, dtype)
        return self._isa, torch.get_num_threads(), layout, packed.data_ptr(), packed.shape[0]

    def _layout(self, fmt: Format, width: int, dtype: torch.dtype) -> int:
        return self.plan(fmt, width, dtype).address

    def plan(self, fmt: Format, width: int, dtype: torch.dtype) -> _Plan:
        # A plan holds a pointer into the format's column orders, so it is stored with them and freed with
        # them.
        key, plans = (self._isa, fmt.spec, width, dtype), fmt.orders.kept if fmt.orders else self._plans
        plan = plans.get(key)
        if plan is None:
            layout = library.layout(fmt, width)
            address = ctypes.addressof(layout)
            dot_rows = self._kernels.ol_dot_limit(self._isa, address, TYPES[dtype])
            plan = _Plan(address, dot_rows, layout.row_bytes, layout)
            # Never replaced: another thread may be in a kernel with the first plan's address.
            plan = plans.setdefault(key, plan)
        return plan


def _slices(total: int, longest: int) -> list[slice]:
    """Split `range(total)` into nearly equal slices of at most `longest`, starting at multiples of 64."""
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
        "The C++ kernels were given a tensor with no memory, or experts with more rows than there are. Check "
        "that no tensor's storage was freed."
    )

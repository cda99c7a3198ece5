"""Builds csrc/ for other CPUs and with sanitizers, and runs the result as if it were the library."""

import ctypes
import os
import shutil
import struct
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from optlinear.formats.block_types import BLOCK_TYPES
from optlinear.formats.blocks import code_table
from optlinear.formats.tables import CANDIDATES, HALF_BINS
from optlinear.kernels import library
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.parts.cpu_stack import MOST_LAYERS, STACK

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FLAGS = ["-std=c++17", "-ffp-contract=off", "-Wall", "-Wextra", "-Wno-psabi", f"-I{ROOT / 'csrc'}"]

_TYPE_BYTES = {code: dtype.itemsize for dtype, code in library.TYPES.items()}
_CODE_BITS = (32, 16, 16, 3, 4, 8, 8, 8, 6, 12)
_ENCODE, _DECODE, _DOT_LIMIT, _MULTIPLY = range(4)
# The driver numbers the other functions in the order in which they follow that one.
_NAMES = list(library._SIGNATURES)
_RUN = {name: code for code, name in enumerate(_NAMES[_NAMES.index("ol_multiply") :], _MULTIPLY)}


def require(present: object, package: str) -> None:
    """Skips the test if a tool is absent. CI must run everything, so there it fails."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {package}")


def tool(name: str, package: str) -> str:
    require(shutil.which(name), f"{name}, from the package {package}")
    return name


def build_driver(compiler: str, flags: list[str], folder: Path, avx512_flags: tuple[str, ...] = ()) -> Path:
    objects = []
    for source in [*sorted((ROOT / "csrc").glob("*.cpp")), HERE / "driver.cpp"]:
        objects.append(folder / f"{source.stem}.o")
        extra = avx512_flags if source.stem == "isa_avx512" else ()
        subprocess.run([compiler, *FLAGS, *flags, *extra, "-c", source, "-o", objects[-1]], check=True)
    subprocess.run([compiler, *flags, *objects, "-o", folder / "driver"], check=True)
    return folder / "driver"


@dataclass
class Memory:
    """Bytes that the driver gets a copy of.

    Attributes:
        pointers: By their offsets, the pointers in it and what they point to.
        output: Where to put it after the call.
    """

    data: bytes
    pointers: dict[int, "Memory | None"] = field(default_factory=dict)
    output: int = 0

    def __bytes__(self):
        inner = [(offset, target) for offset, target in self.pointers.items() if target is not None]
        header = struct.pack("3q", len(self.data), bool(self.output), len(inner))
        return (
            header
            + self.data
            + b"".join(struct.pack("q", offset) + bytes(target) for offset, target in inner)
        )


def _given(address, size):
    return Memory(ctypes.string_at(address, size)) if address else None


def _wanted(address, size):
    return Memory(bytes(size), output=address)


def _layout(address):
    layout = library.Layout.from_address(address)
    if layout.block_table:
        name = [*BLOCK_TYPES][layout.codec - library._FIRST_BLOCK_CODEC]
        table = _given(layout.block_table, code_table(name, torch.device("cpu")).nbytes)
        return Memory(bytes(layout), {library.Layout.block_table.offset: table})
    searched, codes = bool(layout.losses), 1 << _CODE_BITS[layout.codec]
    sizes = {
        "values": 4 * max(16, codes),
        "ratios": 4 * (CANDIDATES if searched else 1),
        "thresholds": 2 * (codes - 1) * searched,
        "losses": 2 * (2 * HALF_BINS + 1) * CANDIDATES * searched,
        "order": 2 * codes * searched,
        "column_groups": 2 * layout.orders * layout.width,
    }
    tables = {
        getattr(library.Layout, name).offset: _given(getattr(layout, name), size)
        for name, size in sizes.items()
    }
    return Memory(bytes(layout), tables)


def _sizes(address):
    layout = library.Layout.from_address(address)
    return layout.row_bytes, layout.width


def _matrix(fields, first, rows, columns, experts=1):
    """The pointers of the `OlMatrix` that starts at field `first`."""
    data, layout, kind, stride, transposed, expert_stride = fields[first : first + 6]
    rows, columns = (columns, rows) if transposed else (rows, columns)
    last_row = stride if layout else columns * _TYPE_BYTES[kind]
    size = (experts - 1) * expert_stride + (rows - 1) * stride + last_row
    return {8 * first: _given(data, size), 8 * first + 8: _layout(layout) if layout else None}


def _stack(stack):
    fields, pointers = STACK.unpack(stack), {}
    _, width, layer_count, term_count = fields[:4]
    for first in range(4, 4 + 6 * layer_count, 6):
        layout, packed, bias, rows, bias_type = fields[first : first + 5]
        pointers[8 * first] = _layout(layout)
        pointers[8 * first + 8] = _given(packed, rows * _sizes(layout)[0])
        pointers[8 * first + 16] = _given(bias, rows * _TYPE_BYTES.get(bias_type, 0))
    for first in range(4 + 6 * MOST_LAYERS, 4 + 6 * MOST_LAYERS + 9 * term_count, 9):
        a, b, layer, kind, rank = fields[first : first + 5]
        pointers[8 * first] = _given(a, rank * width * _TYPE_BYTES[kind])
        pointers[8 * first + 8] = _given(b, rank * fields[7 + 6 * layer] * _TYPE_BYTES[kind])
    return Memory(stack, pointers)


class RemoteKernels:
    """The C interface of csrc/, with each call carried out by driver.cpp in another process."""

    def __init__(self, command: list[str | Path]) -> None:
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self) -> None:
        self._process.communicate()
        assert self._process.returncode == 0

    def ol_threaded(self) -> int:
        return 1

    def ol_dot_limit(self, isa, layout, weight_type):
        return self._call(_DOT_LIMIT, isa, _layout(layout), weight_type)

    def ol_encode(self, isa, _threads, layout, packed, rows, source, source_type):
        row_bytes, width = _sizes(layout)
        given = _given(source, rows * width * _TYPE_BYTES[source_type])
        return self._call(
            _ENCODE, isa, _layout(layout), _wanted(packed, rows * row_bytes), rows, given, source_type
        )

    def ol_decode(self, isa, _threads, layout, packed, rows, weight_type, first, columns, out, out_type):
        weight = _layout(layout), _given(packed, rows * _sizes(layout)[0]), rows, weight_type
        wanted = _wanted(out, rows * columns * _TYPE_BYTES[out_type])
        return self._call(_DECODE, isa, *weight, first, columns, wanted, out_type)

    def ol_multiply(self, isa, _threads, product):
        fields = memoryview(product).cast("q").tolist()
        out, out_type, m, n, offsets, experts, splits_depth, terms = fields[:8]
        size = m * n * _TYPE_BYTES[out_type] * (experts if splits_depth else 1)
        pointers = {0: _wanted(out, size), 32: _given(offsets, 8 * (experts + 1))} | _matrix(fields, 8, m, n)
        for first in range(14, 14 + 18 * terms, 18):
            depth = fields[first + 12]
            pointers |= _matrix(fields, first, m, depth)
            pointers |= _matrix(fields, first + 6, depth, n, 1 if splits_depth else experts)
        return self._call(_MULTIPLY, isa, Memory(product, pointers))

    def _call(self, *arguments) -> int:
        numbers = [0 if isinstance(value, Memory) else value for value in arguments]
        pointers = {8 * index: value for index, value in enumerate(arguments) if isinstance(value, Memory)}
        call = Memory(struct.pack(f"{len(numbers)}q", *numbers), pointers)
        self._process.stdin.write(bytes(call))
        self._process.stdin.flush()
        (status,) = struct.unpack("q", self._read(8))
        self._collect(call)
        return status

    def _collect(self, memory):
        if memory.output:
            ctypes.memmove(memory.output, self._read(len(memory.data)), len(memory.data))
        for inner in filter(None, memory.pointers.values()):
            self._collect(inner)

    def _read(self, size):
        reply = self._process.stdout.read(size)
        assert len(reply) == size, "The driver stopped. Its report is in the captured stderr."
        return reply


def _argument(value):
    if isinstance(value, torch.Tensor):
        # It goes there and back, since it may be an output.
        at, last = (
            value.data_ptr(),
            sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True)),
        )
        return Memory(ctypes.string_at(at, (last + 1) * value.itemsize), output=at) if at else 0
    if isinstance(value, bytes):
        return _stack(value) if len(value) == STACK.size else Memory(value)
    return int(value or 0)


class RemoteBackend(CpuBackend):
    def run(self, function, *arguments):
        assert self._kernels._call(_RUN[function], self._isa, *map(_argument, arguments)) == library.OK

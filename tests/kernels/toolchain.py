"""Builds csrc/ for other CPUs and with sanitizers, and runs the result as if it were the library."""

import ctypes
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from optlinear.formats.tables import CANDIDATES, HALF_BINS
from optlinear.kernels import library

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FLAGS = ["-std=c++17", "-ffp-contract=off", "-Wall", "-Wextra", "-Wno-psabi", f"-I{ROOT / 'csrc'}"]

_TYPE_BYTES = {code: dtype.itemsize for dtype, code in library.TYPES.items()}
_CODE_BITS = (32, 16, 16, 3, 4, 8, 8, 8, 6, 12)
_ENCODE, _DECODE, _DOT_LIMIT, _DOT, _GEMM = range(5)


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
        return self._call(_DOT_LIMIT, isa, layout, [0, weight_type], (0, 0), (0, 0), (0, 0))

    def ol_encode(self, isa, _threads, layout, packed, rows, source, source_type):
        row_bytes, width = _sizes(layout)
        given = (source, rows * width * _TYPE_BYTES[source_type])
        return self._call(
            _ENCODE, isa, layout, [rows, source_type], (0, 0), given, (packed, rows * row_bytes)
        )

    def ol_decode(self, isa, _threads, layout, packed, rows, weight_type, first, columns, out, out_type):
        weight, wanted = (packed, rows * _sizes(layout)[0]), (out, rows * columns * _TYPE_BYTES[out_type])
        return self._call(
            _DECODE, isa, layout, [rows, weight_type, first, columns, out_type], weight, (0, 0), wanted
        )

    def ol_dot(self, isa, _threads, layout, packed, rows, weight_type, x, x_type, m, out):
        row_bytes, width = _sizes(layout)
        size = m * _TYPE_BYTES[x_type]
        buffers = (packed, rows * row_bytes), (x, width * size), (out, rows * size)
        return self._call(_DOT, isa, layout, [rows, weight_type, x_type, m], *buffers)

    def ol_gemm(self, isa, _threads, layout, packed, rows, weight_type, x, x_type, m, out, transposed):
        row_bytes, width = _sizes(layout)
        depth, n = (width, rows) if transposed else (rows, width)
        buffers = (packed, rows * row_bytes), (x, m * depth * _TYPE_BYTES[x_type]), (out, m * n * 4)
        return self._call(_GEMM, isa, layout, [rows, weight_type, x_type, m, transposed], *buffers)

    def _call(self, function, isa, address, numbers, packed, given, wanted) -> int:
        layout = library.Layout.from_address(address)
        searched, codes = bool(layout.losses), 1 << _CODE_BITS[layout.codec]
        arrays = [
            (address, ctypes.sizeof(layout)),
            (layout.values, 4 * max(16, codes) if layout.values else 0),
            (layout.ratios, 4 * (CANDIDATES if searched else bool(layout.ratios))),
            (layout.thresholds, 2 * (codes - 1) * searched),
            (layout.losses, 2 * (2 * HALF_BINS + 1) * CANDIDATES * searched),
            (layout.order, 2 * codes * searched),
            (layout.column_groups, 2 * layout.orders * layout.width),
            packed,
            given,
        ]
        message = struct.pack("8q", function, isa, wanted[1], *numbers, *[0] * (5 - len(numbers)))
        for start, size in arrays:
            message += struct.pack("q", size) + (ctypes.string_at(start, size) if size else b"")
        self._process.stdin.write(message)
        self._process.stdin.flush()
        reply = self._process.stdout.read(8 + wanted[1])
        assert len(reply) == 8 + wanted[1], "The driver stopped. Its report is in the captured stderr."
        ctypes.memmove(wanted[0], reply[8:], wanted[1])
        return struct.unpack("q", reply[:8])[0]


def _sizes(address: int) -> tuple[int, int]:
    layout = library.Layout.from_address(address)
    return layout.row_bytes, layout.width

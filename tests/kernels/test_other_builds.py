"""The C++ kernels under sanitizers, with AVX-512 emulated by SIMDe, and with NEON emulated by qemu."""

import platform
from pathlib import Path

import pytest

from optlinear.kernels import library
from optlinear.kernels.parts.cpu import CpuParts
from tests.kernels.cases import (
    BLOCKS,
    DEFAULTS,
    FUSED_DOT,
    SHIPPED,
    UNUSUAL,
    check_backend,
    check_blocks,
    check_fused_dot,
)
from tests.kernels.fused_cases import check_fused
from tests.kernels.part_formulas import check_parts
from tests.kernels.toolchain import HERE, RemoteBackend, RemoteKernels, build_driver, require, tool

SANITIZE = ["-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]

pytestmark = pytest.mark.builds
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from an x86 host")


def check_driver(command, instruction_sets):
    kernels = RemoteKernels(command)
    try:
        for name in instruction_sets:
            backend = RemoteBackend(kernels, name)
            for fmt in FUSED_DOT:
                check_fused_dot(backend, fmt)
            for fmt in DEFAULTS + UNUSUAL + SHIPPED:
                check_backend(backend, fmt)
            for fmt in BLOCKS:
                check_blocks(backend, fmt)
            check_fused(backend)
            check_parts(CpuParts(backend))
    finally:
        kernels.close()


def test_kernels_are_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    driver = build_driver(tool("g++", "g++"), [*SANITIZE, "-fopenmp"], tmp_path)
    check_driver([driver], library.instruction_sets(library.load()))


@x86_only
def test_emulated_avx512_matches_the_reference_and_stays_in_bounds(tmp_path):
    require(Path("/usr/include/simde/x86/avx512.h").exists(), "SIMDe, from the package libsimde-dev")
    require("avx2" in library.instruction_sets(library.load()), "a CPU with AVX2")
    emulate = ("-mavx2", "-mfma", "-mf16c", "-include", str(HERE / "emulate_avx512.h"))
    driver = build_driver(tool("g++", "g++"), [*SANITIZE, "-DOL_EMULATE_AVX512"], tmp_path, emulate)
    check_driver([driver], ["avx512"])


@x86_only
def test_neon_under_qemu_matches_the_reference(tmp_path):
    qemu = tool("qemu-aarch64", "qemu-user")
    driver = build_driver(
        tool("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu"), ["-O2", "-static"], tmp_path
    )
    check_driver([qemu, driver], ["neon", "portable"])

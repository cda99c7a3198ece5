"""Builds csrc/ into a plain shared library for ctypes. Everything else is in pyproject.toml."""

import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

# Contraction would fuse multiplies and adds on some CPUs only, and every CPU must encode alike.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-fno-exceptions"]


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The library uses nothing of Python's, so its name carries no interpreter version.
        return str(Path(*fullname.split("."))) + ".so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def build_extension(self, ext: Extension) -> None:
        if self.has_openmp():
            ext.extra_compile_args = [*FLAGS, "-fopenmp"]
            ext.extra_link_args = ["-fopenmp"]
        else:
            self.warn("OpenMP is not available: optlinear's own kernels will use one thread.")
        super().build_extension(ext)

    def has_openmp(self) -> bool:
        # On macOS a second copy of the OpenMP runtime, beside torch's, aborts the process.
        if sys.platform == "darwin":
            return False
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint probe() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(
                    objects, "probe.so", folder, extra_postargs=["-fopenmp"], target_lang="c++"
                )
            except (CCompilerError, ExecError):
                return False
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


kernels = Extension(
    "optlinear.kernels.liboptlinear",
    sources=sorted(path.as_posix() for path in Path("csrc").glob("*.cpp")),
    depends=sorted(path.as_posix() for path in Path("csrc").rglob("*.h")),
    language="c++",
    extra_compile_args=FLAGS,
    # Without a compiler the install goes on, and the first use warns that it is slow.
    optional=True,
)

setup(ext_modules=[kernels], cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel})

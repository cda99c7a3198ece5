"""Builds the device if its source has changed, and runs a command with it."""

import argparse
import hashlib
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tests import emulated_gpu

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def build():
    torch = Path(find_spec("torch").origin).parent
    if any((torch / "lib").glob("libtorch_cuda*")):
        sys.exit(
            "The emulated GPU needs a CPU-only build of torch, and this one has CUDA. Install that build."
        )
    sources = b"".join(file.read_bytes() for file in sorted((HERE / "device").iterdir()))
    stamp = hashlib.sha256(sources + f"{torch}{version('torch')}".encode()).hexdigest()[:16]
    library = ROOT / "build" / f"emulated-gpu-{stamp}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", "-DUSE_DISTRIBUTED", "-isystem", torch / "include"]
        links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        compiler = os.environ.get("CXX", "g++")
        subprocess.run([compiler, *flags, HERE / "device/device.cpp", "-o", unfinished, *links], check=True)
        unfinished.replace(library)
    return library


def main():
    parser = argparse.ArgumentParser(
        description=emulated_gpu.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--devices", type=int, choices=range(1, 17), default=2, metavar="N")
    parser.add_argument("--capability", type=int, default=90, help="75 is a T4, which has no bf16")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command:
        parser.error("give a command to run")
    paths = filter(None, [str(HERE / "site"), str(ROOT), os.environ.get("PYTHONPATH")])
    variables = {
        emulated_gpu.LIBRARY: str(build()),
        emulated_gpu.DEVICES: str(args.devices),
        emulated_gpu.CAPABILITY: str(args.capability),
        "PYTHONPATH": os.pathsep.join(paths),
        "TRITON_INTERPRET": "1",
        "DS_ACCELERATOR": "cuda",
        # On CUDA transformers would fetch kernels from the hub, and they could not run here.
        "USE_HUB_KERNELS": "0",
    }
    os.execvpe(args.command[0], args.command, os.environ | variables)


main()

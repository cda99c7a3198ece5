"""Compiles a Triton launch for a GPU that need not be here, and reads what its machine code costs."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

# The shared memory that one program may have on a T4, an A100, an RTX 4090 and an H100, in bytes.
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
_LINE = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(.*?)\s*;", re.MULTILINE)
_JUMP = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")


class AbsentDriver:
    """All that Triton asks of a driver in order to compile. Each target counts as a device of its own."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_launch(launch, capability):
    """Compiles as a real launch does, knowing which addresses and sizes are multiples of 16.

    After this, the process cannot launch Triton kernels.
    """
    triton.runtime.driver.set_active(AbsentDriver(capability))
    return launch.kernel.warmup(*launch.values, grid=(1,), **launch.options)


class Code(NamedTuple):
    """One thread's share of a compiled kernel.

    Attributes:
        instructions: Those of the whole kernel. Both sides of a branch count.
        in_loop: Those of its longest loop, or 0 if it has none.
        spilled_bytes: Its stack, which holds what does not fit in registers.
        shared_bytes: The shared memory of a whole program.
    """

    instructions: int
    in_loop: int
    registers: int
    spilled_bytes: int
    shared_bytes: int


def read_code(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    addresses, loops = [], [0]
    for address, text in _LINE.findall(listing):
        here, jump = int(address, 16), _JUMP.search(text)
        target = int(jump[1], 16) if jump else None
        # A kernel ends with a jump to itself, and padding.
        if target == here:
            break
        addresses.append(here)
        if target is not None and target < here:
            loops.append(len(addresses) - addresses.index(target))
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    return Code(len(addresses), max(loops), registers, stack, compiled.metadata.shared)

"""llama.cpp's mixes of types, such as Q4_K_M. Its own quantizer makes them, of values that we prepare."""

import shutil
import subprocess
from pathlib import Path

import torch

from optlinear.errors import CheckpointError, UnsupportedError

# The others are made only with an importance matrix.
MIXES = (
    *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k"),
)
_PROGRAM = "llama-quantize"


def find_quantizer(mix: str) -> str:
    program = shutil.which(_PROGRAM)
    if program is None:
        raise UnsupportedError(
            f"merge_format={mix!r} needs llama.cpp's {_PROGRAM} on the PATH. Install it with `brew install "
            "llama.cpp`, `winget install llama.cpp` or `conda install -c conda-forge llama.cpp`."
        )
    return program


def quantize(unquantized: Path, output: Path, mix: str) -> None:
    files = [str(unquantized.absolute()), str(output.absolute())]
    words = [find_quantizer(mix), *files, mix.upper(), str(torch.get_num_threads())]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last_lines = "\n".join(done.stderr.splitlines()[-5:])
        raise CheckpointError(f"{_PROGRAM} ended with the status {done.returncode}:\n{last_lines}")

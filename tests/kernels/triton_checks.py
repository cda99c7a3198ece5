"""What test_triton.py runs in processes of their own, since Triton reads TRITON_INTERPRET on import."""

import sys
import warnings

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from optlinear.formats import FLOAT_DTYPES, Format
from optlinear.kernels import triton_launch
from optlinear.kernels.gpu import TritonBackend
from tests.kernels import cases

POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.uint8: "*u8",
    torch.int16: "*i16",
    torch.int32: "*i32",
}
ODD_GROUPS = [
    Format("nf4", 45, torch.float32),
    Format("fp6", 7, torch.float32),
    Format("fp12", 4096, torch.bfloat16),
]


class Unguarded(TritonBackend):
    """Runs every kernel without its self-check, which is slow to interpret and could hide a fault."""

    def _trusts(self, kernel, fmt, dtype, check):
        return not fmt.is_dense


def interpret() -> None:
    backend = Unguarded(torch.device("cpu"))
    for index, fmt in enumerate(cases.QUANTIZED + ODD_GROUPS):
        print(fmt.spec, flush=True)
        dtype, x_dtype = FLOAT_DTYPES[index % 3], FLOAT_DTYPES[index // 3 % 3]
        cases.check_round_trip(backend, cases.awkward(77, dtype), fmt)
        cases.check_round_trip(backend, cases.gaussian(1, 530, x_dtype), fmt)
        cases.check_every_code(backend, fmt)
        cases.check_matmuls(backend, fmt, (1, 5, 530), dtype, x_dtype)
        cases.check_matmuls(backend, fmt, (3, 5, 141), dtype, x_dtype)
    for fmt, dtype in zip(cases.QUANTIZED[::3], FLOAT_DTYPES, strict=True):
        cases.check_non_finite(backend, fmt, dtype)

    # Working kernels pass their self-checks, and the checks leave the random state alone.
    warnings.filterwarnings("error", message=".*self-check")
    guarded, state = TritonBackend(torch.device("cpu")), torch.get_rng_state()
    cases.check_round_trip(guarded, cases.gaussian(2, 40), cases.QUANTIZED[-1])
    cases.check_matmuls(guarded, cases.QUANTIZED[-1], (2, 3, 40), torch.bfloat16, torch.bfloat16)
    assert guarded.name == "Triton"
    assert torch.equal(torch.get_rng_state(), state)


def compile_launch(launch: triton_launch.Launch, capability: int, integer: str) -> str:
    signature, constants = {}, {}
    for parameter in launch.kernel.params:
        value = launch.arguments[parameter.name]
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = POINTERS[value.dtype] if torch.is_tensor(value) else integer
    source, target = ASTSource(launch.kernel, signature, constants), GPUTarget("cuda", capability, 32)
    kernel = triton.compile(source, target, {"enable_fp_fusion": launch.fuse})
    assert kernel.asm["cubin"]
    return kernel.asm["ptx"]


def compile_all() -> None:
    # Formats with the same bits, scale dtype and kind share their code, so these reach every branch.
    names = ("nf4", "int8", "fp8", "fp6", "fp12")
    for index, fmt in enumerate(fmt for fmt in cases.QUANTIZED if fmt.name in names):
        for turn, capability in enumerate((80, 90), start=index):
            weights = cases.gaussian(2, 1024, FLOAT_DTYPES[turn % 3])
            packed = torch.empty(2, fmt.row_bytes(1024), dtype=torch.uint8)
            launches = [
                *triton_launch.encode(weights, fmt, packed, torch.zeros(1, dtype=torch.int32)),
                triton_launch.decode(packed, fmt, 1024, weights),
                triton_launch.matmul(weights[: 1 + turn % 2], packed, fmt, 1024, weights),
            ]
            for launch in launches:
                print(fmt.spec, launch.kernel.__name__, capability, flush=True)
                ptx = compile_launch(launch, capability, "i64" if turn % 4 == 3 else "i32")
                # The interpreter cannot show these, and each would change the bits.
                for inexact in () if launch.fuse else (".ftz", "fma.", "div.full", "div.approx"):
                    assert inexact not in ptx, inexact


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_all}[sys.argv[1]]()

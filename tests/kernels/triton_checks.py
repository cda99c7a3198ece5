"""What test_triton.py runs in processes of their own, since Triton reads TRITON_INTERPRET on import."""

import sys
import warnings

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from optlinear.formats import FLOAT_DTYPES, Format, dense_format, get_format
from optlinear.kernels import gpu_gaussian, gpu_grouped, triton_launch
from optlinear.kernels.gpu import TritonBackend
from optlinear.kernels.groups import Groups
from tests.kernels import cases

POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.uint8: "*u8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
ODD_GROUPS = [
    Format("nf4", 45, torch.float32),
    Format("fp6", 7, torch.float32),
    Format("fp12", 4096, torch.bfloat16),
]


def interpret() -> None:
    # Without the self-checks, which are slow to interpret and could hide a fault.
    backend = TritonBackend(torch.device("cpu"))
    backend.checks.passes = lambda *case: True
    for index, fmt in enumerate(cases.QUANTIZED + ODD_GROUPS):
        print(fmt.spec, flush=True)
        dtype, x_dtype = FLOAT_DTYPES[index % 3], FLOAT_DTYPES[index // 3 % 3]
        cases.check_round_trip(backend, cases.awkward(77, dtype), fmt)
        cases.check_round_trip(backend, cases.gaussian(1, 530, x_dtype), fmt)
        cases.check_every_code(backend, fmt)
        cases.check_matmuls(backend, fmt, (1, 5, 530), dtype, x_dtype)
        cases.check_matmuls(backend, fmt, (3, 5, 141), dtype, x_dtype)
    for index, fmt in enumerate(cases.SHIPPED):
        print(fmt.spec, flush=True)
        cases.check_every_code(backend, fmt)
        cases.check_matmuls(backend, fmt, (1 + index % 2, 5, 270), FLOAT_DTYPES[index % 3], torch.float32)
    for fmt in (get_format("mxfp4"), get_format("nvfp4"), cases.SHIPPED[0]):
        cases.check_every_small_scale(backend, fmt)
    backend.panel_weights = 1
    cases.check_matmuls(backend, ODD_GROUPS[0], (9, 20, 530), torch.bfloat16, torch.bfloat16)
    for fmt, dtype in zip(map(get_format, ("nf4", "nvfp4", "fp8")), FLOAT_DTYPES, strict=True):
        cases.check_non_finite(backend, fmt, dtype)

    # Working kernels pass their self-checks, and the checks leave the random state alone.
    warnings.filterwarnings("error", message=".*self-check")
    guarded, state = TritonBackend(torch.device("cpu")), torch.get_rng_state()
    cases.check_round_trip(guarded, cases.gaussian(2, 40), cases.QUANTIZED[-1])
    cases.check_matmuls(guarded, cases.QUANTIZED[-1], (2, 3, 40), torch.bfloat16, torch.bfloat16)
    cases.check_matmuls(guarded, cases.SHIPPED[2], (2, 3, 40), torch.bfloat16, torch.bfloat16)
    assert guarded.name == "Triton"
    assert torch.equal(torch.get_rng_state(), state)


def compile_launch(launch: triton_launch.Launch, capability: int, integer: str) -> str:
    signature, constants = {}, {}
    for parameter in launch.kernel.params:
        value = launch.arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif torch.is_tensor(value):
            signature[parameter.name] = POINTERS[value.dtype]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else integer
    source, target = ASTSource(launch.kernel, signature, constants), GPUTarget("cuda", capability, 32)
    kernel = triton.compile(source, target, {"enable_fp_fusion": launch.fuse})
    assert kernel.asm["cubin"]
    return kernel.asm["ptx"]


def compile_all() -> None:
    # Formats with the same bits, scale dtype and kind share their code, so these reach every branch.
    encoded = map(get_format, ("int4", "mxfp4", "nvfp4", "int8", "fp8", "fp6", "fp12"))
    shipped = (cases.at_width(cases.SHIPPED[index], 1024) for index in (2, 6, 8))
    for turn, fmt in enumerate((*encoded, *shipped)):
        capability = (80, 90)[turn % 2]
        weights = cases.gaussian(2, 1024, FLOAT_DTYPES[turn % 3])
        packed = torch.empty(2, fmt.row_bytes(1024), dtype=torch.uint8)
        non_finite = torch.zeros(1, dtype=torch.int32)
        launches = [
            *(triton_launch.encode(weights, fmt, packed, non_finite) if fmt.is_encodable else ()),
            triton_launch.decode(
                packed, fmt, 1024, weights, 0, [(weights.float(), weights)] * (turn % 2 * 2)
            ),
            triton_launch.matmul(weights[: 1 + turn % 2], packed, fmt, 1024, weights),
        ]
        for launch in launches:
            print(fmt.spec, launch.kernel.__name__, capability, flush=True)
            ptx = compile_launch(launch, capability, "i64" if turn % 4 == 3 else "i32")
            # The interpreter cannot show these, and each would change the bits.
            for inexact in () if launch.fuse else (".ftz", "fma.", "div.full", "div.approx"):
                assert inexact not in ptx, inexact
    for turn, launch in enumerate(adapter_and_expert_launches()):
        print(launch.kernel.__name__, flush=True)
        compile_launch(launch, (80, 90, 75)[turn % 3], "i32")


def adapter_and_expert_launches():
    """Every branch of the grouped and the Gaussian kernels, at real widths."""
    groups = Groups.of_counts([40] * 4, torch.device("cpu"))
    formats = [
        get_format("nf4"),
        get_format("nvfp4"),
        cases.at_width(cases.SHIPPED[2], 256),
        get_format("mxfp4"),
    ]
    for dtype, backward, quantized in zip(FLOAT_DTYPES * 2, (False, True) * 2, formats, strict=False):
        x = torch.empty(160 if backward else 4, 256, dtype=dtype)
        for fmt, matrix, addend in (
            (quantized, torch.empty(1024, quantized.row_bytes(256), dtype=torch.uint8), None),
            (dense_format(torch.float32), torch.empty(1024, 256), x if backward else None),
        ):
            product = gpu_grouped.Product.of(x, fmt, matrix, 256, groups, backward, addend)
            yield product.launch(x, matrix, groups, 1.0, addend)
        yield gpu_grouped.outer_launch(x, x[:, :16], groups, 1.0)
        gains, maybe = torch.empty(256), x if backward else None
        yield gpu_gaussian.draw_launch([x, gains, maybe, maybe, gains])[0]
        yield gpu_gaussian.gradients_launch([x, gains, maybe, x, maybe, gains[0], maybe], 1.0)[0]


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_all}[sys.argv[1]]()

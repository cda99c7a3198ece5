"""The public operations: their argument checks, tracing, and the choice of backend."""

import mmap
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from optlinear import kernels
from optlinear.errors import ConfigError, NonFiniteError, StateError
from optlinear.formats import FLOAT_DTYPES, Format, dense_format, get_format, reference
from optlinear.interop.torch_versions import cpu_features
from optlinear.kernels import library
from optlinear.kernels.dispatch import backend_for
from tests.kernels.cases import DEFAULTS, assert_product, assert_same_bits, gaussian, label, rounding
from tests.kernels.toolchain import ROOT

F32, BF16, F16 = FLOAT_DTYPES
NF4, DENSE = get_format("nf4"), dense_format(BF16)
both_kinds = pytest.mark.parametrize("fmt", [NF4, DENSE], ids=label)


@pytest.fixture
def force(monkeypatch):
    def set_variable(value):
        monkeypatch.setenv("OPTLINEAR_KERNEL", value)
        backend_for.cache_clear()

    yield set_variable
    backend_for.cache_clear()


@pytest.mark.parametrize("fmt", DEFAULTS, ids=label)
def test_non_finite_weight_is_an_error(fmt):
    weights = gaussian(300, 300)
    weights[-1, -1] = torch.nan
    with pytest.raises(NonFiniteError, match="NaN or infinity"):
        kernels.encode(weights, fmt)


@both_kinds
def test_strided_and_differentiable_inputs_give_the_plain_result(fmt):
    weights, x = gaussian(70, 9).requires_grad_().T, gaussian(70, 3).requires_grad_().T
    packed = kernels.encode(weights, fmt)
    assert torch.equal(packed, reference.encode(weights.detach(), fmt))
    assert torch.equal(packed, kernels.encode(weights.double(), fmt))
    y = kernels.matmul(x, packed, fmt, 70, BF16)
    assert not y.requires_grad
    assert torch.equal(y, kernels.matmul(x.detach().contiguous(), packed, fmt, 70, BF16))
    broadcast = torch.ones(1, 1).expand(40, 9)
    dx = kernels.matmul_backward(broadcast, packed, fmt, 70, BF16)
    assert_product(dx, broadcast, reference.decode(packed, fmt, 70, BF16), rounding())


@both_kinds
@pytest.mark.parametrize("path", ["", "reference"])
def test_packed_rows_need_no_alignment(fmt, path, force):
    force(path)
    weights = gaussian(9, 64, BF16)
    shifted = torch.empty(1 + 9 * fmt.row_bytes(64), dtype=torch.uint8)[1:].view(9, -1)
    assert kernels.encode(weights, fmt, out=shifted) is shifted
    decoded = kernels.decode(shifted, fmt, 64, BF16)
    assert_same_bits(decoded, reference.decode(reference.encode(weights, fmt), fmt, 64, BF16))
    x = gaussian(40, 64, BF16)
    assert_product(kernels.matmul(x, shifted, fmt, 64, BF16), x, decoded.T, rounding(BF16))


def test_dense_decode_is_never_a_view():
    weights = gaussian(4, 8, BF16)
    packed = kernels.encode(weights, DENSE)
    kernels.decode(packed, DENSE, 8, BF16).zero_()
    assert torch.equal(packed.view(BF16), weights)


@both_kinds
@pytest.mark.parametrize("shape", [(0, 4, 8), (3, 0, 8), (3, 4, 0)], ids=str)
def test_empty_inputs_give_what_torch_gives(fmt, shape):
    m, rows, width = shape
    weights, x, g = torch.zeros(rows, width), torch.ones(m, width), torch.ones(m, rows)
    packed = kernels.encode(weights, fmt)
    assert torch.equal(kernels.decode(packed, fmt, width, F32), weights)
    assert torch.equal(kernels.matmul(x, packed, fmt, width, F32), x @ weights.T)
    assert torch.equal(kernels.matmul_backward(g, packed, fmt, width, F32), g @ weights)


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_tensors_without_memory_give_shapes(mode):
    with mode():
        packed = kernels.encode(torch.empty(5, 64), NF4)
        assert packed.shape == (5, 36)
        assert kernels.decode(packed, NF4, 64, BF16).shape == (5, 64)
        assert kernels.matmul(torch.empty(2, 64), packed, NF4, 64, BF16).shape == (2, 5)
        assert kernels.matmul_backward(torch.empty(2, 5), packed, NF4, 64, BF16).shape == (2, 64)


def test_graph_recorded_from_real_tensors_repeats_the_work():
    first, second = (kernels.encode(gaussian(4, 64, seed=seed), NF4) for seed in (0, 1))
    graph = make_fx(lambda packed: kernels.decode(packed, NF4, 64, F32))(first)
    assert torch.equal(graph(second), reference.decode(second, NF4, 64, F32))


def test_freed_storage_is_an_error_and_not_a_crash(force):
    force("")
    packed = kernels.encode(gaussian(4, 64), NF4)
    packed.untyped_storage().resize_(0)
    with pytest.raises(StateError, match="no memory"):
        kernels.matmul(gaussian(1, 64), packed, NF4, 64, F32)


def test_default_device_and_dtype_do_not_reach_the_kernels():
    # transformers builds and loads models under both.
    fmt = Format("bnb_fp4", 16, BF16)
    weights = gaussian(4, 64)
    torch.set_default_dtype(BF16)
    try:
        with torch.device("meta"):
            decoded = kernels.decode(kernels.encode(weights, fmt), fmt, 64, F32)
    finally:
        torch.set_default_dtype(F32)
    assert (decoded - weights).norm() < 0.12 * weights.norm()


def test_wrong_arguments_are_refused_before_any_kernel_runs():
    packed, x = kernels.encode(gaussian(4, 64), NF4), gaussian(2, 64)
    calls = [
        (r"needs torch.uint8 \[rows, 54\]", lambda: kernels.decode(packed, NF4, 96, F32)),
        ("needs torch.uint8", lambda: kernels.decode(packed.short(), NF4, 64, F32)),
        ("needs torch.uint8", lambda: kernels.decode(packed[0], NF4, 64, F32)),
        ("at least 0", lambda: kernels.decode(packed[:, :0], NF4, -1, F32)),
        ("contiguous", lambda: kernels.decode(packed[::2], NF4, 64, F32)),
        ("cannot be decoded to", lambda: kernels.decode(packed, NF4, 64, torch.int32)),
        ("out is", lambda: kernels.decode(packed, NF4, 64, F32, out=torch.empty(3, 64))),
        ("out is", lambda: kernels.decode(packed, NF4, 64, F32, out=torch.empty(4, 64, dtype=BF16))),
        ("out is", lambda: kernels.decode(packed, NF4, 64, F32, out=torch.empty(64, 4).T)),
        ("out is", lambda: kernels.decode(packed, NF4, 64, F32, out=torch.empty(4, 64, device="meta"))),
        ("out is", lambda: kernels.encode(x, NF4, out=packed)),
        ("floating-point matrix", lambda: kernels.encode(x.int(), NF4)),
        ("floating-point matrix", lambda: kernels.encode(x[0], NF4)),
        (r"needs \[m, 64\]", lambda: kernels.matmul(x[:, :32], packed, NF4, 64, F32)),
        (r"needs \[m, 64\]", lambda: kernels.matmul(x.double(), packed, NF4, 64, F32)),
        (r"needs \[m, 4\]", lambda: kernels.matmul_backward(x, packed, NF4, 64, F32)),
        ("weight is on meta", lambda: kernels.matmul(x, packed.to("meta"), NF4, 64, F32)),
    ]
    for message, call in calls:
        with pytest.raises(ConfigError, match=message):
            call()


@both_kinds
@pytest.mark.parametrize("path", ["", "portable", "reference"])
@pytest.mark.parametrize("m", [1, 40])
def test_autocast_changes_nothing(fmt, path, m, force):
    force(path)
    packed, x = kernels.encode(gaussian(64, 64), fmt), gaussian(m, 64)
    for multiply in (kernels.matmul, kernels.matmul_backward):
        with torch.autocast("cpu", BF16):
            inside = multiply(x, packed, fmt, 64, F32)
        assert_same_bits(inside, multiply(x, packed, fmt, 64, F32))


def test_custom_ops_pass_opcheck():
    packed, ops = kernels.encode(gaussian(6, 70), NF4), torch.ops.optlinear
    torch.library.opcheck(ops.encode, (gaussian(6, 70), NF4.spec))
    torch.library.opcheck(ops.decode, (packed, NF4.spec, 70, BF16))
    torch.library.opcheck(ops.matmul, (gaussian(3, 70), packed, NF4.spec, 70, BF16))
    torch.library.opcheck(ops.matmul_backward, (gaussian(3, 6, BF16), packed, NF4.spec, 70, BF16))
    factors = gaussian(2, 70), gaussian(6, 2), 0.5
    torch.library.opcheck(ops.adapted_matmul, (gaussian(3, 70), packed, NF4.spec, 70, BF16, *factors, None))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_graph_gives_eager_results(dynamic):
    def everything(x, weights, out):
        x = x.to(kernels.compute_dtype(x.device, BF16))
        packed = kernels.encode(weights, NF4)
        y = kernels.matmul(x, packed, NF4, 70, BF16)
        return kernels.matmul_backward(y, packed, NF4, 70, BF16), kernels.decode(packed, NF4, 70, BF16, out)

    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for m in (3, 40):
        x, weights, out = gaussian(m, 70, BF16), gaussian(6, 70), torch.zeros(6, 70, dtype=BF16)
        expected = everything(x, weights, out.clone())
        assert torch.equal(compiled(x, weights, out)[0], expected[0])
        assert torch.equal(out, expected[1])


def untouched_zeros(rows, columns, dtype):
    """Zeros that take no memory until they are written."""
    pages = mmap.mmap(-1, rows * columns * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(rows, columns)


def test_offsets_pass_2_to_the_31():
    fmt, width, rows = get_format("int8", 4096), 4096, 2**19 + 2
    last = reference.encode(gaussian(2, width), fmt)
    weights = reference.decode(last, fmt, width, F32)
    packed = untouched_zeros(rows, fmt.row_bytes(width), torch.uint8)
    packed[-2:] = last
    x, g = gaussian(1, width), gaussian(1, rows)
    assert_product(kernels.matmul(x, packed, fmt, width, F32)[:, -2:], x, weights.T, rounding())
    assert_product(kernels.matmul_backward(g, packed, fmt, width, F32), g[:, -2:], weights, rounding())


def test_variable_forces_a_path_or_is_refused(force):
    available = library.instruction_sets(library.load())
    force("")
    assert kernels.describe("cpu") == f"C++ {available[-1]}"
    force("Portable")
    assert kernels.describe("cpu") == "C++ portable"
    force("reference")
    assert kernels.describe("cpu") == "torch reference"
    force("sse")
    with pytest.raises(ConfigError, match="must be one of"):
        kernels.describe("cpu")
    force("avx2" if "neon" in available else "neon")
    with pytest.raises(ConfigError, match="this CPU can run only"):
        kernels.describe("cpu")


def test_compute_dtype_is_fp32_unless_the_cpu_has_the_instructions():
    cpu, features = torch.device("cpu"), dict.fromkeys(cpu_features(), True)
    assert kernels.compute_dtype(cpu, F32) == F32
    if not (features.get("avx512_bf16") or features.get("bf16")):
        assert kernels.compute_dtype(cpu, BF16) == F32
    elif features.get("avx512_bf16"):
        assert kernels.compute_dtype(cpu, BF16) == BF16


WITHOUT_KERNELS = """
import sys, warnings, torch
from optlinear import kernels
from optlinear.formats import get_format
assert not {"triton", "bitsandbytes"} & set(sys.modules)
with warnings.catch_warnings(record=True, action="always") as caught:
    for _ in range(2):
        packed = kernels.encode(torch.ones(2, 32), get_format("nf4"))
        assert kernels.decode(packed, get_format("nf4"), 32, torch.float32).eq(1).all()
assert kernels.describe("cpu") == "torch reference"
assert ["slow" in str(warning.message) for warning in caught] == [True], caught
"""


def test_without_a_compiler_the_build_succeeds_and_first_use_warns_once(tmp_path):
    pytest.importorskip("setuptools", "77")
    for name in ("csrc", "optlinear/formats", "optlinear/kernels", "optlinear/interop", "optlinear/basics"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", "optlinear/errors.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "optlinear/__init__.py").touch()
    variables = os.environ | {"CC": "no-compiler", "CXX": "no-compiler", "OPTLINEAR_KERNEL": ""}
    for arguments in (["setup.py", "-q", "build_ext", "--inplace"], ["-c", WITHOUT_KERNELS]):
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, check=True)

"""The fast kernels through the backend: their values, their self-checks, and how their tiles are chosen."""

import itertools
import warnings

import pytest
import torch

from optlinear import kernels
from optlinear.errors import ConfigError, StateError
from optlinear.formats import dense_format, get_format, reference
from optlinear.kernels import LoRAFactors, dispatch, gaussian, grouped
from optlinear.kernels.groups import Groups
from tests import emulated_gpu
from tests.kernels import cases
from tests.kernels.cases import gaussian as sample

pytest.importorskip("triton")

from optlinear.kernels.triton_launch import Launch
from tests.kernels import fast_cases

pytestmark = pytest.mark.filterwarnings("error:.*self-check")
real_gpu = pytest.mark.skipif(emulated_gpu.is_active(), reason="needs a real GPU")
NF4, HALF = get_format("nf4"), torch.float16


@pytest.fixture
def backend():
    """The device's backend, which has not checked anything yet."""

    def forget():
        dispatch.backend_for.cache_clear()
        dispatch._gpu_backend.cache_clear()

    forget()
    yield dispatch.backend_for(torch.device("cuda", 0))
    forget()


@pytest.fixture
def launches(monkeypatch):
    """The launches that go through Triton's lookup, which each variant's first does."""
    seen, run = [], Launch.run

    def record(launch, device):
        seen.append((launch, torch.is_grad_enabled()))
        return run(launch, device)

    monkeypatch.setattr(Launch, "run", record)
    return seen


@pytest.mark.parametrize(
    ("fmt", "dtype"), list(zip(fast_cases.FORMATS, itertools.cycle(fast_cases.DTYPES))), ids=cases.label
)
def test_every_format_decodes_and_multiplies(backend, launches, fmt, dtype):
    if dtype not in backend.fast_dtypes:
        pytest.skip("this GPU has no bf16")
    fast_cases.check_decode(backend, fmt, dtype, 1056, 70, "cuda")
    fast_cases.check_products(backend, fmt, dtype, 1056, 70, "cuda", counts=(1, 2, 64, 65))
    # tests/kernels has this kernel for the interpreter, in which it is slow.
    if not emulated_gpu.is_active():
        fast_cases.check_experts(backend, fmt, dtype, 1056, 70, "cuda")
    assert not {launch.kernel.__name__ for launch, _ in launches} & {"decode_kernel", "grouped_kernel"}


def test_tensors_at_odd_addresses(backend):
    def odd(tensor):
        return torch.empty(tensor.numel() + 1, dtype=tensor.dtype).cuda()[1:].view_as(tensor).copy_(tensor)

    x, a, b, bias = sample(3, 64, HALF), sample(4, 64), sample(5, 4), sample(1, 5, HALF)[0]
    packed = cases.some_rows(5, NF4, 64)
    weights = reference.decode(packed, NF4, 64, HALF)
    assert torch.equal(kernels.decode(odd(packed), NF4, 64, HALF, odd(weights * 0)).cpu(), weights)
    for rows in (x[:1], x):
        y = kernels.adapted_matmul(
            odd(rows), odd(packed), NF4, 64, HALF, LoRAFactors(odd(a), odd(b), 2), odd(bias)
        )
        fast_cases.assert_near(y, rows.double() @ (weights + 2 * b @ a).double().T + bias, HALF)


@pytest.mark.parametrize("m", [1, 3])
def test_nan_in_any_input_reaches_the_output(backend, m):
    packed = cases.some_rows(5, NF4, 64).cuda()
    for spoiled in range(4):
        x, a, b, bias = given = sample(m, 64, HALF), sample(4, 64), sample(5, 4), sample(1, 5, HALF)[0]
        given[spoiled].view(-1)[-1] = torch.nan
        y = kernels.adapted_matmul(
            x.cuda(), packed, NF4, 64, HALF, LoRAFactors(a.cuda(), b.cuda(), 1), bias.cuda()
        )
        assert torch.equal(y.isnan().cpu(), (x.float() @ a.T @ b.T + bias).isnan())


def test_factors_that_do_not_fit_are_refused(backend):
    x, packed = sample(1, 64, HALF).cuda(), cases.some_rows(5, NF4, 64).cuda()
    with pytest.raises(ConfigError, match=r"B is \[6, 4\] on cuda:0, but this product needs \[5, 4\]"):
        kernels.adapted_matmul(
            x, packed, NF4, 64, HALF, LoRAFactors(sample(4, 64).cuda(), sample(6, 4).cuda(), 1)
        )
    with pytest.raises(ConfigError, match=r"A is \[4, 64\] on cpu"):
        kernels.add_lora(None, x, LoRAFactors(sample(4, 64), sample(5, 4).cuda(), 1))


@pytest.mark.parametrize(
    ("kernel", "target", "m"),
    [
        ("decode_runs_kernel", "out", 65),
        ("one_row_kernel", "out", 1),
        ("rows_kernel", "parts", 3),
        ("down_kernel", "hidden", 1),
        ("finish_kernel", "out", 3),
    ],
)
def test_a_kernel_that_is_wrong_on_this_gpu_is_named_and_not_used(backend, monkeypatch, kernel, target, m):
    run = Launch.run

    def spoil(launch, device):
        compiled = run(launch, device)
        if launch.kernel.__name__ != kernel:
            return compiled
        launch.arguments[target].view(-1)[::3] *= 1.5
        return None

    monkeypatch.setattr(Launch, "run", spoil)
    with pytest.warns(RuntimeWarning, match="failed its self-check.*differs.*Using a plainer kernel"):
        fast_cases.check_products(backend, NF4, HALF, 64, 5, "cuda", counts=[m])
    assert "self-check failed" in kernels.describe("cuda")
    with warnings.catch_warnings(action="error"):
        fast_cases.check_products(backend, NF4, HALF, 64, 5, "cuda", counts=[m])


def test_a_self_check_runs_the_variant_that_the_real_launch_does(backend, launches):
    """Triton has one for each set of dtypes, of constants, and of integers that are 1 or divide by 16."""

    def exempt(kernel, option):
        return getattr(kernel, option, None) or getattr(kernel, "kwargs", {}).get(option) or ()

    def kind(kernel, name, value):
        if torch.is_tensor(value):
            return value.dtype, name in exempt(
                kernel, "do_not_specialize_on_alignment"
            ) or value.data_ptr() % 16
        if name.isupper() or value is None:
            return value
        is_exempt = isinstance(value, float) or name in exempt(kernel, "do_not_specialize")
        return None if is_exempt else (value == 1, value % 16 == 0)

    # The first width takes the fast kernels, and the second the plain ones.
    for width in (64, 80):
        x = sample(80, width, HALF).cuda()
        packed, layout = kernels.encode(x[:32], NF4), (NF4, width, x.dtype)
        lora = LoRAFactors(x[:16].float(), x[:32, :16].float(), 1)
        for count in (1, 8, 32, 80):
            kernels.matmul_and_cast(x[:count], packed[1:], *layout, x.float(), x.float())
            kernels.adapted_matmul(x[:count], packed, *layout, lora, x[0, 1:33])
        kernels.matmul_backward(x[:, :32], packed, *layout)
        groups = Groups.of_counts([30, 2], x.device)
        hidden = grouped.packed_matmul(x[:32], packed, *layout, groups, False)
    grouped.packed_matmul(x[:32], x[:32].view(torch.uint8), dense_format(x.dtype), 80, x.dtype, groups, False)
    grouped.outer_sums(hidden, x[:32], groups)
    gaussian.draw(hidden, hidden[0].float(), None, None, x[0].float())

    # Self-checks run without autograd.
    real, checked = set(), set()
    for launch, is_real in launches:
        kinds = (
            kind(launch.kernel, *pair) for pair in zip(launch.kernel.arg_names, launch.values, strict=True)
        )
        (real if is_real else checked).add((launch.kernel.__name__, launch.warps, *kinds))
    assert len({name for name, *_ in real}) == 13 and real <= checked


def test_first_use_inside_a_capture_is_refused_and_works_afterwards(backend, monkeypatch):
    packed = cases.some_rows(5, NF4, 64)
    with monkeypatch.context() as patch, pytest.raises(StateError, match="once before capturing"):
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        kernels.decode(packed.cuda(), NF4, 64, HALF)
    cases.check_decode(backend, packed, NF4, 64, HALF, "cuda")


@real_gpu
@pytest.mark.parametrize("width", [2880, 4096])
def test_every_tile_gives_the_same_bits(backend, width):
    for first, *others in fast_cases.check_other_tiles(
        backend, NF4, backend.fast_dtypes[-1], width, 1024, "cuda"
    ):
        assert all(torch.equal(first, other) for other in others)

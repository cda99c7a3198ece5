"""Each kernel's time, beside its peers' and the memory's bandwidth.

A kernel can take less time than its launch from Python, so a CUDA graph replays the calls. They go through
more matrices than the L2 cache holds, as a model's layers do.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.gpu import graphs, installed
from benchmarks.gpu.installed import BNB, DENSE, OURS
from benchmarks.gpu.matrices import format_named, format_names, random_matrix, random_packed
from optlinear import kernels
from optlinear.kernels import grouped
from optlinear.kernels.groups import Groups

_CACHES_TO_FILL = 4
# Only the tiny matrices of `--small` would need more.
_MOST_COPIES = 256
# Enough calls that starting a replay is a small part of its time.
_LEAST_CALLS = 32 if graphs.HAS_GRAPHS else 1
_BNB_BLOCK = 64


def run(bench):
    sizes = bench.sizes
    _compare(bench, "Bandwidth", "Device copy", {DENSE: partial(_copy, sizes.copy_bytes)})
    for shape in sizes.shapes:
        _time_nf4(bench, shape)
    for shape in sizes.expert_shapes:
        _time_experts(bench, shape)
    for name in format_names(sizes):
        if name != "nf4":
            _time_format(bench, name, sizes.shapes[0])


def _time_nf4(bench, shape):
    table = "NF4 kernels"
    label = f"{shape[0]}x{shape[1]}"
    dtype = bench.dtype
    for rows in bench.sizes.rows:
        entrants = {
            OURS: partial(_matmul, "nf4", shape, dtype, rows),
            BNB: partial(_bnb_matmul, shape, dtype, rows),
            DENSE: partial(_dense_matmul, shape, dtype, rows),
        }
        _compare(bench, table, f"{label}, {_count(rows)}", entrants)
    entrants = {OURS: partial(_decode, "nf4", shape, dtype), BNB: partial(_bnb_decode, shape, dtype)}
    _compare(bench, table, f"{label}, decode", entrants)
    entrants = {OURS: partial(_encode, shape, dtype), BNB: partial(_bnb_encode, shape, dtype)}
    _compare(bench, table, f"{label}, encode (no graph)", entrants)


def _time_format(bench, name, shape):
    table = f"Other formats, {shape[0]}x{shape[1]}"
    _compare(bench, table, f"{name}, decode", {OURS: partial(_decode, name, shape, bench.dtype)})
    for rows in (1, 16):
        prepare = partial(_matmul, name, shape, bench.dtype, rows)
        _compare(bench, table, f"{name}, {_count(rows)}", {OURS: prepare})


def _time_experts(bench, shape):
    experts = bench.sizes.experts
    for rows in bench.sizes.routed_rows:
        for direction in ("forward", "backward"):
            arguments = (experts, shape, bench.dtype, rows, direction == "backward")
            entrants = {OURS: partial(_experts, *arguments)}
            # On other cards torch loops over the experts on the host, which a graph cannot hold.
            if torch.cuda.get_device_capability()[0] in (9, 10):
                entrants[DENSE] = partial(_dense_experts, *arguments)
            case = f"{shape[0]}x{shape[1]}, {_count(rows)}, {direction}"
            _compare(bench, f"{experts} fused NF4 experts", case, entrants)


def _count(rows):
    return "1 row" if rows == 1 else f"{rows} rows"


def _compare(bench, table, case, entrants):
    present = {contender: prepare for contender, prepare in entrants.items() if installed.has(contender)}
    # These samples cost only milliseconds.
    bench.compare(table, case, "us", present, 2 * bench.sizes.rounds - 1)


def _sampler(call, operands, bytes_read, as_graph=True):
    """Times `call(operand)`, over the operands in turn. The bytes written are those of what it returns."""
    bytes_moved = bytes_read + call(operands[0]).nbytes
    passes = math.ceil(_LEAST_CALLS / len(operands))

    def work():
        for _ in range(passes):
            # The results live through a pass, or each would overwrite the last one within the cache.
            results = [call(operand) for operand in operands]
            results.clear()

    work()
    replay = graphs.capture(work) if as_graph else work

    def sample():
        # The GPU is still busy with this replay while the host launches the timed one.
        replay()
        microseconds = 1e3 * graphs.milliseconds(replay) / (passes * len(operands))
        return {"time": microseconds, "bytes": bytes_moved}

    return sample


def _copies_needed(nbytes):
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    # The emulated device has no cache.
    cache_bytes = getattr(card, "L2_cache_size", 0)
    needed = math.ceil(_CACHES_TO_FILL * cache_bytes / nbytes)
    return max(2, min(needed, _MOST_COPIES))


def _copies(matrix):
    return [matrix.clone() for _ in range(_copies_needed(matrix.nbytes))]


def _copy(nbytes):
    source = torch.rand(nbytes // 4, device="cuda")
    target = torch.empty_like(source)
    # A graph would hold this as a node for the copy engine, which may be slower than a plain copy.
    return _sampler(target.copy_, [source], nbytes, as_graph=False)


def _matmul(name, shape, dtype, rows):
    height, width = shape
    fmt = format_named(name, width)
    packed = random_packed(height, fmt, width, dtype)
    x = random_matrix(rows, width, dtype)
    call = partial(kernels.matmul, x, fmt=fmt, width=width, dtype=dtype)
    return _sampler(call, _copies(packed), packed.nbytes + x.nbytes)


def _decode(name, shape, dtype):
    height, width = shape
    fmt = format_named(name, width)
    packed = random_packed(height, fmt, width, dtype)
    call = partial(kernels.decode, fmt=fmt, width=width, dtype=dtype)
    return _sampler(call, _copies(packed), packed.nbytes)


def _encode(shape, dtype):
    weight = random_matrix(*shape, dtype)
    # With a flag to set, encoding does not wait for the GPU.
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    call = partial(kernels.encode, fmt=format_named("nf4", shape[1]), non_finite=flag)
    # Timed as the peer's must be.
    return _sampler(call, _copies(weight), weight.nbytes, as_graph=False)


def _dense_matmul(shape, dtype, rows):
    weight = random_matrix(*shape, dtype)
    x = random_matrix(rows, shape[1], dtype)
    return _sampler(partial(F.linear, x), _copies(weight), weight.nbytes + x.nbytes)


def _bnb_matrices(shape, dtype):
    """Returns pairs of codes and their state, and the bytes of one pair."""
    from bitsandbytes.functional import quantize_4bit

    quantize = partial(quantize_4bit, random_matrix(*shape, dtype), blocksize=_BNB_BLOCK, quant_type="nf4")
    codes, state = quantize()
    nbytes = codes.nbytes + state.absmax.nbytes
    return [quantize() for _ in range(_copies_needed(nbytes))], nbytes


def _bnb_matmul(shape, dtype, rows):
    from bitsandbytes import matmul_4bit

    def call(matrix):
        codes, state = matrix
        return matmul_4bit(x, codes.t(), state)

    matrices, nbytes = _bnb_matrices(shape, dtype)
    x = random_matrix(rows, shape[1], dtype)
    return _sampler(call, matrices, nbytes + x.nbytes)


def _bnb_decode(shape, dtype):
    from bitsandbytes.functional import dequantize_4bit

    matrices, nbytes = _bnb_matrices(shape, dtype)
    return _sampler(lambda matrix: dequantize_4bit(*matrix), matrices, nbytes)


def _bnb_encode(shape, dtype):
    import bitsandbytes  # noqa: F401

    def call(weight):
        # The operation alone, since `quantize_4bit` also copies a table to the GPU and waits for that.
        codes, _ = torch.ops.bitsandbytes.quantize_4bit(weight, _BNB_BLOCK, "nf4", torch.uint8)
        return codes

    weight = random_matrix(*shape, dtype)
    scale_bytes = 4 * weight.numel() // _BNB_BLOCK
    # Its kernel always runs on the default stream, where a capture would miss it.
    return _sampler(call, _copies(weight), weight.nbytes + scale_bytes, as_graph=False)


def _routings(experts, rows):
    """Each routing's rows for each expert. Few rows reach few experts, so those routings cover them all."""
    generator = torch.Generator().manual_seed(rows)
    if rows < experts:
        choices = torch.randperm(experts, generator=generator).split(rows)
    else:
        choices = torch.randint(experts, (2, rows), generator=generator)
    return [chosen.bincount(minlength=experts).tolist() for chosen in choices]


def _experts(experts, shape, dtype, rows, backward):
    height, width = shape
    fmt = format_named("nf4", width)
    packed = random_packed(experts * height, fmt, width, dtype)
    x = random_matrix(rows, height if backward else width, dtype)
    routings = [Groups.of_counts(counts, x.device) for counts in _routings(experts, rows)]
    call = partial(grouped.packed_matmul, x, packed, fmt, width, dtype, backward=backward)
    return _sampler(call, routings, packed.nbytes * min(rows, experts) // experts + x.nbytes)


def _dense_experts(experts, shape, dtype, rows, backward):
    height, width = shape
    stack = random_matrix(experts * height, width, dtype).view(experts, height, width)
    x = random_matrix(rows, height if backward else width, dtype)
    ends = [torch.tensor(counts).cumsum(0).int().cuda() for counts in _routings(experts, rows)]
    call = partial(torch._grouped_mm, x, stack if backward else stack.mT)
    return _sampler(call, ends, stack.nbytes * min(rows, experts) // experts + x.nbytes)

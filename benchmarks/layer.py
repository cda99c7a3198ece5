"""One frozen linear layer, forward and backward to its input, in each format and beside its peers.

    python benchmarks/layer.py
    python benchmarks/layer.py --device cuda --outputs 14336 --inputs 4096 --repeats 50

Contenders take turns, so a disturbance reaches them all. Inputs and outputs are bf16, and any cast to
a faster dtype is part of the time. A second table gives the kernels' own rates beside memory bandwidth.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear import kernels
from optlinear.formats import FORMAT_NAMES, Format, dense_format, get_format

BF16 = torch.bfloat16
Work = Callable[[], object]


def dense_step(weight: Tensor, x: Tensor, g: Tensor) -> None:
    F.linear(x.to(weight.dtype), weight).to(x.dtype)
    (g.to(weight.dtype) @ weight).to(g.dtype)


def packed_step(packed: Tensor, fmt: Format, x: Tensor, g: Tensor) -> None:
    kernels.matmul(x, packed, fmt, x.shape[1], BF16)
    kernels.matmul_backward(g, packed, fmt, x.shape[1], BF16)


def autograd_step(layer: Callable[[Tensor], Tensor], x: Tensor, g: Tensor) -> None:
    layer(x.detach().requires_grad_()).backward(g)


def peers(weight: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    layers = {}
    if find_spec("bitsandbytes"):
        import bitsandbytes

        codes, state = bitsandbytes.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
        layers["bitsandbytes NF4"] = lambda x: bitsandbytes.matmul_4bit(x, codes.t(), state)
    if find_spec("torchao"):
        from torchao.quantization import to_nf4

        quantized = to_nf4(weight)
        layers["torchao NF4"] = lambda x: F.linear(x, quantized)
    return layers


def seconds(work: Work, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def alternate(contenders: dict[str, Work], args: argparse.Namespace) -> dict[str, list[float]]:
    """Times each contender in turn. One that has used up its budget sits out."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + args.repeats):
        for name, work in contenders.items():
            if sum(times[name]) <= args.budget:
                times[name].append(seconds(work, args.device))
    # The first timing is a warm-up, unless it was so long that warming up cannot matter.
    return {name: runs if runs[0] > args.budget else runs[1:] for name, runs in times.items()}


def compare_layers(weight: Tensor, formats: list[Format], args: argparse.Namespace) -> None:
    x, g = (
        weight.new_empty(args.rows, args.inputs).normal_(),
        weight.new_empty(args.rows, args.outputs).normal_(),
    )
    fastest = kernels.compute_dtype(args.device, BF16)
    baseline = f"torch dense {fastest}".replace("torch.", "")
    contenders: dict[str, Work] = {baseline: partial(dense_step, weight.to(fastest), x, g)}
    contenders |= {fmt.spec: partial(packed_step, kernels.encode(weight, fmt), fmt, x, g) for fmt in formats}
    if not args.no_peers:
        contenders["torch dense bfloat16"] = partial(dense_step, weight, x, g)
        contenders |= {name: partial(autograd_step, layer, x, g) for name, layer in peers(weight).items()}
    times = alternate(contenders, args)
    print(f"\n| Forward and backward, {args.rows} rows | Median ms | Range | Runs | Against {baseline} |")
    print("|---|---|---|---|---|")
    for name, runs in times.items():
        median = statistics.median(runs)
        spread = f"{1e3 * min(runs):.2f} to {1e3 * max(runs):.2f}"
        ratio = median / statistics.median(times[baseline])
        print(f"| {name} | {1e3 * median:.2f} | {spread} | {len(runs)} | {ratio:.2f} |")
    flops = 4 * args.rows * weight.numel() / statistics.median(times[baseline])
    print(f"\nDense matmul rate: {flops / 1e9:,.0f} GFLOP/s")


def generate_step(copies: Tensor, fmt: Format, x: Tensor) -> None:
    for packed in copies:
        kernels.matmul(x, packed, fmt, x.shape[1], BF16)


def compare_kernels(weight: Tensor, formats: list[Format], args: argparse.Namespace) -> None:
    # Generation reads each weight once a token, so time it on more copies than any cache holds.
    memory = torch.ones(args.megabytes << 18, device=args.device)
    x, out = weight.new_empty(1, args.inputs).normal_(), torch.empty_like(weight)
    print("\n| Format | Encode, M weights/s | Decode, M weights/s | One row, GB/s | torch.sum, GB/s |")
    print("|---|---|---|---|---|")
    for fmt in formats:
        packed = kernels.encode(weight, fmt)
        copies = packed.repeat(max(1, memory.nbytes // packed.nbytes), 1, 1)
        contenders = {
            "encode": partial(kernels.encode, weight, fmt, packed),
            "decode": partial(kernels.decode, packed, fmt, args.inputs, BF16, out),
            "generate": partial(generate_step, copies, fmt, x),
            "read": memory.sum,
        }
        encode, decode, generate, read = map(statistics.median, alternate(contenders, args).values())
        rates = f"{weight.numel() / encode / 1e6:,.0f} | {weight.numel() / decode / 1e6:,.0f}"
        bandwidths = f"{copies.nbytes / generate / 1e9:.1f} | {memory.nbytes / read / 1e9:.1f}"
        print(f"| {fmt.spec} | {rates} | {bandwidths} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rows", type=int, default=512, help="rows of input")
    parser.add_argument("--inputs", type=int, default=2048)
    parser.add_argument("--outputs", type=int, default=2048)
    parser.add_argument("--formats", nargs="+", default=FORMAT_NAMES, choices=FORMAT_NAMES)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument(
        "--budget", type=float, default=3, help="seconds after which a contender stops repeating"
    )
    parser.add_argument("--megabytes", type=int, default=512, help="memory read by the bandwidth tests")
    parser.add_argument("--no-peers", action="store_true", help="skip those that may run on emulated bf16")
    args = parser.parse_args()

    if args.device.type == "cuda":
        hardware = torch.cuda.get_device_name(args.device)
    else:
        hardware = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    print(f"{hardware}; {kernels.describe(args.device)}; a {args.outputs} x {args.inputs} weight")
    torch.manual_seed(0)
    weight = 0.02 * torch.randn(args.outputs, args.inputs, dtype=BF16, device=args.device)
    formats = [*map(get_format, args.formats), dense_format(BF16)]
    compare_layers(weight, formats, args)
    compare_kernels(weight, formats, args)


if __name__ == "__main__":
    main()

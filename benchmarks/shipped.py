"""Loading quantized checkpoints, and one layer's step in each of their formats beside NF4's.

    python -m benchmarks.shipped

Each checkpoint has two layers of Llama 3 8B's shape, or of gpt-oss's, filled with random codes.
"""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

import optlinear
from benchmarks import contenders
from benchmarks.common import Growth, bytes_read, in_own_process, machine, print_table, seconds
from benchmarks.layer import alternate, generate_step, packed_step
from optlinear.formats import ColumnOrders, Format, get_format
from optlinear.formats.format import E4M3
from optlinear.kernels.self_checks import sample_rows

BF16, F16 = torch.bfloat16, torch.float16
SIZES = {"num_hidden_layers": 2, "vocab_size": 1024, "dtype": BF16}
LLAMA = transformers.LlamaConfig(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, **SIZES)


def codes(*shape, dtype=torch.int32):
    """Random, and below the codes that FP8 keeps for NaN."""
    return torch.randint(120, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def scales(*shape, dtype=F16):
    return torch.full(shape, 2.0**-7).to(dtype)


def gptq(rows, width, bits=4, ordered=False):
    columns = torch.randperm(width) if ordered else torch.arange(width)
    packed = {"qweight": codes(width * bits // 32, rows), "qzeros": codes(width // 128, rows * bits // 32)}
    return packed | {"scales": scales(width // 128, rows), "g_idx": (columns // 128).int()}


def awq(rows, width):
    packed = {"qweight": codes(width, rows // 8), "qzeros": codes(width // 128, rows // 8)}
    return packed | {"scales": scales(width // 128, rows)}


def int4(rows, width):
    parts = {"weight_packed": codes(rows, width // 8), "weight_scale": scales(rows, width // 32, dtype=BF16)}
    return parts | {
        "weight_zero_point": codes(rows // 8, width // 32),
        "weight_shape": torch.tensor([rows, width]),
    }


def nvfp4(rows, width):
    parts = {"weight": codes(rows, width // 2, dtype=torch.uint8), "weight_scale_2": torch.ones(())}
    return parts | {"weight_scale": scales(rows, width // 16, dtype=E4M3)}


def by_row(rows, width, dtype, scale):
    return {"weight": codes(rows, width, dtype=dtype), scale: scales(rows, 1, dtype=torch.float32)}


def mxfp4(experts, width, rows):
    blocks = codes(experts, rows, width // 32, 16, dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": torch.full(blocks.shape[:-1], 120, dtype=torch.uint8)}


INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "symmetric": False}}
LAYOUTS = {
    "MXFP4": ({"quant_method": "mxfp4"}, mxfp4),
    "NVFP4": ({"quant_algo": "NVFP4"}, nvfp4),
    "compressed-tensors INT4 with zero points": (
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": INT4}},
        int4,
    ),
    "Per-channel FP8": ({"quant_method": "fbgemm_fp8"}, partial(by_row, dtype=E4M3, scale="weight_scale")),
    "GPTQ 4 bits": ({"quant_method": "gptq", "bits": 4}, gptq),
    "GPTQ 4 bits, act-order": (
        {"quant_method": "gptq", "bits": 4, "desc_act": True},
        partial(gptq, ordered=True),
    ),
    "GPTQ 8 bits": ({"quant_method": "gptq", "bits": 8}, partial(gptq, bits=8)),
    "AWQ": ({"quant_method": "awq"}, awq),
    "bitsandbytes 8-bit": (
        {"quant_method": "bitsandbytes", "load_in_8bit": True},
        partial(by_row, dtype=torch.int8, scale="SCB"),
    ),
}


def write(name, folder):
    (quantization, make), tensors = LAYOUTS[name], {}
    config = transformers.GptOssConfig(num_local_experts=16, **SIZES) if make is mxfp4 else LLAMA
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for key, weight in model.state_dict().items():
        if weight.dim() == (3 if make is mxfp4 else 2) and ".layers." in key:
            tensors |= {key.removesuffix("weight") + end: part for end, part in make(*weight.shape).items()}
        else:
            tensors[key] = torch.ones(weight.shape, dtype=BF16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(
        json.dumps(config.to_diff_dict() | {"quantization_config": quantization})
    )


def load(path, world_size):
    """With `world_size`, as one rank of torch's `fake` group, which moves no data."""
    if world_size > 1:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    contenders.warm_up("cpu")
    classes, held = (transformers.LlamaForCausalLM, transformers.GptOssForCausalLM), []
    growth, before = Growth(), bytes_read()
    with optlinear.Init(base_weight_sharding=world_size, device="cpu"):
        took = seconds(lambda: held.append(transformers.AutoModelForCausalLM.from_pretrained(path)))
    peak, read, found = growth.peak_mb(), bytes_read() - before, optlinear.report(held[0])
    assert isinstance(held[0], classes)
    resident = found.base_bytes + found.dense_bytes
    return resident, peak - resident / 1e6, read, took


def compare_loads():
    rows = []
    for name in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            write(name, Path(folder))
            size = Path(folder, "model.safetensors").stat().st_size
            (resident, beyond, _, took), (_, _, read, _) = (
                in_own_process("benchmarks.shipped", "load", path=folder, world_size=ranks)
                for ranks in (1, 2)
            )
        rows.append(
            [
                name,
                f"{resident / size:.3f}",
                f"{beyond:.0f}",
                f"{read / size:.2f}",
                f"{size / took / 1e6:.0f}",
            ]
        )
    print_table(
        ["Layout", "Resident / file", "Peak beyond that, MB", "Read by one rank of 2 / file", "MB/s"], rows
    )


def packed_layers(args):
    """A square layer in each format, NF4 first."""
    width = args.width

    def orders(group):
        return ColumnOrders((torch.randperm(width)[None] // group).short())

    formats = [
        *map(get_format, ("nf4", "int4", "iq4_nl", "mxfp4", "nvfp4")),
        Format("int4", 128, F16, zero_point=True),
        Format("int4", 32, BF16, zero_point=True),
        Format("int4", 128, F16, zero_point=True, orders=orders(128)),
        Format("int4", 32, F16, zero_point=True, orders=orders(32)),
        Format("int8", 128, F16, zero_point=True),
        Format("int8", 128, F16, zero_point=True, orders=orders(128)),
        Format("int8", width, torch.float32, over_127=True),
        Format("fp8", width, torch.float32),
        Format("fp8", width, BF16, zero_point=True),
    ]
    return {fmt: sample_rows(64, fmt, width).repeat(width // 64, 1).to(args.device) for fmt in formats}


def print_against_nf4(title, steps, args):
    times = alternate(steps, args)
    nf4, *others = steps
    rows = []
    for fmt in others:
        ratio = statistics.median(own / base for own, base in zip(times[fmt], times[nf4], strict=False))
        size = fmt.row_bytes(args.width) / nf4.row_bytes(args.width)
        rows.append([fmt.spec, f"{ratio:.2f}", f"{size:.2f}"])
    print_table(["Against nf4", title, "Bytes"], rows)


def compare_steps(args):
    x = torch.randn(args.rows, args.width, dtype=BF16, device=args.device)
    steps = {fmt: partial(packed_step, packed, fmt, x, x) for fmt, packed in packed_layers(args).items()}
    print_against_nf4(f"Forward and backward, {args.rows} rows", steps, args)


def compare_one_row(args):
    x = torch.randn(1, args.width, dtype=BF16, device=args.device)
    # More copies than any cache holds.
    copies = max(2, 2**27 // args.width**2)
    steps = {
        fmt: partial(generate_step, packed.repeat(copies, 1, 1), fmt, x)
        for fmt, packed in packed_layers(args).items()
    }
    print_against_nf4("One row", steps, args)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu", help="for the layer's step")
    parser.add_argument("--rows", type=int, default=512, help="rows of input")
    parser.add_argument("--width", type=int, default=2048, help="the layer's inputs, and its outputs")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument(
        "--budget", type=float, default=3, help="seconds after which a format stops repeating"
    )
    parser.add_argument("--only", choices=("steps", "one-row", "loads"))
    args = parser.parse_args()
    print(machine(args.device))
    torch.manual_seed(0)
    if args.only in (None, "steps"):
        compare_steps(args)
    if args.only in (None, "one-row"):
        compare_one_row(args)
    if args.only in (None, "loads"):
        compare_loads()


if __name__ == "__main__":
    main()

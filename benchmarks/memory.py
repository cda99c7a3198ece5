"""Peak memory of loading, of the loss, and of a long run. Each case has its own process.

python -m benchmarks.memory            # about 4 GB
python -m benchmarks.memory --405b     # about 13 GB, and a file system with sparse files
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

import optlinear
from benchmarks import contenders
from benchmarks.common import Growth, bytes_read, checkpoint, in_own_process, llama, print_table, seconds

CONFIG_405B = Path(__file__).parent.parent / "examples/configs/llama-3.1-405b.json"
NARROW = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8}


def load(path, rank=16, world_size=1):
    """With `world_size`, as one rank of torch's `fake` group, which moves no data."""
    if world_size > 1:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    contenders.warm_up("cpu")
    config, held = optlinear.LoRAConfig(rank, base_weight_sharding=world_size), []
    growth, before = Growth(), bytes_read()
    took = seconds(lambda: held.append(contenders.ours(path, adapter=config)))
    peak, read, found = growth.peak_mb(), bytes_read() - before, optlinear.report(held[0])
    resident = (found.base_bytes + found.dense_bytes + found.adapter_bytes) / 1e6
    planned = optlinear.plan(path, config, optlinear.QuantizationConfig(format="nf4"), world_size)
    return [f"{n:.0f}" for n in (resident, planned.resident_bytes / 1e6, peak - resident, read / 1e6)] + [
        took
    ]


def loss(path, chunked):
    """In fp32, so that the stock head's backward is usable on every CPU."""
    with optlinear.Init(optlinear.LoRAConfig(1), device="cpu"):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    if not chunked:
        del model._loss_function
    contenders.stepper(model, 8)()
    growth = Growth()
    contenders.stepper(model, 2048)()
    return growth.peak_mb()


def long_run(path):
    """Growth of the peak after a warm-up: over 200 steps with evaluations, and over 20 loads."""
    model = contenders.ours(path)
    step = contenders.stepper(model, 32)

    def train(steps):
        for count in range(steps):
            step()
            if count % 10 == 0:
                model.eval().generate(torch.ones(1, 4, dtype=int), max_new_tokens=2)

    def reload(times):
        for _ in range(times):
            contenders.ours(llama("depth-1", True, num_hidden_layers=1))

    results = []
    for work, count in ((train, 200), (reload, 20)):
        growth = Growth()
        work(count // 5)
        warm = growth.peak_mb()
        work(count)
        results.append(growth.peak_mb() - warm)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--405b", dest="huge", action="store_true")
    args = parser.parse_args()

    def run(job, path, **options):
        return in_own_process("benchmarks.memory", job, path=str(path), **options)

    header = ["Load as NF4", "Resident, MB", "Planned, MB", "Peak beyond resident, MB", "Read, MB", "s"]
    if args.huge:
        path = checkpoint("405b", LlamaConfig.from_json_file(CONFIG_405B), sparse=True)
        print_table(header, [["405B, one rank of 64", *run("load", path, rank=4, world_size=64)]])
        return
    shapes = {
        "1B shape": llama(),
        "4 layers": llama("depth-4", True, num_hidden_layers=4),
        "64 layers": llama("depth-64", True, num_hidden_layers=64),
        "1 layer, 1 GB matrices": llama("wide", True, num_hidden_layers=1, intermediate_size=262144),
    }
    print_table(header, [[name, *run("load", path)] for name, path in shapes.items()])
    path = llama("large-vocabulary", vocab_size=128256, **NARROW)
    ours, stock = (run("loss", path, chunked=chunked) for chunked in (True, False))
    print(f"\n2,048 tokens, vocabulary 128,256: {ours:.0f} MB, stock {stock:.0f} MB, {ours / stock:.2f}")
    steps, loads = run("long_run", llama("narrow", vocab_size=1000, **NARROW))
    print(f"Growth over 200 steps with evaluations: {steps:.1f} MB; over 20 loads: {loads:.1f} MB")


if __name__ == "__main__":
    main()

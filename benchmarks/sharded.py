"""Bytes held, read and gathered by each rank, and a sharded step against a replicated one, on the 1B shape.

torchrun --nproc-per-node 2 --module benchmarks.sharded
"""

import statistics

import torch
import torch.distributed as dist

import optlinear
from benchmarks import contenders
from benchmarks.common import bytes_read, llama, machine, print_table, seconds, spread
from optlinear.layers.sites import frozen_weights
from optlinear.weight import ranks
from optlinear.weight.devices import default_device


def main():
    device = default_device()
    ranks.start(device)
    if dist.get_rank() == 0:
        llama()
    dist.barrier()
    contenders.warm_up(device)
    models, read = {}, {}
    for sharding in (1, "auto"):
        before = bytes_read()
        models[sharding] = contenders.ours(llama(), device, optlinear.LoRAConfig(16, 16, sharding))
        read[sharding] = bytes_read() - before - optlinear.report(models[sharding]).dense_bytes
    weights = frozen_weights(models["auto"])
    bf16_bytes = sum(2 * weight.rows * weight.width for weight in weights)
    models["auto"](torch.ones(1, 4, dtype=int, device=device)).logits.sum().item()
    gathered = weights[0].placement.gatherer.bytes_gathered
    steps = {key: contenders.stepper(model, 512, device) for key, model in models.items()}
    times = {key: [] for key in steps}
    for key in (1, "auto", "auto", 1, 1, "auto"):
        dist.barrier()
        times[key].append(seconds(lambda key=key: (steps[key](), dist.barrier())))
    held = {key: optlinear.report(model).base_bytes for key, model in models.items()}
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, each {machine(device)}")
        rows = [
            ("Packed bytes held, share of the whole", held["auto"] / held[1]),
            ("Linear-weight bytes read, share of the whole", read["auto"] / bf16_bytes),
            ("Bytes gathered in a forward pass, share of bf16", gathered / bf16_bytes),
            ("Step, 512 tokens, replicated, s", spread(times[1])),
            ("Step, 512 tokens, sharded, s", spread(times["auto"])),
            ("Sharded over replicated", statistics.median(times["auto"]) / statistics.median(times[1])),
        ]
        print_table(["Rank 0", "Value"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

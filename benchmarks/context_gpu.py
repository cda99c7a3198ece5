"""A GPU's memory for each token at Llama-8B's sizes, and for a whole step of Llama-405B.

    python -m tests.emulated_gpu python -m benchmarks.context_gpu

It is measured on the emulated device, where large tensors have shapes and no values.
"""

import gc

import peft
import torch
import transformers

import optlinear
from benchmarks.common import PROJECTIONS, print_table
from benchmarks.overhead import LORA, RANKS, TOKENS, build, llama, play_one_rank, step, train
from optlinear import ActivationConfig, LoRAConfig
from tests.distributed.engine_cases import deepspeed_module
from tests.emulated_gpu.launches import shapes_only
from tests.support import NF4, ROOT, enable_checkpointing

LENGTHS = 8192, 16384
ZERO2 = str(ROOT / "examples/zero2.json")
OFFLOAD = ActivationConfig(offload=True)


def with_peft(config, **checkpointing):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=PROJECTIONS))
    if checkpointing:
        model.activation_checkpointing_enable(**checkpointing)
    else:
        enable_checkpointing(model, reentrant=False)
    model.config.use_cache = False
    return model.to_empty(device="cuda").train()


def vectors(model, lengths=LENGTHS):
    """The slope of the peak between two lengths, in bf16 vectors of the hidden size."""
    peaks = []
    for tokens in lengths:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        step(model, tokens)
        peaks.append(torch.cuda.max_memory_allocated())
    return (peaks[1] - peaks[0]) / (lengths[1] - lengths[0]) / (2 * model.config.hidden_size)


def whole_peak(config, sft, **options):
    """All that the device holds at the fullest moment of two steps under ZeRO-2, in GB."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    return (train(build(config, LORA, **options), sft, deepspeed=ZERO2)[1] - before) / 1e9


def main():
    config, adapter = llama("8B"), LoRAConfig(16)
    makers = {
        "Checkpointing alone": lambda: build(config, adapter),
        "Checkpoints offloaded": lambda: build(config, adapter, activations=OFFLOAD),
        "No tiles": lambda: build(config, adapter, activations=ActivationConfig(tile_tokens=None)),
        "PEFT, checkpointed": lambda: with_peft(config),
        "PEFT, with transformers' offload": lambda: with_peft(config, offload=True),
    }
    print_table(["Llama-8B", "Vectors a token"], [[name, vectors(make())] for name, make in makers.items()])
    play_one_rank()
    deepspeed_module()
    config, rows = llama("405B"), []
    for fmt, activations in ((None, None), ("dense", OFFLOAD), ("nf4", OFFLOAD)):
        options = {"embedding_format": fmt, "activations": activations}
        planned = optlinear.plan(
            config, LORA, NF4, RANKS, dtype=torch.bfloat16, seq_len=TOKENS, zero_stage=2, **options
        )
        peaks = (whole_peak(config, sft, **options) for sft in (False, True))
        rows.append([str(fmt), activations is not None, planned.total_bytes / 1e9, *peaks])
    print_table(["405B: embedding_format", "Offloaded", "Planned, GB", "Trainer", "SFTTrainer"], rows)


if __name__ == "__main__":
    with shapes_only():
        main()

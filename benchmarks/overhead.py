"""What one training step asks of a GPU and of its host, at real widths: launches, waits, gathers and memory.

    python -m tests.emulated_gpu python -m benchmarks.overhead

These are counts, so they are taken on the emulated device, where large tensors have shapes and no values.
This process plays one rank of eight. Each step is checkpointed, and has 2,048 tokens.
"""

import gc
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
import transformers
import trl
from torch.testing._internal.distributed.fake_pg import FakeStore

import optlinear
from benchmarks.gpu.families import STEPS, family_config
from benchmarks.load_waits import block_load_counts
from optlinear import Init, LoRAConfig, PVeRAConfig
from optlinear.basics.sizes import format_size, format_table
from optlinear.layers.sites import frozen_weights
from optlinear.routes.parts.generation import generating
from tests.emulated_gpu import native
from tests.emulated_gpu.launches import shapes_only
from tests.support import NF4, enable_checkpointing, word_tokenizer

RANKS, TOKENS = 8, 2048
LORA = LoRAConfig(16, base_weight_sharding=RANKS)
PVERA = PVeRAConfig(kl_weight=0.1, base_weight_sharding=RANKS)
ON_EXPERTS = LoRAConfig(16, base_weight_sharding=RANKS, target_mods=r".*(_proj|experts.*)")
SIZES = {
    size: json.loads(
        (Path(__file__).parents[1] / f"examples/configs/llama-3.1-{size.lower()}.json").read_text()
    )
    for size in ("8B", "405B")
}


def llama(size, blocks=None):
    fields = {name: value for name, value in SIZES[size].items() if name != "model_type"}
    return transformers.LlamaConfig(**fields | {"num_hidden_layers": blocks or fields["num_hidden_layers"]})


def mixture(experts, blocks):
    """Qwen3-30B-A3B's widths."""
    return transformers.Qwen3MoeConfig(num_experts=experts, num_hidden_layers=blocks)


def build(config, adapter, **options):
    with torch.device("meta"), Init(adapter, NF4, **options):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in frozen_weights(model):
        weight.resident = torch.empty_like(weight.resident, device="cuda")
    enable_checkpointing(model.to_empty(device="cuda"), reentrant=False)
    model.config.use_cache = False
    return model.train()


def step(model, tokens=TOKENS):
    ids = torch.ones(1, tokens, dtype=torch.long, device="cuda")
    model(input_ids=ids, labels=ids).loss.backward()
    model.zero_grad()


def counts(config, adapter=LORA):
    """Of the second step, when the order of the layers is known."""
    model = build(config, adapter)
    weights = frozen_weights(model)
    peers = weights[0].placement.gatherer.peers
    step(model)
    exchanges = peers.exchanges
    with native.watch() as events:
        step(model)
    gathers = [int(event.what.split()[-1]) for event in events.of("collective")]
    return {
        "Blocking exchanges": peers.exchanges - exchanges,
        "All-gathers": len(gathers),
        "Largest all-gather, in MB": max(gathers) / 1e6,
        "Bytes gathered, in bases": sum(gathers) / sum(weight.gather_bytes for weight in weights),
        "Our launches": len(events.of("launch").ours),
        "Others' launches": len(events.of("launch")) - len(events.of("launch").ours),
        "Our syncs": len(events.of("sync").ours),
    }


def block_counts(make_config, adapter):
    """What one more block adds."""
    few, more = (counts(make_config(blocks), adapter) for blocks in (2, 3))
    return {name: more[name] - few[name] for name in ("Our launches", "Our syncs")}


def step_launches(family, dropout):
    """All the launches that one more block at Llama-8B's widths adds to a step, on one GPU."""
    totals = []
    for blocks in (1, 2):
        model = build(family_config(family, SIZES["8B"], blocks), LoRAConfig(16, lora_dropout=dropout))
        step(model)
        with native.watch() as events:
            step(model)
        totals.append(len(events.of("launch")))
    return totals[1] - totals[0]


def token_launches(batch=1):
    """All the launches that one more block of Llama-8B adds to a generated token, on one GPU."""
    totals = []
    for blocks in (1, 2):
        model, ids = build(llama("8B", blocks), LoRAConfig(16)).eval(), torch.ones(batch, 1).long().cuda()
        with torch.no_grad(), generating(model):
            cache = transformers.DynamicCache(config=model.config)
            model(input_ids=ids, cache=cache, use_cache=True)
            with native.watch() as events:
                model(input_ids=ids, cache=cache, use_cache=True)
        totals.append(len(events.of("launch")))
    return totals[1] - totals[0]


class _PeakFromFirstStep(transformers.TrainerCallback):
    """Before that, DDP copies the dense tensors to broadcast them."""

    def on_train_begin(self, *args, **kwargs):
        torch.cuda.reset_peak_memory_stats()


def train(model, sft, tokens=TOKENS, **options):
    """Two steps, by default under DDP. Returns the bytes before them, at their peak, and of AdamW."""
    data = datasets.Dataset.from_list([{"input_ids": [1] * tokens, "labels": [1] * tokens}] * 2 * RANKS)
    options |= {"max_steps": 2, "per_device_train_batch_size": 1, "bf16": True, "save_strategy": "no"}
    options |= {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        if sft:
            arguments = trl.SFTConfig(folder, max_length=tokens, **options)
            trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=word_tokenizer())
        else:
            trainer = transformers.Trainer(
                model, transformers.TrainingArguments(folder, **options), train_dataset=data
            )
        trainer.remove_callback(transformers.PrinterCallback)
        gc.collect()
        loaded = torch.cuda.memory_allocated()
        trainer.add_callback(_PeakFromFirstStep())
        trainer.train()
    state = sum(t.nbytes for own in trainer.optimizer.state.values() for t in own.values())
    return loaded, torch.cuda.max_memory_allocated(), state


def trainer_peak(config, sft, adapter=LORA, tokens=TOKENS, **options):
    """The most memory that a step takes, beyond the loaded model and AdamW's state."""
    loaded, peak, state = train(build(config, adapter, **options), sft, tokens)
    return peak - loaded - state


def planned_peak(config, adapter=LORA, tokens=TOKENS, **options):
    plan = optlinear.plan(config, adapter, NF4, RANKS, dtype=torch.bfloat16, seq_len=tokens, **options)
    return plan.total_bytes - plan.resident_bytes - plan.optimizer_bytes


def play_one_rank():
    os.environ.update(WORLD_SIZE=str(RANKS), RANK="0", LOCAL_RANK="0")
    datasets.disable_progress_bars()
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())


def main():
    play_one_rank()
    lora, pvera = (counts(llama("8B"), adapter) for adapter in (LORA, PVERA))
    rows = [(name, f"{lora[name]:g}", f"{pvera[name]:g}") for name in lora]
    print(format_table([("Llama-8B", "LoRA", "PVeRA"), *rows]), end="\n\n")
    rows = [
        (
            f"{experts} experts, {name}",
            *map(str, block_counts(partial(mixture, experts), adapter).values()),
        )
        for experts in (16, 128)
        for name, adapter in (("LoRA on attention", LORA), ("LoRA on experts too", ON_EXPERTS))
    ]
    print(format_table([("One block", "Our launches", "Our syncs"), *rows]), end="\n\n")
    rows = [(f"Launches in a step, {name}", str(step_launches(*case))) for name, case in STEPS.items()]
    rows += [(f"Launches for a token, batch of {batch}", str(token_launches(batch))) for batch in (1, 16)]
    rows.append(("Waits in a load", str(block_load_counts()["Waits"])))
    print(format_table([("One block at Llama-8B's widths, on one GPU", ""), *rows]), end="\n\n")
    rows = []
    for size, blocks in (("8B", 2), ("8B", None), ("405B", 2), ("405B", None)):
        config = llama(size, blocks)
        peaks = planned_peak(config), *(trainer_peak(config, sft) for sft in (False, True))
        rows.append((f"{size}, {config.num_hidden_layers} blocks", *map(format_size, peaks)))
    print(format_table([("Step peak", "Planned", "Trainer", "SFTTrainer"), *rows]))


if __name__ == "__main__":
    with shapes_only():
        main()

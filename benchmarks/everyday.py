"""Everyday work, against the fastest peer for each: unquantized PEFT, or llama.cpp for generating.

    python -m benchmarks.everyday [--rows step generate]

Ours is NF4 with LoRA r=16 on default settings. Each contender stays in a process of its own, and they take
turns. A peer runs in each of its settings that might be the fastest, and the best one counts.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import torch

from benchmarks.common import PROJECTIONS, checkpoint, llama, machine, print_table, seconds, spread

SMALL = "HuggingFaceTB/SmolLM2-135M"
PROMPT, NEW_TOKENS, STEP_TOKENS = list(range(100, 108)), 32, 256
# The small shape of two other families.
SHAPE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 8, "vocab_size": 32000}
SHAPE |= {"num_attention_heads": 12, "num_key_value_heads": 4, "pad_token_id": 0, "eos_token_id": 2}
ROWS = {
    "step": "SmolLM2-135M, step of 256 tokens",
    "checkpointed": "The same with gradient checkpointing",
    "dropout": "The same step with dropout 0.05",
    "trl": "The same with TRL's defaults: 8 x 128 tokens, checkpointed",
    "pvera": "The step with PVeRA",
    "generate": "SmolLM2-135M, `generate`",
    "gemma3": "Gemma 3 shape, step of 256 tokens",
    "phi3": "Phi-3 shape, step of 256 tokens",
    "gemma3-generate": "Gemma 3 shape, `generate`",
    "phi3-generate": "Phi-3 shape, `generate`",
    "experts": "Two blocks of 128 experts, step of 256 tokens",
    "1b-generate": "1B shape, `generate`",
    "1b-batch": "1B shape, `generate`, 8 sequences",
}
_work = []


def mixture():
    from transformers import Qwen3MoeConfig

    sizes = {"hidden_size": 512, "moe_intermediate_size": 192, "num_experts": 128, "num_experts_per_tok": 8}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    return checkpoint("experts", Qwen3MoeConfig(num_hidden_layers=2, vocab_size=4096, **sizes, **heads))


def path_for(row):
    from transformers import Gemma3TextConfig, Phi3Config

    if row.startswith("gemma3"):
        return checkpoint("gemma3", Gemma3TextConfig(**SHAPE, head_dim=64))
    if row.startswith("phi3"):
        return checkpoint("phi3", Phi3Config(**SHAPE))
    return mixture() if row == "experts" else llama() if row.startswith("1b") else SMALL


def generates(row):
    return row.endswith(("generate", "batch"))


def peers(row, args):
    """Each peer's name, and what `prepare` needs for it."""
    from benchmarks.contenders import training_dtype

    if row == "1b-generate":
        return {"llama.cpp, IQ4_NL": {"library": "llama.cpp"}}
    dtypes = (torch.float32, torch.bfloat16) if generates(row) else (training_dtype(args.device),)
    found = {f"PEFT, {str(dtype)[6:]}": {"library": "peft", "dtype": dtype} for dtype in dtypes}
    if row != "experts":
        return found
    kinds = ("eager", "grouped_mm")
    return {f"{name}, {kind}": own | {"experts": kind} for name, own in found.items() for kind in kinds}


def load(row, device, library, dtype=None, experts=None):
    import peft

    import optlinear
    from benchmarks import contenders

    dropout = 0.05 if row in ("dropout", "trl") else 0.0
    if library == "optlinear":
        on_experts = optlinear.LoRAConfig(16, target_mods=r".*(_proj|experts.*)")
        lora = optlinear.LoRAConfig(16, lora_dropout=dropout)
        adapter = {"pvera": optlinear.PVeRAConfig(), "experts": on_experts}.get(row, lora)
        return contenders.ours(path_for(row), device, adapter)
    adapter = peft.LoraConfig(r=16, lora_alpha=16, lora_dropout=dropout, target_modules="all-linear")
    if row == "pvera":
        adapter = peft.PveraConfig(target_modules=PROJECTIONS)
    if row == "experts":
        fused = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        adapter = peft.LoraConfig(
            r=16, lora_alpha=16, target_modules=PROJECTIONS[:4], target_parameters=fused
        )
    model = contenders.with_peft(path_for(row), device, adapter, False, dtype)
    if experts:
        model.set_experts_implementation(experts)
    return model


def prepare(row, device, library, **options):
    """Runs in the contender's process. Returns the number of values that it trains."""
    if library == "llama.cpp":
        from benchmarks import llama_cpp_peer

        _work.append(llama_cpp_peer.generator(llama_cpp_peer.quantized(llama()), PROMPT, NEW_TOKENS))
        return 0
    from transformers.utils import logging

    from benchmarks.contenders import stepper

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    model = load(row, device, library, **options)
    if row in ("checkpointed", "trl"):
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
    if generates(row):
        ids = (
            torch.tensor([PROMPT], device=device)
            + torch.arange(8 if row == "1b-batch" else 1, device=device)[:, None]
        )
        counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.eval()
        _work.append(lambda: model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **counts))
    elif row == "trl":
        _work.append(stepper(model, 128, device, batch=8))
    else:
        _work.append(stepper(model, STEP_TOKENS, device))
    return sum(p.numel() for p in model.parameters() if p.requires_grad)


def take_turn():
    took = seconds(_work[0])
    # Idle threads spin for a while, which the next contender would pay for.
    time.sleep(0.2)
    return took


def measure(row, args):
    """The times of each contender's turns, after one to warm up."""
    path_for(row)
    contenders = {"optlinear": {"library": "optlinear"}} | peers(row, args)
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in contenders}
        started = [pools[name].submit(prepare, row, args.device, **own) for name, own in contenders.items()]
        if len(sizes := {job.result() for job in started} - {0}) > 1:
            raise RuntimeError(f"The adapters differ: they train {sorted(sizes)} values.")
        first = {name: pool.submit(take_turn).result() for name, pool in pools.items()}
        # A setting that is this far behind another cannot be the peer's best.
        limit = 4 * min(took for name, took in first.items() if name != "optlinear")
        pools = {name: pool for name, pool in pools.items() if name == "optlinear" or first[name] <= limit}
        turns = [[pool.submit(take_turn).result() for pool in pools.values()] for _ in range(args.rounds)]
    return dict(zip(pools, zip(*turns, strict=True), strict=True))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(machine(args.device))
    table = []
    for row in args.rows:
        times = measure(row, args)
        print(f"{row}: " + "; ".join(f"{name} {spread(own)}" for name, own in times.items()), flush=True)
        medians = {name: statistics.median(own) for name, own in times.items()}
        ours, best = medians.pop("optlinear"), min(medians, key=medians.get)
        table.append([ROWS[row], best, medians[best], ours, f"{medians[best] / ours:.2f}x"])
    print_table(["Work", "Fastest peer", "Its time, s", "optlinear's", "Speed"], table)


if __name__ == "__main__":
    main()

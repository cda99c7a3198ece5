"""What a long context costs on a CPU: memory for each token, a step's time, and an offloaded mixture's RSS.

python -m benchmarks.context              # a quarter of an hour
python -m benchmarks.context --mixture    # about 8 GB of disk
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import peft
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import optlinear
from benchmarks.common import (
    CACHE,
    PROJECTIONS,
    Growth,
    checkpoint,
    in_own_process,
    llama,
    machine,
    print_table,
    seconds,
)
from optlinear import ActivationConfig, LoRAConfig, QuantizationConfig
from optlinear.interop.checkpoints import enable_checkpointing

NF4 = QuantizationConfig(format="nf4")
LENGTH, BATCHES = 512, (8, 16)
# With this glibc hands back every freed tensor at once, so RSS shows only those in use.
EXACT = "MALLOC_MMAP_THRESHOLD_=65536"
WAYS = ("Whole parts, all recomputed", "Checkpointing alone", "Checkpoints in a file", "PEFT, checkpointed")


def proportions(hidden, blocks):
    """Llama-8B's, with heads of 64."""
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 256}
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 7 // 2, "num_hidden_layers": blocks}
    return llama(f"8b-{hidden}-{blocks}", vocab_size=hidden * 32, tie_word_embeddings=False, **heads, **sizes)


def stepper(path, way):
    """A function that takes one fp32 training step on a batch of that size."""
    if way.startswith("PEFT"):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=PROJECTIONS))
    else:
        activations = {
            WAYS[0]: ActivationConfig(tile_tokens=None),
            WAYS[2]: ActivationConfig(offload_dir=CACHE),
        }
        with optlinear.Init(LoRAConfig(16), NF4, device="cpu", activations=activations.get(way)):
            model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    enable_checkpointing(model.train())

    def step(batch, length=LENGTH):
        ids = torch.randint(model.config.vocab_size, (batch, length))
        with ExitStack() as stack:
            if way == WAYS[0]:
                stack.enter_context(patch("optlinear.routes.parts.projecting.may_be_last", lambda *_: False))
                stack.enter_context(patch("optlinear.routes.activations.trim_heap", lambda: None))
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def peak(path, way, batch):
    step = stepper(path, way)
    step(1, 8)
    growth = Growth()
    step(batch)
    return growth.peak_mb() * 1e6


def memory(way, hidden=256):
    """The slope of the peak in fp32 vectors of the hidden size, and the lower peak with glibc's defaults."""
    path = str(proportions(hidden, 32))

    def measure(batch, *variables):
        launcher = ["env", "OMP_NUM_THREADS=1", *variables]
        return in_own_process("benchmarks.context", "peak", launcher, path=path, way=way, batch=batch)

    with ThreadPoolExecutor(2) as pool:
        jobs = ((BATCHES[1], EXACT), (BATCHES[0], EXACT), (BATCHES[0],))
        high, low, default = pool.map(lambda job: measure(*job), jobs)
    return (high - low) / ((BATCHES[1] - BATCHES[0]) * LENGTH) / (4 * hidden), default / 1e9


def times(path, rounds=3):
    """The ways take turns in one process, since processes differ more than they do."""
    steps = {way: stepper(path, way) for way in WAYS}
    taken = [[seconds(lambda step=step: step(4)) for step in steps.values()] for _ in range(rounds + 1)][1:]
    return [statistics.median(row[index] / row[0] for row in taken) for index in range(len(WAYS))]


def mixture(path):
    """The growth of RSS from before the load to the peak of two steps, and the packed bytes."""
    growth = Growth()
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        adapter = LoRAConfig(16, offload=True, offload_ratio=1.0, offload_dir=folder)
        with optlinear.Init(
            adapter, NF4, device="cpu", activations=ActivationConfig(), embedding_format="dense"
        ):
            model = AutoModelForCausalLM.from_pretrained(path).train()
        # The files hold zeros, with which every token would go to the same experts.
        for parameter in model.parameters():
            parameter.data.normal_(std=0.02) if parameter.dim() == 2 else parameter.data.fill_(1)
        loaded, optimizer = (
            growth.peak_mb(),
            torch.optim.AdamW(p for p in model.parameters() if p.requires_grad),
        )
        states = torch.randn(1, 512, model.config.hidden_size, dtype=model.dtype)
        for _ in range(2):
            model(inputs_embeds=states, labels=torch.ones(1, 512, dtype=int), use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return optlinear.report(model).base_bytes / 1e9, loaded / 1e3, growth.peak_mb() / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixture", action="store_true")
    print(machine())
    if parser.parse_args().mixture:
        path = checkpoint("mixture", Qwen3MoeConfig(num_hidden_layers=23, vocab_size=32000), sparse=True)
        row = in_own_process("benchmarks.context", "mixture", path=str(path))
        print_table(["Packed, GB", "RSS growth in loading, GB", "And in training, GB"], [row])
        return
    ratios = in_own_process("benchmarks.context", "times", path=str(proportions(1024, 4)))
    rows = [[way, *memory(way), ratio] for way, ratio in zip(WAYS, ratios, strict=True)]
    print_table(["", "Vectors a token", "Peak with glibc's defaults, GB", "Step time"], rows)


if __name__ == "__main__":
    main()

"""A GGUF base on the 1B shape: its memory, a step in each type against NF4, and `generate` against llama.cpp.

    python -m benchmarks.gguf_speed [memory] [step] [generate]

`llama-quantize` must be on the PATH. `generate` needs llama-cpp-python, which pip builds for the CPU at hand.
"""

import argparse
import contextlib
import io
import subprocess

import torch
from transformers import AutoModelForCausalLM

import optlinear
from benchmarks.common import CACHE, Growth, in_own_process, llama, machine, print_table, seconds
from optlinear import Init, LoRAConfig, QuantizationConfig
from optlinear.checkpoint.gguf.rows import FORMATS
from tests.gguf_files import rewritten

TOKENS, NEW_TOKENS, ROUNDS = 512, 32, 6


def load(path, quant=None):
    with Init(LoRAConfig(16), quant, device="cpu"):
        return AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)


def unquantized_file(folder, output):
    with contextlib.redirect_stdout(io.StringIO()):
        return optlinear.export(load(folder), output, target="gguf", overwrite=True) / "base.gguf"


def quantize(unquantized, file, mix, *options):
    subprocess.run(["llama-quantize", *options, unquantized, file, mix], check=True, capture_output=True)
    return file


def q4_k_m():
    file = CACHE / "1b-Q4_K_M.gguf"
    if not file.exists():
        unquantized = unquantized_file(llama(), CACHE / "1b-gguf")
        quantize(unquantized, file.with_suffix(".part"), "Q4_K_M").rename(file)
        unquantized.unlink()
    return file


def loading_memory(file, small):
    """After a load of a small file, which has imported all that a load needs."""
    load(small)
    growth = Growth()
    model = load(file)
    peak, adapter = growth.peak_mb(), sum(p.nbytes for p in model.parameters() if p.requires_grad) / 1e6
    resident = (Growth().start - growth.start) / 1e6
    return resident - adapter, peak - resident


def memory():
    small = llama("tiny", hidden_size=256, intermediate_size=256, num_hidden_layers=1, vocab_size=256)
    small = quantize(unquantized_file(small, CACHE / "tiny-gguf"), CACHE / "tiny.gguf", "Q4_K_M")
    file = q4_k_m()
    resident, beyond = in_own_process(__spec__.name, "loading_memory", file=str(file), small=str(small))
    size = file.stat().st_size / 1e6
    print_table(
        ["File, MB", "Resident, less the adapter, in files", "Peak beyond, MB"],
        [[size, resident / size, beyond]],
    )


def step():
    """One block and a small vocabulary, so that the time is that of the layers. The models take turns."""
    folder = llama("1b-block", num_hidden_layers=1, vocab_size=256)
    unquantized = unquantized_file(folder, CACHE / "1b-block-gguf")
    models = {"NF4": load(folder, QuantizationConfig(format="nf4"))}
    for kind in FORMATS:
        file = rewritten(unquantized, CACHE / "one-type.gguf", kinds=[kind])
        models[kind] = load(file)
    ids, times = torch.randint(256, (1, TOKENS)), {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            times[name].append(seconds(lambda model=model: model.train()(ids, labels=ids).loss.backward()))
    print_table(
        ["Type", "Step, in NF4's time"], [[name, min(own) / min(times["NF4"])] for name, own in times.items()]
    )


def generate():
    """They take turns, and the best time counts."""
    from benchmarks.llama_cpp_peer import generator

    file, prompt = q4_k_m(), [1, 2, 3, 4]
    model, theirs = load(file).eval(), generator(file, prompt, NEW_TOKENS)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}

    def with_adapter():
        model.generate(torch.tensor([prompt]), **options)

    def without():
        with optlinear.adapters_disabled(model):
            with_adapter()

    ways = {"llama.cpp": theirs, "optlinear": without, "optlinear, with LoRA r=16": with_adapter}
    times = [[seconds(way) for way in ways.values()] for _ in range(ROUNDS)]
    best = [min(own) for own in zip(*times, strict=True)]
    rows = [[name, NEW_TOKENS / own, best[0] / own] for name, own in zip(ways, best, strict=True)]
    print_table(["Q4_K_M", "Tokens a second", "Against llama.cpp"], rows)


def main():
    jobs = {job.__name__: job for job in (memory, step, generate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs), help=", ".join(jobs))
    print(machine())
    for name in parser.parse_args().jobs:
        jobs[name]()


if __name__ == "__main__":
    main()

"""Load and step at ten times the depth and the text, and load at ten times the experts and the new tokens.

python -m benchmarks.scaling [--device cuda]
"""

import argparse
import statistics
import tempfile

import transformers
from tokenizers import Tokenizer, models

from benchmarks import contenders
from benchmarks.common import in_own_process, llama, machine, print_table, seconds
from optlinear import Init, LoRAConfig, QuantizationConfig

SHAPE = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 1000}
CASES = ((3, 128), (30, 128), (3, 1280))
COUNTS = ((256, 0), (2560, 0), (2, 10_000), (2, 100_000))


def measure(contender, device):
    contenders.warm_up(device)
    results = []
    for depth, tokens in (CASES[0], *CASES):
        path, held = llama(f"scaling-{depth}", num_hidden_layers=depth, **SHAPE), []
        dtype = contenders.training_dtype(device)
        load = seconds(lambda: held.append(contenders.load(contender, path, device, dtype)))  # noqa: B023
        step = contenders.stepper(held[0], tokens, device)
        results.append([load, statistics.median([seconds(step) for _ in range(4)][1:])])
    # The first case ran twice, to warm up.
    return results[1:]


def _load_seconds(experts, new_tokens, device):
    """Ours, and plain transformers', for one narrow layer, in which the count is most of the work."""
    auto, names = transformers.AutoModelForCausalLM, [f"<{i}>" for i in range(new_tokens)]
    narrow = SHAPE | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}

    def words():
        backend = Tokenizer(models.WordLevel({str(i): i for i in range(SHAPE["vocab_size"])}, "0"))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="0", eos_token="2")

    def ours():
        with Init(
            LoRAConfig(4),
            QuantizationConfig(format="nf4"),
            tokenizer=words(),
            new_tokens=names,
            device=device,
        ):
            auto.from_pretrained(path)

    def plain():
        (tokenizer := words()).add_tokens(names)
        auto.from_pretrained(path, device_map=device).resize_token_embeddings(len(tokenizer), None, False)

    with tempfile.TemporaryDirectory() as path:
        auto.from_config(transformers.MixtralConfig(num_local_experts=experts, **narrow)).save_pretrained(
            path
        )
        return [statistics.median(seconds(load) for _ in range(3)) for load in (ours, plain)]


def measure_counts(device):
    return [[*counts, *_load_seconds(*counts, device)] for counts in COUNTS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    ours, dense = (
        in_own_process("benchmarks.scaling", "measure", contender=c, device=device) for c in ("ours", "dense")
    )
    print(machine(device))
    header = ["Layers", "Tokens", "Load, s", "Step, s", "Dense load, s", "Dense step, s"]
    print_table(header, [[*case, *a, *b] for case, a, b in zip(CASES, ours, dense, strict=True)])
    rows = in_own_process("benchmarks.scaling", "measure_counts", device=device)
    print_table(["Experts", "New tokens", "Load, s", "Plain transformers, s"], rows)


if __name__ == "__main__":
    main()

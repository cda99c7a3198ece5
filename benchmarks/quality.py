"""How far each format moves a model's predictions: KL from the fp32 model, beside bitsandbytes NF4.

    python benchmarks/quality.py --data wikitext2.txt

Each linear layer but the head is replaced by its decoded weights, and the model runs in fp32, so the
format is the only source of error.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from optlinear import kernels
from optlinear.formats import FORMAT_NAMES, Format, get_format

# Maps a weight to its quantized values, and the bytes that hold them.
RoundTrip = Callable[[Tensor], tuple[Tensor, int]]


def through_optlinear(fmt: Format, weight: Tensor) -> tuple[Tensor, int]:
    packed = kernels.encode(weight, fmt)
    return kernels.decode(packed, fmt, weight.shape[1], torch.float32), packed.numel()


def through_bitsandbytes(weight: Tensor) -> tuple[Tensor, int]:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight, blocksize=64, quant_type="nf4")
    return dequantize_4bit(codes, state), codes.nbytes + state.absmax.nbytes


def quantize(originals: dict[nn.Linear, Tensor], round_trip: RoundTrip) -> tuple[float, float]:
    """Overwrites each layer's weight. Returns the bits per weight and the relative RMS error."""
    stored = count = 0
    error = energy = 0.0
    for layer, weight in originals.items():
        decoded, size = round_trip(weight)
        layer.weight.copy_(decoded)
        stored, count = stored + size, count + weight.numel()
        error += (decoded - weight).square().sum().item()
        energy += weight.square().sum().item()
    return 8 * stored / count, (error / energy) ** 0.5


def log_probabilities(model: nn.Module, window: Tensor) -> Tensor:
    return model(window[None], use_cache=False).logits[0].log_softmax(dim=-1)


def mean_kl(model: nn.Module, windows: list[Tensor], targets: list[Tensor]) -> float:
    total = sum(
        F.kl_div(log_probabilities(model, window), target, reduction="sum", log_target=True).item()
        for window, target in zip(windows, targets, strict=True)
    )
    return total / sum(len(window) for window in windows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--formats", nargs="+", default=FORMAT_NAMES, choices=FORMAT_NAMES)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--skip", type=int, default=0, help="tokens to pass over at the start of the text")
    parser.add_argument("--window", type=int, default=512, help="tokens in each forward pass")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    text = args.data.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids[args.skip :][
        : args.tokens
    ]
    if len(tokens) < args.tokens:
        raise SystemExit(
            f"{args.data} gives {len(tokens)} tokens, not {args.tokens}. Lower --tokens or --skip."
        )
    windows = list(torch.tensor(tokens, device=args.device).split(args.window))

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    head = model.get_output_embeddings()
    originals = {m: m.weight.clone() for m in model.modules() if isinstance(m, nn.Linear) and m is not head}
    targets = [log_probabilities(model, window) for window in windows]

    contenders: dict[str, RoundTrip] = {"bitsandbytes NF4": through_bitsandbytes}
    for fmt in map(get_format, args.formats):
        contenders[fmt.spec] = partial(through_optlinear, fmt)
    print("| Format | Bits a weight | Weight error | KL | Against bitsandbytes NF4 |\n|---|---|---|---|---|")
    peer = None
    for name, round_trip in contenders.items():
        bits, error = quantize(originals, round_trip)
        kl = mean_kl(model, windows, targets)
        peer = peer or kl
        print(f"| {name} | {bits:.2f} | {error:.2%} | {kl:.3g} | {kl / peer:.2g} |", flush=True)


if __name__ == "__main__":
    main()

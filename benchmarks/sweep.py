"""Load every causal-LM type in the installed transformers through Init, as a tiny random model.

python -m benchmarks.sweep [TYPE ...] [--table docs/models.md]
"""

import argparse
import multiprocessing
import resource
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import optlinear
from benchmarks.shrink import tiny_configs
from optlinear import Init, LoRAConfig, QuantizationConfig
from optlinear.layers.sites import find_sites

IDS = torch.randint(3, 60, (2, 16), generator=torch.Generator().manual_seed(0))
MARKER = "<!-- The rest is written by `python -m benchmarks.sweep --table docs/models.md`. -->"
_PEFT_FAULT = "PEFT misreads its own key names"
_MOST_PARAMETERS = 40_000_000


def run(model):
    torch.manual_seed(0)
    return model.eval()(input_ids=IDS, use_cache=False).logits


def save_tiny(model_type, folder):
    """Whether plain transformers can build, save, reload and run this type at a tiny size."""
    for config in tiny_configs(model_type):
        try:
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            # Zero gates and near-zero weights would hide a layer's faults.
            for parameter in model.parameters():
                parameter.data += 0.05 * torch.randn_like(parameter)
            model.save_pretrained(folder)
            reloaded, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            run(reloaded).square().mean().backward()
            if run(reloaded).isfinite().all() and not info["missing_keys"]:
                return True
        except Exception:
            continue
    return False


def difference(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def require_close(what, actual, expected, tolerance=2e-4):
    assert difference(actual, expected) < tolerance, f"{what} differ by {difference(actual, expected):.1e}"


def rounding_noise(model):
    """How far a plain model's logits move when its weights move by fp32's rounding, as merging moves them."""
    before = run(model)
    for parameter in model.parameters():
        parameter.data *= 1 + 1e-7 * torch.randn_like(parameter)
    return difference(run(model), before)


def check_in_peft(plain, adapter, expected):
    stock = peft.PeftModel.from_pretrained(plain, adapter)
    tensors = load_file(adapter / "adapter_model.safetensors")
    assert tensors.keys() == peft.get_peft_model_state_dict(stock, save_embedding_layers=False).keys()
    if all(parameter.any() for name, parameter in stock.named_parameters() if "lora_B" in name):
        require_close("PEFT's logits", run(stock), expected)
    else:
        warnings.warn(_PEFT_FAULT, stacklevel=1)


def check(folder):
    """Logits, gradients, files here and in PEFT, both merges, and `from_config`. Returns a report."""

    def load(adapter=None, quant=None):
        with Init(adapter, quant, device="cpu"):
            return AutoModelForCausalLM.from_pretrained(folder)

    plain, nf4 = AutoModelForCausalLM.from_pretrained(folder), QuantizationConfig(format="nf4")
    model = load(LoRAConfig(2))
    require_close("unquantized logits", run(model), run(plain))
    targets = optlinear.report(model).adapted + [s.name for s in find_sites(model) if s.is_experts and s.host]
    model = load(LoRAConfig(2, 2, target_mods=targets), nf4)
    sites = [site for site in find_sites(model) if site.host is not None]
    plain.load_state_dict({site.key: site.host.stored_weight() for site in sites}, strict=False)
    require_close("quantized logits", run(model), run(plain))

    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    for module in (model, plain):
        run(module).square().mean().backward()
    for site in sites:
        # A layer that the plain model leaves without a gradient, as a vision tower on text, is not in use.
        used = plain.get_parameter(site.key).grad
        for parameter in site.host.adapters.parameters() if used is not None and used.any() else ():
            assert parameter.grad is not None and parameter.grad.any(), f"{site.name} gets no gradient"

    model.save_pretrained(folder / "adapter")
    reloaded = load(quant=nf4)
    optlinear.load_adapter(reloaded, folder / "adapter")
    require_close("reloaded logits", run(reloaded), run(model))
    check_in_peft(plain, folder / "adapter", run(model))
    optlinear.merge_and_overwrite_lora(folder, folder / "adapter", folder / "merged")
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged")
    dequantized = optlinear.merge_and_dequantize_lora(model)
    require_close("the two merges' logits", run(merged), run(dequantized))
    require_close("merged logits", run(merged), run(model), 2e-4 + 3 * rounding_noise(dequantized))
    with Init(LoRAConfig(2), nf4, device="cpu"):
        assert run(AutoModelForCausalLM.from_config(plain.config)).isfinite().all(), "from_config gives NaN"
    return optlinear.report(model)


def examine(model_type):
    """`(outcome, note)`, where the outcome is pass, refused, not run or WRONG."""
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not save_tiny(model_type, Path(name)):
            return "not run", ""
        try:
            report = check(Path(name))
        except optlinear.OptlinearError as error:
            return "refused", str(error).split(". ")[0]
        except Exception as error:
            return "WRONG", f"{type(error).__name__}: {error}"[:300]
    notes = {
        "fused experts": any(
            name.endswith(("experts.down_proj", "_linear.weight")) for name in report.quantized
        ),
        "warns of dense share": any("stay dense" in str(warning.message) for warning in caught),
        _PEFT_FAULT: any(str(warning.message) == _PEFT_FAULT for warning in caught),
        "some layers unadapted": any(layer.format and layer.note for layer in report.layers),
    }
    return "pass", ", ".join(note for note, holds in notes.items() if holds)


def _examine_within_limits(model_type):
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    torch.set_num_threads(1)
    return examine(model_type)


def write_table(path, results):
    counts = Counter(outcome for outcome, _ in results.values())
    ran = len(results) - counts["not run"]
    lines = [
        f"With transformers {transformers.__version__}, {ran} of {len(results)} causal-LM types run "
        f"plainly at this size. Of those, {counts['pass']} pass ({counts['pass'] / ran:.1%}), "
        f"{counts['refused']} are refused with an error, and {counts['WRONG']} are wrong.",
        "",
        "| Outcome | Note | Types |",
        "|---|---|---|",
    ]
    for key in sorted(set(results.values()), key=lambda key: (key[0] == "not run", key)):
        lines.append(f"| {key[0]} | {key[1]} | {', '.join(t for t, r in results.items() if r == key)} |")
    path.write_text(path.read_text().partition(MARKER)[0] + MARKER + "\n\n" + "\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--table", type=Path, help="a page whose generated part to rewrite")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = {}
    with multiprocessing.get_context("fork").Pool(args.jobs, maxtasksperchild=20) as pool:
        for model_type, result in zip(args.types, pool.imap(_examine_within_limits, args.types), strict=True):
            results[model_type] = result
            print(model_type, *result, sep="\t", flush=True)
    print(dict(Counter(outcome for outcome, _ in results.values())))
    if args.table:
        write_table(args.table, results)
    return any(outcome == "WRONG" for outcome, _ in results.values())


if __name__ == "__main__":
    raise SystemExit(main())

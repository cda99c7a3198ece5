"""What one model type must do at a tiny size, from loading to both merges."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import peft
import torch
import transformers

import optlinear
from benchmarks.plain_route import unfuse
from benchmarks.sweep.shrink import tiny_configs
from benchmarks.sweep.tasks import TASKS
from optlinear import ActivationConfig, Init, LoRAConfig, QuantizationConfig
from optlinear.interop.checkpoints import enable_checkpointing
from optlinear.layers.sites import find_sites
from optlinear.layers.state import marks_of
from optlinear.selection.token_tables import find_tables
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.tiles import current_tile

NF4 = QuantizationConfig(format="nf4")
_MOST_PARAMETERS = 40_000_000
PARTS = {"fused norm": "norms", "fused layer": "layers", "fused rotation": "rotations", "fused gate": "gates"}


class PeftFailure(Exception):
    """Stock PEFT could not open the adapter, and said so."""


def _run(model, inputs):
    torch.manual_seed(0)
    return model.eval()(**inputs).logits


def noting_tiles(method, tiled):
    return lambda *args, **kwargs: tiled.append(current_tile() is not None) or method(*args, **kwargs)


def _jittered(model):
    for parameter in model.parameters():
        parameter.data *= 1 + 1e-7 * torch.randn_like(parameter)
    return model


def _differ(found, expected):
    largest = max(gradient.abs().max() for gradient in expected.values())
    return max((found[name] - expected[name]).abs().max() for name in found) / largest


def _is_rounding(error, noise):
    """`noise` is what rounding the weights does. If that is most of the result, nothing can be told."""
    return error < 2e-4 + 10 * noise or noise > 0.5


def fused_parts(model):
    """For each part, whether all or some of the modules that ran were fused."""
    modules, found = dict(model.named_modules()), []
    uses = optlinear.report(model).routes
    for route, word in PARTS.items():
        ran = [use for use in uses if use.route == route and _has_asked(modules, use)]
        if any(use.is_taken for use in ran):
            found.append(word if all(use.is_taken for use in ran) else f"some {word}")
    return found


def _has_asked(modules, use):
    return any(use.route in marks_of(modules[name]).call_obstacles for name in use.modules)


def _first_accepted(model, candidates):
    for inputs in candidates:
        try:
            with torch.no_grad():
                _run(model, inputs)
        except Exception:
            continue
        return inputs
    raise ValueError("The model takes none of the inputs.")


def save_tiny(task, model_type, folder):
    """Inputs on which plain transformers can run this type at a tiny size, built, saved and reloaded."""
    for config in tiny_configs(model_type, is_decoder=task is TASKS["causal-lm"]):
        try:
            with torch.device("meta"):
                if task.auto.from_config(config).num_parameters() > _MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = task.auto.from_config(config, dtype=torch.float32)
            # Zero gates and near-zero weights would hide a layer's faults.
            for parameter in model.parameters():
                parameter.data += 0.05 * torch.randn_like(parameter)
            inputs = _first_accepted(model, task.inputs(config))
            model.save_pretrained(folder)
            reloaded, info = task.auto.from_pretrained(folder, output_loading_info=True)
            (output := _run(reloaded, inputs)).square().mean().backward()
            if output.isfinite().all() and not info["missing_keys"]:
                return inputs
        except Exception:
            continue
    return None


@dataclass
class Trial:
    """A saved tiny model, the class that opens it, and inputs that it takes."""

    folder: Path
    auto: type
    inputs: dict

    def load(self, adapter=None, quant=None, path=None, **options):
        with Init(adapter, quant, device="cpu", **options):
            return self.auto.from_pretrained(path or self.folder)

    def run(self, model):
        return _run(model, self.inputs)

    @torch.no_grad()
    def difference(self, model, expected):
        return ((self.run(model) - expected).abs().max() / expected.abs().max()).item()

    def require_close(self, what, model, expected, tolerance=2e-4):
        assert (found := self.difference(model, expected)) < tolerance, f"{what} differ by {found:.1e}"

    def rounding_noise(self, model):
        """How far a plain model's logits move when its weights move by fp32's rounding, as in a merge."""
        before = self.run(model)
        return self.difference(_jittered(model), before)

    def check(self):
        """Returns the notes that hold for this type, and its fused parts."""
        plain, model = self.auto.from_pretrained(self.folder), self.load(LoRAConfig(2))
        self.require_close("unquantized logits", model, self.run(plain))
        is_short = self.leaves_layers_out(model)
        experts = [site.name for site in find_sites(model) if site.is_experts and site.host]
        model = self.load(LoRAConfig(2, 2, target_mods=optlinear.report(model).adapted + experts), NF4)
        sites = [site for site in find_sites(model) if site.host is not None]
        plain.load_state_dict({site.key: site.host.stored_weight() for site in sites}, strict=False)
        self.require_close("quantized logits", model, self.run(plain))
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
        self.check_gradients(model, plain, sites)
        self.check_ways_back(model)
        savings = self.check_savings(optlinear.report(model).adapted)
        fused = self.check_parts(optlinear.report(model).adapted, savings)
        with Init(LoRAConfig(2), NF4, device="cpu"):
            assert self.run(self.auto.from_config(plain.config)).isfinite().all(), "from_config gives NaN"
        self.check_in_peft(plain, self.run(model))
        text_only = "vision_config" in vars(plain.config) and "pixel_values" not in self.inputs
        notes = {
            "fused experts": experts,
            "some layers unadapted": is_short,
            "text only": text_only,
        } | savings
        return [note for note, holds in notes.items() if holds], fused

    @staticmethod
    def leaves_layers_out(model):
        """Whether the default targets miss a packed linear layer. The report must then say why."""
        reasons = {layer.name: layer.note for layer in optlinear.report(model).layers}
        layers = ((n, m) for n, m in model.named_modules() if isinstance(m, optlinear.OptimizedLinear))
        bare = [name for name, layer in layers if not layer.adapters]
        assert all(map(reasons.get, bare)), f"one of {bare[:3]} has no adapter, and no reason is given"
        return bool(bare)

    def check_gradients(self, model, plain, sites):
        for module in (model, plain):
            self.run(module).square().mean().backward()
        for site in sites:
            # A layer without a gradient in the plain model, as a vision tower on text, is not in use.
            used = plain.get_parameter(site.key).grad
            for parameter in site.host.adapters.parameters() if used is not None and used.any() else ():
                assert parameter.grad is not None and parameter.grad.any(), f"{site.name} gets no gradient"

    def training_gradients(self, model):
        return self.training_pass(model)[1]

    def training_pass(self, model):
        """The logits and gradients, with router losses, and without the model's own dropout.

        The masks of that depend on the tiles.
        """
        routed = {"output_router_logits": True} if "output_router_logits" in vars(model.config) else {}
        # Speech models draw their masks from numpy.
        transformers.set_seed(0)
        with patch("torch.nn.functional.dropout", lambda x, *_, **__: x):
            output = model.train()(**self.inputs, **routed)
            (output.logits.square().mean() + output.get("aux_loss", 0)).backward()
        found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        return {"logits": output.logits.detach()}, found

    def generated(self, model):
        """The logits of two steps, if the type generates from these inputs."""
        torch.manual_seed(0)
        counts = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1}
        out = model.eval().generate(**self.inputs, **counts, output_logits=True, return_dict_in_generate=True)
        return {"logits": torch.stack(out.logits)}

    def check_parts(self, targets, savings):
        """The fused parts give the plain route's logits and gradients, with LoRA's dropout. Returns them."""

        def trainee():
            torch.manual_seed(0)
            return self.load(LoRAConfig(2, target_mods=targets, init="random", lora_dropout=0.1), NF4)

        def compare(what, run, model):
            expected = run(unfuse(trainee()))
            for index, (own, its) in enumerate(zip(run(model), expected, strict=True)):
                assert own.keys() == its.keys(), "fused parts change which parameters get gradients"
                error, noise = _differ(own, its), 0
                if error > 2e-4:
                    noise = _differ(run(_jittered(unfuse(trainee())))[index], its)
                assert _is_rounding(error, noise), f"fused {what[index]} differ by {error:.1e}"

        model = trainee()
        if not savings.get("does not train at this size"):
            compare(["logits", "gradients"], self.training_pass, model)
        try:
            self.generated(unfuse(trainee()))
        except Exception:
            return fused_parts(model)
        # Not `model`, in which training has moved any batch norm's statistics.
        compare(["steps of generate"], lambda own: [self.generated(own)], trainee())
        return fused_parts(model)

    def check_savings(self, targets):
        """Tiles, checkpoints in a file and offloaded tables give the gradients of plain checkpointing."""

        def trainee(activations, ratio=0, **options):
            torch.manual_seed(0)
            adapter = LoRAConfig(
                2, target_mods=targets, init="random", offload=ratio > 0, offload_ratio=ratio
            )
            return self.load(adapter, NF4, activations=activations, **options)

        probe = self.load(LoRAConfig(2))
        tables = {"embedding_format": "dense"} if find_tables(probe) else {}
        whole = ActivationConfig(tile_tokens=None) if probe.supports_gradient_checkpointing else None
        try:
            expected = self.training_gradients(trainee(whole))
        except optlinear.OptlinearError:
            raise
        except Exception:
            # Then plain transformers must fail too.
            plain = self.auto.from_pretrained(self.folder)
            if whole is not None:
                enable_checkpointing(plain)
            try:
                self.training_gradients(plain)
            except Exception:
                return {"does not train at this size": True}
            raise
        lean = whole and ActivationConfig(offload_dir=self.folder / "spill", tile_tokens=3)
        model, tiled = trainee(lean, 0.5, **tables), []
        with (
            patch.object(FrozenWeight, "use", noting_tiles(FrozenWeight.use, tiled)),
            patch.object(FrozenWeight, "grouped_product", noting_tiles(FrozenWeight.grouped_product, tiled)),
        ):
            found = self.training_gradients(model)
        assert found.keys() == expected.keys(), "tiles change which parameters get gradients"
        error, noise = _differ(found, expected), 0
        if error > 2e-4:
            noise = _differ(self.training_gradients(_jittered(trainee(whole))), expected)
        assert _is_rounding(error, noise), f"tiled gradients differ by {error:.1e}"
        return {
            "gradients lost in rounding": noise > 1e-2,
            "no checkpointing": whole is None,
            "no MLP tiled": whole is not None and not any(tiled),
        }

    def check_ways_back(self, model):
        expected, adapter = self.run(model), self.folder / "adapter"
        model.save_pretrained(adapter)
        optlinear.load_adapter(reloaded := self.load(quant=NF4), adapter)
        self.require_close("reloaded logits", reloaded, expected)
        merged = optlinear.merge_and_overwrite_lora(self.folder, adapter, self.folder / "merged")
        merged, dequantized = self.auto.from_pretrained(merged), optlinear.merge_and_dequantize_lora(model)
        self.require_close("the two merges' logits", merged, self.run(dequantized))
        self.require_close("merged logits", merged, expected, 2e-4 + 3 * self.rounding_noise(dequantized))

    def check_in_peft(self, plain, expected):
        """An adapter that PEFT opens without complaint must give the same logits there."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                stock = peft.PeftModel.from_pretrained(plain, self.folder / "adapter")
                self.run(stock)
            except Exception as error:
                raise PeftFailure(f"PEFT raises {type(error).__name__}: {str(error)[:150]}") from error
        if any("missing adapter keys" in str(warning.message) for warning in caught):
            raise PeftFailure("PEFT warns of missing keys")
        self.require_close("PEFT's logits", stock, expected)


class Result(NamedTuple):
    """The outcome is pass, refused, not in PEFT, not run or WRONG."""

    outcome: str
    note: str = ""
    fused: str = ""


def examine(task_name, model_type):
    task = TASKS[task_name]
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (inputs := save_tiny(task, model_type, Path(name))) is None:
            return Result("not run")
        try:
            return Result("pass", *map(", ".join, Trial(Path(name), task.auto, inputs).check()))
        except PeftFailure as error:
            return Result("not in PEFT", str(error))
        except optlinear.OptlinearError as error:
            return Result("refused", str(error).partition(". ")[0].partition(": ")[0])
        except Exception as error:
            return Result("WRONG", f"{type(error).__name__}: {error}"[:300])

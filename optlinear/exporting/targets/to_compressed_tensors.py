"""The base as a compressed-tensors checkpoint with unquantized activations, for vLLM and SGLang."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.checkpoint.readers.compressed_tensors import SERVERS_ONLY_FILE
from optlinear.errors import UnsupportedError
from optlinear.exporting.targets.model_folder import Matrix, ModelFolder
from optlinear.exporting.targets.served_lora import Term, write_for_servers
from optlinear.exporting.targets.target import argument, command, regrouped
from optlinear.exporting.trained import Trained, TrainedLayer
from optlinear.formats import Fields, Format, get_format
from optlinear.formats.format import E4M3
from optlinear.formats.packing import pack_bits
from optlinear.interop.architectures import towers
from optlinear.layers.sites import Site, find_sites
from optlinear.log import warn

# For each format: the layout's name, and the group sizes that vLLM has kernels for. None is a whole row.
# Of those that fit a layer, the last is taken.
_LAYOUTS = {
    "int4": ("pack-quantized", (32, 64, None, 128)),
    "int8": ("pack-quantized", (32, 64, None, 128)),
    "fp8": ("float-quantized", (None,)),
    "mxfp4": ("mxfp4-pack-quantized", (32,)),
    "nvfp4": ("nvfp4-pack-quantized", (16,)),
}
_FP4 = ("mxfp4", "nvfp4")
# vLLM multiplies by each of these as one matrix, so its parts must be stored alike.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_a", "in_proj_b"),
)
# vLLM reads the weights of these layers itself, and so leaves their LoRA out.
_READ_DIRECTLY = ("kv_b_proj", "o_a_proj")
# The values that vLLM's `--max-lora-rank` may have.
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def _unit(site: Site) -> tuple[str, ...]:
    """A value that is equal for the sites which a server holds as one."""
    if site.is_experts:
        return (site.path,)
    parent, _, name = site.path.rpartition(".")
    return (parent, *next((names for names in _JOINED if name in names), (name,)))


class CompressedTensorsTarget(ModelFolder):
    """An unquantized base is written as a plain checkpoint.

    Attributes:
        group_sizes: For each packed layer's key, the columns that share a scale. None stands for a row.
        is_served: Whether vLLM has kernels for those. transformers opens any.
    """

    name = "compressed-tensors"
    formats = tuple(_LAYOUTS)
    is_for_servers_only: ClassVar[bool] = False

    def __init__(self, trained: Trained, merge_format: str | None) -> None:
        self.group_sizes: dict[str, int | None] = {}
        self.is_served, self.is_in_tower = True, towers(trained.model)
        super().__init__(trained, merge_format)
        if self.lora and self.rank > _RANKS[-1]:
            raise UnsupportedError(
                f"The adapter has rank {self.rank}, and vLLM takes at most {_RANKS[-1]}. Pass merge=True "
                "(--merge)."
            )
        formats = {weight.key: weight.format for weight in self.quantized if weight.format is not None}
        if not formats:
            return
        self.format, self.dtype = next(iter(formats.values())), self.quantized[0].like.dtype
        self.layout = _LAYOUTS[self.format.name][0]
        for key, fmt in formats.items():
            if (fmt.name, fmt.zero_point) != (self.format.name, self.format.zero_point):
                raise self.inexact(key, f"it is {fmt.spec} and other layers are {self.format.spec}")
        self.sizes_by_path = {
            path: self.group_sizes[weight.key]
            for weight in self.quantized
            for path in self.paths_of(weight.key, weight.like)
        }
        self._warn_of_readers()

    def _warn_of_readers(self) -> None:
        if not self.is_served:
            served = _LAYOUTS[self.format.name][1]
            sizes = ", ".join("a whole row" if size is None else str(size) for size in served)
            warn(
                f"The base is exported as {self.format.name} in groups of {self._usual_size()}, which "
                f"transformers opens. vLLM needs groups of {sizes}: set group_size before training."
            )
        if self.format.name == "fp8" and self.dtype not in (torch.float32, self.format.scale_dtype):
            warn(
                f"transformers rounds the exported fp8 scales to {self.dtype}, unless it is given "
                "quantization_config=CompressedTensorsConfig(dequantize=True). vLLM keeps them."
            )

    # Which form each layer gets

    def obstacle(self, fmt: Format, width: int) -> str | None:
        if fmt.name not in self.formats or fmt.over_127 or (fmt.zero_point and fmt.name == "fp8"):
            return f"it is {fmt.spec}"
        if fmt.orders:
            return "its columns are in GPTQ's act-order"
        if fmt.name in _FP4 and fmt != get_format(fmt.name):
            return f"it is {fmt.spec}, and the layout has {get_format(fmt.name).spec}"
        return None

    def merged_format(self, name: str, width: int, dtype: torch.dtype) -> Format:
        if name == "fp8":
            return Format(name, width, torch.float32 if dtype == torch.float16 else dtype)
        return Format(name, 64, dtype) if name == "int8" else get_format(name)

    def applies(self, layer: TrainedLayer) -> bool:
        site = layer.site
        # vLLM applies no LoRA to a tower, unless it is asked to, and then only in some models.
        if self.is_in_tower(site.path) or site.path.endswith(_READ_DIRECTLY):
            return False
        return not (site.is_experts and site.transposed) and self.is_linear_in_files(layer)

    def choose_packed(self, layers: Sequence[TrainedLayer], formats: dict[str, Format]) -> set[str]:
        linear = {layer.key for layer in layers if self._can_pack(layer, formats[layer.key])}
        units: dict[tuple[str, ...], list[Site]] = defaultdict(list)
        for site in find_sites(self.trained.model):
            units[_unit(site)].append(site)
        whole = [sites for sites in units.values() if all(site.key in linear for site in sites)]
        for sites in whole:
            # An odd width gets smaller groups, with repeated scales, or else stays unquantized.
            sizes = _LAYOUTS[formats[sites[0].key].name][1]
            fitting = [size for size in sizes if all(_fits(size, formats[site.key], site) for site in sites)]
            self.group_sizes |= {site.key: fitting[-1] for site in sites if fitting}
        if whole and not self.group_sizes:
            self._choose_for_transformers([site for sites in whole for site in sites], formats)
        return set(self.group_sizes)

    def _can_pack(self, layer: TrainedLayer, fmt: Format) -> bool:
        # transformers sets up some towers by their `weight`, which a packed layer does not have.
        if self.is_in_tower(layer.key) or layer.site.transposed or not self.is_linear_in_files(layer):
            return False
        return self.is_for_servers_only or not _is_misread(layer.site, fmt)

    def warn_of_unpacked(self, layers: Sequence[TrainedLayer]) -> None:
        super().warn_of_unpacked([layer for layer in layers if not self.is_in_tower(layer.key)])
        if not self.is_for_servers_only and any(_is_misread(own.site, own.format) for own in layers):
            warn("transformers would misread those experts if they were packed. target='vllm' packs them.")

    def _choose_for_transformers(self, sites: Sequence[Site], formats: dict[str, Format]) -> None:
        for site in sites:
            fmt, width = formats[site.key], site.matrix[1]
            if fmt.name in _FP4:
                raise self.inexact(site.key, f"its width {width} must be a multiple of {fmt.group_size}")
        sizes = (
            size for site in sites for size in (formats[site.key].group_width(site.matrix[1]), site.matrix[1])
        )
        self.group_sizes = dict.fromkeys((site.key for site in sites), math.gcd(*sizes))
        self.is_served = False

    def _usual_size(self) -> int | None:
        """The group size of the config's first scheme, which transformers takes for that of the experts."""
        experts = [weight for weight in self.quantized if weight.site is not None and weight.site.is_experts]
        return statistics.mode(self.group_sizes[weight.key] for weight in experts or self.quantized)

    # Writing

    def dense_tensors(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        parts = self.renamed(key, tensor)
        if tensor.dim() < 3 or len(parts) == 1 or not self.quantized or self.is_for_servers_only:
            return parts
        # In a quantized checkpoint transformers takes single experts for quantized ones. So they stay fused.
        path, _, name = key.rpartition(".")
        return {f"{self.published.paths()(path)}.{name}": tensor}

    def write_lora(self, folder: Path) -> None:
        # vLLM needs all of an expert's projections, or none.
        experts = {layer.site.path for layer in self.lora if layer.site.is_experts}
        keys = {layer.key for layer in self.lora}
        layers = [own for own in self.trained.layers if own.key in keys or own.site.path in experts]
        terms = [Term(layer.site, *self.padded(layer)) for layer in layers]
        write_for_servers(self.trained.model, terms, folder, self.renamed)

    def advice(self, folder: Path) -> list[str]:
        base = folder if self.merge_format is not None else folder / "base"
        if not self.is_served:
            return [
                f"vLLM has no kernel for its groups. Open {base} with transformers, as docs/serving.md shows."
            ]
        if not self.lora:
            return [command("vllm", "serve", base)]
        path = argument(folder / "adapter")
        # vLLM splits the short form at these marks.
        module = json.dumps({"name": "tuned", "path": path}) if {"=", ","} & set(path) else f"tuned={path}"
        rank = next(rank for rank in _RANKS if rank >= self.rank)
        options = ("--enable-lora", "--lora-modules", module, "--max-lora-rank", str(rank))
        return [
            command("vllm", "serve", base, *options),
            'Ask it for the model "tuned". The other is the base alone.',
        ]

    def tensors(self, matrices: list[Matrix]) -> Iterator[tuple[str, Tensor]]:
        for path, fields, fmt, width in matrices:
            fields = regrouped(fields, fmt, width, self.sizes_by_path[path] or width)
            if fmt.name == "fp8":
                parts = {"": fields.stream.contiguous().view(E4M3), "_scale": fields.full_scales()}
            elif fmt.name == "mxfp4":
                parts = {"_packed": fields.stream, "_scale": fields.scales.view(torch.uint8)}
            elif fmt.name == "nvfp4":
                parts = self._nvfp4(path, fields, [matrix.fields for matrix in matrices])
            else:
                parts = self._integers(path, fields, fmt.bits, width)
            yield from ((f"{path}.weight{end}", part.contiguous()) for end, part in parts.items())

    def _integers(self, path: str, fields: Fields, bits: int, width: int) -> dict[str, Tensor]:
        # Packed integers count from 0. So do int4's codes, but int8 is two's complement.
        flip = 0x80 if bits == 8 else 0
        parts = {
            "_packed": _as_words(fields.stream ^ flip),
            # Servers cast the scales to the model's dtype.
            "_scale": self.exactly(path, fields.scales, self.dtype),
            "_shape": torch.tensor([len(fields.stream), width], device="cpu"),
        }
        if fields.zeros is not None:
            parts["_zero_point"] = _as_words(pack_bits(fields.zeros.T ^ flip, bits)).T
        return parts

    def _nvfp4(self, path: str, fields: Fields, siblings: list[Fields]) -> dict[str, Tensor]:
        """Convert NVFP4 scales.

        The layout has one factor for a matrix, which matrices that a server fuses must share.
        """
        assert fields.factors is not None
        times, over = fields.factors.unbind(dim=1)
        if (times.frexp().mantissa != 0.5).any() or (over != over[0]).any():
            raise self.inexact(path, "ModelOpt multiplies by its global scale, and this layout divides")
        shared = max(float(own.factors[:, 0].max()) for own in siblings if own.factors is not None)
        scales = self.exactly(path, fields.scales.float() * (times[:, None] / shared), E4M3)
        return {"_packed": fields.stream, "_scale": scales, "_global_scale": over[:1] / shared}

    def quantization_config(self, dense: list[str]) -> dict[str, Any]:
        usual = self._usual_size()
        targets: dict[int | None, list[str]] = {usual: ["Linear"]}
        for path, size in self.sizes_by_path.items():
            if size != usual:
                targets.setdefault(size, []).append(path)
        groups = [
            {"targets": paths, "weights": self._scheme(size), "format": self.layout}
            for size, paths in targets.items()
        ]
        return {
            "quant_method": CompressedTensorsTarget.name,
            "format": self.layout,
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": list(dict.fromkeys([*dense, *_first_experts(dense)])),
        }

    def _scheme(self, group_size: int | None) -> dict[str, Any]:
        name = self.format.name
        weights = {
            "type": "int" if self.layout == "pack-quantized" else "float",
            "num_bits": self.format.bits,
            "symmetric": not self.format.zero_point,
            "strategy": "tensor_group" if name == "nvfp4" else "group" if group_size else "channel",
            "group_size": group_size,
            "dynamic": False,
        }
        if name in _FP4:
            weights["scale_dtype"] = str(torch.uint8 if name == "mxfp4" else E4M3)
        return weights


class VLLMTarget(CompressedTensorsTarget):
    """The same, but it also packs the experts that transformers would misread, and then makes that stop."""

    name = "vllm"
    is_for_servers_only = True

    def __init__(self, trained: Trained, merge_format: str | None) -> None:
        super().__init__(trained, merge_format)
        if any(own.site and own.format and _is_misread(own.site, own.format) for own in self.quantized):
            self.more_config = {"transformers_weights": SERVERS_ONLY_FILE}


def _is_misread(site: Site, fmt: Format) -> bool:
    """transformers leaves out the global scales and the zero points of experts."""
    return site.is_experts and (fmt.name == "nvfp4" or fmt.zero_point)


def _fits(size: int | None, fmt: Format, site: Site) -> bool:
    """Whether the site can be stored with a scale for every `size` columns, or for each row."""
    width = site.matrix[1]
    if size is None:
        return fmt.group_size >= width and fmt.scale_dtype.itemsize > 1
    return width % size == 0 and fmt.group_width(width) % size == 0


def _first_experts(dense: Sequence[str]) -> Iterator[str]:
    """vLLM asks about experts by the projections of the first, also where the files have them fused."""
    for path in dense:
        if path.endswith(".experts.down_proj"):
            stem = path.removesuffix("down_proj")
            yield from (f"{stem}0.{name}" for name in ("gate_proj", "up_proj", "down_proj"))


def _as_words(stream: Tensor) -> Tensor:
    padded = F.pad(stream, (0, -stream.shape[1] % 4))
    return padded.reshape(-1).view(torch.int32).view(len(stream), -1)

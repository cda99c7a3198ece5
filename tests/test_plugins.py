"""A method, a format and a checkpoint layout, each added from outside the package."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import optlinear
from optlinear import CheckpointError, ConfigError, Init, QuantizationConfig, UnsupportedError, report
from optlinear.adapters import Adapter, AdapterConfig, RowUpdate, Size, method, register_method
from optlinear.checkpoint.readers import (
    Quantized,
    Reader,
    Repacked,
    pack_checked,
    reader,
    register_reader,
    take,
)
from optlinear.formats import FORMAT_NAMES, Codebook, Format, codebooks, register_format
from tests.support import (
    LORA,
    NF4,
    close,
    decoded_twin,
    gradients,
    layers,
    load,
    logits,
    perturb,
    plain,
)


@pytest.fixture(autouse=True)
def restored_registries(monkeypatch):
    monkeypatch.setattr(method, "_methods", list(method._methods))
    monkeypatch.setattr(reader, "_readers", list(reader._readers))
    yield
    for name in codebooks.CODEBOOKS.keys() - {*FORMAT_NAMES}:
        del codebooks.CODEBOOKS[name]


@dataclass(frozen=True)
class GainConfig(AdapterConfig):
    start: float = 1.0
    target_mods: Sequence[str] | None = None


@dataclass
class Scaled(RowUpdate):
    gain: torch.Tensor

    def apply(self, rows, start):
        return rows * self.gain[start : start + len(rows), None]


class Gain(Adapter):
    """Multiplies each of the base's outputs by a trained number."""

    config_class, peft_type = GainConfig, "GAIN"
    peft_fields: ClassVar = {"start": "start"}

    def __init__(self, config, gain):
        super().__init__()
        self.config, self.gain = config, nn.Parameter(gain)

    @classmethod
    def create(cls, config, targets):
        return [cls(config, torch.full((target.shape[1],), config.start)) for target in targets]

    @classmethod
    def size(cls, config, shapes):
        return Size(sum(shape[1] for shape in shapes.values()))

    def forward(self, x, base, bias, y):
        return y * self.gain if bias is None else (y - bias) * self.gain + bias

    def row_update(self, original):
        return Scaled(self.gain.detach().clone())

    @classmethod
    def save(cls, adapters, files, value):
        for slot, adapter in adapters.items():
            files.tensors[f"{slot.prefix}.gain_vector"] = value(adapter.gain)
            files.config["start"] = adapter.config.start

    @classmethod
    def load(cls, config, slots, stored):
        return [cls(config, stored.take(f"{slot.prefix}.gain_vector", slot.shape[1:2])) for slot in slots]


def test_a_method_from_outside_trains_saves_merges_and_is_planned(llama, tmp_path):
    config = GainConfig(1.5, ["q_proj", "mlp"])
    with pytest.raises(ConfigError, match="register_method"):
        Init(config)
    register_method(Gain)
    model = perturb(load(llama, config, NF4))
    expected = decoded_twin(model, llama)
    for name in report(model).adapted:
        expected.get_submodule(name).weight.data *= (
            model.get_submodule(name).adapters["default"].gain[:, None]
        )
    close(logits(model), logits(expected), 1e-4)
    assert [bool(gradient.any()) for gradient in gradients(model).values()] == [True] * 8
    assert optlinear.plan(llama, config, NF4).adapter_bytes == report(model).adapter_bytes

    model.save_pretrained(tmp_path / "adapter")
    reloaded = load(llama, LORA, NF4)
    optlinear.load_adapter(reloaded, tmp_path / "adapter")
    optlinear.merge_and_overwrite_lora(llama, tmp_path / "adapter", tmp_path / "merged")
    for same in (reloaded, plain(tmp_path / "merged"), optlinear.merge_and_dequantize_lora(model)):
        close(logits(same), logits(expected), 1e-4)


def test_a_method_that_cannot_undo_its_merge_is_still_unmerged_exactly(llama):
    register_method(Gain)
    model = perturb(load(llama, GainConfig()))
    expected = logits(model)
    optlinear.merge_adapters(model)
    close(logits(model), expected, 1e-4)
    optlinear.unmerge_adapters(model)
    assert torch.equal(logits(model), expected)


def test_a_method_stays_off_experts_unless_it_says_otherwise(mixtral):
    register_method(Gain)
    with pytest.raises(ConfigError, match="with Gain"):
        load(mixtral, GainConfig(target_mods=["experts"]))


class RowInt8(Reader):
    """Signed bytes in `weight`, and one scale for each row in `weight_step`."""

    method, description, companions = "row_int8", "bytes with a scale for each row", ("_step",)

    def combine(self, sources, dtype, metadata):
        for key in [key for key, source in sources.items() if source.dtype == torch.int8]:
            sources[key] = self.weight(key, sources[key], take(sources, f"{key}_step"), dtype)

    def weight(self, key, codes, steps, dtype):
        rows, width = codes.shape
        fmt = Format("int8", width, torch.float32)

        def make(matrix, start, stop):
            return pack_checked(
                key, codes.read_rows(start, stop).view(torch.uint8), steps.read_rows(start, stop), fmt
            )

        return Quantized(fmt, Repacked((rows, fmt.row_bytes(width)), make), width, dtype, is_matrix=False)

    def planned_format(self, layer):
        return Format("int8", layer.width, torch.float32)


def save_row_int8(source, folder, without=None):
    """Returns the dense state that the files stand for."""
    dense, tensors = load_file(source / "model.safetensors"), {}
    for key, weight in dense.items():
        tensors[key] = weight
        if key.endswith("proj.weight"):
            step = tensors[f"{key}_step"] = weight.abs().amax(1, keepdim=True) / 127
            tensors[key] = (weight / step).round().to(torch.int8)
            dense[key] = tensors[key] * step
    save_file({key: t for key, t in tensors.items() if key != without}, folder / "model.safetensors")
    fields = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(fields | {"quantization_config": {"quant_method": "row_int8"}})
    )
    return dense


def test_a_reader_from_outside_serves_the_load_the_file_merge_and_the_planner(llama, tmp_path):
    dense = save_row_int8(llama, tmp_path)
    with pytest.raises(UnsupportedError, match="row_int8"):
        load(tmp_path)
    register_reader(RowInt8)
    model = perturb(load(tmp_path))
    assert {layer.format for layer in report(model).layers} == {"int8", None}
    for name, layer in layers(model).items():
        assert torch.equal(layer.full_weight(), dense[f"{name}.weight"])
    assert optlinear.plan(tmp_path, LORA).base_bytes == report(model).base_bytes
    model.save_pretrained(tmp_path / "adapter")
    optlinear.merge_and_overwrite_lora(tmp_path, tmp_path / "adapter", tmp_path / "merged")
    close(logits(plain(tmp_path / "merged")), logits(model), 1e-4)
    save_row_int8(llama, tmp_path, without="model.layers.0.mlp.up_proj.weight_step")
    with pytest.raises(CheckpointError, match=r"up_proj\.weight_step is missing"):
        load(tmp_path)


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_every_built_in_format_can_be_chosen(llama, name):
    assert {layer.format for layer in report(load(llama, None, QuantizationConfig(format=name))).layers} == {
        name,
        None,
    }


LEVELS = tuple(value / 8 for value in range(-7, 9))


@pytest.mark.parametrize(
    "book",
    [
        Codebook("table", LEVELS, 8, torch.float32, aliases=("steps",)),
        Codebook("integer", codebooks.CODEBOOKS["int8"].values, 8, torch.float32, aliases=("steps",)),
    ],
    ids=["table", "integer"],
)
def test_one_entry_makes_a_format_that_loads_saves_and_merges(llama, book, tmp_path):
    register_format(name := f"even_{book.kind}", book)
    model = perturb(load(llama, LORA, QuantizationConfig(format="Steps")))
    layer = model.model.layers[0].mlp.up_proj
    codes, scales = optlinear.formats.unpack(layer.base.resident, layer.base.format, 40)
    assert layer.base.format.spec == f"{name}/8/float32"
    assert torch.equal(
        layer.full_weight(), torch.tensor(book.values)[codes.long()] * scales.repeat_interleave(8, 1)
    )
    original = plain(llama).model.layers[0].mlp.up_proj.weight
    assert (layer.full_weight() - original).norm() < 0.07 * original.norm()
    optlinear.save_base(model, tmp_path / "base")
    assert torch.equal(load(tmp_path / "base").model.layers[0].mlp.up_proj.base.resident, layer.base.resident)
    model.save_pretrained(tmp_path / "adapter")
    optlinear.merge_and_overwrite_lora(llama, tmp_path / "adapter", tmp_path / "merged")
    close(logits(plain(tmp_path / "merged")), logits(model), 1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "values", "message"),
    [
        ("nf4", "table", LEVELS, "cannot name"),
        ("a/b", "table", LEVELS, "cannot name"),
        ("short", "table", LEVELS[1:], "8 or 16 finite values"),
        ("huge", "table", tuple(1000 * value for value in LEVELS), "at most 128"),
        ("odd", "integer", LEVELS, "No kernel"),
    ],
)
def test_a_format_that_the_kernels_cannot_run_is_refused(name, kind, values, message):
    with pytest.raises(ConfigError, match=message):
        register_format(name, Codebook(kind, values, 32, torch.float32))

"""A checkpoint whose config holds a wrong value loads right, or is refused with an error of optlinear's."""

import copy
import json
import random
import shutil
from contextlib import suppress

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import optlinear
from optlinear import CheckpointError, ConfigError, Init, OptlinearError
from optlinear.checkpoint.readers.packed_base import INDEX_FILE
from optlinear.layers.sites import frozen_weights
from tests.prequantized import SHAPE, save_bitsandbytes, save_layout
from tests.support import LORA, NF4, close, llama_config, load, mixtral_config, save_random

TRIES = 8
WRONG = [None, True, False, 0, -1, -7, 8, 33, 4.0, 10**30, float("inf"), "", "32", "re:(", "8x", [], [1]]
WRONG += [
    [0, 0],
    [16, 33],
    ["("],
    ["re:("],
    [["("]],
    {},
    {"(": {}},
    {"x": 3},
    {"x": {"apply": 1, "bits": []}},
]
# Entries that a reader knows, and that the samples may lack.
OPTIONAL = {
    "gptq4_v2": ["dynamic", "modules_in_block_to_quantize", "modules_to_not_convert", "static_groups"],
    "awq": ["w_bit", "q_group_size"],
    "ct_int4_zeros": [],
    "ct_fp8_block": [],
    "fp8_static_block": ["modules_to_not_convert", "ignored_layers"],
    "channel_fp8": [],
    "modelopt_nvfp4": ["quantization", "quantized_layers", "exclude_modules"],
    "mxfp4": [],
    "bnb_int8": [],
}
# They record how the checkpoint was made, and no reader opens them.
NOTES = ("meta", "producer", "input_activations")


def places(value, path=()):
    """The path of every entry in nested JSON."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        if key not in NOTES:
            yield (*path, key)
            yield from places(item, (*path, key))


def replaced(fields, path, value):
    holder = fields = copy.deepcopy(fields)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return fields


def decoded(folder):
    return [weight.dense() for weight in frozen_weights(load(folder))]


def check_wrong_values(folder, fields, paths, write):
    expected, choose = decoded(folder), random.Random(folder.name)
    for _ in range(TRIES):
        path, value = choose.choice(paths), choose.choice(WRONG)
        write(replaced(fields, path, value))
        print(path, value)
        with suppress(OptlinearError):
            optlinear.plan(folder, LORA)
        with suppress(OptlinearError):
            close(decoded(folder), expected, 0)


def change_config(folder, section=None, **changes):
    fields = json.loads((folder / "config.json").read_text())
    (fields if section is None else fields[section]).update(changes)
    (folder / "config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("name", OPTIONAL)
def test_any_value_in_a_quantization_config(name, tmp_path):
    save_layout(name, folder := tmp_path / name)
    file, section = folder / "config.json", ("quantization_config",)
    fields = json.loads(file.read_text())
    paths = [section, *places(fields[section[0]], section), *((*section, key) for key in OPTIONAL[name])]
    check_wrong_values(folder, fields, paths, lambda changed: file.write_text(json.dumps(changed)))


def test_any_value_in_a_quant_state_of_bitsandbytes(tmp_path):
    def write(state):
        tensors[key] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    save_bitsandbytes(save_random(llama_config(**SHAPE), tmp_path), folder := tmp_path / "bnb", "nf4", True)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    key = next(key for key in tensors if "quant_state" in key)
    state = json.loads(tensors[key].numpy().tobytes())
    # The offset is a part of the weights, and any number is as good as another.
    check_wrong_values(folder, state, [path for path in places(state) if path != ("nested_offset",)], write)


def test_any_value_in_a_packed_bases_index(llama, tmp_path):
    optlinear.save_base(load(llama, LORA, NF4), folder := tmp_path / "packed")
    file = folder / INDEX_FILE
    fields = json.loads(file.read_text())
    paths = list(places(fields["metadata"], ("metadata",)))
    check_wrong_values(folder, fields, paths, lambda changed: file.write_text(json.dumps(changed)))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq4_v2", {"group_size": 0}, "group_size=0"),
        ("gptq4_v2", {"bits": 4.0}, "bits=4.0"),
        ("gptq4_v2", {"dynamic": {"(": {}}}, "regular expression"),
        ("gptq4_v2", {"dynamic": {"x": 3}}, "dynamic="),
        # With these, every tensor has the shape that is needed.
        ("gptq4_v2", {"format": "gptq", "checkpoint_format": "gptq"}, "is in the gptq_v2 format"),
        ("gptq4_ordered_experts", {"format": None, "checkpoint_format": "gptq_v2"}, "is in the gptq format"),
        ("gptq8", {"quant_method": "gptq_v2"}, "names both"),
        ("awq", {"group_size": 33}, "groups of 33"),
        ("fp8_byte_scales", {"weight_block_size": [1, 33]}, "groups of 33"),
    ],
)
def test_the_error_names_what_is_wrong(name, changes, message, tmp_path):
    save_layout(name, folder := tmp_path / name)
    change_config(folder, "quantization_config", **changes)
    with pytest.raises(CheckpointError, match=message):
        load(folder)


@pytest.mark.parametrize(
    "field", ["num_hidden_layers", "num_local_experts", "hidden_size", "vocab_size", "num_labels"]
)
def test_an_absurd_size_is_refused_on_every_way_in(field, tmp_path):
    mixtral = save_random(mixtral_config(num_hidden_layers=1), tmp_path / "mixtral")
    base, adapter, size = shutil.copytree(mixtral, tmp_path / "base"), tmp_path / "adapter", 10**12
    load(base).save_pretrained(adapter)
    change_config(base, **{field: size})
    calls = [
        lambda: load(base),
        lambda: load(base, auto=transformers.MixtralForCausalLM),
        lambda: load(adapter),
        lambda: load(mixtral, **{field: size}),
        lambda: optlinear.plan(base),
        lambda: optlinear.merge_and_overwrite_lora(base, adapter, tmp_path / "merged"),
        lambda: optlinear.export(adapter, tmp_path / "exported", target="compressed-tensors"),
    ]
    for call in calls:
        with pytest.raises(CheckpointError, match=f"{field}={size}"):
            call()


def test_an_absurd_model_is_not_built_from_its_config():
    with Init(LORA, device="cpu"), pytest.raises(ConfigError, match="num_hidden_layers=10000000"):
        AutoModelForCausalLM.from_config(llama_config(num_hidden_layers=10**7))

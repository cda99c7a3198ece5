import contextlib
import gc
import json
import os
import re
import shutil
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optlinear
from optlinear import CheckpointError, LoRAConfig, OptlinearError
from optlinear.checkpoint.files import WeightFiles, read_json
from optlinear.checkpoint.sources import InMemory, Staging
from tests.support import LORA, NF4, ROOT, close, gradients, load, logits, perturb, plain, tokens

seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text('"\\/*,]} \né.q', max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('"/*,}a', max_size=4), inner, max_size=3)
    ),
)
AS_SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf and blank lines": lambda text: ("\n\n" + text).replace("\n", "\r\n\r\n").encode(),
    "comments": lambda text: text.replace("{", "{ // edited\n /* by hand */", 1).encode(),
    "numbers in quotes": lambda text: re.sub(r": ([\d.]+)(,?\n)", r': "\1"\2', text).encode(),
    "counts with a point": lambda text: re.sub(r'("r"|_size"): (\d+)', r"\1: \2.0", text).encode(),
    "keywords as typed": lambda text: (
        text.replace('"LORA"', '"LoRA "').replace('"llama"', '" Llama"').encode()
    ),
    "trailing comma": lambda text: (text.rstrip()[:-1].rstrip() + ",\n}").encode(),
}


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    model = perturb(load(llama))
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("form", AS_SAVED)
def test_configs_as_people_save_them_give_the_clean_result(llama, saved, tmp_path, form):
    folder = shutil.copytree(saved[1], tmp_path / "mon été 1")
    (folder / "adapter_config.json").write_bytes(
        AS_SAVED[form]((saved[1] / "adapter_config.json").read_text())
    )
    model = load(llama)
    optlinear.load_adapter(model, folder)
    assert torch.equal(logits(model), logits(saved[0]))
    (folder / "model é.json").write_bytes(AS_SAVED[form]((llama / "config.json").read_text()))
    assert optlinear.plan(folder / "model é.json").resident_bytes == optlinear.plan(llama).resident_bytes


def test_a_key_given_twice_is_ambiguous(tmp_path):
    (tmp_path / "a.json").write_text('{"r": 4, "r": 8}')
    with pytest.raises(CheckpointError, match="'r' is given twice"):
        read_json(tmp_path / "a.json")


def test_text_around_the_json_is_refused_with_its_place(tmp_path):
    (tmp_path / "a.json").write_text('```json\n{"r": 4}\n```')
    with pytest.raises(CheckpointError, match=r"a\.json cannot be read as JSON.*offset 0"):
        read_json(tmp_path / "a.json")


@seeded
@given(value=JSON, cut=st.integers(0, 60), noise=st.binary(max_size=3))
def test_the_json_reader_agrees_with_the_standard_one_and_only_fails_clearly(saved, value, cut, noise):
    file, data = saved[1].parent / "fuzzed.json", json.dumps({"value": value}).encode()
    file.write_bytes(data)
    assert read_json(file) == {"value": value}
    file.write_bytes(data[:cut] + noise + data[cut + 1 :])
    with contextlib.suppress(CheckpointError):
        read_json(file)


@seeded
@given(position=st.integers(0, 4000), byte=st.integers(0, 255), length=st.integers(0, 20000))
def test_a_damaged_weights_file_is_read_or_refused(saved, position, byte, length):
    data, file = (
        bytearray((saved[1] / "adapter_model.safetensors").read_bytes()),
        saved[1].parent / "f.safetensors",
    )
    data[position] = byte
    for damaged in (data, data[:length]):
        file.write_bytes(damaged)
        with contextlib.suppress(CheckpointError), WeightFiles([file]) as files:
            assert sum(source.read().nbytes for source in files.sources.values()) < len(damaged)


@seeded
@given(data=st.data(), value=JSON)
def test_any_value_in_an_adapters_config_is_used_or_refused(llama, saved, data, value):
    folder = shutil.copytree(saved[1], saved[1].parent / "edited", dirs_exist_ok=True)
    file = folder / data.draw(st.sampled_from(["adapter_config.json", "optlinear.json"]))
    fields = json.loads(file.read_text())
    extra = [
        "trainable_token_indices",
        "target_parameters",
        "layers_to_transform",
        "exclude_modules",
        "vocab_size",
    ]
    file.write_text(json.dumps(fields | {data.draw(st.sampled_from([*fields, *extra])): value}))
    model = optlinear.reference_model(saved[0])
    try:
        optlinear.load_adapter(model, folder)
    except OptlinearError:
        assert not optlinear.report(model).adapters
    else:
        assert optlinear.report(model).adapters == ("default",)


@seeded
@given(seed=st.integers(0, 999), dims=st.tuples(*[st.integers(0, 2)] * 4), start=st.integers(0, 5))
def test_rearranged_sources_read_as_torch_would(seed, dims, start):
    def rearrange(parts):
        joined = torch.cat([torch.stack(parts[:2], dims[0]), torch.stack(parts[2:], dims[0])], dim=dims[1])
        return torch.transpose(torch.chunk(joined, 2, dim=dims[2])[1], dims[3], 2)

    parts = list(torch.randn(4, 4, 6, generator=torch.Generator().manual_seed(seed)))
    expected, source = rearrange(parts).flatten(0, 1), rearrange([InMemory(part) for part in parts])
    start = min(start, len(expected) - 1)
    assert torch.equal(source.row_reader(Staging())(start, len(expected)), expected[start:])


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_runs_no_code(llama, saved, tmp_path):
    for config, name in (
        (llama / "config.json", "pytorch_model.bin"),
        (saved[1] / "adapter_config.json", "adapter_model.bin"),
    ):
        (tmp_path / name).mkdir()
        shutil.copy(config, tmp_path / name)
        torch.save({"weight": Payload(tmp_path / "ran")}, tmp_path / name / name)
    with pytest.raises(CheckpointError, match="more than tensors"):
        load(tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="more than tensors"):
        optlinear.load_adapter(load(llama), tmp_path / "adapter_model.bin")
    assert not (tmp_path / "ran").exists()


def test_an_index_may_not_leave_its_folder_but_links_work(llama, tmp_path):
    plain(llama).save_pretrained(tmp_path / "blobs", max_shard_size="60KB")
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in (tmp_path / "blobs").iterdir():
        (snapshot / file.name).symlink_to(file)
    assert torch.equal(logits(load(snapshot)), logits(plain(llama)))
    index = snapshot / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"../blobs/model-0'))
    with pytest.raises(CheckpointError, match="outside its folder"):
        load(snapshot)


def test_steps_evaluations_and_loads_leave_no_tensor_behind(llama):
    def live_tensors():
        gc.collect()
        return sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects())

    model, counts = load(llama, optlinear.PVeRAConfig(r=4, kl_weight=0.1), NF4), []
    for step in range(201):
        gradients(model)
        if step % 20 == 0:
            model.eval().generate(tokens(), max_new_tokens=2)
        counts += [live_tensors()] if step in (20, 200) else []
    dropped = [weakref.ref(load(llama, LORA, NF4)) for _ in range(20)]
    # Other tests' leftovers may be freed meanwhile, so the count can fall.
    assert counts[0] >= counts[1] >= live_tensors()
    assert not any(reference() for reference in dropped)


@pytest.mark.parametrize("kind", ["lora", "loftq", "pvera", "tokens", "experts"])
def test_files_of_format_version_1_still_give_their_logits(kind):
    from safetensors.torch import load_file

    stored = ROOT / "tests/fixtures/v1"
    model = load(stored / "base", LoRAConfig(1))
    optlinear.load_adapter(model, stored / kind)
    expected = load_file(stored / "logits.safetensors")
    close(logits(model, expected["ids"]), expected[kind], 1e-4)

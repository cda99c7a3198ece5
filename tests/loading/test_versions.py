import sys

import pytest
import torch
import transformers
from transformers import PreTrainedModel, core_model_loading, modeling_utils

import optlinear
from optlinear import Init, UnsupportedError
from optlinear.loading.hf import key_names, self_check, version
from tests.support import LORA, load, logits, plain, trainable


@pytest.fixture
def claim(monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})

    def set_version(number):
        # transformers can put another module object in its own place while it is being imported.
        for module in {
            transformers,
            version.transformers,
            self_check.transformers,
            sys.modules["transformers"],
        }:
            monkeypatch.setattr(module, "__version__", number)

    return set_version


def test_a_version_that_is_too_old_is_refused_plainly(claim):
    claim("5.15.0")
    with (
        pytest.raises(UnsupportedError, match=r"needs transformers 5\.20 or later, and this is 5\.15\.0"),
        Init(LORA),
    ):
        pass


def test_a_private_name_that_is_gone_or_changed_is_named(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UnsupportedError, match="dot_natural_key"):
        patch.delattr(core_model_loading, "dot_natural_key")
        Init(LORA).__enter__()
    monkeypatch.setattr(PreTrainedModel, "_move_missing_keys_from_meta_to_device", lambda self, keys: None)
    with pytest.raises(UnsupportedError, match=r"arguments of .*_move_missing_keys"), Init(LORA):
        pass


def test_an_untested_version_is_checked_once_and_leaves_no_trace(llama, claim, monkeypatch, capfd):
    def seeded():
        torch.manual_seed(0)
        return trainable(load(llama)), torch.rand(1), capfd.readouterr().err.count("Loading weights: 100%")

    capfd.readouterr()
    expected, written, write = seeded(), [], self_check._write
    monkeypatch.setattr(self_check, "_write", lambda folder, moe: (written.append(moe), write(folder, moe)))
    claim("5.99.0.dev0")
    for _ in range(2):
        found = seeded()
        torch.testing.assert_close(found[:2], expected[:2], atol=0, rtol=0)
        assert bool(found[2]) == bool(expected[2])
    assert written == [False, True]


def add_a_last_step(monkeypatch):
    stock = PreTrainedModel._finalize_model_loading

    def finalize(model, load_config, loading_info):
        model.model.norm.weight.data += 1
        return stock(model, load_config, loading_info)

    monkeypatch.setattr(PreTrainedModel, "_finalize_model_loading", staticmethod(finalize))


def reorder_experts(monkeypatch):
    monkeypatch.setattr(key_names, "dot_natural_key", lambda key: [-ord(letter) for letter in key])


def break_the_report(monkeypatch):
    monkeypatch.setattr(modeling_utils.LoadStateDictConfig, "__getattribute__", lambda self, name: 1 / 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_a_last_step, r"Llama, model\.norm\.weight differs"),
        (reorder_experts, "Mixtral.*differs"),
        (break_the_report, "ZeroDivisionError"),
    ],
)
def test_an_untested_version_that_loads_differently_is_refused(
    llama, claim, change, message, monkeypatch, tmp_path
):
    load(llama).save_pretrained(tmp_path)
    expected = logits(plain(llama))
    claim("5.99.0")
    with monkeypatch.context() as patch:
        change(patch)
        for attempt in (
            lambda: load(llama),
            lambda: optlinear.merge_and_overwrite_lora(llama, tmp_path, tmp_path / "out"),
        ):
            with pytest.raises(UnsupportedError, match=rf"5\.99\.0.*{message}.*Install transformers"):
                attempt()
    assert torch.equal(logits(plain(llama)), expected)

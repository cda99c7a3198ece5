"""An adapter of a calibrated base gets those very bytes, or is refused."""

import json
import shutil
import warnings

import peft
import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer, Trainer

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, report
from tests.support import (
    LORA,
    NF4,
    ROOT,
    close,
    load,
    logits,
    perturb,
    plain,
    rows,
    tokens,
    trainable,
    training_arguments,
    word_tokenizer,
)

SAMPLE = {"calibration": tokens(8, 32, seed=5)}
OTHER = {"calibration": tokens(8, 32, seed=6)}
RESIDUAL = LoRAConfig(4, 8, init="residual")
REFUSED = {"expected_exception": CheckpointError, "match": "calibrated base.*save_base"}


@pytest.fixture(params=[LORA, RESIDUAL], ids=["zero", "residual"])
def saved(request, llama, tmp_path):
    model = perturb(load(llama, request.param, NF4, init=SAMPLE))
    optlinear.save_base(model, tmp_path / "base")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.save_pretrained(tmp_path / "adapter")
    return model


def test_the_saved_base_or_the_same_calibration_gives_the_trained_model(saved, llama, tmp_path):
    reopened = load(tmp_path / "base", None)
    optlinear.load_adapter(reopened, tmp_path / "adapter")
    optlinear.save_base(reopened, tmp_path / "again")
    optlinear.merge_and_overwrite_lora(tmp_path / "again", tmp_path / "adapter", tmp_path / "merged")
    assert report(reopened).base_digest == report(saved).base_digest
    for model in (reopened, load(tmp_path / "adapter", None, NF4, init=SAMPLE), plain(tmp_path / "merged")):
        close(logits(model), logits(saved), 1e-4)


def test_every_other_base_is_refused_and_left_as_it_was(saved, llama, tmp_path):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    optlinear.save_base(other := load(llama, LORA, NF4, init=OTHER), tmp_path / "other")
    rewritten = load(tmp_path / "base")
    rewritten.load_state_dict(plain(llama).state_dict(), strict=False)
    for model in (other, rewritten, load(llama, LORA, NF4), plain(llama)):
        before = logits(model)
        with pytest.raises(**REFUSED):
            optlinear.load_adapter(model, adapter)
        close(logits(model), before, 0)
    shutil.rmtree(next(adapter.glob("calibrated-*")))
    for attempt in (
        lambda: load(adapter, None, NF4),
        lambda: peft.PeftModel.from_pretrained(load(llama, None, NF4), adapter),
        lambda: optlinear.merge_and_overwrite_lora(None, adapter, out),
        lambda: optlinear.merge_and_overwrite_lora(llama, adapter, out, quant_config=NF4),
        lambda: optlinear.merge_and_overwrite_lora(tmp_path / "other", adapter, out),
        lambda: optlinear.export(adapter, out, target="bitsandbytes"),
    ):
        with pytest.raises(**REFUSED):
            attempt()
    assert not out.exists()


def test_the_originals_tokenizer_goes_through_the_saved_base_to_a_merge(llama, tmp_path):
    original, tokenizer = shutil.copytree(llama, tmp_path / "original"), word_tokenizer()
    tokenizer.chat_template = "the original's"
    tokenizer.save_pretrained(original)
    tokenizer.chat_template = "the user's"
    tokenizer.save_pretrained(tmp_path / "prepared")
    model = load(original, LORA, NF4, init=SAMPLE)
    for name in ("base", "prepared"):
        optlinear.save_base(model, tmp_path / name)
    shutil.rmtree(original)
    optlinear.save_base(model, tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    optlinear.merge_and_overwrite_lora(tmp_path / "base", tmp_path / "adapter", tmp_path / "merged")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == "the original's"
    assert AutoTokenizer.from_pretrained(tmp_path / "prepared").chat_template == "the user's"


def test_a_merge_into_the_original_weights_leaves_the_start_out(llama, tmp_path):
    model = load(llama, RESIDUAL, NF4, init=SAMPLE)
    model.save_pretrained(tmp_path / "adapter")
    optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged", weights="original")
    for found in (
        plain(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(plain(llama), tmp_path / "adapter"),
    ):
        close(logits(found), logits(plain(llama)))
    with pytest.raises(ConfigError, match="only works in Init"):
        optlinear.add_adapter(model, RESIDUAL, "second")


def test_an_adapter_of_an_uncalibrated_base_warns_and_does_not_bring_its_start(llama, tmp_path):
    load(llama, LoRAConfig(4, 8, init="loftq"), NF4).save_pretrained(tmp_path / "adapter")
    model = load(llama, LORA, NF4, init=SAMPLE)
    optlinear.save_base(model, tmp_path / "base")
    expected = logits(model)
    with pytest.warns(UserWarning, match="not trained on a calibrated base"):
        optlinear.load_adapter(model, tmp_path / "adapter")
    with pytest.warns(UserWarning, match="not trained on a calibrated base"):
        optlinear.merge_and_overwrite_lora(tmp_path / "base", tmp_path / "adapter", tmp_path / "merged")
    for found in (model, plain(tmp_path / "merged")):
        close(logits(found), expected, 1e-4)


def test_stock_pefts_adapter_names_its_base_too(llama, tmp_path):
    model = peft.get_peft_model(load(llama, None, NF4, init=SAMPLE), peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path)
    close(
        logits(peft.PeftModel.from_pretrained(load(llama, None, NF4, init=SAMPLE), tmp_path)), logits(model)
    )
    with pytest.raises(**REFUSED):
        peft.PeftModel.from_pretrained(load(llama, None, NF4), tmp_path)
    merged = optlinear.merge_and_overwrite_lora(llama, tmp_path, tmp_path / "merged")
    for again in (load(tmp_path, None), plain(merged)):
        close(logits(again), logits(model), 1e-4)


def test_an_adapters_folder_holds_its_base_wherever_it_is_moved(llama, tmp_path):
    original = shutil.copytree(llama, tmp_path / "original")
    model = perturb(load(original, RESIDUAL, NF4, init=SAMPLE))
    model.save_pretrained(tmp_path / "first")
    shutil.rmtree(original)
    load((tmp_path / "first").rename(tmp_path / "moved"), None).save_pretrained(tmp_path / "second")
    shutil.rmtree(tmp_path / "moved")
    merged = optlinear.merge_and_overwrite_lora(None, tmp_path / "second", tmp_path / "merged")
    for again in (load(tmp_path / "second", None), plain(merged)):
        close(logits(again), logits(model), 1e-4)


def test_a_run_writes_its_base_once_and_keeps_it_while_checkpoints_come_and_go(llama, tmp_path):
    model = load(llama, LORA, NF4, init=SAMPLE)
    arguments = training_arguments(tmp_path / "run", save_strategy="steps", save_steps=1, save_total_limit=1)
    Trainer(model, arguments, train_dataset=rows()).train()
    assert len(list(tmp_path.rglob("packed_base-part*"))) == 1
    alone = shutil.copytree(tmp_path / "run/checkpoint-3", tmp_path / "elsewhere/best")
    close(logits(load(alone, None)), logits(model), 0)
    (tmp_path / "run").rename(tmp_path / "moved")
    close(logits(load(tmp_path / "moved/checkpoint-3", None)), logits(model), 0)


def test_save_base_replaces_another_calibrated_base_only_when_told_to(llama, tmp_path):
    first, second = (load(llama, None, NF4, init=sample) for sample in (SAMPLE, OTHER))
    for _ in range(2):
        optlinear.save_base(first, tmp_path)
    for other in (second, load(llama, None, NF4)):
        with pytest.raises(CheckpointError, match=r"another calibrated base.*overwrite=True"):
            optlinear.save_base(other, tmp_path)
    close(logits(load(tmp_path, None)), logits(first), 0)
    optlinear.save_base(second, tmp_path, overwrite=True)
    close(logits(load(tmp_path, None)), logits(second), 0)


def test_a_run_resumes_on_its_saved_base_with_its_start_and_on_no_other(llama, tmp_path):
    def train(model, output, checkpoint=None):
        arguments = training_arguments(tmp_path / output, max_steps=4, save_strategy="steps", save_steps=2)
        Trainer(model, arguments, train_dataset=rows()).train(checkpoint)
        return load_file(tmp_path / output / "checkpoint-4/adapter_model.safetensors")

    model, checkpoint = load(llama, RESIDUAL, NF4, init=SAMPLE), str(tmp_path / "whole/checkpoint-2")
    optlinear.save_base(model, tmp_path / "base")
    expected = train(model, "whole")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="optlinear")
        close(train(load(tmp_path / "base"), "resumed", checkpoint), expected)
    wrong = load(llama, LORA, NF4)
    before = trainable(wrong)
    with pytest.raises(**REFUSED):
        train(wrong, "wrong", checkpoint)
    close(trainable(wrong), before, 0)


def test_files_of_format_version_2_still_give_their_logits(tmp_path):
    folder = ROOT / "tests/fixtures/v2"
    model, expected = load(folder / "base", None), load_file(folder / "logits.safetensors")["residual"]
    optlinear.load_adapter(model, folder / "residual")
    optlinear.merge_and_overwrite_lora(folder / "base", folder / "residual", tmp_path / "merged")
    for found in (model, plain(tmp_path / "merged")):
        close(logits(found), expected, 1e-4)
    with pytest.raises(**REFUSED):
        optlinear.load_adapter(plain(tmp_path / "merged"), folder / "residual")


@pytest.mark.parametrize(("options", "version"), [({}, 1), (SAMPLE, 2)])
def test_only_calibrated_files_are_closed_to_older_releases(llama, options, version, tmp_path):
    model = load(llama, LORA, NF4, init=options)
    optlinear.save_base(model, tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    config, notes = (
        json.loads((tmp_path / f).read_text()) for f in ("base/config.json", "adapter/optlinear.json")
    )
    assert config["quantization_config"]["format_version"] == notes["format_version"] == version

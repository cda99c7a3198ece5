"""The flags and the settings file."""

import argparse
import dataclasses
import inspect

import peft
import pytest
import torch.distributed.run as torchrun

from optlinear import Init, LoRAConfig, PVeRAConfig, cli
from optlinear.foreign import adapter_config
from optlinear.running.flags import add_flags, options_of
from optlinear.running.options import RunOptions

SETTINGS = "quant_config:\n  format: int4  # é\nlora_config:\n  lora_r: 8\n  lora_dropout: 5e-2\nlocal:\n"


def options(*flags):
    return options_of(cli.make_parser().parse_args(["run", *map(str, flags)]))


def test_all_that_init_takes_can_be_set():
    missing = inspect.signature(Init).parameters.keys() - {f.name for f in dataclasses.fields(RunOptions)}
    # `repair_tokens` takes these two from the script.
    assert missing == {"tokenizer", "train_dataset"}


@pytest.mark.parametrize(
    "data",
    [
        SETTINGS.encode(),
        SETTINGS.replace("\n", "\r\n").encode("utf-8-sig"),
        SETTINGS.encode("utf-16"),
        b'{\n\t"quant_config": "int4",\n\t"lora_config": {"lora_r": 8, "lora_dropout": 0.05,}\n}',
    ],
)
def test_a_file_means_the_same_however_it_was_saved(data, tmp_path):
    (tmp_path / "settings").write_bytes(data)
    found = options("--settings", tmp_path / "settings")
    assert found.adapter() == LoRAConfig(8, lora_dropout=0.05)
    assert found.settings(None, None, False).quant.format == "int4"
    assert options("--rank", 2, "--settings", tmp_path / "settings").adapter().lora_r == 2


def test_torchrun_passes_on_every_flag():
    parser = argparse.ArgumentParser()
    add_flags(parser)
    words = ["run", *(flag for action in parser._actions[1:] for flag in action.option_strings)]
    assert torchrun.parse_args(["-m", "optlinear", *words]).training_script_args == words


def test_a_json_file_may_have_comments(tmp_path):
    (tmp_path / "settings.json").write_text('{\n// small\n"lora_config": {"lora_r": 2}\n}')
    assert options("--settings", tmp_path / "settings.json").adapter() == LoRAConfig(2)


def test_the_options_replace_only_the_fields_that_they_name():
    own = adapter_config(
        peft.LoraConfig(r=8, lora_alpha=3, target_modules=["q_proj"], modules_to_save=["norm"])
    )
    assert options("--offload-ratio", 0.5).adapter(own) is own
    assert options("--rank", 2).adapter(own) == dataclasses.replace(own, lora_r=2)
    assert options("--targets", "all-linear").adapter(own) == dataclasses.replace(own, target_modules=None)
    expected = PVeRAConfig(target_modules=["q_proj"], modules_to_save=["norm"])
    assert options("--adapter", "PVeRA").adapter(own) == expected


@pytest.mark.parametrize(
    ("words", "text", "cause"),
    [
        ("--format nf4", "", "Name a script"),
        ("trl.scripts.sft", "", "write -m trl.scripts.sft"),
        ("--format nf5 train.py", "", "'nf5' is unknown"),
        ("--group-size 64 train.py", "", "no format is"),
        ("--rank 0 train.py", "", "lora_r=0"),
        ("--rank 999999999 train.py", "", "lora_r=999999999"),
        ("--adapter pvera --alpha 3 train.py", "", "no setting 'lora_alpha'"),
        ("--offload-dir scratch train.py", "", "no effect without offload"),
        ("--calibration nothing.txt train.py", "", "not a file"),
        ("--settings nothing.yaml train.py", "", "nothing.yaml"),
        ("--settings file train.py", "", "has none"),
        ("--settings file train.py", "quant_confg: nf4", "Did you mean quant_config?"),
        ("--settings file train.py", "lora_config:\n  lora_droput: 0.1", "Did you mean lora_dropout?"),
        ("--settings file train.py", "lora_config: 16", "must hold `name: value` lines"),
        ("--settings file train.py", "local: true\nlocal: false", "duplicate key"),
        ("--settings file train.py", "new_tokens: <tool>", "must be a list"),
        ("--settings file train.py", "local: !!python/name:os.getcwd", "not valid YAML"),
        ("--settings file train.py", "lora_config: {init: loftq}", "--trained 1"),
    ],
)
def test_a_wrong_option_stops_the_run_before_the_script(words, text, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text(text)
    monkeypatch.setattr(cli, "run_program", lambda *_: pytest.fail("The script has run."))
    (tmp_path / "train.py").touch()
    assert cli.main(["run", *words.split()]) == 1
    assert cause in capsys.readouterr().err

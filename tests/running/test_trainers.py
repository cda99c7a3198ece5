"""Unedited training scripts, against the same scripts without optlinear."""

import json
import subprocess

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.distributed.harness import command
from tests.running.harness import TUTORIAL, losses_in, run
from tests.support import (
    PROJECTIONS,
    child_environment,
    close,
    llama_config,
    load,
    logits,
    plain,
    save_random,
    tokens,
    word_tokenizer,
)

pytestmark = pytest.mark.scripts
SETTINGS = """
model_name_or_path: {base}
dataset_name: {data}
output_dir: out
use_peft: true
lora_r: 4
lora_dropout: 0.0
lora_target_modules: all-linear
max_steps: 3
logging_steps: 1
learning_rate: 0.01
per_device_train_batch_size: 4
use_cpu: true
bf16: false
report_to: none
"""


def words(ids):
    return " ".join(f"w{i}" for i in ids)


def trl_arguments(kind, base, folder, more=""):
    rows = [[words(part) for part in row] for row in tokens(12, 12).view(12, 3, 4).tolist()]
    columns = {"sft": ["text"], "dpo": ["prompt", "chosen", "rejected"], "grpo": ["prompt"]}[kind]
    lines = [json.dumps({name: f" {text}" for name, text in zip(columns, row, strict=False)}) for row in rows]
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("\n".join(lines))
    text = SETTINGS.format(base=base, data=folder / "data") + more
    if kind == "grpo":
        auto = transformers.AutoModelForSequenceClassification
        word_tokenizer().save_pretrained(save_random(llama_config(num_labels=1), folder / "reward", auto))
        text += f"reward_model_name_or_path: {folder / 'reward'}\nnum_generations: 2\nbeta: 0.1\n"
        text += "max_completion_length: 5\n"
    (folder / "settings.yaml").write_text(text)
    return "-m", f"trl.scripts.{kind}", "--config", folder / "settings.yaml"


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_trls_scripts_give_the_losses_and_the_adapter_that_they_give_alone(kind, base, tmp_path):
    arguments = trl_arguments(kind, base, tmp_path)
    stock = run(tmp_path / "stock", *arguments, is_plain=True)
    ours = run(tmp_path / "ours", "--format", "none", "--report", *arguments)
    assert (stock.status, ours.status) == (0, 0), stock.output[-2000:] + ours.output[-4000:]
    close(losses_in(ours.folder / "out"), losses_in(stock.folder / "out"), 1e-4)
    trained = [peft.PeftModel.from_pretrained(plain(base), one.folder / "out") for one in (ours, stock)]
    close(logits(trained[0]), logits(trained[1]), 2e-3)
    assert not torch.allclose(logits(trained[0]), logits(plain(base)), atol=0.1)
    assert sum("gets optlinear's adapter" in line for line in ours.said) == 1
    assert sum("frozen weights" in line for line in ours.said) == (2 if kind == "grpo" else 1)
    assert all(line.endswith("yes") for line in ours.output.splitlines() if line.startswith("fused "))


def test_a_yaml_files_four_bits_become_our_format_and_a_run_resumes(base, tmp_path):
    arguments = trl_arguments("sft", base, tmp_path, "load_in_4bit: true\nsave_steps: 2\n")
    whole = run(tmp_path / "whole", *arguments)
    assert "14 frozen weights in nf4" in whole.said[0], whole.output
    checkpoint = whole.folder / "out/checkpoint-2"
    resumed = run(tmp_path / "resumed", *arguments, "--resume_from_checkpoint", checkpoint)
    assert resumed.status == 0, resumed.output
    expected, found = (load_file(one.folder / "out/adapter_model.safetensors") for one in (whole, resumed))
    close(found, expected)


def test_the_options_give_an_adapter_to_a_script_that_has_none(base, tmp_path):
    arguments = (*trl_arguments("dpo", base, tmp_path), "--use_peft", "false")
    done = run(
        tmp_path, "--format", "int8", "--rank", "2", "--targets", "q_proj", "--repair-tokens", *arguments
    )
    assert done.status == 0, done.output
    config = peft.LoraConfig.from_pretrained(tmp_path / "out")
    assert (config.r, len(load_file(tmp_path / "out/adapter_model.safetensors"))) == (2, 4)
    # The reference is the bare base, and no second model.
    assert sum("frozen weights" in line for line in done.said) == 1
    assert losses_in(tmp_path / "out")[0][0] == pytest.approx(0.6931, abs=1e-4)


@pytest.fixture(scope="module")
def alone(base, tmp_path_factory):
    """The tutorial without optlinear, in one process and on the whole batch."""
    return run(tmp_path_factory.mktemp("alone"), TUTORIAL, base, "--bits", "16", is_plain=True)


def test_a_qlora_tutorial_trains_saves_and_merges(alone, base, tmp_path):
    done = run(tmp_path, TUTORIAL, base)
    result = done.result
    ids, trained = torch.tensor(result["ids"]), torch.tensor(result["logits"])
    (counts,) = (line for line in alone.output.splitlines() if line.startswith("trainable params"))
    assert result["is_peft"] and counts in done.output
    assert "14 frozen weights in nf4, dtype bfloat16" in done.said[0]
    config = peft.LoraConfig.from_pretrained(tmp_path / "adapter")
    assert (config.target_modules, config.task_type) == ({*PROJECTIONS}, "CAUSAL_LM")
    close(logits(load(tmp_path / "adapter", None), ids).float(), trained)
    close(logits(plain(tmp_path / "merged"), ids).float(), trained, 0.05)


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "deepspeed"])
def test_two_ranks_on_a_sharded_base_train_as_one_process_does(launcher, alone, base, tmp_path):
    arguments = ["--module", "optlinear", "run", "--shard", "auto", "train.py", str(base), "--bits", "16"]
    text = TUTORIAL.read_text()
    if launcher == "deepspeed":
        # DeepSpeed would otherwise spend minutes compiling its shared-memory collectives.
        text = f"import deepspeed; deepspeed.ops.__compatible_ops__.clear()\n{text}"
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        zero = dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": 2}}
        (tmp_path / "zero.json").write_text(json.dumps(zero))
        arguments += ["--deepspeed", "zero.json"]
    (tmp_path / "train.py").write_text(text)
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run([*command(launcher, 2), *arguments], **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    assert done.stderr.count("split over 2 ranks") == 1
    close(losses_in(tmp_path / "out"), losses_in(alone.folder / "out"), 1e-3)
    result = json.loads((tmp_path / "result.json").read_text())
    close(result["logits"], alone.result["logits"], 2e-3)
    assert result["local_rank"] == (0 if launcher == "deepspeed" else None)

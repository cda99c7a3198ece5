"""Running programs with and without `optlinear run`, in processes that have the libraries already."""

import json
import multiprocessing
import os
import runpy
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from optlinear import cli

_PRELOADED = [
    *(f"trl.trainer.{kind}_trainer" for kind in ("sft", "dpo", "grpo")),
    *("transformers.models.llama.modeling_llama", "bitsandbytes", "deepspeed", "optlinear.cli"),
    *("optlinear.patches.table", "pytest", "tests.running.harness"),
]
TUTORIAL = Path(__file__).with_name("qlora_tutorial.py")


class Outcome(NamedTuple):
    status: int
    output: str
    folder: Path

    @property
    def said(self):
        return [line.partition("optlinear run: ")[2] for line in self.output.splitlines() if "run: " in line]

    @property
    def result(self):
        """What the script has written to `result.json`."""
        assert self.status == 0, self.output[-5000:]
        return json.loads((self.folder / "result.json").read_text())

    def fails_with(self, *texts):
        assert self.status == 1 and all(text in self.output[-1500:] for text in texts), self.output[-5000:]


def _child(folder, arguments, is_plain):
    os.chdir(folder)
    with open("output.txt", "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if not is_plain:
        sys.exit(cli.main(["run", *arguments]))
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


def run(folder, *arguments, is_plain=False):
    """`optlinear run ARGUMENTS` in that folder, or with `is_plain` the same under `python`."""
    folder.mkdir(exist_ok=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=_child, args=(folder, [*map(str, arguments)], is_plain))
    process.start()
    process.join()
    return Outcome(process.exitcode, (folder / "output.txt").read_text(), folder)


def write_script(folder, base, text):
    """A script with the usual imports, the base's path as `BASE`, and `done` to hand back its result."""
    head = f"""
    import json, peft, torch, transformers as tf
    from transformers import AutoModelForCausalLM as Auto

    BASE, IDS = {str(base)!r}, torch.arange(3, 35).view(2, 16)
    BNB = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def done(**result):
        json.dump(result, open("result.json", "w"))

    def trainer(model, rows=[{{"input_ids": ids, "labels": ids}} for ids in IDS.tolist()], **options):
        settings = tf.TrainingArguments("out", max_steps=1, use_cpu=True, report_to="none")
        return tf.Trainer(model, settings, train_dataset=rows, **options)

    def facts(model):
        import optlinear
        found = optlinear.report(model)
        formats = sorted({{layer.format for layer in found.layers if layer.format}})
        return dict(formats=formats, adapted=sorted({{name.split(".")[-1] for name in found.adapted}}))
    """
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(textwrap.dedent(head) + textwrap.dedent(text))
    return folder / "train.py"


def losses_in(output_dir):
    (state,) = Path(output_dir).glob("checkpoint-*/trainer_state.json")
    log = json.loads(state.read_text())["log_history"]
    return [(entry["loss"], entry["grad_norm"]) for entry in log if "loss" in entry]

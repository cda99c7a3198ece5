"""The manual's code, and the examples that need a real model."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

from optlinear import cli
from optlinear.running.flags import options_of
from tests import gguf_files
from tests.distributed.harness import free_port
from tests.exporting.chats import TEMPLATES
from tests.kernels.toolchain import require
from tests.prequantized import save_block_fp8, save_mxfp4
from tests.running.harness import run
from tests.support import ROOT, llama_config, save_random
from tests.tokens.tiny import make_chat_pair

pytestmark = [pytest.mark.hub, pytest.mark.scripts]
BLOCK = re.compile(r"(?:<!-- (.*?) -->\n)?```(python|sh|yaml)\n((?s:.*?))```")
TUTORIAL, RECIPES = ROOT / "docs/tutorial.md", ROOT / "docs/recipes.md"
*PYTHON_RECIPES, YAML_RECIPE = RECIPES.read_text().split("\n## ")[1:]
CAPITAL = {"role": "user", "content": "What is the capital of Italy?"}
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def python_blocks(page):
    """A comment above a block says why it cannot be run as it stands."""
    return [code for note, kind, code in BLOCK.findall(page.read_text()) if kind == "python" and not note]


PAGES = {ROOT / "README.md", *(ROOT / "docs").glob("*.md")} - {TUTORIAL, RECIPES}


@pytest.mark.parametrize("page", sorted(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in python_blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert len(names) > 2


def follow(text):
    """Run a page's code in order. Returns its variables, and the commands that are not optlinear's."""
    names, others = {}, []
    for note, kind, code in BLOCK.findall(text):
        if note.startswith("file: "):
            Path(note.removeprefix("file: ")).write_text(code)
        elif kind == "python":
            exec(compile(code, "page", "exec"), names)
        elif not note:
            for command in map(shlex.split, code.replace("\\\n", "").splitlines()):
                if command[:2] == ["optlinear", "run"]:
                    done = run(Path.cwd(), *command[2:])
                    assert done.status == 0, done.output[-5000:]
                elif command[0] == "optlinear":
                    assert cli.main(command[1:]) == 0
                else:
                    others.append(command)
    return names, others


def test_the_tutorial_leads_to_a_server_that_answers_as_the_trained_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    questions = Path("examples/data/questions.jsonl")
    questions.parent.mkdir(parents=True)
    questions.write_text("".join((ROOT / questions).read_text().splitlines(keepends=True)[:18]))
    names, (serve, ask) = follow(TUTORIAL.read_text().replace("8080", free_port()))
    assert names["after"] < names["before"] - 0.2 and "Rome" in names["reply"]
    choice = served_answer(serve, ask)
    assert choice["message"]["content"] == names["reply"] and choice["finish_reason"] == "stop"


def test_a_yaml_file_leads_to_a_server_that_answers_as_the_trained_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = [CAPITAL, {"role": "assistant", "content": "Arr, it be Rome, matey!"}]
    Path("data").mkdir()
    Path("data/train.jsonl").write_text(f"{json.dumps({'messages': chat})}\n")
    port, recipe = (
        free_port(),
        YAML_RECIPE.replace("learning_rate: 2.0e-4", "learning_rate: 3e-3\nmax_steps: 8"),
    )
    _, (serve,) = follow(recipe.replace("8080", port))
    _, (ask,) = follow(TUTORIAL.read_text().partition("In another terminal")[2].replace("8080", port))
    assert served_answer(serve, ask)["message"]["content"] == chat[1]["content"]


def test_the_manuals_settings_file_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow((ROOT / "docs/scripts.md").read_text().partition("## Options")[2])
    options = options_of(cli.make_parser().parse_args(["run", "--settings", "optlinear.yaml"]))
    assert options.settings(None, None, is_trained=True).offload_ratio == 0.25


def served_answer(serve, ask):
    require(shutil.which(serve[0]) and shutil.which(ask[0]), "llama.cpp and curl")
    with subprocess.Popen(serve) as server:
        try:
            answer = ""
            for _ in range(120):
                answer = subprocess.run([*ask, "--noproxy", "*"], capture_output=True, text=True).stdout
                if "choices" in answer or server.poll() is not None:
                    break
                time.sleep(0.5)
        finally:
            server.kill()
    (choice,) = json.loads(answer)["choices"]
    return choice


def save_stand_in(folder, name):
    if "GGUF" in name:
        template = {"tokenizer.chat_template": TEMPLATES["zephyr"]}
        file = gguf_files.rewritten(
            gguf_files.save_unquantized("qwen2", folder / "source"), folder / "a.gguf", template
        )
        gguf_files.quantized(file, "Q4_K_M").rename(folder / "qwen2.5-1.5b-instruct-q4_k_m.gguf")
        return folder
    tokenizer = make_chat_pair()[1]
    tokenizer.eos_token = "<|end|>"
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 64}
    mixture = sizes | {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2}
    mixture["num_experts_per_tok"] = 2
    if "gpt-oss" in name:
        config = transformers.GptOssConfig(**mixture, head_dim=16, num_local_experts=4)
        save_mxfp4(save_random(config, folder / "dense"), folder)
    elif "DeepSeek" in name:
        routing = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
        widths = {"moe_intermediate_size": 32, "q_lora_rank": 32, "kv_lora_rank": 32}
        config = transformers.DeepseekV3Config(**mixture, **routing, **widths)
        save_block_fp8(save_random(config, folder / "dense"), folder)
    elif "A22B" in name:
        save_random(transformers.Qwen3MoeConfig(**mixture, num_experts=5, moe_intermediate_size=32), folder)
    else:
        save_random(llama_config(**sizes, max_position_embeddings=2048), folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("recipe", PYTHON_RECIPES, ids=lambda text: text.split("\n")[0])
def test_a_recipe_trains_and_saves_an_adapter(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for file in ("chats.jsonl", "data/train.jsonl"):
        Path(file).write_text(f"{json.dumps({'messages': CHAT})}\n" * 2)
    Path("documents.jsonl").write_text(json.dumps({"text": "A long text. " * 100}))
    name = re.search(r'(?:name = "|--model_name_or_path )([\w./-]+)', recipe)[1]
    stand_in = save_stand_in(tmp_path / "model", name)
    recipe = recipe.replace("--report_to none", "--report_to none --use_cpu --bf16 false")
    _, launches = follow(
        recipe.replace(name, str(stand_in)).replace("--nproc-per-node 8", "--nproc-per-node 2")
    )
    for _, *arguments in launches:
        environment = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
        launch = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *arguments]
        subprocess.run(launch, env=os.environ | environment, check=True, timeout=600)
    (weights,) = tmp_path.glob("*adapter/adapter_model.safetensors")
    trained = [key for key, value in load_file(weights).items() if "lora_B" in key and value.any()]
    assert trained and any("experts" in key for key in trained) == bool(
        re.search(r'"experts"|experts,q', recipe)
    )


def run_example(name, capsys, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(ROOT / "examples" / name))["main"](list(arguments))
    return capsys.readouterr().out


def test_the_vision_model_names_a_colour_and_trains(capsys):
    printed = run_example("vision.py", capsys, "--steps", "2")
    assert re.search(r"Answer: red", printed, re.IGNORECASE)
    assert re.search(r"modality_projection\S* +1 +skipped", printed)
    first, second = map(float, re.findall(r"loss (\S+)", printed))
    assert second < first


def test_the_uncertainty_example_prints_intervals(capsys):
    printed = run_example("uncertainty.py", capsys, "--steps", "3", "--samples", "4")
    intervals = re.findall(r"probability (\S+), 95% of samples in (\S+) to (\S+)", printed)
    assert [float(low) <= float(mean) <= float(high) for mean, low, high in intervals] == [True, True]

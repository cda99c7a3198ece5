"""`optlinear run` against `python`, in new processes."""

import json
import signal
import subprocess
import sys

import pytest

from tests.running.harness import write_script
from tests.support import child_environment

pytestmark = pytest.mark.scripts
SELF_PORTRAIT = """
import atexit, json, os, signal, sys

facts = [sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name]
facts += [sorted(globals()), signal.getsignal(signal.SIGTERM)]
facts.append([name for name in ("huggingface_hub", "transformers") if name in sys.modules])
atexit.register(lambda: print(json.dumps([facts, vars(sys.modules["__main__"]) is globals()])))
if sys.argv[-1] == "interrupt":
    os.kill(os.getpid(), signal.SIGINT)
if sys.argv[-1] == "fail":
    open("missing")
sys.exit(3)
"""


def python(folder, *arguments):
    options = {"cwd": folder, "env": child_environment(), "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *map(str, arguments)], **options, timeout=600)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("package/__main__.py --format x -m --form -- --help interrupt", -signal.SIGINT),
        ("-m package.tool -- --shard", 3),
        ("package fail", 1),
    ],
)
def test_a_program_sees_and_ends_as_it_does_under_python(arguments, status, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").touch()
    for name in ("__main__.py", "tool.py"):
        (tmp_path / "package" / name).write_text(SELF_PORTRAIT)
    words = arguments.split()
    stock, ours = python(tmp_path, *words), python(tmp_path, "-m", "optlinear", "run", "--rank", "4", *words)
    assert json.loads(ours.stdout) == json.loads(stock.stdout)
    assert (ours.returncode, stock.returncode) == (status, status)
    assert ours.stderr.splitlines()[-1:] == stock.stderr.splitlines()[-1:]


def test_a_script_needs_no_bitsandbytes_for_its_config(base, tmp_path):
    text = """
    model = peft.get_peft_model(Auto.from_pretrained(BASE, quantization_config=BNB), peft.LoraConfig())
    model = peft.prepare_model_for_kbit_training(model)
    trainer(model).train()
    done(**facts(model), has_package=tf.utils.is_bitsandbytes_available())
    """
    file = write_script(tmp_path, base, text)
    file.write_text(f"import sys\nsys.modules['bitsandbytes'] = None\n{file.read_text()}")
    done = python(tmp_path, "-m", "optlinear", "run", file)
    assert done.returncode == 0, done.stderr[-4000:]
    result = json.loads((tmp_path / "result.json").read_text())
    assert result == {"formats": ["nf4"], "adapted": ["q_proj", "v_proj"], "has_package": False}


def test_workers_can_import_the_script(tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing, sys\n"
        "def double(number):\n"
        "    return 2 * number\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        sys.exit(pool.apply(double, [21]))\n"
    )
    assert python(tmp_path, "-m", "optlinear", "run", "train.py").returncode == 42

"""One launch runs many cases. Each rank records each case's outcome, and pytest reports them one by one."""

import gc
import json
import os
import re
import socket
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

from tests.support import child_environment, llama_config, mixtral_config, save_random

ENDED = "the process ended inside this case"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def command(launcher, ranks):
    port, count = free_port(), str(ranks)
    if launcher == "torchrun":
        options = ["--nproc-per-node", count, "--master-addr", "127.0.0.1", "--master-port", port]
        return [sys.executable, "-m", "torch.distributed.run", *options]
    if launcher == "deepspeed":
        options = ["--num_accelerators", count, "--master_addr", "127.0.0.1", "--master_port", port]
        return [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile", "none", *options]
    # accelerate's own CPU mode needs MPI; its multi-device mode starts the same torch processes anywhere.
    options = [
        "--multi_gpu",
        "--num_processes",
        count,
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        port,
    ]
    return [sys.executable, "-m", "accelerate.commands.launch", *options]


def launch(script, folder, ranks=2, select="", on_gpus=False):
    """The failures by case name, with an empty text for each case that passed on all ranks."""
    done = subprocess.run(
        [*command("torchrun", ranks), str(script)],
        env=_prepare(folder, select, on_gpus),
        capture_output=True,
        text=True,
        timeout=900,
    )
    return _outcomes(folder, ranks, done.stdout[-2000:] + done.stderr[-6000:])


def machine_folders(folder):
    return [folder / f"machine{number}" for number in range(2)]


def launch_machines(script, folder, select):
    """As `launch`, with a `torchrun` and two ranks for each of two machines, which reach no hub."""
    environment, launcher = _prepare(folder, select), command("torchrun", 2)
    with ExitStack() as stack:
        nodes = []
        for number, machine in enumerate(machine_folders(folder)):
            (machine / "tmp").mkdir(parents=True, exist_ok=True)
            own = {"HF_HOME": str(machine / "cache"), "TMPDIR": str(machine / "tmp"), "HF_HUB_OFFLINE": "1"}
            log = stack.enter_context((machine / "log").open("w"))
            line = [*launcher, "--nnodes", "2", "--node-rank", str(number), str(script)]
            nodes.append(subprocess.Popen(line, cwd=machine, env=environment | own, stdout=log, stderr=log))
            stack.callback(nodes[-1].terminate)
        for node in nodes:
            node.wait(timeout=900)
    return _outcomes(folder, 4, "".join((one / "log").read_text()[-4000:] for one in machine_folders(folder)))


def _prepare(folder, select, on_gpus=False):
    """Returns the ranks' environment."""
    if not (folder / "llama").exists():
        save_random(llama_config(attention_bias=True), folder / "llama")
        save_random(llama_config(tie_word_embeddings=True), folder / "tied")
        save_random(mixtral_config(), folder / "mixtral")
    for old in folder.glob("rank*.json"):
        old.unlink()
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", OPTLINEAR_TIMEOUT="60")
    environment |= {} if on_gpus else {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return environment | {"CASES_FOLDER": str(folder), "CASES_SELECT": select}


def _outcomes(folder, ranks, log):
    results = [json.loads(file.read_text()) for file in folder.glob("rank*.json")]
    assert len(results) == ranks, log
    never = f"did not run: {log[-3000:]}"
    return {name: "".join(result.get(name, never) for result in results) for name in set().union(*results)}


def run_cases(cases):
    """Called in each rank. After a failure the ranks may be out of step, so the launch ends there."""
    import torch.distributed as dist

    folder, results = Path(os.environ["CASES_FOLDER"]), {}
    record = folder / f"rank{os.environ['RANK']}.json"
    for name, case in cases.items():
        if re.search(os.environ["CASES_SELECT"], name):
            results[name] = ENDED
            record.write_text(json.dumps(results))
            # Engines often collect garbage, which is slow with the libraries' objects in view.
            gc.collect()
            gc.freeze()
            try:
                case(folder, folder / name.replace(" ", "_"))
                dist.barrier()
                results[name] = ""
            except BaseException:
                results[name] = traceback.format_exc()
                raise
            finally:
                record.write_text(json.dumps(results))
    gc.unfreeze()
    dist.destroy_process_group()


def check(results, name):
    outcome = results.get(name, "an earlier case ended the launch")
    assert not outcome, outcome

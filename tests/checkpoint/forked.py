"""Offloaded models under threads and forks, and ranks that die. Forking pytest's own process is unsafe."""

import multiprocessing
import os
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import optlinear
from optlinear import LoRAConfig
from optlinear.weight.frozen import FrozenWeight
from tests.distributed.harness import free_port
from tests.support import NF4, close, load, logits, perturb, tokens

IDS = tokens(4, 32)
FORK = multiprocessing.get_context("fork")


def offloaded(base, folder, quant, **fields):
    return perturb(
        load(base, LoRAConfig(4, 8, offload=True, offload_ratio=0.5, offload_dir=folder, **fields), quant)
    )


def stays_right(model, expected, rounds=30):
    for _ in range(rounds):
        assert torch.equal(logits(model, IDS), expected)


def succeeds(child):
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def threads_and_children_at_once(model):
    expected = logits(model, IDS)
    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(stays_right, model, expected) for _ in range(2)]
        (child := FORK.Process(target=stays_right, args=(model, expected))).start()
        for thread in running:
            thread.result()
    succeeds(child)


def first_calls_of_generate_at_once(model):
    """In a child, for which no kernel has run yet. Short texts end while longer ones go on."""

    def steps(count):
        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        return torch.stack(model.generate(IDS[:1, :8], max_new_tokens=count, **options).logits)

    def main():
        warnings.filterwarnings("error", message=".*has changed")
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(steps, range(1, 5)))
        expected = steps(4)
        assert all(torch.equal(result, expected[: len(result)]) for result in results)

    for _ in range(4):
        (child := FORK.Process(target=main)).start()
        succeeds(child)


def a_merge_changes_only_its_own_process(model):
    def merge():
        optlinear.merge_adapters(model)
        close(logits(model, IDS), expected, 1e-4)

    def look_later():
        assert merged.wait(60)
        stays_right(model, expected, 1)

    expected, merged = logits(model, IDS), FORK.Event()
    (child := FORK.Process(target=merge)).start()
    succeeds(child)
    stays_right(model, expected, 1)
    (child := FORK.Process(target=look_later)).start()
    merge()
    merged.set()
    succeeds(child)


def a_dead_rank_is_an_error(base, folder, victim, job):
    def die(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)

    def main(rank):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", OPTLINEAR_TIMEOUT="20")
        torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        sharded = LoRAConfig(4, 8, 2)
        model = load(base, sharded)
        os.environ["OPTLINEAR_TIMEOUT"] = "3"
        if rank == victim:
            FrozenWeight.fill = FrozenWeight.own_packed = die
        cause = "rank 1 has given no sign of life" if victim else "lost contact"
        with pytest.raises(optlinear.DistributedError, match=cause):
            load(base, sharded) if job == "load" else optlinear.save_base(model, folder)

    port = free_port()
    children = [FORK.Process(target=main, args=(rank,)) for rank in range(2)]
    for child in children:
        child.start()
    succeeds(children[1 - victim])
    assert not list(folder.glob("*"))


if __name__ == "__main__":
    base, folder = map(Path, sys.argv[1:])
    load(base)
    for victim, job in ((1, "load"), (0, "load"), (1, "save")):
        a_dead_rank_is_an_error(base, folder / "saved", victim, job)
    sys.setswitchinterval(1e-5)
    first_calls_of_generate_at_once(perturb(load(base, quant=NF4, dtype=torch.bfloat16)))
    threads_and_children_at_once(offloaded(base, None, NF4, use_dora=True))
    threads_and_children_at_once(offloaded(base, folder, NF4))
    a_merge_changes_only_its_own_process(offloaded(base, folder, None))
    print("done")

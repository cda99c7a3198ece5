"""Two machines with two ranks each. They have their own working folders, caches and temporary folders."""

import dataclasses
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch.distributed as dist
from transformers import TrainerCallback

import optlinear
from optlinear import OptlinearError
from tests.distributed import expert_engine_cases, sharding_cases
from tests.distributed.engine_cases import adapter_state, forget_trainer
from tests.distributed.expert_cases import CONFIGS, LORA, divided, pair
from tests.distributed.expert_engine_cases import make_trainer, one_process_run
from tests.distributed.harness import machine_folders, run_cases
from tests.support import NF4, close, load, logits, save_random, tokens

NAME, COMMIT = "team/tiny", "0123456789abcdef" * 2 + "01234567"
ROUTED = {"output_router_logits": True}


def prepare(folder):
    """Each machine has the model in its own cache."""
    source = save_random(CONFIGS["seven"](), folder / "experts-seven")
    for machine in machine_folders(folder):
        cached = machine / "cache/hub" / f"models--{NAME.replace('/', '--')}"
        shutil.copytree(source, cached / "snapshots" / COMMIT)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(COMMIT)
    return folder


def on_first_machine():
    return dist.get_rank() < 2


def sharded(shards, **init):
    return load(NAME, dataclasses.replace(LORA, base_weight_sharding=shards), NF4, init=init)


def the_first_machine_saves_and_exports_all(folder, output):
    for shards in (2, 4):
        model, one = pair(NAME, shards=shards)
        expected = logits(one)
        close(logits(model), expected)
        model.save_pretrained(f"adapter{shards}")
        optlinear.export(model, f"served{shards}", target="bitsandbytes")
        dist.barrier()
        assert Path(f"served{shards}").exists() == on_first_machine()
        if on_first_machine():
            close(logits(load(f"adapter{shards}", None)), expected)
            close(logits(load(f"served{shards}/adapter", None)), expected, 1e-4)


def a_base_is_saved_by_the_ranks_of_one_copy(folder, output):
    inside, across = sharded(2), sharded(4)
    expected = logits(across)
    optlinear.save_base(inside, "inside")
    with pytest.raises(OptlinearError, match=r"folder across must be shared.*Ranks \[2, 3\]"):
        optlinear.save_base(across, "across")
    assert not list(Path().glob("across/*.safetensors"))
    optlinear.save_base(across, output)
    for path in ("inside", output) if on_first_machine() else (output,):
        close(logits(load(path, None)), expected)


def a_run_that_needs_a_shared_folder_says_so_before_its_first_step(folder, output):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    for reason, model, stage, changes in (
        ("ZeRO's checkpoints", sharded(2), 2, {"save_on_each_node": True}),
        ("best checkpoint", sharded(2), 0, best),
        ("calibrated base", sharded(4, calibration=tokens(8, 32)), 0, {}),
    ):
        trainer = make_trainer(False, model, "local", stage, **changes)
        with pytest.raises(OptlinearError, match=f"folder local must be shared.*{reason}"):
            trainer.train()
        assert trainer.state.global_step == 0
        forget_trainer()


def a_checkpoint_that_one_machine_lacks_stops_all(folder, output):
    make_trainer(False, sharded(2), "first-only", 0, max_steps=2).train()
    dist.barrier()
    # The last is what a script passes that has looked for the last checkpoint on its own machine.
    for asked in (True, "first-only/checkpoint-2", "first-only/checkpoint-2" if on_first_machine() else None):
        with pytest.raises(OptlinearError, match=r"Ranks \[2, 3\] do not have.*first-only must be shared"):
            make_trainer(False, sharded(2), "first-only", 0).train(asked)
    forget_trainer()


def on_each_machine(model):
    return make_trainer(False, model, "run", 0, save_on_each_node=True, save_steps=1)


class KillsTheSecondMachine(TrainerCallback):
    """While it saves its second checkpoint, of which the first machine has all."""

    def on_save(self, args, state, control, **kwargs):
        dist.barrier()
        if state.global_step == 2 and not on_first_machine():
            Path(args.output_dir, "checkpoint-2/trainer_state.json").unlink(missing_ok=True)
            if dist.get_rank() == 3:
                os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)


def a_machine_is_killed(folder, output):
    trainer = on_each_machine(pair(NAME, shards=2, **ROUTED)[0])
    trainer.add_callback(KillsTheSecondMachine())
    trainer.train()


def the_restart_resumes_from_the_last_checkpoint_that_both_have(folder, output):
    trainer, steps = on_each_machine(divided(NAME, shards=2, **ROUTED)), set()
    trainer.model.register_forward_pre_hook(lambda *_: steps.add(trainer.state.global_step))
    trainer.train(resume_from_checkpoint=True)
    assert steps == {1, 2}
    one = pair(NAME, shards=2, **ROUTED)[1]
    one_process_run(one, sft=False)
    close(adapter_state(trainer.model), adapter_state(one), 1e-4)


FOUR_RANKS = ("init_starts_the_process_group", "every_divisor_decodes_the_same_bits")
FOUR_RANKS += ("a_saved_base_opens_at_any_world_size",)
REPLICAS = ("experts ddp", "experts fsdp2", "experts zero2", "experts Trainer stage0")
CASES = {name: sharding_cases.CASES[name] for name in FOUR_RANKS}
CASES |= {name: expert_engine_cases.CASES[name] for name in REPLICAS}
CASES |= {
    case.__name__: case
    for case in (
        the_first_machine_saves_and_exports_all,
        a_base_is_saved_by_the_ranks_of_one_copy,
        a_run_that_needs_a_shared_folder_says_so_before_its_first_step,
        a_checkpoint_that_one_machine_lacks_stops_all,
    )
}
KILLED, RESTARTED = a_machine_is_killed, the_restart_resumes_from_the_last_checkpoint_that_both_have

if __name__ == "__main__":
    run_cases(CASES | {case.__name__: case for case in (KILLED, RESTARTED)})

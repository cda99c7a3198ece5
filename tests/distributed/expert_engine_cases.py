"""Expert parallelism under each engine, against one process. With four ranks there are two replicas."""

import dataclasses
from functools import partial

import datasets
import pytest
import torch
import torch.distributed as dist
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Trainer

import optlinear
from optlinear import CheckpointError, UnsupportedError
from tests.distributed.engine_cases import (
    ADAM,
    Plain,
    adapter_state,
    deepspeed_module,
    forget_trainer,
    mean_over_ranks,
    optimizer_for,
    zero_config,
)
from tests.distributed.expert_cases import (
    LORA,
    base,
    batch,
    divided,
    pair,
    shipped_layouts_keep_their_experts_packed,
)
from tests.distributed.harness import run_cases
from tests.support import (
    NF4,
    close,
    enable_checkpointing,
    load,
    logits,
    losses,
    tokens,
    training_arguments,
    word_tokenizer,
)

ONLY_EXPERTS = dataclasses.replace(LORA, target_mods=["experts"])
# Well under the gradients' norm.
MOST_NORM = 0.2
MICRO_STEPS = 2


class Loop(Plain):
    """Accumulates, clips and steps. With no engine it is the one process."""

    def __init__(self, engine, model):
        if engine == "fsdp2":
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh)
        super().__init__(model)
        self.optimizer = torch.optim.AdamW(self.optimizer.param_groups[0]["params"], **ADAM, foreach=True)
        if engine == "ddp":
            self.runner = torch.nn.parallel.DistributedDataParallel(model)

    def step(self, batches):
        for ids in batches:
            loss = self.runner(input_ids=ids, labels=ids, output_router_logits=True).loss
            (loss / len(batches)).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MOST_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach(), float(norm)


class Zero:
    def __init__(self, stage, model, **options):
        config = zero_config(stage) | {
            "gradient_accumulation_steps": MICRO_STEPS,
            "gradient_clipping": MOST_NORM,
        }
        if "optimizer" in options:
            given = {"model_parameters": model.parameters()}
        else:
            given = {"optimizer": optimizer_for(model)}
        self.model = model
        self.runner = deepspeed_module().initialize(model=model, config=config | options, **given)[0]

    def step(self, batches):
        for ids in batches:
            loss = self.runner(input_ids=ids, labels=ids, output_router_logits=True).loss
            self.runner.backward(loss)
            self.runner.step()
        return loss.detach(), float(self.runner.get_global_grad_norm())

    def save(self, path):
        self.runner.save_checkpoint(path)

    def load(self, path):
        self.runner.load_checkpoint(path)


ENGINES = {name: partial(Loop, name) for name in ("ddp", "fsdp2")}
ENGINES |= {f"zero{stage}": partial(Zero, stage) for stage in (1, 2)}


def step_both(running, one, step, tolerance=1e-5):
    wholes, own = zip(*(batch(seed=MICRO_STEPS * step + micro) for micro in range(MICRO_STEPS)), strict=True)
    (loss, norm), (expected_loss, expected_norm) = running.step(own), one.step(wholes)
    assert expected_norm > MOST_NORM
    close((mean_over_ranks(loss.float()), norm), (expected_loss, expected_norm), tolerance)
    ours = {name: value.float() for name, value in adapter_state(running.model).items()}
    close(ours, adapter_state(one.model), tolerance)


def engine_case(engine, adapter, folder, output):
    model, one = pair(base(folder), adapter, shards=2)
    enable_checkpointing(model, False)
    running, one = ENGINES[engine](model), Loop(None, one)
    for step in range(2):
        step_both(running, one, step)
    running.save(output / "state")
    resumed = ENGINES[engine](divided(base(folder), adapter, shards=2).train())
    resumed.load(output / "state")
    step_both(resumed, one, 2)
    prompt, options = (
        tokens(1, 4, dist.get_rank()),
        {"max_new_tokens": 1 + dist.get_rank(), "eos_token_id": None},
    )
    close(*(each.model.eval().generate(prompt, **options) for each in (resumed, one)), 0)
    optlinear.save_adapter(resumed.runner, output / "adapter")
    dist.barrier()
    close(logits(load(output / "adapter", None)), logits(one.model), 1e-4)


def other_layout_case(engine, folder, output):
    """State from a run with divided experts resumes in one without, and the reverse. ZeRO's is refused."""
    running = ENGINES[engine](pair(base(folder), shards=2)[0])
    makers = partial(load, base(folder), LORA, NF4), partial(divided, base(folder))
    for step, make in enumerate(makers):
        running.step([batch()[1]] * MICRO_STEPS)
        running.save(output / str(step))
        before, running = running, ENGINES[engine](make().train())
        if engine == "zero2":
            with pytest.raises(CheckpointError, match="cannot be divided anew"):
                running.load(output / str(step))
            continue
        running.load(output / str(step))
        close(adapter_state(running.model), adapter_state(before.model), 0)
        close(*(each._state()["optimizer"]["state"] for each in (running, before)), 0)


def factored_state_case(folder, output):
    model, one = pair(base(folder))
    trained = [[p for p in each.parameters() if p.requires_grad] for each in (model, model, one)]
    first, second, alone = map(torch.optim.Adafactor, trained)
    for each in (model, one):
        each(input_ids=tokens(), labels=tokens()).loss.backward()
    first.step(), alone.step()
    second.load_state_dict(first.state_dict())
    close(list(second.state.values()), list(first.state.values()), 0)
    with pytest.raises(CheckpointError, match="cannot be divided by expert anew"):
        second.load_state_dict(alone.state_dict())


def poison_one_rank(model):
    """The last rank's experts get an infinite gradient."""
    parameter = next(p for name, p in model.named_parameters() if ".projections." in name)
    is_last = dist.get_rank() % 2 == 1
    return parameter.register_hook(lambda grad: grad * torch.inf if is_last else grad)


def overflow_case(engine, folder, output):
    model, one = pair(base(folder), shards=2)
    running, before = Loop(engine, model), adapter_state(model)
    scaler, ids = torch.amp.GradScaler("cpu"), batch()[1]
    hook = poison_one_rank(model)
    for is_skipped in (True, False):
        scaler.scale(running.runner(input_ids=ids, labels=ids).loss).backward()
        scaler.step(running.optimizer)
        scaler.update()
        running.optimizer.zero_grad()
        hook.remove()
        assert scaler.get_scale() == 2**15
        assert {torch.equal(value, before[name]) for name, value in adapter_state(model).items()} == {
            is_skipped
        }
    Plain(one).step(batch()[0])
    close(adapter_state(model), adapter_state(one))


def zero_in_bf16_case(folder, output):
    """With an optimizer that DeepSpeed makes. The experts' adapters stay in fp32."""
    model, one = pair(base(folder), shards=2)
    optimizer = {"type": "AdamW", "params": ADAM | {"torch_adam": True}}
    running = Zero(2, model, bf16={"enabled": True, "check_grad_overflow": True}, optimizer=optimizer)
    assert {p.dtype for name, p in model.named_parameters() if ".projections." in name} == {torch.float32}
    before, hook = adapter_state(model), poison_one_rank(model)
    running.step([batch()[1]] * MICRO_STEPS)
    close(adapter_state(model), before, 0)
    hook.remove()
    step_both(running, Loop(None, one), 0, 0.1)
    assert not any(torch.equal(value, before[name]) for name, value in adapter_state(model).items())


def refusals_case(folder, output):
    with pytest.raises(UnsupportedError, match="ZeRO stage 3"):
        Zero(3, divided(base(folder)))
    with pytest.raises(UnsupportedError, match="Use ZeRO stage 1 or 2"):
        Zero(0, divided(base(folder)))
    with pytest.raises(UnsupportedError, match="Use FSDP2"):
        torch.distributed.fsdp.FullyShardedDataParallel(divided(base(folder)))
    alone = dist.new_subgroups(1)[0]
    with pytest.raises(UnsupportedError, match="this one does over 1"):
        torch.nn.parallel.DistributedDataParallel(divided(base(folder)), process_group=alone)


def in_order(trainer_class):
    sampler = {"_get_train_sampler": lambda self, *_: torch.utils.data.SequentialSampler(self.train_dataset)}
    return type(trainer_class.__name__, (trainer_class,), sampler)


def make_trainer(sft, model, output, stage, **changes):
    fields = {"adam_epsilon": ADAM["eps"], "max_grad_norm": MOST_NORM, "optim": "adamw_torch", "max_steps": 3}
    fields |= {
        "lr_scheduler_type": "linear",
        "gradient_accumulation_steps": MICRO_STEPS,
        "ddp_backend": "gloo",
    }
    config = zero_config(stage) | {"gradient_accumulation_steps": "auto", "gradient_clipping": "auto"}
    fields |= {"save_strategy": "steps", "save_steps": 2, "deepspeed": config if stage else None} | changes
    rows = torch.cat([batch(seed=seed)[0] for seed in range(3 * MICRO_STEPS)]).tolist()
    data = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    deepspeed_module()
    if not sft:
        arguments = training_arguments(output, **fields)
        return in_order(Trainer)(model, arguments, train_dataset=data, eval_dataset=data)
    arguments = training_arguments(output, trl.SFTConfig, **fields)
    return in_order(trl.SFTTrainer)(model, arguments, train_dataset=data, processing_class=word_tokenizer())


def one_process_run(one, sft):
    """`Trainer` adds the whole auxiliary loss of each micro-batch, and `SFTTrainer` their mean."""
    optimizer = optimizer_for(one)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 3)
    found = [0.0] * 3
    for step in range(3):
        for micro in range(MICRO_STEPS):
            ids = batch(seed=MICRO_STEPS * step + micro)[0]
            out = one(input_ids=ids, labels=ids, output_router_logits=True)
            auxiliary = one.config.router_aux_loss_coef * out.aux_loss
            loss = (out.loss - auxiliary) / MICRO_STEPS + auxiliary / (MICRO_STEPS if sft else 1)
            loss.backward()
            found[step] += loss.item()
        torch.nn.utils.clip_grad_norm_(one.parameters(), MOST_NORM)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return found


def trainer_case(sft, stage, adapter, folder, output):
    model, one = pair(base(folder), adapter, shards=2, output_router_logits=True)
    trainer = make_trainer(sft, model, output, stage)
    trainer.train()
    close(losses(trainer), one_process_run(one, sft), 1e-4)
    close(adapter_state(model), adapter_state(one), 1e-4)
    trainer.save_model(output / "final")
    forget_trainer()
    dist.barrier()
    close(logits(load(output / "final", None)), logits(one), 1e-4)
    # Under DDP with the experts divided among all ranks, which may be more than before.
    again = divided(base(folder), adapter, shards=2 if stage else "auto", output_router_logits=True)
    make_trainer(sft, again, output / "again", stage).train(str(output / "checkpoint-2"))
    forget_trainer()
    close(adapter_state(again), adapter_state(model), 1e-5)


def trainer_resumes_undivided_case(folder, output):
    """With no auxiliary loss, which each rank of an ordinary run has for its own tokens."""
    makers = partial(divided, base(folder)), partial(load, base(folder), LORA, NF4)
    for number, (first, second) in enumerate((makers, makers[::-1])):
        trainers = [
            make_trainer(False, make(), output / f"{number}{make is first}", 0) for make in (first, second)
        ]
        trainers[0].train()
        dist.barrier()
        trainers[1].train(f"{trainers[0].args.output_dir}/checkpoint-2")
        close(*(adapter_state(trainer.model) for trainer in trainers), 1e-5)
    forget_trainer()


CASES = {f"experts {engine}": partial(engine_case, engine, LORA) for engine in ENGINES}
CASES |= {f"experts alone {engine}": partial(engine_case, engine, ONLY_EXPERTS) for engine in ENGINES}
CASES |= {f"experts undivided {engine}": partial(other_layout_case, engine) for engine in ("ddp", "zero2")}
CASES |= {f"experts overflow {engine}": partial(overflow_case, engine) for engine in ("ddp", "fsdp2")}
CASES |= {
    f"experts {'SFTTrainer' if sft else 'Trainer'} stage{stage}": partial(trainer_case, sft, stage, adapter)
    for sft, stage, adapter in (
        (False, 0, LORA),
        (False, 1, ONLY_EXPERTS),
        (True, 0, ONLY_EXPERTS),
        (True, 2, LORA),
    )
}
CASES["experts Trainer undivided"] = trainer_resumes_undivided_case
CASES["experts zero2 bf16"] = zero_in_bf16_case
CASES["experts Adafactor"] = factored_state_case
CASES["experts as shipped"] = shipped_layouts_keep_their_experts_packed
CASES["experts refusals"] = refusals_case

if __name__ == "__main__":
    run_cases(CASES)

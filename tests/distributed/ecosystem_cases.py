"""TRL and PEFT's checkpoints on two sharded ranks, against stock PEFT on the decoded weights."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

import optlinear
from optlinear import LoRAConfig, PVeRAConfig
from optlinear.weight import ranks
from tests.distributed import engine_cases, expert_engine_cases, memory_cases, serving_cases
from tests.distributed.engine_cases import (
    BATCHES,
    ENGINES,
    Plain,
    adapter_state,
    build,
    deepspeed_module,
    forget_trainer,
    make_trainer,
    zero_config,
)
from tests.distributed.harness import run_cases
from tests.patches.twins import PAIRS, adapter_values, history, peft_twin, trl_trainer, vllm_stream
from tests.support import (
    LORA,
    NF4,
    close,
    llama_config,
    load,
    perturb,
    save_random,
    training_arguments,
    word_tokenizer,
)


def settings(stage, **more):
    deepspeed_module()
    fields = {"ddp_backend": "gloo", "max_grad_norm": 0.0, "optim": "adamw_torch", "adam_epsilon": 1e-3}
    return fields | {"learning_rate": 1e-2, "deepspeed": zero_config(stage) if stage else None} | more


def finished(trainer, **options):
    trainer.train(**options)
    assert trainer.accelerator.num_processes == 2
    results = [step["loss"] for step in history(trainer)], gathered_values(trainer.model)
    forget_trainer()
    return results


def gathered_values(model):
    with deepspeed_module().zero.GatheredParameters(list(model.parameters())):
        return {key: value.clone() for key, value in adapter_values(model).items()}


def reference_case(kind, stage, folder, output):
    torch.manual_seed(0)
    tokenizer = word_tokenizer()
    repairs = {"tokenizer": tokenizer, "new_tokens": ["<x>"]}
    model = perturb(load(folder / "llama", LoRAConfig(4, 8, 2), NF4, init=repairs))
    pairs = PAIRS | {"prompt": [f"<x> {prompt}" for prompt in PAIRS["prompt"]]}
    make = partial(trl_trainer, kind, output=output, tokenizer=tokenizer, pairs=pairs)
    expected = finished(make(model=peft_twin(model, output / "start"), settings=settings(0)))
    trainer = make(model=model, settings=settings(stage))
    assert trainer.ref_model is None
    close(finished(trainer), expected, 2e-4)


def resume_case(stage, has_reference, folder, output):
    """A checkpoint without the adapter "ref" is what the first release wrote."""
    saving = partial(settings, stage, save_strategy="steps", save_steps=2)
    model = build(folder, LORA, NF4, None, 2)
    given = None if has_reference else optlinear.reference_model(model)
    expected = finished(trl_trainer("DPO", model, output, ref_model=given, settings=saving()))
    assert (output / "checkpoint-2/ref").exists() == has_reference
    again = (
        load(folder / "llama", LoRAConfig(4, 8, 2), NF4)
        if has_reference
        else build(folder, LORA, NF4, None, 2)
    )
    resumed = trl_trainer("DPO", again, output / "again", settings=saving())
    close(finished(resumed, resume_from_checkpoint=str(output / "checkpoint-2")), expected, 1e-4)


def pefts_checkpoint_case(stage, config, folder, output):
    twin = peft_twin(build(folder, config, NF4, None, 2), output / "start")
    expected = finished(make_trainer(lambda: twin, output, stage))
    resumed = make_trainer(lambda: perturb(build(folder, config, NF4, None, 2), 9), output / "again", stage)
    resume = partial(finished, resumed, resume_from_checkpoint=str(output / "checkpoint-2"))
    if isinstance(config, PVeRAConfig):
        with pytest.raises(optlinear.CheckpointError, match="train without resuming"):
            resume()
        forget_trainer()
    else:
        close(resume(), expected, 1e-4)


def vllm_case(engine, folder, output):
    config = LoRAConfig(
        4, 8, use_dora=True, modules_to_save=["norm"], trainable_token_indices=[5], bias="all"
    )
    model, one = (build(folder, config, NF4, None, shards) for shards in (2, 1))
    expected = dict(optlinear.merge_and_dequantize_lora(one).named_parameters())
    ENGINES[engine](model)
    close(dict(vllm_stream(model)), expected)
    forget_trainer()
    dist.barrier()


def counts_case(engine, folder, output):
    tables = {"embedding_format": "int8"}
    model, one = (build(folder, LORA, NF4, None, shards, "tied", tables) for shards in (2, 1))
    ENGINES[engine](model)
    for flags in ((False, False), (True, False), (False, True)):
        assert model.num_parameters(*flags) == one.num_parameters(*flags)
    held = torch.tensor(model.get_memory_footprint(return_buffers=False))
    dist.all_reduce(held)
    assert held == one.get_memory_footprint(return_buffers=False)
    forget_trainer()


def unused_adapters_case(reentrant, folder, output):
    """The batches are text, so they never reach the adapters of the vision tower."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama_config(), image_token_id=1)
    auto = transformers.AutoModelForImageTextToText
    ranks.start(torch.device("cpu"))
    base = save_random(config, output / "base", auto)
    dist.barrier()

    def make():
        torch.manual_seed(0)
        return perturb(load(base, LORA, NF4, auto=auto)).train()

    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    trainer, one = make_trainer(make, output, 0, save_strategy="no", **options), Plain(make())
    trainer.train()
    forget_trainer()
    for ids in BATCHES[:3]:
        one.step(ids)
    assert any("vision_tower" in name for name in adapter_state(one.model))
    close(adapter_state(trainer.model), adapter_state(one.model))


def lone_trainer_case(folder, output):
    with pytest.raises(optlinear.ConfigError, match="use_cpu=True"):
        transformers.Trainer(load(folder / "llama"), training_arguments(output, use_cpu=False))
    forget_trainer()


CASES = {
    f"{kind} new tokens stage{stage}": partial(reference_case, kind, stage)
    for kind in ("DPO", "GRPO")
    for stage in (0, 3)
}
CASES["DPO resumed stage3"] = partial(resume_case, 3, True)
CASES["DPO resumed without its reference stage2"] = partial(resume_case, 2, False)
CASES |= {f"PEFT checkpoint stage{stage}": partial(pefts_checkpoint_case, stage, LORA) for stage in (2, 3)}
CASES["PEFT checkpoint in another order"] = partial(pefts_checkpoint_case, 2, PVeRAConfig(r=4))
CASES |= {f"vLLM {engine}": partial(vllm_case, engine) for engine in ("fsdp2", "zero3")}
CASES |= {f"counts {engine}": partial(counts_case, engine) for engine in ("fsdp2", "zero3")}
CASES["unused adapters"] = partial(unused_adapters_case, False)
CASES["unused adapters reentrant"] = partial(unused_adapters_case, True)
CASES["a Trainer that would train alone"] = lone_trainer_case

# One launch for these files, since starting it takes longer than most cases.
ALL_CASES = (
    engine_cases.CASES | expert_engine_cases.CASES | CASES | memory_cases.ENGINE_CASES | serving_cases.CASES
)

if __name__ == "__main__":
    run_cases(ALL_CASES)

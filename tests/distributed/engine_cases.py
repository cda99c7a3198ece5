"""Each engine against one process on the same global batch."""

import dataclasses
import os
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file
from transformers import Trainer

import optlinear
from optlinear import LoRAConfig, PVeRAConfig
from optlinear.interop.engines import whole
from optlinear.layers.sites import frozen_weights
from tests.distributed.harness import run_cases
from tests.support import (
    NF4,
    close,
    decoded_twin,
    enable_checkpointing,
    load,
    logits,
    losses,
    perturb,
    tokens,
    training_arguments,
    word_tokenizer,
)

LORA = LoRAConfig(4, 8)
# With Adam's usual epsilon a gradient near zero turns rounding noise into a full step.
ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.0}
BATCHES = [tokens(4, 9, seed) for seed in range(4)]


def build(folder, config, quant, checkpointing, shards, base="llama", init=None):
    torch.manual_seed(0)
    config = dataclasses.replace(config, base_weight_sharding=shards)
    model = perturb(load(folder / base, config, quant, init=init)).train()
    if checkpointing is not None:
        enable_checkpointing(model, checkpointing)
    return model


def shard_bytes(model):
    return [weight.own_packed().clone() for weight in frozen_weights(model)]


def adapter_state(model):
    return {name: whole(p).clone() for name, p in model.named_parameters() if p.requires_grad}


def optimizer_for(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **ADAM)


def deepspeed_module():
    import deepspeed

    # Its shared-memory collectives would be compiled on first use, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class Plain:
    def __init__(self, model):
        self.model = self.runner = model
        self.optimizer = optimizer_for(model)

    def step(self, ids):
        loss = self.runner(input_ids=ids, labels=ids).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def save(self, path):
        from torch.distributed import checkpoint

        checkpoint.save(self._state(), checkpoint_id=path)

    def load(self, path):
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import set_state_dict

        checkpoint.load(state := self._state(), checkpoint_id=path)
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.runner, self.optimizer, **states, options=self._options())

    def _options(self):
        from torch.distributed.checkpoint.state_dict import StateDictOptions

        return StateDictOptions(ignore_frozen_params=True, strict=False)

    def _state(self):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self.runner, self.optimizer, options=self._options())
        assert all(".adapters." in key for key in model.keys() - {"_optlinear"})
        return {"model": model, "optimizer": optimizer}


class DDP(Plain):
    def __init__(self, model):
        super().__init__(model)
        self.runner = torch.nn.parallel.DistributedDataParallel(model)


class FSDP2(Plain):
    def __init__(self, model, **options):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, **options)
        assert all(hasattr(p, "device_mesh") for p in model.parameters())
        super().__init__(model)


def zero_config(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero | more, "gradient_clipping": 0.0}


class ZeRO:
    def __init__(self, stage, model, **options):
        self.model = model
        self.runner = deepspeed_module().initialize(
            model=model, optimizer=optimizer_for(model), config=zero_config(stage) | options
        )[0]
        assert (self.runner.zero_optimization_stage(), self.runner.world_size) == (stage, 2)

    def step(self, ids):
        loss = self.runner(input_ids=ids, labels=ids).loss
        self.runner.backward(loss)
        self.runner.step()
        return loss.detach()

    def save(self, path):
        self.runner.save_checkpoint(path, exclude_frozen_parameters=True)
        check_no_base(path, frozen_too=True)

    def load(self, path):
        self.runner.load_checkpoint(path, load_module_strict=False)


def check_no_base(path, frozen_too=False):
    files = list(path.rglob("*model_states.pt"))
    assert files
    for file in files:
        keys = torch.load(file, weights_only=False)["module"]
        assert not any(key.endswith("proj.weight") for key in keys)
        assert not frozen_too or all(".adapters." in key for key in keys.keys() - {"_optlinear"})


ENGINES = {"ddp": DDP, "fsdp2": FSDP2, **{f"zero{stage}": partial(ZeRO, stage) for stage in (1, 2, 3)}}


def mean_over_ranks(loss):
    dist.all_reduce(loss := loss.clone())
    return loss / dist.get_world_size()


def check_saved_adapter(folder, path, expected, quant, base):
    """It opens in stock PEFT, and here at another world size."""
    close(
        logits(peft.PeftModel.from_pretrained(decoded_twin(expected, folder / base), path)),
        logits(expected),
        1e-4,
    )
    alone = load(folder / base, None, quant, init={"local": True})
    optlinear.load_adapter(alone, path)
    close(logits(alone), logits(expected), 1e-4)


def check_generate(model, expected, cache):
    rank = dist.get_rank()
    options = {"max_new_tokens": 2 + 4 * rank, "eos_token_id": None, "cache_implementation": cache}
    prompt = tokens(1, 4, rank)
    assert torch.equal(model.eval().generate(prompt, **options), expected.eval().generate(prompt, **options))


def engine_case(engine, config, quant, checkpointing, base, folder, output, init=None):
    make = partial(build, folder, config, quant, checkpointing, base=base, init=init)
    model = make(2)
    assert dist.get_world_size() == 2
    before, one = shard_bytes(model), Plain(make(1, init=None))
    running = ENGINES[engine](model)
    for ids in BATCHES[:3]:
        close(mean_over_ranks(running.step(ids.chunk(2)[dist.get_rank()])), one.step(ids))
    close(adapter_state(model), adapter_state(one.model))
    running.save(output / "state")
    optlinear.save_adapter(running.runner, output / "adapter")
    dist.barrier()
    check_saved_adapter(folder, output / "adapter", one.model, quant, base)

    resumed = ENGINES[engine](perturb(make(2), seed=9))
    resumed.load(output / "state")
    last = BATCHES[3].chunk(2)[dist.get_rank()]
    assert running.step(last) == resumed.step(last)
    close(adapter_state(resumed.model), adapter_state(model), 0)
    for trained in (model, resumed.model):
        close(shard_bytes(trained), before, 0)

    optlinear.load_adapter(resumed.runner, output / "adapter")
    check_generate(resumed.model, one.model, "static")
    close(logits(optlinear.merge_and_dequantize_lora(resumed.model)), logits(one.model), 1e-4)
    resumed.model.train(), one.model.train()
    close(mean_over_ranks(resumed.step(last)), one.step(BATCHES[3]))


class InOrder(Trainer):
    def _get_train_sampler(self, *args, **kwargs):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def make_trainer(make_model, output, stage, **changes):
    deepspeed_module()
    fields = {
        "adam_epsilon": ADAM["eps"],
        "max_grad_norm": 0.0,
        "optim": "adamw_torch",
        "ddp_backend": "gloo",
    }
    fields |= {"save_strategy": "steps", "save_steps": 2, "deepspeed": zero_config(stage) if stage else None}
    arguments = training_arguments(output, **fields | changes)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.cat(BATCHES).tolist()]
    return InOrder(make_model(), arguments, train_dataset=data)


def trainer_case(stage, quant, checkpointing, folder, output):
    make = partial(build, folder, LORA, quant, checkpointing)
    trainer = make_trainer(partial(make, 2), output, stage)
    before, one = shard_bytes(trainer.model), Plain(make(1))
    trainer.train()
    assert trainer.accelerator.num_processes == 2
    if stage:
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        check_no_base(output / "checkpoint-2")
    else:
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    close(torch.tensor(losses(trainer)), torch.stack([one.step(ids) for ids in BATCHES[:3]]))
    close(adapter_state(trainer.model), adapter_state(one.model))
    trainer.save_model(output / "final")
    dist.barrier()
    assert [file.name for file in (output / "final").glob("*.safetensors")] == ["adapter_model.safetensors"]
    expected = adapter_state(trainer.model)

    resumed = make_trainer(lambda: perturb(make(2), seed=9), output / "again", stage)
    resumed.train(resume_from_checkpoint=str(output / "checkpoint-2"))
    close(adapter_state(resumed.model), expected, 0)
    close(shard_bytes(resumed.model), before, 0)
    forget_trainer()
    check_generate(resumed.model, one.model, "dynamic")
    check_saved_adapter(folder, output / "final", one.model, quant, "llama")


def forget_trainer():
    """transformers and accelerate keep the last engine's settings in globals."""
    from accelerate.state import AcceleratorState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


def ungathered_case(folder, output):
    import pytest

    config = zero_config(3, stage3_gather_16bit_weights_on_model_save=False)
    trainer = make_trainer(partial(build, folder, LORA, NF4, None, 2), output, 3, deepspeed=config)
    trainer.train()
    trainer.save_model(output / "final")
    dist.barrier()
    assert (output / "checkpoint-2/adapter_model.safetensors").exists()
    close(logits(load(output / "final", None)), logits(trainer.model), 1e-4)
    if dist.get_rank() == 0:
        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(optlinear.DistributedError, match=r"all ranks.*\[1\]"),
        ):
            patch.setenv("OPTLINEAR_TIMEOUT", "0.5")
            trainer.model.save_pretrained(output / "alone")
    dist.barrier()
    trainer.model.save_pretrained(output / "together")
    assert all(tensor.numel() for tensor in load_file(output / "together/adapter_model.safetensors").values())
    forget_trainer()


def pvera_case(engine, folder, output):
    model = build(folder, PVeRAConfig(r=4, kl_weight=0.1), NF4, False, 2)
    running = ENGINES[engine](model)
    before = adapter_state(model)
    running.step(BATCHES[0][:2])
    assert all(not torch.equal(value, before[name]) for name, value in adapter_state(model).items())
    model.save_pretrained(output)
    dist.barrier()
    alone = load(folder / "llama", None, NF4)
    optlinear.load_adapter(alone, output)
    close(logits(model), logits(alone), 1e-4)


def bf16_case(engine, folder, output):
    """The engine casts an fp32 model, which must leave the packed bytes alone."""
    model, one = (build(folder, LORA, NF4, False, shards) for shards in (2, 1))
    before, ids = shard_bytes(model), BATCHES[0]
    if engine == "fsdp2":
        running = FSDP2(model, mp_policy=torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16))
    else:
        running = ZeRO(int(engine[-1]), model, bf16={"enabled": True})
    first, second = (mean_over_ranks(running.step(ids.chunk(2)[dist.get_rank()])) for _ in range(2))
    close(first, Plain(one).step(ids), 2e-2)
    assert second < first
    close(shard_bytes(model), before, 0)


def starts_case(folder, output):
    """PEFT's starts, added to a loaded model, are those of one process."""
    sharded, one = (load(folder / "llama", None, NF4, init={"base_weight_sharding": n}) for n in (2, 1))
    batches = [{"input_ids": tokens(4, 16, dist.get_rank())}]
    for start in ("pissa", "pissa_niter_2", "olora", "eva"):
        # The head stays dense, so every rank has it whole.
        config = LoRAConfig(4, 8, target_mods=["k_proj", "down_proj", "lm_head"], init=start)
        for model in (sharded, one):
            optlinear.add_adapter(model, config, start)
            optlinear.set_adapter(model, start)
            if start == "eva":
                peft.initialize_lora_eva_weights(model, batches, adapter_name=start, show_progress_bar=False)
        dist.all_gather_object(everywhere := [None, None], adapter_state(sharded))
        close(*everywhere, 0)
        # A singular vector may have either sign.
        close(*({key: p.abs() for key, p in adapter_state(m).items()} for m in (sharded, one)), 1e-3)
    failing = patch("torch.linalg.svd", side_effect=MemoryError("no room"))
    with failing if dist.get_rank() == 1 else nullcontext(), pytest.raises(Exception, match="no room"):
        optlinear.add_adapter(sharded, LoRAConfig(4, init="pissa"), "failed")
    assert "failed" not in sharded.peft_config
    close(logits(sharded), logits(one), 1e-4)


def edited_case(engine, folder, output):
    """Under an engine the logits stay unmade, and a merge keeps the user's changes, not the engine's."""
    model, one = (build(folder, LORA, NF4, False, shards) for shards in (2, 1))
    made = []
    for edited in (model, one):
        edited.model.layers[0].mlp.act_fn = torch.nn.ReLU()
        edited.model.layers[1].register_forward_hook(lambda module, args, states: 2 * states)
    model.lm_head.register_forward_hook(lambda module, args, result: made.append(result))
    ids = BATCHES[0]
    close(mean_over_ranks(ENGINES[engine](model).step(ids.chunk(2)[dist.get_rank()])), Plain(one).step(ids))
    assert [result.is_pending for result in made] == [True]
    merged, clean = (optlinear.merge_and_dequantize_lora(live) for live in (model, one))
    close(logits(merged), logits(one), 1e-4)
    for (name, ours), theirs in zip(merged.named_modules(), clean.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys()), name
        assert not (ours._forward_pre_hooks or ours._state_dict_pre_hooks or ours._backward_hooks), name


def peft_habits_case(engine, folder, output):
    """Rows with different adapters are refused, and LoRA+ steps as it does in one process."""
    model, one = (build(folder, LORA, NF4, None, shards) for shards in (2, 1))
    running, alone = ENGINES[engine](model), Plain(one)
    with pytest.raises(optlinear.UnsupportedError, match="ZeRO-3 or FSDP2"):
        model.eval()(tokens(2), adapter_names=["default", "__base__"])
    if engine == "fsdp2":
        for each in (running, alone):
            options = {"loraplus_lr_ratio": 4, **ADAM}
            each.optimizer = create_loraplus_optimizer(each.model.train(), torch.optim.AdamW, **options)
        close(mean_over_ranks(running.step(BATCHES[0].chunk(2)[dist.get_rank()])), alone.step(BATCHES[0]))
        close(adapter_state(model), adapter_state(one))


def accelerate_fsdp2_case(folder, output):
    """accelerate must see that a head and an embedding with trained rows are still one parameter."""
    import accelerate
    from accelerate.utils.fsdp_utils import fsdp2_prepare_model

    def make(shards):
        torch.manual_seed(0)
        repairs = {"tokenizer": word_tokenizer(), "new_tokens": ["<new>"]}
        return perturb(load(folder / "tied", LoRAConfig(4, 8, shards), NF4, init=repairs)).train()

    class OnCpu(accelerate.Accelerator):
        """accelerate chooses FSDP2 only on an accelerator, so this makes that one choice for it."""

        def _prepare_one(self, model, **options):
            self.state.fsdp_plugin = plugin
            return fsdp2_prepare_model(self, model) if options.get("first_pass") else model

    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    model, one = make(2), Plain(make(1))
    running = Plain(OnCpu(cpu=True).prepare(model))
    forget_trainer()
    assert model.get_parameter("lm_head.weight") is model.get_parameter("model.embed_tokens.weight")
    assert hasattr(model.get_parameter("lm_head.weight"), "device_mesh")
    for ids in BATCHES[:2]:
        ids = ids.index_fill(1, torch.tensor([4]), 96)
        close(mean_over_ranks(running.step(ids.chunk(2)[dist.get_rank()])), one.step(ids))
    close(adapter_state(model), adapter_state(one.model))


def untested_version_case(folder, output):
    """The check of an untested transformers runs on one rank alone, under the settings of a ZeRO-3 launch."""
    import pytest
    from transformers.integrations import deepspeed

    from optlinear.loading.hf import self_check

    deepspeed_module()
    held = deepspeed.HfDeepSpeedConfig(zero_config(3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_check, "is_tested", lambda: os.environ["RANK"] == "0")
        patch.setattr(self_check, "_verdicts", {})
        model = build(folder, LORA, NF4, None, 2)
        assert list(self_check._verdicts.values()) == [""] * dist.get_rank()
    assert deepspeed.deepspeed_config() is held.config
    forget_trainer()
    close(logits(model), logits(build(folder, LORA, NF4, None, 1)))


def dpo_case(stage, folder, output):
    import datasets
    import trl

    deepspeed_module()
    arguments = training_arguments(
        output, trl.DPOConfig, deepspeed=zero_config(stage), max_grad_norm=0.0, ddp_backend="gloo"
    )
    model = load(folder / "llama", LoRAConfig(4, 8, 2), NF4)
    pairs = datasets.Dataset.from_list(
        [{"prompt": f"w{i} w5", "chosen": " w7", "rejected": " w9"} for i in range(20, 36)]
    )
    reference = optlinear.reference_model(model)
    trainer = trl.DPOTrainer(
        model, reference, args=arguments, train_dataset=pairs, processing_class=word_tokenizer()
    )
    trainer.train()
    close(torch.tensor(losses(trainer)[0]), torch.tensor(2.0).log(), 1e-3)
    assert losses(trainer)[-1] < losses(trainer)[0]
    forget_trainer()


WHOLE = dataclasses.replace(
    LORA, modules_to_save=["embed_tokens", "lm_head"], offload=True, offload_ratio=0.5
)
EXPERTS = dataclasses.replace(LORA, target_mods=["experts", "q_proj"])
PISSA = dataclasses.replace(LORA, init="pissa")
DORA = dataclasses.replace(LORA, use_dora=True)
DENSE = LoRAConfig(4, 8, target_modules=["embed_tokens", "lm_head", "q_proj"], bias="all")
CASES = {}
for quant, checkpointing in ((None, None), (NF4, False)):
    label = f"{'nf4' if quant else 'dense'} {'plain' if checkpointing is None else 'checkpointed'}"
    CASES |= {f"{e} {label}": partial(engine_case, e, LORA, quant, checkpointing, "llama") for e in ENGINES}
    CASES |= {f"trainer stage{s} {label}": partial(trainer_case, s, quant, checkpointing) for s in range(4)}
for engine in ("ddp", "fsdp2", "zero2", "zero3"):
    CASES[f"{engine} trained tables offloaded reentrant"] = partial(
        engine_case, engine, WHOLE, NF4, True, "llama"
    )
    CASES[f"{engine} experts"] = partial(engine_case, engine, EXPERTS, NF4, False, "mixtral")
    CASES[f"{engine} dora"] = partial(engine_case, engine, DORA, NF4, False, "llama")
    CASES[f"{engine} edited"] = partial(edited_case, engine)
    CASES[f"{engine} pvera"] = partial(pvera_case, engine)
CASES |= {f"{engine} bf16": partial(bf16_case, engine) for engine in ("fsdp2", "zero2", "zero3")}
CASES |= {
    f"{e} dense targets": partial(engine_case, e, DENSE, NF4, False, "llama") for e in ("fsdp2", "zero3")
}
CASES |= {f"{e} pissa": partial(engine_case, e, PISSA, NF4, False, "llama") for e in ("fsdp2", "zero2")}
CASES |= {f"{e} peft habits": partial(peft_habits_case, e) for e in ("fsdp2", "zero3")}
CASES["accelerate fsdp2 tied rows"] = accelerate_fsdp2_case
CASES["sharded starts"] = starts_case
CASES["untested version"] = untested_version_case
CASES["trainer stage3 ungathered"] = ungathered_case
CASES |= {f"dpo stage{stage}": partial(dpo_case, stage) for stage in (2, 3)}

if __name__ == "__main__":
    run_cases(CASES)

"""Trainers under each engine on two GPUs. The answer is a plain loop over an unsharded model on the CPU."""

import dataclasses
import itertools
import os
from functools import partial

import datasets
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.state import AcceleratorState

import optlinear
from optlinear import ActivationConfig, LoRAConfig
from optlinear.layers.sites import frozen_weights
from optlinear.weight import sliced
from tests import emulated_gpu
from tests.distributed.engine_cases import deepspeed_module, shard_bytes, zero_config
from tests.distributed.expert_cases import force_routing
from tests.distributed.harness import run_cases
from tests.gpu.twins import assert_alike, gpu_arguments, on_cpu, on_gpu
from tests.support import ROOT, close, gradients, logits, losses, rows, tokens, word_tokenizer

SHARDED = LoRAConfig(4, 8, "auto")
WITH_ROWS = dataclasses.replace(
    SHARDED, trainable_token_indices={"embed_tokens": [5, 7], "lm_head": tokens(4).unique()[:5].tolist()}
)
ON_EXPERTS = dataclasses.replace(SHARDED, target_mods=["experts"])
OWN_EXPERTS = {"expert_parallel": True}
FP16_ZERO = {
    "deepspeed": zero_config(2) | {"fp16": {"enabled": True, "initial_scale_power": 8}},
    "fp16": True,
}
# With Adam's usual epsilon a gradient near zero turns rounding noise into a full step.
EPSILON = 1e-3


def fsdp2(**config):
    return {"fsdp": True, "fsdp_config": {"version": 2} | config}


ENGINES = {
    "ddp": {},
    **{f"zero{stage}": {"deepspeed": zero_config(stage)} for stage in (1, 2, 3)},
    "fsdp2": fsdp2(),
}


def expected_run(path, adapter, most_norm=torch.inf):
    model = on_cpu(path, dataclasses.replace(adapter, base_weight_sharding=1)).train()
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-2, eps=EPSILON, weight_decay=0
    )
    found = []
    for _ in range(3):
        (loss := model(input_ids=tokens(4), labels=tokens(4)).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), most_norm)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return model, found


def trains(options, sft, adapter, folder, output, base="llama", dtype=torch.float32, init=None):
    """The model comes before the arguments, as in the README. Each step takes all four rows."""
    model = on_gpu(folder / base, adapter, init=init, dtype=dtype)
    held, data = shard_bytes(model), datasets.Dataset.from_list(rows(4))
    options = options | {"adam_epsilon": EPSILON, "max_grad_norm": 0.0}
    if "deepspeed" in options:
        deepspeed_module()
    if sft:
        arguments = gpu_arguments(output, trl.SFTConfig, **options)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=word_tokenizer())
    else:
        trainer = transformers.Trainer(model, gpu_arguments(output, **options), train_dataset=data)
    trainer.train()
    assert trainer.is_deepspeed_enabled == ("deepspeed" in options) and trainer.is_fsdp_enabled == (
        "fsdp" in options
    )
    assert {weight.device for weight in frozen_weights(model)} == {torch.device("cuda", dist.get_rank())}
    close(shard_bytes(model), held, 0)
    optlinear.save_adapter(model, output / "adapter")
    dist.barrier()
    forget_engine()
    expected, right = expected_run(folder / base, adapter)
    close(losses(trainer), right, 1e-3 if dtype == torch.float32 else 2e-2)
    if dtype == torch.float32:
        optlinear.load_adapter(reloaded := on_cpu(folder / base, None), output / "adapter")
        close(logits(reloaded), logits(expected), 3e-3)


def own_experts_are_clipped_and_resumed_under_fsdp2(folder, output):
    adapter = dataclasses.replace(SHARDED, target_mods=["experts", "q_proj"])
    options = {"adam_epsilon": EPSILON, "max_grad_norm": 0.1, "save_strategy": "steps", "save_steps": 2}
    expected = logits(expected_run(folder / "mixtral", adapter, 0.1)[0])
    for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        for checkpoint in (None, str(output / kind / "checkpoint-2")):
            model = on_gpu(folder / "mixtral", adapter, init=OWN_EXPERTS)
            arguments = gpu_arguments(output / kind, **options, **fsdp2(state_dict_type=kind))
            transformers.Trainer(model, arguments, train_dataset=rows(4)).train(checkpoint)
            close(logits(model), expected, 3e-3)
            forget_engine()


def a_gpu_may_get_no_token_or_several_rounds_of_them(folder, output):
    init = OWN_EXPERTS | {"activations": ActivationConfig(tile_tokens=4)}
    models = (
        on_gpu(folder / "mixtral", ON_EXPERTS, init=init),
        on_cpu(folder / "mixtral", ON_EXPERTS, init=OWN_EXPERTS),
    )
    for model in models:
        force_routing(model, [0, 1])
    ours, expected = (gradients(model, tokens(seed=dist.get_rank())) for model in models)
    close({name: grad.cpu() for name, grad in ours.items()}, expected, 1e-3)
    assert any(grad.any() for grad in expected.values()) == (dist.get_rank() == 0)
    prompt, options = tokens(1, 3), {"max_new_tokens": 1 + 2 * dist.get_rank(), "eos_token_id": None}
    close(*(model.eval().generate(prompt.to(model.device), **options).cpu() for model in models), 0)


def forget_engine():
    AcceleratorState._reset_state(True)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    for name in [name for name in os.environ if name.startswith(("FSDP_", "ACCELERATE_"))]:
        del os.environ[name]


def init_starts_a_group_for_both_kinds_of_tensor(folder, output):
    model = on_gpu(folder / "llama", SHARDED, device="cuda")
    assert model.device.index == torch.cuda.current_device() == dist.get_rank()
    for device in ("cpu", "cuda"):
        dist.all_reduce(ones := torch.ones(1, device=device))
        assert ones.item() == 2
    assert_alike(model, on_cpu(folder / "llama"))


def shards_may_be_offloaded_and_uneven(folder, output):
    for spill in (None, output):
        adapter = dataclasses.replace(SHARDED, offload=True, offload_ratio=0.5, offload_dir=spill)
        model, expected = on_gpu(folder / "llama", adapter, device_map="auto"), on_cpu(folder / "llama")
        assert_alike(model, expected)
        prompt, options = tokens(1, 4, dist.get_rank()), {"max_new_tokens": 2 + 3 * dist.get_rank()}
        assert torch.equal(
            model.generate(prompt.cuda(), **options).cpu(), expected.generate(prompt, **options)
        )
    optlinear.save_base(model, output / "base")
    assert_alike(on_gpu(output / "base", SHARDED), expected, 1)
    close(logits(optlinear.merge_and_dequantize_lora(model)), logits(expected), 1e-3)


def calibration_is_shared(folder, output):
    init = {"calibration": tokens(4, 32)}
    model, one = (
        on_gpu(folder / "llama", SHARDED, init=init),
        on_gpu(folder / "llama", init=init | {"local": True}),
    )
    assert optlinear.report(model).base_digest == optlinear.report(one).base_digest is not None


TIED = dataclasses.replace(SHARDED, modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True)
LEAN = {"activations": ActivationConfig(offload=True, tile_tokens=5), "embedding_format": "dense"}
CASES = {
    **{
        case.__name__: case
        for case in (
            init_starts_a_group_for_both_kinds_of_tensor,
            shards_may_be_offloaded_and_uneven,
            calibration_is_shared,
        )
    },
    **{
        f"{engine} {'SFTTrainer with token rows' if sft else 'Trainer'}": partial(
            trains, options, sft, WITH_ROWS if sft else SHARDED
        )
        for (engine, options), sft in itertools.product(ENGINES.items(), (False, True))
    },
    "zero2 lean": partial(trains, ENGINES["zero2"], True, WITH_ROWS, init=LEAN),
    "fsdp2 lean tied": partial(
        trains, fsdp2(cpu_ram_efficient_loading=True), False, SHARDED, base="tied", init=LEAN
    ),
    "ddp unsharded": partial(trains, {}, False, LoRAConfig(4, 8)),
    "ddp experts": partial(trains, {}, False, ON_EXPERTS, base="mixtral"),
    "ddp own experts": partial(trains, {}, False, ON_EXPERTS, base="mixtral", init=OWN_EXPERTS),
    "zero2 fp16 own experts": partial(
        trains, FP16_ZERO, False, ON_EXPERTS, base="mixtral", dtype=torch.float16, init=OWN_EXPERTS
    ),
    "own experts in rounds": a_gpu_may_get_no_token_or_several_rounds_of_them,
    "fsdp2 own experts": own_experts_are_clipped_and_resumed_under_fsdp2,
    "fsdp2 ram efficient": partial(trains, fsdp2(cpu_ram_efficient_loading=True), False, WITH_ROWS),
    "fsdp2 ram efficient tied": partial(
        trains, fsdp2(cpu_ram_efficient_loading=True), True, TIED, base="tied"
    ),
    "fsdp2 offload": partial(trains, fsdp2(cpu_offload=True, cpu_ram_efficient_loading=True), True, SHARDED),
    "fsdp2 bf16": partial(trains, fsdp2() | {"bf16": True}, True, SHARDED, dtype=torch.bfloat16),
    "zero2 fp16": partial(
        trains,
        FP16_ZERO,
        False,
        SHARDED,
        dtype=torch.float16,
    ),
    "zero3 bf16 tied rows": partial(
        trains,
        {"deepspeed": str(ROOT / "examples/zero3.json"), "bf16": True},
        True,
        dataclasses.replace(SHARDED, trainable_token_indices=[5, 7]),
        base="tied",
        dtype=torch.bfloat16,
    ),
}


def without_races(case, *arguments):
    case(*arguments)
    if emulated_gpu.is_active():
        from tests.emulated_gpu import native

        assert not (races := native.claim_races()), races[:5]


if __name__ == "__main__":
    sliced.SLICE_WEIGHTS = 1000
    run_cases({name: partial(without_races, case) for name, case in CASES.items()})

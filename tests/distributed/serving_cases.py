"""Quantized checkpoints and exports on two ranks, against the makers' values and one process's files."""

import json
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist

import optlinear
from optlinear import CheckpointError, DistributedError, LoRAConfig, QuantizationConfig, UnsupportedError
from optlinear.layers.sites import frozen_weights
from tests.distributed.engine_cases import (
    ENGINES,
    adapter_state,
    build,
    forget_trainer,
    make_trainer,
    zero_config,
)
from tests.distributed.harness import run_cases
from tests.gguf_files import opened, rewritten, save_unquantized
from tests.prequantized import LAYOUTS, SHAPE, digests, save_layout
from tests.support import NF4, close, gradients, llama_config, load, logits, perturb, save_random, tokens

SHARDED = LoRAConfig(4, 8, 2)
GGUF_FAMILIES = ("mixtral", "gpt-oss")


def prepare(folder):
    """Before the launch, in which transformers would save on one rank alone."""
    save_random(llama_config(**SHAPE), folder / "wide")
    for name in GGUF_FAMILIES:
        rewritten(
            save_unquantized(name, folder / name), folder / f"{name}.gguf", kinds=("Q4_K", "Q4_0", "IQ2_S")
        )
    (folder / "digests.json").write_text(
        json.dumps({name: save_layout(name, folder / name) for name in LAYOUTS})
    )
    return folder


def layouts_case(folder, output):
    for name, expected in json.loads((folder / "digests.json").read_text()).items():
        model = load(folder / name, SHARDED)
        assert digests(model) == expected, name
        assert (
            optlinear.report(model).base_bytes == optlinear.plan(folder / name, SHARDED, None, 2).base_bytes
        )
    config = LoRAConfig(4, 8, target_mods=["experts", "o_proj"], offload=True, offload_ratio=0.5)
    sharded, one = (build(folder, config, None, None, shards, "gptq4_ordered_experts") for shards in (2, 1))
    close(gradients(sharded.float()), gradients(one.float()), 1e-4)
    optlinear.save_base(sharded, output / "packed")
    again = load(output / "packed", None).float()
    for weights in zip(frozen_weights(again), frozen_weights(one), strict=True):
        close(*(weight.dense() for weight in weights), 0)


def gguf_case(folder, output):
    """Each rank reads its own rows of what llama.cpp has permuted, or its own experts."""
    for name, sends in zip(GGUF_FAMILIES, (False, True), strict=True):
        file, models = folder / f"{name}.gguf", []
        for shards in (2, 1):
            config = LoRAConfig(4, 8, shards, target_mods=["q_proj", "experts"])
            torch.manual_seed(0)
            models.append(
                perturb(opened(file, config, init={"expert_parallel": sends and shards > 1}), std=0.02)
            )
        sharded, one = models
        close(logits(sharded), logits(one), 1e-3)
        plan = optlinear.plan(file, SHARDED, None, 2, expert_parallel=sends)
        assert (
            optlinear.report(sharded).base_bytes == plan.base_bytes < 0.51 * optlinear.report(one).base_bytes
        )
        sharded.save_pretrained(output / name)
        close(logits(load(output / name, None)), logits(one), 1e-3)
        served = optlinear.export(sharded, output / f"{name}-served", target="gguf")
        assert [own.name for own in served.glob("*.gguf")] == ["adapter.gguf"]


def export_case(engine, target, name, merge, folder, output):
    config = LoRAConfig(4, 8, modules_to_save=["lm_head"])
    model, one = (
        build(folder, config, QuantizationConfig(format=name), None, shards, "wide") for shards in (2, 1)
    )
    expected = optlinear.export(one, output / os.environ["RANK"], target=target, merge=merge)
    ENGINES[engine](model)
    found = optlinear.export(model, output / "out", target=target, merge=merge)
    files = [
        file.relative_to(expected) for file in expected.rglob("*") if file.suffix in (".gguf", ".safetensors")
    ]
    assert files and all((found / file).read_bytes() == (expected / file).read_bytes() for file in files)
    forget_trainer()


def refused_export_case(folder, output):
    """Rank 0 learns of the zero points halfway, while the other is gathering."""
    model = perturb(load(folder / "awq", SHARDED))
    before = digests(model)
    with pytest.raises(DistributedError if dist.get_rank() else UnsupportedError, match="zero points"):
        optlinear.export(model, output / "out", target="gguf")
    assert digests(model) == before


def calibrated_resume_case(folder, output):
    """Only rank 0 reaches `save_pretrained`, and the base is on all ranks."""
    config = zero_config(3, stage3_gather_16bit_weights_on_model_save=False)

    def trainer(path, **init):
        return make_trainer(partial(load, path, SHARDED, NF4, init=init), output, 3, deepspeed=config)

    first = trainer(folder / "llama", calibration=tokens(8, 32))
    first.train()
    (base,) = output.glob("calibrated-*")
    expected = adapter_state(first.model)
    with pytest.raises(CheckpointError, match="calibrated base"):
        trainer(folder / "llama").train(str(output / "checkpoint-2"))
    (resumed := trainer(base)).train(str(output / "checkpoint-2"))
    close(adapter_state(resumed.model), expected, 0)
    forget_trainer()


CASES = {
    "shipped layouts": layouts_case,
    "gguf base": gguf_case,
    "export zero3": partial(export_case, "zero3", "gguf", "iq4_nl", False),
    "export fsdp2": partial(export_case, "fsdp2", "bitsandbytes", "nf4", False),
    "export merged zero3": partial(export_case, "zero3", "compressed-tensors", "nf4", True),
    "export refused": refused_export_case,
    "calibrated resume zero3": calibrated_resume_case,
}

if __name__ == "__main__":
    run_cases(CASES)

"""A state dict says which base and settings it belongs to."""

import accelerate
import pytest
import torch
import transformers

import optlinear
from optlinear import CheckpointError, LoRAConfig, PVeRAConfig
from tests.support import (
    LORA,
    NF4,
    close,
    load,
    logits,
    perturb,
    plain,
)


def test_a_state_dict_is_refused_with_another_format_alpha_or_projection(llama):
    for config, other, quant, message in (
        (LORA, LORA, None, r"as nf4.*here that is unquantized"),
        (LORA, LoRAConfig(4, 64), NF4, r"another scale.*\[2.0\] and \[16.0\]"),
        (PVeRAConfig(r=4), PVeRAConfig(r=4, projection_prng_key=1), NF4, "another projection_prng_key"),
    ):
        state, model = perturb(load(llama, config, NF4)).state_dict(), load(llama, other, quant)
        before = logits(model)
        with pytest.raises(CheckpointError, match=message):
            model.load_state_dict(state, strict=False)
        close(logits(model), before, 0)


def test_a_state_dict_without_its_record_still_loads_whole(llama):
    model, again = perturb(load(llama, quant=NF4)), load(llama, quant=NF4)
    again.load_state_dict({key: value for key, value in model.state_dict().items() if key != "_optlinear"})
    close(logits(again), logits(model), 0)


def test_a_random_base_is_known_by_its_values_until_real_ones_are_loaded(llama, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        with optlinear.Init(LORA, NF4, device="cpu"):
            return torch.nn.Sequential(transformers.AutoModelForCausalLM.from_config(plain(llama).config))

    state = perturb(build(1)).state_dict()
    build(1).load_state_dict(state)
    with pytest.raises(CheckpointError, match="another base"):
        build(2).load_state_dict(state)
    (model := build(2)[0]).load_state_dict(plain(llama).state_dict())
    perturb(model).save_pretrained(tmp_path)
    optlinear.load_adapter(again := load(llama, quant=NF4), tmp_path)
    close(logits(again), logits(model), 0)


@pytest.mark.parametrize("order", ["config last", "config first", "torch.save"])
def test_plain_transformers_refuses_a_state_dict_beside_its_config(order, llama, tmp_path):
    model = load(llama, quant=NF4)
    if order == "config first":
        model.config.save_pretrained(tmp_path)
    if order == "torch.save":
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    if order != "config first":
        model.config.save_pretrained(tmp_path)
    with pytest.raises(OSError, match="this-state-dict-has-no-base"):
        plain(tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("has_record", [True, False])
def test_a_distributed_checkpoint_loads_with_or_without_a_record(has_record, llama, tmp_path):
    from torch.distributed import checkpoint

    def restored(model):
        checkpoint.load({"model": (state := model.state_dict())}, checkpoint_id=tmp_path)
        model.load_state_dict(state)
        return model

    model = perturb(load(llama, quant=NF4))
    model.model.norm.weight.requires_grad_(True)
    state = {key: value for key, value in model.state_dict().items() if has_record or key != "_optlinear"}
    checkpoint.save({"model": state}, checkpoint_id=tmp_path)
    close(logits(restored(load(llama, quant=NF4))), logits(model), 0)
    if has_record:
        with pytest.raises(CheckpointError, match="here that is unquantized"):
            restored(load(llama))

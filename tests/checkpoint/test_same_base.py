"""Another base is refused, in a load and in a resume, and a copy of the same one is not."""

import json
import shutil

import peft
import pytest
import torch

import optlinear
from optlinear import CheckpointError
from optlinear.cli import main
from tests.checkpoint.reopening import (
    INT8,
    WIDE,
    changed_copy,
    merged,
    negate_a_layer,
    run,
    with_second_adapter,
)
from tests.prequantized import save_layout
from tests.support import (
    LORA,
    NF4,
    close,
    llama_config,
    load,
    logits,
    perturb,
    plain,
    save_random,
    trainable,
)

# Another base


@pytest.mark.parametrize(
    ("base", "key", "part", "factor"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight", (slice(-6, None), slice(-6, None)), -1),
        ("llama", "lm_head.weight", slice(40, 50), -1),
        ("llama", "model.layers.0.self_attn.k_proj.weight", ..., 1.1),
        ("llama", "model.norm.weight", ..., 1.1),
        ("gpt2", "transformer.h.1.mlp.c_fc.weight", (slice(-3, None), slice(-9, None)), -1),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.2.w2.weight", ..., -1),
    ],
    indirect=["base"],
)
def test_a_change_in_any_part_of_the_base_is_noticed(base, key, part, factor, tmp_path):
    load(base, quant=NF4).save_pretrained(tmp_path / "adapter")
    other = changed_copy(base, tmp_path / "other", lambda tensors: tensors[key][part].mul_(factor))
    with pytest.raises(CheckpointError, match=r"another base.*1 weight"):
        optlinear.load_adapter(load(other, None, NF4), tmp_path / "adapter")


def test_every_way_in_refuses_another_base_unless_it_is_allowed(tmp_path):
    base = save_random(llama_config(**WIDE), tmp_path / "base")
    other, adapter = changed_copy(base, tmp_path / "other", negate_a_layer), tmp_path / "adapter"
    model = perturb(load(base, quant=NF4))
    model.save_pretrained(adapter)
    optlinear.save_base(load(other, None, NF4), tmp_path / "packed")
    edited = shutil.copytree(adapter, tmp_path / "edited")
    config = json.loads((edited / "adapter_config.json").read_text())
    (edited / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(other)}))

    def then(target, action):
        before = logits(target)
        try:
            action(target)
        except CheckpointError:
            close(logits(target), before, 0)
            raise
        return target

    def exported(**allow):
        optlinear.export(adapter, tmp_path / "served", target="bitsandbytes", base=other, **allow)
        return load(tmp_path / "served/adapter", None)

    ways = [
        lambda **allow: then(load(other, LORA, NF4), lambda m: optlinear.load_adapter(m, adapter, **allow)),
        lambda **allow: then(load(tmp_path / "packed"), lambda m: m.load_adapter(adapter, **allow)),
        lambda **allow: then(
            load(other, LORA, NF4, init=allow), lambda m: m.load_state_dict(model.state_dict())
        ),
        lambda **allow: peft.PeftModel.from_pretrained(load(other, None, NF4, init=allow), adapter),
        lambda **allow: load(edited, None, init=allow),
        lambda **allow: merged(adapter, other, **allow),
        exported,
    ]
    expected = logits(
        peft.PeftModel.from_pretrained(optlinear.merge_and_dequantize_lora(load(other, None, NF4)), adapter)
    )
    for way in ways:
        with pytest.raises(CheckpointError, match=r"another base.*up_proj.*allow_other_base"):
            way()
        close(logits(way(allow_other_base=True)), expected, 1e-4)
    with pytest.raises(CheckpointError, match="another base"):
        optlinear.load_adapter(plain(other), adapter)
    command = ["merge", str(other), str(adapter), str(tmp_path / "by command")]
    assert (main(command), main([*command, "--allow-other-base"])) == (1, 0)


@pytest.mark.filterwarnings("ignore:The adapter was trained")
def test_another_dtype_or_quantization_is_the_same_base(tmp_path):
    base, adapter = save_random(llama_config(**WIDE), tmp_path / "base"), tmp_path / "adapter"
    perturb(load(base, quant=NF4)).save_pretrained(adapter)
    for dtype in (torch.bfloat16, torch.float16):
        plain(base, dtype=dtype).save_pretrained(tmp_path / str(dtype))
    optlinear.save_base(load(base, None, INT8), tmp_path / "packed")
    optlinear.export(load(base, None, NF4), tmp_path / "shipped", target="bitsandbytes")
    for same in ("torch.bfloat16", "torch.float16", "packed", "shipped/base"):
        optlinear.load_adapter(model := load(tmp_path / same, None), adapter)
        model.save_pretrained(tmp_path / "again")
        optlinear.load_adapter(load(base, None, NF4), tmp_path / "again")


def test_quantized_checkpoints_are_told_apart_by_their_layers_too(tmp_path):
    save_layout("gptq8", tmp_path / "base")
    load(tmp_path / "base").save_pretrained(tmp_path / "adapter")

    def negate_scales(tensors):
        next(tensor for key, tensor in tensors.items() if key.endswith("down_proj.scales")).neg_()

    other = changed_copy(tmp_path / "base", tmp_path / "other", negate_scales)
    with pytest.raises(CheckpointError, match=r"another base.*down_proj"):
        optlinear.load_adapter(load(other), tmp_path / "adapter")


def test_an_older_adapter_is_checked_by_the_first_values_that_it_recorded(llama, tmp_path):
    load(llama).save_pretrained(adapter := tmp_path / "adapter")
    notes = json.loads((adapter / "optlinear.json").read_text())
    older = {key: notes[key] for key in ("format_version", "dtype", "formats", "model_class", "base_marks")}
    (adapter / "optlinear.json").write_text(json.dumps(older))
    optlinear.load_adapter(load(llama), adapter)
    with pytest.raises(CheckpointError, match="another base"):
        optlinear.load_adapter(load(changed_copy(llama, tmp_path / "other", negate_a_layer)), adapter)


# Resuming


@pytest.mark.parametrize("on_top", [False, True], ids=["ours", "stock PEFT on top"])
def test_a_resume_with_another_base_format_rank_or_alpha_is_refused(on_top, llama, tmp_path):
    def build(base=llama, quant=NF4, r=4, alpha=8):
        config = peft.LoraConfig(r=r, lora_alpha=alpha)
        return peft.get_peft_model(load(base, None, quant), config) if on_top else load(base, config, quant)

    whole = run(perturb(build()), tmp_path / "run").model
    other = changed_copy(llama, tmp_path / "other", negate_a_layer)
    for change, message in (
        ({"base": other}, "another base"),
        ({"quant": INT8}, r"as nf4.*here that is int8"),
        ({"r": 8, "alpha": 16}, r"4.*this script has 8|8.*this script has 16"),
        ({"alpha": 32}, r"lora_alpha.8.*this script has 32"),
    ):
        before = trainable(model := build(**change))
        with pytest.raises(CheckpointError, match=message):
            run(model, tmp_path / "again", tmp_path / "run/checkpoint-1")
        close(trainable(model), before, 0)
    close(
        trainable(run(build(), tmp_path / "again", tmp_path / "run/checkpoint-1").model), trainable(whole), 0
    )


@pytest.mark.parametrize("wrap", [lambda model: model, optlinear.as_peft], ids=["plain", "as_peft"])
def test_the_best_model_is_that_of_the_adapter_being_trained(wrap, llama, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = run(wrap(with_second_adapter(llama, "task")), tmp_path, **best)
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    with pytest.raises(CheckpointError, match=r"training the adapters \['task'\]"):
        run(with_second_adapter(llama, "default"), tmp_path / "again", tmp_path / "checkpoint-1")

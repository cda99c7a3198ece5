"""What the user leaves unsaid comes from the record, and another base or other settings are refused."""

import contextlib
import copy
import json
import shutil

import accelerate
import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, PVeRAConfig, QuantizationConfig, StateError
from optlinear.cli import main
from tests.prequantized import digests, save_layout
from tests.support import (
    LORA,
    NF4,
    ROOT,
    VOCAB,
    close,
    gradients,
    llama_config,
    load,
    logits,
    perturb,
    plain,
    rows,
    save_random,
    tokens,
    trainable,
    training_arguments,
    word_tokenizer,
)

INT8 = QuantizationConfig(format="int8")
WIDE = {"hidden_size": 64, "intermediate_size": 64}
quiet = pytest.mark.filterwarnings("error::UserWarning")


def merged(adapter, base=None, **options):
    output = adapter.with_name(f"{adapter.name} merged")
    return plain(optlinear.merge_and_overwrite_lora(base, adapter, output, overwrite=True, **options))


def changed_copy(base, folder, change):
    shutil.copytree(base, folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def negate_a_layer(tensors):
    tensors["model.layers.1.mlp.up_proj.weight"].neg_()


def step(model):
    gradients(model)
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5).step()
    return model


def run(model, folder, checkpoint=None, **changes):
    arguments = training_arguments(folder, max_steps=2, save_strategy="steps", save_steps=1, **changes)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows(), eval_dataset=rows(2))
    trainer.train(checkpoint and str(checkpoint))
    return trainer


# Formats, dtype and the base's place


@pytest.mark.filterwarnings("error", "ignore:.*stay dense")
@pytest.mark.parametrize("named", [None, NF4], ids=["nothing named", "the format named"])
@pytest.mark.parametrize(
    ("quant", "init", "options"),
    [
        (QuantizationConfig(format="nf4", group_size=16), {}, {"dtype": torch.bfloat16}),
        (NF4, {"embedding_format": "int8", "skip_modules": ["0.mlp"]}, {"dtype": torch.float16}),
    ],
)
def test_a_reload_takes_formats_and_dtype_from_the_record(named, quant, init, options, llama, tmp_path):
    model = perturb(
        load(llama, LoRAConfig(4, modules_to_save=["1.self_attn.o_proj"]), quant, init=init, **options)
    )
    model.save_pretrained(tmp_path)
    close(logits(load(tmp_path, None, named)), logits(model), 0)


def test_a_format_or_dtype_that_is_named_is_given_with_a_warning(llama, tmp_path):
    perturb(load(llama, quant=NF4)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"as nf4.*here that is unquantized"):
        close(
            logits(load(tmp_path, None, "none")),
            logits(peft.PeftModel.from_pretrained(plain(llama), tmp_path)),
        )
    with pytest.warns(UserWarning, match=r"as nf4.*here that is int8"):
        assert load(tmp_path, None, INT8).model.layers[0].mlp.up_proj.base.format.name == "int8"
    with pytest.warns(UserWarning, match="in float32, and this one is bfloat16"):
        assert load(tmp_path, None, dtype=torch.bfloat16).dtype == torch.bfloat16


@pytest.fixture
def on_the_hub(llama, tmp_path, monkeypatch):
    """Puts a changed copy of the base into an offline cache, as a branch of `org/model`."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    repository = tmp_path / "cache/models--org--model"
    (repository / "refs").mkdir(parents=True)

    def commit(branch, digit, change=lambda tensors: None):
        (repository / "refs" / branch).write_text(digit * 40)
        return changed_copy(llama, repository / "snapshots" / (digit * 40), change)

    return commit


@pytest.mark.parametrize("branch", ["main", "v1"])
def test_a_reload_and_a_merge_get_the_commit_of_training_after_its_branch_has_moved(
    branch, on_the_hub, tmp_path
):
    first, cache = on_the_hub(branch, "1"), {"cache_dir": tmp_path / "cache"}
    model = perturb(load("org/model", quant=NF4, revision=branch, **cache))
    model.save_pretrained(tmp_path / "first")
    on_the_hub(branch, "2", negate_a_layer)
    load(tmp_path / "first", None, **cache).save_pretrained(adapter := tmp_path / "second")
    assert peft.PeftConfig.from_pretrained(adapter).revision == (None if branch == "main" else branch)
    assert huggingface_hub.ModelCard.load(adapter / "README.md").data.base_model == "org/model"
    close(logits(load(adapter, None, **cache)), logits(model), 0)
    shutil.rmtree(first)
    with pytest.raises(CheckpointError, match="another base"):
        load(adapter, None, **cache)


def test_the_bases_subfolder_and_variant_come_back(llama, tmp_path):
    root = changed_copy(llama, tmp_path / "base", negate_a_layer)
    inner = changed_copy(llama, root / "v2", negate_a_layer)
    shutil.copy(llama / "model.safetensors", inner / "model.ema.safetensors")
    model = perturb(load(root, quant=NF4, subfolder="v2", variant="ema"))
    model.save_pretrained(adapter := tmp_path / "adapter")
    for again in (
        load(adapter, None),
        load(adapter, None, auto=transformers.LlamaForCausalLM),
        merged(adapter, root),
    ):
        close(logits(again), logits(model), 1e-4)


def test_a_base_with_a_relative_path_is_found_from_anywhere_and_after_its_project_has_moved(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "project/base")
    with contextlib.chdir(tmp_path / "project"):
        model = perturb(load("base"))
        model.save_pretrained("adapter")
    changed_copy(llama, tmp_path / "base", negate_a_layer)
    with contextlib.chdir(tmp_path):
        for again in (load("project/adapter", None), plain("project/adapter")):
            close(logits(again), logits(model))
    (tmp_path / "project").rename(tmp_path / "old")
    changed_copy(llama, tmp_path / "project/base", negate_a_layer)
    close(logits(load(tmp_path / "old/adapter", None)), logits(model), 0)


def test_no_other_way_into_a_folder_gives_another_model(llama, tmp_path):
    model = perturb(load(llama, quant=NF4, dtype=torch.bfloat16))
    model.save_pretrained(tmp_path)
    auto, own = transformers.AutoModelForCausalLM.from_pretrained, type(model).from_pretrained
    with optlinear.Init():
        piped = transformers.pipeline("text-generation", str(tmp_path), tokenizer=word_tokenizer()).model
        again = [auto(tmp_path), piped]
        with pytest.raises(StateError, match="looked up before the Init block"):
            own(tmp_path)
        with pytest.warns(UserWarning, match="as nf4"), pytest.raises(ConfigError, match="its record"):
            peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    for other in again:
        close(logits(other), logits(model), 0)
    with optlinear.Init(quant_config=NF4):
        stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    close(logits(stock), logits(model), 0.05)


@quiet
def test_a_model_that_was_cast_comes_back_with_the_same_codes(llama, tmp_path):
    model = perturb(load(llama, quant=NF4))
    expected = digests(model)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    assert digests(load(tmp_path, None)) == expected
    optlinear.load_adapter(model, tmp_path)


def test_a_frozen_weight_that_was_edited_by_hand_comes_back(llama, tmp_path):
    model = perturb(load(llama, quant=NF4))
    model.model.norm.weight.data.mul_(2)
    model.save_pretrained(tmp_path)
    frozen = [key for key in load_file(tmp_path / "adapter_model.safetensors") if "lora_" not in key]
    assert frozen == ["base_model.model.model.norm.weight"]
    close(logits(load(tmp_path, None)), logits(model), 0)


# Init's config around a folder


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoRAConfig(64), "r 4 on .* this script has 64"),
        (LoRAConfig(lora_alpha=16), "lora_alpha 8"),
        (LoRAConfig(lora_dropout=0.1), "lora_dropout=0.0"),
        (LoRAConfig(target_mods=["q_proj"]), "trains .*v_proj, and this script does not"),
        (LoRAConfig(modules_to_save=["lm_head"]), "does not train lm_head"),
        (PVeRAConfig(), "LoRAConfig, and this script has a PVeRAConfig"),
        (peft.LoraConfig(r=16), "this script has 16"),
        (LoRAConfig(offload=True, offload_ratio=0.5), None),
        (LoRAConfig(4, 8, target_mods=["v_proj", "q_proj"], init="gaussian"), None),
        (peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]), None),
    ],
)
def test_inits_config_must_agree_with_the_folder_in_what_was_set(config, message, llama, tmp_path):
    model = perturb(load(llama, LoRAConfig(4, 8, target_mods=["q_proj", "v_proj"])))
    model.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message) if message else contextlib.nullcontext():
        close(logits(load(tmp_path, config)), logits(model))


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


def with_second_adapter(base, active):
    model = perturb(load(base, quant=NF4))
    optlinear.add_adapter(model, LoRAConfig(2, target_mods=["q_proj", "up_proj"]), "task")
    optlinear.set_adapter(model, active)
    return perturb(model, seed=2)


@pytest.mark.parametrize("wrap", [lambda model: model, optlinear.as_peft], ids=["plain", "as_peft"])
def test_the_best_model_is_that_of_the_adapter_being_trained(wrap, llama, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = run(wrap(with_second_adapter(llama, "task")), tmp_path, **best)
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    with pytest.raises(CheckpointError, match=r"training the adapters \['task'\]"):
        run(with_second_adapter(llama, "default"), tmp_path / "again", tmp_path / "checkpoint-1")


# Which adapters were active


@pytest.mark.parametrize("active", [["task"], ["task", "default"]])
def test_the_active_adapters_come_back_on_every_way_in(active, llama, tmp_path):
    model = with_second_adapter(llama, active)
    model.save_pretrained(folder := tmp_path / "adapter")
    by_function, by_method = load(llama, quant=NF4), load(llama, None, NF4)
    optlinear.load_adapter(by_function, folder)
    by_method.load_adapter(folder)
    by_state = with_second_adapter(llama, "default")
    by_state.load_state_dict(model.state_dict())
    on_top = peft.PeftModel.from_pretrained(load(llama, None, NF4), folder)
    for again in (load(folder, None), by_function, by_method, by_state, on_top, merged(folder)):
        close(logits(again), logits(model), 1e-4)
    optlinear.set_adapter(model, "default")
    close(logits(merged(folder, subfolder="default")), logits(model), 1e-4)
    with pytest.raises(ConfigError, match="unclear which to load as 'third'"):
        optlinear.load_adapter(model, folder, "third")


# Whatever was trained


@pytest.mark.parametrize("on_top", [False, True], ids=["ours", "stock PEFT on top"])
@pytest.mark.parametrize("base", ["llama", "tied"], indirect=True)
def test_weights_that_were_unfrozen_come_back_even_if_they_are_frozen_again(on_top, base, tmp_path):
    config = peft.LoraConfig(r=4)
    model = peft.get_peft_model(load(base, None, NF4), config) if on_top else load(base, config, NF4)
    for key, parameter in model.named_parameters():
        if key.endswith(("norm.weight", "embed_tokens.weight", "lm_head.weight", "bias")):
            parameter.requires_grad_(True)
    step(perturb(model)).requires_grad_(False).save_pretrained(tmp_path / "first")
    load(tmp_path / "first", None).save_pretrained(adapter := tmp_path / "second")
    dense = optlinear.merge_and_dequantize_lora(load(base, None, NF4))
    for again in (load(adapter, None), merged(adapter), peft.PeftModel.from_pretrained(dense, adapter)):
        close(logits(again), logits(model), 1e-4)


def test_trained_weights_of_the_base_never_change_another_adapter(llama, tmp_path):
    first = perturb(load(llama))
    first.save_pretrained(tmp_path / "first")
    second = load(llama)
    second.model.norm.weight.requires_grad_(True)
    step(second).save_pretrained(tmp_path / "second")
    expected = logits(first)
    with pytest.raises(StateError, match=r"model.norm.weight.*\['default'\]"):
        optlinear.load_adapter(first, tmp_path / "second", "second")
    close(logits(first), expected, 0)
    with pytest.raises(CheckpointError, match=r"model.norm.weight of this model has been trained"):
        optlinear.load_adapter(second, tmp_path / "first")


@torch.no_grad()
def test_a_batch_norms_statistics_come_back_and_go_with_their_adapter(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2ConformerConfig(
        vocab_size=8, conv_dim=[8] * 7, mask_time_prob=0, layerdrop=0, **sizes
    )
    auto, sound = transformers.AutoModelForCTC, torch.randn(2, 2000)
    model = perturb(load(save_random(config, tmp_path / "base", auto), auto=auto))
    outputs = {}
    for name in ("before", "after"):
        model.save_pretrained(tmp_path / name)
        outputs[name] = model.eval()(sound).logits
        model.train()(sound)
    assert not torch.allclose(*outputs.values())
    files = optlinear.merge_and_overwrite_lora(None, tmp_path / "after", tmp_path / "merged")
    for again in (load(tmp_path / "after", None, auto=auto), auto.from_pretrained(files)):
        close(again.eval()(sound).logits, outputs["after"], 1e-4)
    optlinear.load_adapter(model, tmp_path / "before")
    close(model.eval()(sound).logits, outputs["before"], 0)


def test_a_wrappers_own_head_comes_back(llama, tmp_path):
    def wrapper():
        return torch.nn.ModuleDict({"model": load(llama), "value_head": torch.nn.Linear(40, 1)})

    optlinear.save_adapter(trained := perturb(wrapper()), tmp_path)
    optlinear.load_adapter(again := wrapper(), tmp_path)
    close(trainable(again), trainable(trained), 0)


@pytest.mark.parametrize("order", [[0, 2], [2, 1, 1, 0], [0, "a copy of 0", 2]])
def test_blocks_that_were_removed_or_repeated_come_back(order, tmp_path):
    base, adapter = save_random(llama_config(num_hidden_layers=3), tmp_path / "base"), tmp_path / "adapter"
    model = load(base, quant=NF4, use_cache=False)
    blocks = model.model.layers
    model.model.layers = torch.nn.ModuleList(
        blocks[i] if i in range(3) else copy.deepcopy(blocks[0]) for i in order
    )
    model.config.num_hidden_layers = len(order)
    perturb(model).save_pretrained(adapter)
    close(logits(load(adapter, None, use_cache=False)), logits(model), 0)
    with pytest.raises(CheckpointError, match=r"trained with blocks \[\d.* of model.layers"):
        optlinear.load_adapter(load(base, quant=NF4), adapter)
    with pytest.raises(optlinear.UnsupportedError, match="merge or export that model"):
        merged(adapter)


def bart(folder):
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.BartConfig(
        vocab_size=VOCAB, d_model=32, encoder_ffn_dim=32, decoder_ffn_dim=32, init_std=0.1, **sizes
    )
    return save_random(config, folder, transformers.AutoModelForSeq2SeqLM)


def test_a_table_that_is_never_called_cannot_be_named_alone(tmp_path):
    with pytest.raises(ConfigError, match=r"model.shared.*would never train"):
        load(bart(tmp_path), LoRAConfig(4, target_mods=["shared"]), auto=transformers.AutoModelForSeq2SeqLM)


@pytest.mark.parametrize("target", ["lm_head", "encoder.embed_tokens", "shared"])
def test_a_merge_keeps_the_ties_that_it_did_not_break(target, tmp_path):
    auto, base = transformers.AutoModelForSeq2SeqLM, bart(tmp_path / "base")
    if target == "shared":
        # Only stock PEFT makes such an adapter, which changes a table and none of its repeats.
        stock = peft.get_peft_model(
            auto.from_pretrained(base), peft.LoraConfig(target_modules=["q_proj", target])
        )
        perturb(stock).save_pretrained(tmp_path / "stock", save_embedding_layers=False)
        model = load(tmp_path / "stock", None, NF4, auto=auto)
    else:
        model = perturb(load(base, LoRAConfig(4, target_mods=["q_proj", target]), NF4, auto=auto))
    model.save_pretrained(tmp_path / "adapter")
    optlinear.merge_and_dequantize_lora(model).save_pretrained(tmp_path / "live")
    optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "files")
    optlinear.export(model, tmp_path / "served", target="bitsandbytes")
    for again in (
        *(auto.from_pretrained(tmp_path / n) for n in ("live", "files")),
        load(tmp_path / "served/adapter", None, auto=auto),
    ):
        close(logits(again), logits(model), 1e-4)
        if target == "lm_head":
            assert again.model.encoder.embed_tokens.weight is again.model.shared.weight


# Tokens


def test_added_tokens_and_an_added_pad_come_back_and_reach_the_bases_tokenizer(llama, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.pad_token = None
    tokenizer.add_special_tokens({"pad_token": "<new pad>"})
    model = perturb(load(llama, init={"tokenizer": tokenizer, "new_tokens": ["<turn>"]}))
    model.config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(adapter := tmp_path / "adapter")
    ids, own = torch.tensor([[5, VOCAB, VOCAB + 1]]), word_tokenizer()
    for again in (load(adapter, None), merged(adapter), load(adapter, None, init={"tokenizer": own})):
        close(logits(again, ids), logits(model, ids), 1e-4)
    assert own.get_vocab() == tokenizer.get_vocab()
    with pytest.raises(CheckpointError, match=f'"<new pad>" as token {VOCAB}'):
        optlinear.load_adapter(
            load(llama, init={"tokenizer": word_tokenizer(), "new_tokens": ["<other>"]}), adapter
        )


def test_new_tokens_stay_trainable_when_an_earlier_adapter_is_loaded(llama, tmp_path):
    perturb(load(llama)).save_pretrained(tmp_path)
    model = load(llama, init={"tokenizer": word_tokenizer(), "new_tokens": ["<tool>"]})
    optlinear.load_adapter(model, tmp_path)
    found = gradients(model, torch.tensor([[5, VOCAB, 6]]))
    assert [bool(found[name].any()) for name in found if "token_rows" in name] == [True, True]


# State dicts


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


# Stored files


def test_files_of_format_version_3_still_give_their_logits():
    folder = ROOT / "tests/fixtures/v3"
    expected = load_file(folder / "logits.safetensors")
    for name in ("group", "blocks"):
        close(logits(load(folder / name, None, use_cache=False), tokens() % 32), expected[name], 1e-4)
    model = load(folder / "base", LoRAConfig(2), NF4, subfolder="inner")
    model.load_state_dict(load_file(folder / "state.safetensors"))
    close(logits(model, tokens() % 32), expected["state"], 1e-4)

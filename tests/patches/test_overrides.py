"""What a user's subclass, a checkpoint's code or an edit of the live model says is what happens."""

import gc
import pickle
import shutil
import threading
import warnings
import weakref

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch import nn
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral

import optlinear
from optlinear import Init, LoRAConfig, PVeRAConfig, init_lora, report
from tests.support import (
    LORA,
    NF4,
    close,
    enable_checkpointing,
    gradients,
    layers,
    load,
    logits,
    perturb,
    plain,
    rows,
    run_python,
    tokens,
    training_arguments,
    word_tokenizer,
)


class Signed(transformers.LlamaForCausalLM):
    def save_pretrained(self, folder, is_main_process=True, save_peft_format=True, **options):
        super().save_pretrained(folder, is_main_process, save_peft_format=save_peft_format, **options)
        (folder / "signature.txt").write_text("mine")

    def generate(self, ids):
        return super().generate(ids, max_new_tokens=2)[:, -2:]

    def resize_token_embeddings(self, count):
        return super().resize_token_embeddings(count + 1, mean_resizing=False)


def test_a_subclasss_methods_run_and_reach_ours_through_super(llama, tmp_path):
    model = perturb(load(llama, auto=Signed))
    assert type(model) is Signed
    assert not {"save_pretrained", "generate", "resize_token_embeddings", "forward"} & vars(model).keys()
    model.save_pretrained(tmp_path)
    assert (tmp_path / "signature.txt").exists() and not (tmp_path / "config.json").exists()
    stock = peft.PeftModel.from_pretrained(plain(llama), tmp_path)
    assert torch.equal(model.generate(tokens()), stock.generate(input_ids=tokens(), max_new_tokens=2)[:, -2:])
    assert model.resize_token_embeddings(99).num_embeddings == 100


def test_a_checkpoints_own_generate_runs_also_after_a_merge(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "base")
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text(
        "def generate(model, ids):\n    return model, model(ids).logits\n"
    )
    model = perturb(load(folder, trust_remote_code=True))
    for own in (model, optlinear.merge_and_dequantize_lora(model)):
        caller, result = own.generate(ids=tokens())
        assert caller is own
        close(result, logits(model), 1e-4)


def test_other_models_are_untouched_by_the_lasting_patches(llama, tmp_path):
    load(llama, LoRAConfig(2, modules_to_save=["lm_head"]))
    stock = plain(llama, dtype=torch.bfloat16)
    stock.resize_token_embeddings(100)
    stock.save_pretrained(tmp_path)
    assert (stock.dtype, stock.device) == (torch.bfloat16, torch.device("cpu"))
    assert torch.equal(logits(plain(tmp_path)), logits(stock))
    assert not any("optlinear" in name for module in stock.modules() for name in vars(module))


def test_a_model_unpickled_in_a_new_process_still_saves_an_adapter(tied, tmp_path):
    model = perturb(load(tied, LoRAConfig(2, modules_to_save=["lm_head"]), NF4))
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(model))
    code = (
        "import pickle, sys; model = pickle.load(open(sys.argv[1] + '/model.pkl', 'rb'));"
        "model.tie_weights(); model.save_pretrained(sys.argv[1] + '/adapter')"
    )
    run_python("-c", code, tmp_path)
    assert torch.equal(logits(load(tmp_path / "adapter", None, NF4)), logits(model))


def with_experts(experts_class):
    class Mine(modeling_mixtral.MixtralForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            for layer in self.model.layers:
                layer.mlp.experts.__class__ = experts_class

    return Mine


class Halved(modeling_mixtral.MixtralExperts):
    def forward(self, *args):
        return 0.5 * super().forward(*args)


class FirstOnly(modeling_mixtral.MixtralExperts):
    def forward(self, x, *routing):
        return (x @ self.gate_up_proj[0].T)[:, :40] @ self.down_proj[0].T


@pytest.mark.parametrize(("experts_class", "packed"), [(Halved, 4), (FirstOnly, 0)])
def test_an_experts_subclass_keeps_its_forward(mixtral, experts_class, packed, tmp_path):
    plain(mixtral).save_pretrained(tmp_path, save_original_format=False)
    cls = with_experts(experts_class)
    model = load(tmp_path, LoRAConfig(2, target_mods=["experts"] if packed else None), auto=cls)
    close(logits(model), logits(cls.from_pretrained(tmp_path)), 1e-4)
    assert not torch.allclose(logits(model), logits(plain(mixtral)), atol=1e-3)
    assert sum("experts" in name for name in report(model).adapted) == packed
    assert all(gradient.any() for gradient in gradients(perturb(model)).values())
    merged = optlinear.merge_and_dequantize_lora(model)
    assert type(merged.model.layers[0].mlp.experts) is experts_class
    close(logits(merged), logits(model), 1e-4)


def test_a_layer_that_is_only_called_conv1d_keeps_its_forward():
    class Conv1D(transformers.Conv1D):
        def forward(self, x):
            return super().forward(x).relu()

    x = torch.randn(3, 4)
    with Init(LORA, device="cpu"):
        model = nn.Sequential(Conv1D(4, 4), transformers.Conv1D(4, 4))
        expected = model(x)
        init_lora(model)
    assert report(model).adapted == ["1"]
    close(model(x), expected)


class Doubling(modeling_llama.LlamaAttention):
    def forward(self, *args, **kwargs):
        states, weights = super().forward(*args, **kwargs)
        return 2 * states, weights


def edit(model):
    first, second = model.model.layers
    first.mlp.act_fn = nn.ReLU()
    first.self_attn.__class__ = Doubling
    second.self_attn.scaling = 2.0
    second.mlp = nn.Sequential(second.mlp, nn.Tanh())
    second.register_forward_hook(lambda module, args, output: output + 1)
    model.model.norm.forward = (lambda self, x: x * self.weight).__get__(model.model.norm)
    model.value_head, model.lock = nn.Linear(40, 1), threading.Lock()
    return model


def test_what_the_user_swapped_or_added_survives_a_merge(llama):
    model = edit(perturb(load(llama, LORA, NF4)))
    expected, merged = logits(model), optlinear.merge_and_dequantize_lora(model)
    close(merged.value_head.state_dict(), model.value_head.state_dict(), 0)
    assert not layers(merged)
    for parameter in model.parameters():
        parameter.data.zero_()
    close(logits(merged), expected, 1e-4)


def test_a_merge_after_training_has_nothing_of_the_trainer(llama, tmp_path):
    model = load(llama, LoRAConfig(4, modules_to_save=["lm_head"]), NF4)
    model.forward = (lambda self, **inputs: type(self).forward(self, **inputs)).__get__(model)
    own = model.forward.__func__
    arguments = training_arguments(tmp_path, trl.SFTConfig, bf16=True, remove_unused_columns=False)
    data = datasets.Dataset.from_list(rows())
    trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=word_tokenizer()).train()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    model.eval()(input_ids=tokens(), output_hidden_states=True)
    merged = optlinear.merge_and_dequantize_lora(model)
    assert (merged.forward.__func__, merged.forward.__self__) == (own, merged)
    del merged.forward
    close(logits(merged), logits(model), 0.1)
    assert len(merged(input_ids=tokens(), output_hidden_states=True).hidden_states) == 3
    fresh = plain(llama)
    fresh(input_ids=tokens(), output_hidden_states=True)
    for (name, ours), theirs in zip(merged.named_modules(), fresh.modules(), strict=True):
        assert vars(ours).keys() <= {*vars(theirs), "gradient_checkpointing", "model_tags"}, name
        assert len(ours._forward_hooks) == len(theirs._forward_hooks) and not ours._forward_pre_hooks


def test_a_merged_model_pickles_and_saves_whole(tied, tmp_path):
    model = perturb(load(tied, PVeRAConfig(r=4, kl_weight=0.1), NF4))
    enable_checkpointing(model, False)
    gradients(model)
    merged = optlinear.merge_and_dequantize_lora(model)
    assert b"optlinear" not in pickle.dumps(merged)
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    merged.save_pretrained(tmp_path)
    close(logits(plain(tmp_path)), logits(model), 1e-4)


@pytest.mark.parametrize(
    ("base", "config"),
    [
        ("tied", LoRAConfig(2, modules_to_save=["lm_head"], offload=True, offload_ratio=0.5)),
        ("gpt2", LoRAConfig(2, use_dora=True)),
        ("llama", PVeRAConfig(r=4, kl_weight=0.1)),
        ("mixtral", LoRAConfig(2, target_mods=["experts"])),
    ],
    indirect=["base"],
)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("origin", ["from_pretrained", "from_config"])
def test_del_frees_a_used_model_at_once(base, config, reentrant, origin, tmp_path):
    def use():
        with Init(config, NF4, device="cpu", tokenizer=word_tokenizer(), new_tokens=["<new>"]):
            source = base if origin == "from_pretrained" else transformers.AutoConfig.from_pretrained(base)
            model = getattr(transformers.AutoModelForCausalLM, origin)(source)
        if reentrant is not None:
            enable_checkpointing(model, reentrant)
        model.eval().generate(tokens(), max_new_tokens=2)
        model.save_pretrained(tmp_path)
        gradients(model)
        bases = [module.base for module in model.modules() if getattr(module, "base", None) is not None]
        return [weakref.ref(item) for item in (*model.modules(), *model.parameters(), *bases)]

    # The first use imports modules, whose own garbage can hold on to the frames that were running.
    use()
    gc.collect()
    gc.disable()
    try:
        assert [type(item()).__name__ for item in use() if item() is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2),
        peft.PrefixTuningConfig(num_virtual_tokens=2, prefix_projection=True, task_type="CAUSAL_LM"),
    ],
)
def test_layers_that_peft_or_a_resize_makes_inside_the_block_are_plain(llama, config):
    outside = plain(llama)
    with warnings.catch_warnings(action="error", category=UserWarning), Init(None, NF4, device="cpu"):
        outside.resize_token_embeddings(100, mean_resizing=False)
        model = peft.get_peft_model(plain(llama, attention_bias=False), config)
    assert type(outside.lm_head) is nn.Linear
    assert len(layers(model)) == 14
    assert all(gradient.any() for gradient in gradients(perturb(model)).values())


@pytest.mark.parametrize("saved", [(), ("embed_tokens",)])
def test_readers_get_the_adapters_weight_and_bookkeepers_the_registered_one(tied, saved):
    model = load(
        tied,
        LoRAConfig(2, modules_to_save=saved),
        init={"tokenizer": word_tokenizer(), "new_tokens": ["<a>"]},
    )
    embedding, frozen = (
        perturb(model).model.embed_tokens,
        dict(model.named_parameters())["model.embed_tokens.weight"],
    )
    expected = logits(model)
    assert torch.equal(embedding.weight[-1], embedding(torch.tensor(96)))
    assert not torch.equal(embedding.weight[-1], frozen[-1])
    model.tie_weights()
    assert model.get_parameter("model.embed_tokens.weight") is model.get_parameter("lm_head.weight") is frozen
    assert torch.equal(logits(model), expected)


def test_a_layer_that_is_read_and_never_called_gets_no_adapter():
    class Owner(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2)
            self.used, self.read, self.square = nn.Linear(4, 4), nn.Linear(4, 4), transformers.Conv1D(4, 4)

        def forward(self, x):
            x = self.used(x).to(self.used.weight.dtype)
            return self.square(self.rest(x)) @ self.square.weight

        def rest(self, x):
            return self.attention(x, x, x)[0] @ self.read.weight.T

    x = torch.randn(3, 4)
    torch.manual_seed(0)
    expected = Owner()(x)
    torch.manual_seed(0)
    with Init(LORA, device="cpu"):
        model = init_lora(Owner())
    assert (report(model).adapted, list(report(model).skipped)) == (["used"], ["square"])
    with warnings.catch_warnings(action="error"):
        close(model(x), expected)

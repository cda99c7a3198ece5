"""`adapter_names=`, against stock PEFT and against running each row alone with its adapter."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MethodType

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import optlinear
from optlinear import ConfigError, LoRAConfig, PVeRAConfig, StateError, UnsupportedError
from tests.patches.twins import peft_twin
from tests.support import LORA, NF4, VOCAB, close, llama_config, load, logits, perturb, save_random, tokens

NAMES = ["other", "__base__", "default", "other"]
IDS = tokens(4, 5)


def with_other(model, config=LORA):
    """Both adapters are trained, and "default" is active."""
    optlinear.add_adapter(perturb(model), config, "other")
    optlinear.set_adapter(model, "other")
    optlinear.set_adapter(perturb(model, 2), "default")
    return model.eval()


@torch.no_grad()
def one_by_one(model, run, names=NAMES):
    """Each row of `run()` as it is when the row's adapter is the active one."""
    results = {}
    for name in sorted({*names}):
        optlinear.set_adapter(model, [] if name == "__base__" else name)
        results[name] = run()
    optlinear.set_adapter(model, "default")
    return torch.stack([results[name].unflatten(0, (len(names), -1))[row] for row, name in enumerate(names)])


def assert_rows_get_their_adapters(model, names=NAMES, **inputs):
    inputs = inputs or {"input_ids": IDS}
    expected = one_by_one(model, lambda: model(**inputs).logits, names).flatten(0, 1)
    close(model(**inputs, adapter_names=names).logits, expected, 1e-4)
    assert not torch.allclose(model(**inputs).logits, expected, atol=1e-2)


@pytest.fixture(scope="module")
def model(llama):
    return with_other(load(llama, quant=NF4), LoRAConfig(2, target_mods=["q_proj", "lm_head"]))


@pytest.fixture(scope="module")
def twin(model, tmp_path_factory):
    twin, folder = peft_twin(model), tmp_path_factory.mktemp("other")
    optlinear.save_adapter(model, folder, "other")
    twin.load_adapter(folder, "other")
    return twin


@pytest.mark.parametrize("wrap", [lambda model: model, optlinear.as_peft], ids=["the model", "as_peft"])
@pytest.mark.parametrize("names", [NAMES, ["other"] * 4], ids=["mixed", "alike"])
def test_forward_and_generate_equal_pefts(wrap, names, model, twin):
    shown, before = wrap(model), logits(model)
    ours, theirs = (call(IDS, labels=IDS, adapter_names=names) for call in (shown.forward, twin))
    close((ours.logits, ours.loss), (theirs.logits, theirs.loss), 1e-4)
    for options in ({}, {"num_beams": 2, "num_return_sequences": 2}, {"do_sample": True}):
        texts = []
        for one in (shown, twin):
            torch.manual_seed(0)
            texts.append(one.generate(IDS, adapter_names=names, max_new_tokens=4, **options))
        assert torch.equal(*texts)
    with shown.disable_adapter(), twin.disable_adapter():
        close(shown(IDS, adapter_names=names).logits, twin(IDS, adapter_names=names).logits, 1e-4)
    close(logits(model), before, 0)


def test_several_samples_of_a_row_get_its_adapter(model):
    config = transformers.GenerationConfig(do_sample=True, top_k=1, num_return_sequences=3, max_new_tokens=3)
    run = partial(model.generate, IDS, config)
    assert torch.equal(run(adapter_names=NAMES), one_by_one(model, run).flatten(0, 1))


@pytest.mark.parametrize(
    ("base", "config"),
    [
        ("llama", LoRAConfig(2, use_dora=True, bias="all")),
        ("llama", PVeRAConfig(r=4)),
        ("llama", LoRAConfig(2, modules_to_save=["lm_head", "norm"], trainable_token_indices=[*range(50)])),
        ("tied", peft.LoraConfig(r=2, target_modules=["embed_tokens"], ensure_weight_tying=True)),
        ("gpt2", LoRAConfig(2, bias="lora_only")),
        ("mixtral", peft.LoraConfig(r=2, target_modules=[], target_parameters=["gate.weight", "down_proj"])),
    ],
    indirect=["base"],
    ids=["DoRA and biases", "PVeRA", "copies and rows", "tied tables", "Conv1D", "routers and experts"],
)
def test_all_that_an_adapter_can_hold_follows_the_rows(base, config):
    model = with_other(load(base, quant=NF4), config)
    assert_rows_get_their_adapters(model)
    run = partial(model.generate, IDS, max_new_tokens=2, num_beams=2, eos_token_id=None)
    assert torch.equal(run(adapter_names=NAMES), one_by_one(model, run).flatten(0, 1))


def test_an_encoder_has_no_beams(tmp_path):
    config = transformers.SwitchTransformersConfig(
        **{"vocab_size": VOCAB, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_experts": 2},
        **{"num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        **{"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    )
    auto = transformers.AutoModelForSeq2SeqLM
    # Each of its experts is a module of its own, which gets only some of the tokens.
    model = with_other(load(save_random(config, tmp_path, auto), auto=auto))
    assert_rows_get_their_adapters(model, input_ids=IDS, decoder_input_ids=IDS[:, :3])
    run = partial(model.generate, IDS, max_new_tokens=2, num_beams=2, eos_token_id=None)
    assert torch.equal(run(adapter_names=NAMES), one_by_one(model, run).flatten(0, 1))
    with pytest.raises(UnsupportedError, match="output_router_logits"):
        model(IDS, decoder_input_ids=IDS, adapter_names=NAMES, output_router_logits=True)


def test_images_follow_their_rows_or_are_refused(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama_config(), image_token_id=1)
    auto, images = transformers.AutoModelForImageTextToText, torch.randn(4, 3, 4, 4)
    model = with_other(load(save_random(config, tmp_path, auto), auto=auto))
    even, uneven = IDS.clone(), IDS.clone()
    even[:, 0] = uneven[0, :4] = 1
    assert_rows_get_their_adapters(model, input_ids=even, pixel_values=images)
    assert_rows_get_their_adapters(model)
    with pytest.raises(UnsupportedError, match=r"vision_tower.*finetune_vision_layers=False"):
        model(uneven, pixel_values=images, adapter_names=NAMES)


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = optlinear.OptimizedLinear(8, 8, lora_config=LORA, device="cpu", dtype=torch.float32)

    def forward(self, x, how=lambda layer, x: layer(x.flatten(0, 1))):
        return how(self.layer, x)


def test_a_model_of_ones_own_is_right_or_refused():
    model, x = with_other(Flattening(), LoRAConfig(2, target_mods=["layer"])), torch.randn(4, 6, 8)
    run = partial(optlinear.as_peft(model), x, adapter_names=NAMES)
    close(run(), one_by_one(model, lambda: model(x)).flatten(0, 1))
    with pytest.raises(UnsupportedError, match="without calling its module"):
        run(how=lambda layer, x: x @ layer.weight.T)
    with pytest.raises(UnsupportedError, match=r"\(8, 8\), does not show"):
        run(how=lambda layer, x: layer(x.flatten(0, 1)[:8]))


def test_other_threads_keep_their_own_adapters(model):
    calls = [NAMES, NAMES[::-1], None]
    expected = [model(IDS, adapter_names=names).logits for names in calls]
    together = threading.Barrier(len(calls), timeout=60)
    forwards = [vars(module).get("forward") for module in model.modules()]

    def wait(module, args):
        together.wait()

    with model.model.layers[1].register_forward_pre_hook(wait), ThreadPoolExecutor(len(calls)) as pool:
        close(list(pool.map(lambda names: model(IDS, adapter_names=names).logits, calls)), expected, 0)
    assert forwards == [vars(module).get("forward") for module in model.modules()]


def test_an_interrupted_call_leaves_nothing_behind(model):
    def interrupt(module, args):
        raise KeyboardInterrupt

    before = logits(model)
    with model.model.norm.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(IDS, adapter_names=NAMES)
    close(logits(model), before, 0)


def test_a_logits_processor_may_ask_for_other_adapters(model):
    ask = partial(model, IDS[:, :1], adapter_names=["other"] * 4)
    expected, seen = ask().logits, []

    def processor(ids, scores):
        seen.append(ask().logits)
        return scores

    model.generate(IDS, max_new_tokens=3, logits_processor=[processor])
    close(seen, [expected] * 3, 1e-4)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (NAMES[:2], "2 names, but the batch has 4 rows"),
        (["otter"] * 4, "no adapter 'otter'"),
        ("other", "list of"),
        ({*NAMES}, "rows' order"),
    ],
)
def test_wrong_names_are_refused(names, message, model):
    for call in (model, model.generate):
        with pytest.raises(ConfigError, match=message):
            call(IDS, adapter_names=names)


def test_states_in_which_rows_would_get_the_wrong_adapter_are_refused(llama):
    model = with_other(load(llama))
    run = partial(model, IDS, adapter_names=NAMES)
    model.train()
    with pytest.raises(ConfigError, match="eval"):
        run()
    model.eval().merge_adapter()
    with pytest.raises(StateError, match="merged"):
        run()
    model.unmerge_adapter()
    expected = run().logits
    model.model.layers[0].mlp = checkpoint_wrapper(model.model.layers[0].mlp)
    with pytest.raises(UnsupportedError, match="checkpointed"):
        run()
    with torch.no_grad():
        close(run().logits, expected)
        # As Liger-Kernel replaces it.
        model.forward = MethodType(lambda self, *a, **k: self.lm_head(self.model(*a, **k)[0]), model)
        with pytest.raises(StateError, match="as_peft"):
            run()
        close(optlinear.as_peft(model)(IDS, adapter_names=NAMES), expected)


def test_a_base_without_our_adapters(model, twin, llama, tmp_path):
    bare = load(llama, None, NF4)
    close(bare(IDS, adapter_names=["__base__"] * 4).logits, logits(bare, IDS))
    with pytest.raises(ConfigError, match="no adapter 'other'"):
        bare(IDS, adapter_names=NAMES)
    model.save_pretrained(tmp_path)
    stock = peft.PeftModel.from_pretrained(bare, tmp_path)
    stock.load_adapter(tmp_path / "other", "other")
    options = {"input_ids": IDS, "adapter_names": NAMES, "max_new_tokens": 4}
    assert torch.equal(stock.generate(**options), twin.generate(**options))
    with pytest.raises(StateError, match="stock PEFT's"):
        bare(IDS, adapter_names=NAMES)

"""Calibrating inside `Init`."""

import weakref

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

import optlinear
from optlinear import (
    CalibrationConfig,
    ConfigError,
    Init,
    LoRAConfig,
    NonFiniteError,
    QuantizationConfig,
    StateError,
    UnsupportedError,
    cli,
    report,
)
from optlinear.formats import get_format
from optlinear.formats.feedback import Feedback, encode_with_feedback
from optlinear.layers.sites import packed_sites
from optlinear.loading import calibration
from optlinear.weight.moments import Moments, damped
from tests.support import (
    LORA,
    NF4,
    ROOT,
    VOCAB,
    close,
    gpt2_config,
    layers,
    llama_config,
    load,
    logits,
    mixtral_config,
    plain,
    save_random,
    tokens,
)

SAMPLE = tokens(40, 64, seed=5)
RESIDUAL = LoRAConfig(8, 16, init="residual")


def calibrated(path, adapter=LORA, quant=NF4, data=SAMPLE, init=None, **options):
    return load(path, adapter, quant, init={"calibration": data} | (init or {}), **options)


def distance(model, original):
    unseen = tokens(16, 64, seed=6)
    return (logits(model, unseen).float() - logits(original, unseen).float()).norm()


def test_each_block_is_fitted_to_what_the_quantized_blocks_before_it_give(llama):
    model, stock, fmt = calibrated(llama), plain(llama), get_format("nf4")
    for index, block in enumerate(stock.model.layers):
        own, inputs = {name: m for name, m in block.named_modules() if isinstance(m, nn.Linear)}, {}
        hooks = [
            m.register_forward_pre_hook(lambda m, args, seen=inputs: seen.update({m: args[0]}))
            for m in own.values()
        ]
        logits(stock, SAMPLE)
        for hook, (name, layer) in zip(hooks, own.items(), strict=True):
            hook.remove()
            moments = Moments([range(layer.in_features)])
            moments.add(inputs[layer].flatten(0, 1))
            spans = [Feedback.of(*block, fmt) for block in damped([moments])]
            expected = encode_with_feedback(layer.weight.detach(), fmt, spans)
            found = model.model.layers[index].get_submodule(name)
            assert found.base.resident.eq(expected).all(dim=1).float().mean() > 0.9, name
            layer.weight.data = found.full_weight()
    close(logits(model), logits(stock))


@pytest.mark.parametrize(
    ("name", "dtype"), [("nf4", torch.bfloat16), ("nf3", torch.float32), ("fp6", torch.float16)]
)
def test_calibration_and_then_the_residual_start_each_bring_the_model_nearer(llama, name, dtype):
    quant, original = QuantizationConfig(format=name), plain(llama, dtype=dtype)
    models = [load(llama, LORA, quant, dtype=dtype)]
    models += [calibrated(llama, adapter, quant, dtype=dtype) for adapter in (LORA, RESIDUAL)]
    without, fitted, repaired = (distance(model, original) for model in models)
    assert repaired < 0.9 * fitted and fitted < 0.95 * without
    assert report(models[1]).base_digest == report(models[2]).base_digest is not None
    assert report(models[0]).base_digest is None and not report(models[0]).uncalibrated


def test_offloading_packed_tables_and_the_seed_change_no_byte_and_progress_is_shown(
    llama, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(transformers.logging, "_tqdm_active", True)
    expected = calibrated(llama)
    assert "Calibrating: 100%" in capsys.readouterr().err
    torch.manual_seed(1)
    config = LoRAConfig(4, offload=True, offload_ratio=0.5, offload_dir=tmp_path)
    found = calibrated(llama, config, init={"embedding_format": "dense"})
    assert report(found).base_digest == report(expected).base_digest
    close(logits(found), logits(expected))
    assert "2,560 tokens" in repr(report(found))
    assert report(calibrated(llama, data=SAMPLE[1:])).base_digest != report(expected).base_digest


def test_large_matrices_are_encoded_in_pieces_and_wide_ones_in_spans(llama, monkeypatch):
    whole, original = calibrated(llama), plain(llama)
    spans = calibrated(llama, data=CalibrationConfig(SAMPLE, max_columns=32))
    assert report(spans).base_digest != report(whole).base_digest
    assert distance(spans, original) < distance(load(llama, LORA, NF4), original)
    monkeypatch.setattr(calibration, "PIECE_WEIGHTS", 1000)
    name = "model.layers.0.mlp.down_proj"
    same = layers(calibrated(llama))[name].base.resident == layers(whole)[name].base.resident
    assert same.all(dim=1).float().mean() > 0.9


def test_one_dense_block_is_alive_at_a_time(tmp_path, monkeypatch):
    alive, counts, read = [], [], calibration.Fitted.read

    def watched(*args):
        layer = read(*args)
        alive.append(weakref.ref(layer.original.untyped_storage()))
        counts.append(sum(storage() is not None for storage in alive))
        return layer

    monkeypatch.setattr(calibration.Fitted, "read", watched)
    calibrated(save_random(llama_config(num_hidden_layers=4), tmp_path), RESIDUAL)
    assert counts == [1, 2, 3, 4, 5, 6, 7] * 4


def test_experts_are_fitted_to_their_own_tokens_and_idle_ones_are_counted(tmp_path):
    original = plain(save_random(mixtral_config(), tmp_path / "all"))
    model = calibrated(tmp_path / "all")
    assert not report(model).uncalibrated
    assert distance(model, original) < distance(load(tmp_path / "all", LORA, NF4), original)
    # One token over and over always chooses the same two of the four experts.
    model, expected = (
        calibrated(tmp_path / "all", data=torch.full((4, 64), 7)),
        load(tmp_path / "all", LORA, NF4),
    )
    names = [f"model.layers.{i}.mlp.experts.{p}" for i in (0, 1) for p in ("gate_up_proj", "down_proj")]
    assert report(model).uncalibrated == dict.fromkeys(names, 2)
    assert "8 layer(s) or expert matrices saw no token" in repr(report(model))
    for site, other in zip(packed_sites(model), packed_sites(expected), strict=True):
        if site.is_experts:
            assert (site.base.resident == other.base.resident).view(4, -1).all(dim=1).sum() == 2


SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
FAMILIES = {
    "gpt2": (gpt2_config(), AutoModelForCausalLM),
    "gemma2": (transformers.Gemma2Config(**SMALL, head_dim=8, sliding_window=8), AutoModelForCausalLM),
    "bloom": (
        transformers.BloomConfig(vocab_size=VOCAB, hidden_size=32, n_head=4, initializer_range=0.1),
        AutoModelForCausalLM,
    ),
    "t5": (
        transformers.T5Config(vocab_size=VOCAB, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4),
        transformers.AutoModelForSeq2SeqLM,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_are_calibrated_throughout(family, tmp_path):
    config, auto = FAMILIES[family]
    original = auto.from_pretrained(save_random(config, tmp_path, auto))
    model, ids = calibrated(tmp_path, auto=auto), tokens(16, 64, seed=6)
    assert not report(model).uncalibrated
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})
    found, without, exact = (
        m(**inputs).logits for m in (model, load(tmp_path, LORA, NF4, auto=auto), original)
    )
    assert (found - exact).norm() < (without - exact).norm()


def test_a_vision_tower_is_left_uncalibrated_with_a_warning_and_still_gets_a_start(tmp_path):
    vision = transformers.CLIPVisionConfig(**SMALL, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama_config(), image_token_index=1)
    auto = transformers.AutoModelForImageTextToText
    with pytest.warns(UserWarning, match="vision_tower.*without calibration"):
        model = calibrated(save_random(config, tmp_path, auto), RESIDUAL, auto=auto)
    assert {*report(model).uncalibrated} == {n for n in report(model).quantized if "language_model" not in n}
    assert all(
        layer.adapters["default"].start is not None for layer in layers(model).values() if layer.adapters
    )


def test_a_model_from_a_config_is_calibrated_as_its_checkpoint_would_be(tmp_path):
    def build(*configs, **options):
        torch.manual_seed(0)
        with Init(*configs, device="cpu", **options):
            return AutoModelForCausalLM.from_config(llama_config())

    optlinear.merge_and_dequantize_lora(build(LORA)).save_pretrained(tmp_path)
    assert (
        report(build(LORA, NF4, calibration=SAMPLE)).base_digest == report(calibrated(tmp_path)).base_digest
    )
    with torch.device("meta"), Init(RESIDUAL, NF4, calibration=SAMPLE):
        assert report(AutoModelForCausalLM.from_config(llama_config())).base_digest is None


class Adding(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.up_proj, self.down_proj, self.in_place = nn.Linear(32, 64), nn.Linear(64, 32), in_place

    def forward(self, x):
        change = self.down_proj(self.up_proj(x).relu())
        return x.add_(change) if self.in_place else x + change


class ByHand(nn.Module):
    def __init__(self, order=lambda ids: (1, 0), in_place=False):
        super().__init__()
        self.embed, self.order = nn.Embedding(VOCAB, 32), order
        self.blocks = nn.ModuleList(Adding(in_place) for _ in range(2))

    def forward(self, ids):
        x = self.embed(ids)
        for index in self.order(ids):
            x = self.blocks[index](x)
        return x


def by_hand(build=ByHand, **options):
    torch.manual_seed(0)
    with Init(LORA, NF4, device="cpu", calibration=SAMPLE):
        return build(**options)


def test_a_model_built_by_hand_is_calibrated_in_the_order_in_which_it_runs():
    model, writing = (optlinear.init_lora(by_hand(in_place=in_place)) for in_place in (False, True))
    assert report(model).base_digest == report(writing).base_digest is not None
    torch.manual_seed(0)
    original = ByHand()
    torch.manual_seed(0)
    with Init(LORA, NF4, device="cpu"):
        without = optlinear.init_lora(ByHand())
    assert (model(SAMPLE) - original(SAMPLE)).norm() < 0.85 * (without(SAMPLE) - original(SAMPLE)).norm()
    with pytest.raises(StateError, match="whole model"):
        by_hand().blocks[0].up_proj.init_lora()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"build": Adding, "in_place": False}, "no list of repeated blocks"),
        ({"order": lambda ids: (0, 1, 0)}, "runs blocks.0 more than once"),
        ({"order": lambda ids: ()}, "reach none of the blocks"),
        ({"order": lambda ids: (0, 1) if len(ids) > 8 else (1, 0)}, "depends on the input"),
        ({"order": lambda ids: (0, 2)}, "could not be run.*IndexError"),
    ],
)
def test_blocks_that_cannot_be_run_one_at_a_time_are_refused_and_nothing_is_lost(options, message):
    model = by_hand(**options)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(UnsupportedError, match=message):
        optlinear.init_lora(model)
    close(model.state_dict(), before, 0)
    assert not any(module._forward_pre_hooks for module in model.modules()) and torch.is_grad_enabled()


def test_a_refused_model_that_switches_gradients_leaves_them_on(llama, monkeypatch):
    def twice(self, input_ids, **options):
        with torch.set_grad_enabled(False):
            return stock(self, input_ids, **options), stock(self, input_ids, **options)

    stock = transformers.LlamaModel.forward
    monkeypatch.setattr(transformers.LlamaModel, "forward", twice)
    with torch.enable_grad():
        with pytest.raises(UnsupportedError, match="more than once"):
            calibrated(llama)
        assert torch.is_grad_enabled()


def test_a_sample_or_a_checkpoint_that_does_not_fit_is_refused(llama, tmp_path):
    with pytest.raises(ConfigError, match=f"token id {VOCAB}, but the model has {VOCAB}"):
        calibrated(llama, data=SAMPLE + 1)
    with pytest.raises(UnsupportedError, match=r"up to 64 tokens.*seq_len"):
        calibrated(save_random(gpt2_config(n_positions=16), tmp_path / "short"))
    with pytest.raises(ConfigError, match="quantized already"):
        calibrated(ROOT / "tests/fixtures/v1/base")
    broken = plain(llama)
    broken.model.layers[0].mlp.up_proj.weight.data *= 60000
    broken.save_pretrained(tmp_path / "overflows")
    with pytest.raises(NonFiniteError, match=r"layers\.0\.mlp\.down_proj.*bfloat16"):
        calibrated(tmp_path / "overflows", dtype=torch.float16)


def test_the_plan_has_one_block_and_the_sample_whatever_the_depth(llama, capsys):
    def beyond(depth, data):
        config = llama_config(
            hidden_size=16384,
            intermediate_size=53248,
            num_attention_heads=128,
            num_key_value_heads=8,
            num_hidden_layers=depth,
        )
        found = optlinear.plan(config, RESIDUAL, NF4, calibration=data)
        return found.calibration_bytes - found.base_bytes - found.dense_bytes

    texts = ["never read"]
    assert beyond(1, texts) == beyond(3, texts)
    block = 16384 * (2 * 16384 + 2 * 1024 + 3 * 53248)
    assert 2.56 * block < beyond(1, texts) < 2.56 * block + 7e9
    more = beyond(1, CalibrationConfig(texts, max_tokens=65536)) - beyond(
        1, CalibrationConfig(texts, max_tokens=32768)
    )
    assert more == 2 * 32768 * 16384 * 2
    assert optlinear.plan(llama, LORA, NF4).calibration_bytes == 0
    assert cli.main(["plan", str(llama), "--format", "nf3", "--calibration-tokens", "4096"]) == 0
    assert "While calibrating" in capsys.readouterr().out

"""Freezing by pattern, and optimizers built from a config, against the same thing written by hand."""

import logging

import lightning
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from optlinear.errors import ConfigError
from optlinear.training.optimizers import configure_optimizers, freeze_and_subset, is_frozen

ADAMW = {"_target_": "torch.optim.AdamW", "lr": 0.01, "betas": [0.8, 0.9], "weight_decay": 0.1}
HALVING = {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5}


class Regressor(lightning.LightningModule):
    def __init__(self, cfg=None):
        super().__init__()
        torch.manual_seed(0)
        self.cfg = cfg
        self.encoder = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64))
        self.head = nn.Linear(64, 1)

    def training_step(self, batch):
        return (self.head(self.encoder(batch)) - batch.sum(1, keepdim=True)).pow(2).mean()

    def configure_optimizers(self):
        return configure_optimizers(self)


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def fit(model, batches, folder, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(batches, batch_size=None), **options)
    return trainer


@pytest.fixture
def batches():
    return list(torch.randn(4, 16, 8, generator=torch.Generator().manual_seed(1)))


def test_excluded_names_are_frozen_unless_kept(caplog):
    model = Regressor()
    with caplog.at_level(logging.INFO, "optlinear"):
        rest = freeze_and_subset(model.named_parameters(), [r"encoder\."], [r".*1\.bias"])
    assert trainable(model) == ["encoder.1.bias", "head.weight", "head.bias"]
    assert [id(p) for p in rest] == [id(model.get_parameter(name)) for name in trainable(model)]
    assert "129 of 4,801 parameters (2.69%)" in caplog.text
    assert is_frozen(model.encoder[0]) and not is_frozen(model.encoder) and is_frozen(nn.ReLU())


@pytest.mark.parametrize(("exclude", "keep"), [(["head", "weight"], []), (["head"], ["weight"])])
def test_a_pattern_that_matches_nothing_is_refused_and_nothing_is_frozen(exclude, keep):
    model = Regressor()
    with pytest.raises(ConfigError, match="'weight' matched no parameter"):
        freeze_and_subset(model.named_parameters(), exclude, keep)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_keep_pattern_does_not_thaw_and_one_string_is_one_pattern():
    model = Regressor()
    model.head.bias.requires_grad_(False)
    freeze_and_subset(model.named_parameters(), "encoder", "head")
    assert trainable(model) == ["head.weight"]


def test_tied_parameter_is_matched_by_either_name():
    model = Regressor({"optimizer": ADAMW, "freeze_params": ["twin"]})
    model.twin = model.head
    [group] = configure_optimizers(model)["optimizer"].param_groups
    assert is_frozen(model.head) and len(group["params"]) == 4


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (None, "model.cfg"),
        ({"lr": 1}, "cfg.optimizer is None"),
        ({"optimizer": {"lr": 1}}, "_target_"),
        ({"optimizer": {"_target_": "torch.optim.Adamm"}}, "torch.optim.Adamm"),
        ({"optimizer": {"_target_": "builtins.list"}}, "must be a torch optimizer"),
        ({"optimizer": ADAMW, "lr_scheduler": "cosine", "freeze_params": ["head"]}, "cfg.lr_scheduler"),
        ({"optimizer": ADAMW, "freeze_params": [".*"]}, "Nothing is left to train"),
        ({"optimizer": ADAMW, "freeze_params": ["head", "*.bias"]}, r"exclude pattern '\*\.bias'"),
        ({"optimizer": ADAMW, "freeze_params": ["head"], "prevent_freeze_params": ["("]}, "keep pattern"),
    ],
)
def test_bad_config_is_refused_and_freezes_nothing(cfg, message):
    model = Regressor(cfg)
    with pytest.raises(ConfigError, match=message):
        configure_optimizers(model)
    assert len(trainable(model)) == 6


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
def test_lightning_fit_equals_a_plain_loop(wrap, batches, tmp_path):
    cfg = {
        "optimizer": ADAMW,
        "lr_scheduler": HALVING,
        "freeze_params": ["encoder"],
        "prevent_freeze_params": [r"encoder\.1"],
    }
    model, expected = Regressor(wrap(cfg)), Regressor()
    trainer = fit(model, batches, tmp_path)

    parameters = [*expected.encoder[1].parameters(), *expected.head.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.5**step
        optimizer.zero_grad()
        expected.training_step(batch).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == 4


def test_result_has_lightning_keys_and_resolves_interpolations():
    cfg = OmegaConf.create({"rate": 0.25, "optimizer": {**ADAMW, "lr": "${rate}"}, "lr_scheduler": HALVING})
    result = configure_optimizers(Regressor(cfg))
    assert result["lr_scheduler"].pop("scheduler").optimizer is result["optimizer"]
    assert result["lr_scheduler"] == {"interval": "step", "frequency": 1}
    assert result["optimizer"].defaults["lr"] == 0.25
    assert list(configure_optimizers(Regressor({"optimizer": ADAMW, "lr_scheduler": None}))) == ["optimizer"]


def test_8bit_optimizer_follows_adamw(batches, tmp_path):
    small = Regressor({"optimizer": {**ADAMW, "_target_": "bitsandbytes.optim.AdamW8bit"}})
    full, start = Regressor({"optimizer": ADAMW}), Regressor().encoder[1].weight
    [optimizer] = fit(small, batches, tmp_path).optimizers
    fit(full, batches, tmp_path)
    assert optimizer.state[small.encoder[1].weight]["state1"].dtype == torch.uint8
    error = (small.encoder[1].weight - full.encoder[1].weight).norm()
    assert error < 0.1 * (full.encoder[1].weight - start).norm()


def test_lightning_trains_only_the_adapters_that_are_not_frozen(tmp_path):
    from optlinear import Init, LoRAConfig, QuantizationConfig

    class Tuner(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return configure_optimizers(self)

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).save_pretrained(tmp_path)
    tuner = Tuner()
    with Init(LoRAConfig(lora_r=4), QuantizationConfig(format="nf4"), device="cpu"):
        tuner.model = AutoModelForCausalLM.from_pretrained(tmp_path).train()
    tuner.cfg = {"optimizer": ADAMW, "freeze_params": [r".*layers\.0\."]}
    before = {name: p.detach().clone() for name, p in tuner.named_parameters() if p.requires_grad}
    fit(tuner, list(torch.randint(50, (3, 2, 8))), tmp_path)
    moved = {name for name, value in before.items() if not torch.equal(value, tuner.get_parameter(name))}
    assert moved == {name for name in before if "layers.1." in name} and len(moved) == 14

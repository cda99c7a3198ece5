"""Checkpoints with their own code, in the style of transformers 4. The answer is the class built by hand."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

import optlinear
from optlinear import Init, UnsupportedError, report
from tests.support import LORA, NF4, close, load, perturb

SOURCE = """
import torch, transformers
from torch import nn

class Config(transformers.PretrainedConfig):
    model_type = "old"

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = {linear}
        self.gain = nn.Parameter(torch.full((160,), 1.5))
        self.rate = torch.linspace(0, 1, 3)[1].item() * torch.ones(2).sum().item()
        self.offset = torch.arange(160.0) / 160
        self.register_buffer("inv_freq", 0.5 ** torch.arange(160.0), persistent=False)
        self.register_buffer("order", torch.arange(159, -1, -1), persistent=False)
        self.register_buffer("mask", torch.ones(200, 200, dtype=torch.bool).tril(), persistent=False)
        self.register_buffer("excused", torch.tensor(3.0))
        self.register_buffer("cache", torch.empty(4), persistent=False)
        {more}

    def forward(self, x):
        y = self.proj(x) * self.gain * self.rate + (self.inv_freq + self.offset).to(x.dtype) * self.excused
        return x + (y[..., self.order] * self.mask[80, :160]).to(x.dtype)

class Model(transformers.PreTrainedModel):
    config_class = Config
    _keys_to_ignore_on_load_missing = ["excused"]

    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.ModuleList([Block(), Block()])
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.normal_(0, 0.02)
        elif isinstance(module, Block) and module.proj.bias is not None:
            module.proj.bias.data.zero_()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x
"""
LINEARS = ["nn.Linear(160, 160)", "nn.utils.skip_init(nn.Linear, 160, 160)"]
X = torch.randn(3, 160, generator=torch.Generator().manual_seed(0))


def write(folder, linear=LINEARS[0], more=""):
    """Returns the model that the folder holds."""
    (folder / "modeling_old.py").write_text(SOURCE.format(linear=linear, more=more))
    classes = {"AutoConfig": "modeling_old.Config", "AutoModel": "modeling_old.Model"}
    classes["AutoModelForCausalLM"] = classes["AutoModel"]
    (folder / "config.json").write_text(json.dumps({"model_type": "old", "auto_map": classes}))
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model = perturb(get_class_from_dynamic_module("modeling_old.Model", folder)(config))
    state = {key: t for key, t in model.state_dict().items() if "excused" not in key}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return model


def load_remote(folder, *configs, **options):
    return load(folder, *configs, auto=AutoModel, trust_remote_code=True, **options)


@pytest.mark.parametrize("linear", LINEARS)
@pytest.mark.parametrize("adapter", [None, LORA])
def test_buffers_keep_their_constructed_values_and_weights_their_loaded_ones(linear, adapter, tmp_path):
    expected = write(tmp_path, linear)
    torch.manual_seed(0)
    model = load_remote(tmp_path, adapter)
    close(model(X), expected(X))
    assert not model.layers[0].cache.any()
    assert len(report(model).adapted) == 2 * (adapter is not None)


@pytest.mark.parametrize("linear", LINEARS)
def test_from_config_gives_the_constructors_buffers_and_the_models_own_weights(linear, tmp_path):
    expected = write(tmp_path, linear)
    with Init(LORA, device="cpu"):
        model = AutoModel.from_config(expected.config, trust_remote_code=True)
    for ours, theirs in zip(model.layers, expected.layers, strict=True):
        assert ours.proj.full_weight().std().item() == pytest.approx(0.02, rel=0.05)
        assert ours.gain.eq(1.5).all() and not ours.proj.bias.any()
        theirs.load_state_dict({"proj.weight": ours.proj.full_weight()} | ours.state_dict(), strict=False)
    close(model(X), expected(X))
    assert (
        optlinear.plan(tmp_path, LORA, dtype=torch.float32, trust_remote_code=True).base_bytes
        == report(model).base_bytes
    )


def test_a_packed_base_takes_the_models_code_along(tmp_path, tmp_path_factory):
    write(tmp_path)
    model, packed = load_remote(tmp_path, None, NF4), tmp_path_factory.mktemp("packed")
    optlinear.save_base(model, packed)
    close(load_remote(packed, None)(X), model(X), 0)


def test_a_tensor_that_nothing_can_set_is_refused_by_name(tmp_path):
    write(tmp_path, more='self.register_buffer("derived", self.proj.weight.detach() > 0, persistent=False)')
    with pytest.raises(UnsupportedError, match=r"layers\.0\.derived"):
        load_remote(tmp_path)


@pytest.mark.parametrize("adapter", [None, LORA])
def test_a_model_that_begins_with_a_packed_layer_has_that_layers_dtype_and_device(adapter, tmp_path):
    write(tmp_path, "nn.Linear(160, 160, bias=False)", "del self.gain; self.gain = 1.5")
    model = load_remote(tmp_path, adapter, NF4, dtype=torch.bfloat16)
    assert (model.dtype, model.device) == (torch.bfloat16, torch.device("cpu"))
    assert model(X.to(model.dtype)).isfinite().all()
    assert (model.half().dtype, model.to("meta").device) == (torch.float16, torch.device("meta"))

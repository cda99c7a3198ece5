"""Each field of PEFT's `LoraConfig`, and each of its starts, works as in PEFT or is refused with advice."""

import copy
import dataclasses
import typing

import peft
import pytest
import torch
from peft.tuners.lora import config as lora

import optlinear
from optlinear import ConfigError, UnsupportedError
from optlinear.errors import NotOursError
from optlinear.foreign import adapter_config
from tests.support import close, load, logits, perturb, plain, trainable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Q = {"target_modules": ["q_proj"]}
# For each field a value that is not its default, with the other fields that it needs.
OURS = {
    "r": {"r": 3},
    "lora_alpha": {"lora_alpha": 20},
    "lora_dropout": {"lora_dropout": 0.3},
    "use_rslora": {"use_rslora": True},
    "use_dora": {"use_dora": True},
    "rank_pattern": {"rank_pattern": {"v_proj": 2}},
    "alpha_pattern": {"alpha_pattern": {"v_proj": 2}},
    "target_modules": {"target_modules": r".*\.1\..*up_proj"},
    "exclude_modules": {"exclude_modules": ["v_proj"]},
    "target_parameters": {"target_modules": [], "target_parameters": ["o_proj.weight"]},
    "layers_to_transform": {"layers_to_transform": 1, **Q},
    "layers_pattern": {"layers_to_transform": [0], "layers_pattern": "layers", **Q},
    "bias": {"bias": "all"},
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "trainable_token_indices": {"trainable_token_indices": [4, 7]},
    "ensure_weight_tying": {"ensure_weight_tying": True, "modules_to_save": ["embed_tokens"]},
    "inference_mode": {"inference_mode": True, "modules_to_save": ["lm_head"]},
    "init_lora_weights": {"init_lora_weights": False},
    "eva_config": {"init_lora_weights": "eva", "eva_config": peft.EvaConfig(rho=1.5)},
}
# These change nothing in PEFT's model either, with the other fields as they are.
WITHOUT_EFFECT = {
    "task_type": "CAUSAL_LM",
    "peft_type": "LORA",
    "peft_version": "0.22.0",
    "auto_mapping": {"base_model_class": "LlamaForCausalLM"},
    "base_model_name_or_path": "another",
    "revision": "main",
    "fan_in_fan_out": True,
    "megatron_core": "another.core",
    "qalora_group_size": 4,
    "runtime_config": peft.LoraRuntimeConfig(ephemeral_gpu_offload=True),
    "loftq_config": peft.LoftQConfig(),
    "corda_config": lora.CordaConfig(),
    "astra_config": lora.AstraConfig(),
    "lora_ga_config": lora.LoraGAConfig(),
}
ON_TOP = {
    "lora_bias": True,
    "layer_replication": [(0, 2), (1, 2)],
    "alora_invocation_tokens": [5],
    "velora_config": lora.VeloraConfig(),
    "monteclora_config": lora.MontecloraConfig(),
    "use_bdlora": lora.BdLoraConfig(["q_proj"], ["v_proj"], 2),
    # Only `peft.create_arrow_model` can build such a model.
    "arrow_config": lora.ArrowConfig(),
}
IMPOSSIBLE = {"kasa_config": lora.KasaConfig(), "megatron_config": {"size": 2}, "use_qalora": True}

OUR_STARTS = [True, False, None, "gaussian", "orthogonal", "nora", "eva", "olora", "pissa", "pissa_niter_3"]
STARTS_ON_TOP = ["mica"]
IMPOSSIBLE_STARTS = ["corda", "astra", "loftq", "lora_ga"]


def test_every_field_and_start_is_listed_here():
    fields = {field.name: field for field in dataclasses.fields(peft.LoraConfig)}
    assert sorted([*OURS, *WITHOUT_EFFECT, *ON_TOP, *IMPOSSIBLE]) == sorted(fields)
    _, named = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])
    starts = {start.replace("[number of iters]", "3") for start in typing.get_args(named)}
    assert starts <= {*OUR_STARTS, *STARTS_ON_TOP, *IMPOSSIBLE_STARTS}
    assert "pissa" in starts


def sizes(model):
    return sorted(p.numel() for p in trainable(model).values())


@pytest.mark.parametrize("fields", [*OURS.values(), WITHOUT_EFFECT], ids=[*OURS, "those without effect"])
def test_a_field_of_ours_trains_what_peft_trains(tied, fields, tmp_path):
    config = peft.LoraConfig(**fields)
    model, stock = load(tied, config), peft.get_peft_model(plain(tied), copy.deepcopy(config))
    assert sizes(model) == sizes(stock)
    rates = [{m.p for m in one.modules() if isinstance(m, torch.nn.Dropout)} for one in (model, stock)]
    assert rates[0] == rates[1]
    # The values go into the model that the config made, so its scales count too.
    values = peft.get_peft_model_state_dict(perturb(stock), save_embedding_layers=False)
    if "init_lora_weights" not in fields and "inference_mode" not in fields:
        peft.set_peft_model_state_dict(model, values)
        close(logits(model), logits(stock), 1e-4)


@pytest.mark.parametrize("start", OUR_STARTS)
def test_a_start_of_ours_changes_the_model_only_where_pefts_does(llama, start):
    config = peft.LoraConfig(init_lora_weights=start, **Q)
    model, base = plain(llama), logits(plain(llama))
    optlinear.add_adapter(model, config, "default")
    stock = peft.get_peft_model(plain(llama), config)
    for look in (
        lambda one: torch.allclose(logits(one), base, atol=1e-4),
        lambda one: [bool(p.any()) for p in trainable(one).values()],
    ):
        assert look(model) == look(stock)


@pytest.mark.parametrize(
    "fields", [*({name: value} for name, value in ON_TOP.items()), {"init_lora_weights": "mica"}], ids=str
)
def test_what_only_stock_peft_has_is_sent_there_and_works(llama, fields):
    config = peft.LoraConfig(task_type="CAUSAL_LM", **fields)
    with pytest.raises(NotOursError, match=f"{next(iter(fields))}.*use PEFT on top"):
        adapter_config(config)
    if "arrow_config" not in fields:
        found = []
        for base in (plain(llama), load(llama, None, init={"embedding_format": "dense"})):
            torch.manual_seed(0)
            found.append(logits(perturb(peft.get_peft_model(base, copy.deepcopy(config)))))
        close(*found, 1e-4)


def test_adapter_classes_that_the_user_registered_are_stock_pefts():
    config = peft.LoraConfig()
    config._register_custom_module({torch.nn.Linear: peft.tuners.lora.Linear})
    with pytest.raises(NotOursError, match="registered"):
        adapter_config(config)


@pytest.mark.parametrize(
    "fields",
    [
        *({name: value} for name, value in IMPOSSIBLE.items()),
        *({"init_lora_weights": start} for start in (*IMPOSSIBLE_STARTS, "pissa_niter_x", "nonsense")),
        {"layer_replication": [(0, 2)], "init_lora_weights": "pissa"},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_what_nothing_can_serve_is_not_sent_to_stock_peft(fields):
    config = peft.LoraConfig()
    vars(config).update(fields)
    with pytest.raises(ConfigError, match=f"{next(iter(fields))}.*(Leave|LoRA takes|Give Init)") as raised:
        adapter_config(config)
    assert not isinstance(raised.value, NotOursError)


def test_stock_peft_is_stopped_before_it_rewrites_a_packed_weight(llama):
    model = load(llama, None, init={"embedding_format": "dense"})
    for fields in ({"kasa_config": lora.KasaConfig()}, {"init_lora_weights": "olora"}):
        with pytest.raises(UnsupportedError, match=f"{next(iter(fields))}.*skip_modules"):
            peft.get_peft_model(model, peft.LoraConfig(**fields))
    assert not any("lora" in name for name, _ in model.named_modules())

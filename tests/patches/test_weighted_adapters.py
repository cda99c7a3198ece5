"""`add_weighted_adapter`, against stock PEFT's and against sums of dense weights."""

import typing

import peft
import pytest
import torch

import optlinear
from optlinear import ConfigError, LoRAConfig, PVeRAConfig
from optlinear.patches.peft.combining import KINDS
from tests.patches.twins import peft_twin
from tests.support import LORA, NF4, close, decoded_twin, load, logits, perturb, trainable

BOTH, WEIGHTS = ["default", "other"], [0.7, -0.4]


def with_other(model, config):
    optlinear.add_adapter(perturb(model), config, "other")
    optlinear.set_adapter(model, "other")
    optlinear.set_adapter(perturb(model, 2), "default")
    return model


def logits_with(model, name):
    model.set_adapter(name)
    result = logits(model)
    model.set_adapter("default")
    return result


def dense(model, *names):
    return model.merge_and_unload(adapter_names=list(names)).state_dict()


@pytest.fixture(scope="module")
def pair(llama, tmp_path_factory):
    config = LoRAConfig(4, 3, use_rslora=True, target_mods=["q_proj", "down_proj", "embed_tokens"])
    model, folder = with_other(load(llama, quant=NF4), config), tmp_path_factory.mktemp("other")
    twin = peft_twin(model)
    optlinear.save_adapter(model, folder, "other")
    twin.load_adapter(folder, "other")
    return model, twin


def test_the_kinds_are_pefts():
    hints = typing.get_type_hints(peft.LoraModel.add_weighted_adapter)
    assert {*KINDS} == {*typing.get_args(hints["combination_type"])}


# With a density of 1 DARE draws nothing, and so can be compared.
CASES = {kind: {"combination_type": kind, "density": 1 if "dare" in kind else 0.5} for kind in KINDS}
CASES["low_rank"] = {"svd_rank": 2}
CASES["high_rank"] = {"svd_rank": 12, "svd_full_matrices": False}
CASES["clamped"] = {"svd_clamp": 0.9}
CASES["frequency"] = {"combination_type": "ties", "density": 0.6, "majority_sign_method": "frequency"}


@pytest.mark.filterwarnings("ignore:The density")
@pytest.mark.parametrize("name", CASES)
def test_each_kind_equals_pefts(name, pair):
    model, twin = pair
    shell = optlinear.as_peft(model)
    for one in ((model, shell, shell.base_model)[len(name) % 3], twin):
        one.add_weighted_adapter(BOTH, WEIGHTS, name, **CASES[name])
    assert model.active_adapters() == ["default"]
    assert all(".default." in key for key in trainable(model))
    close(logits_with(model, name), logits_with(twin, name), 2e-4)
    for one in pair:
        one.delete_adapter(name)


def test_a_lone_adapter_is_only_scaled(pair):
    with pytest.warns(UserWarning, match="lone adapter"):
        for one in pair:
            one.add_weighted_adapter(["other"], [-2], "lone", svd_rank=1)
    close(*(logits_with(one, "lone") for one in pair), 2e-4)


def test_dare_keeps_its_share_and_rescales_it(pair):
    model = pair[0]
    model.add_weighted_adapter(BOTH, [0.5, 0], "dropped", "dare_linear", density=0.25)
    source, result = (
        torch.cat([t.flatten() for key, t in model.get_adapter_state_dict(name).items() if "up_proj" in key])
        for name in ("default", "dropped")
    )
    close(result, source * result.ne(0) / 0.25)
    assert 0.2 < result.ne(0).float().mean() < 0.3


TIED = peft.LoraConfig(r=2, target_modules=["embed_tokens"], ensure_weight_tying=True)


@pytest.mark.parametrize(
    ("base", "first", "second"),
    [
        ("mixtral", LORA, LoRAConfig(2)),
        ("tied", TIED, TIED),
        (
            "gpt2",
            LoRAConfig(2, rank_pattern={"c_fc": 6}),
            LoRAConfig(3, target_mods=["c_fc"], bias="lora_only"),
        ),
        (
            "llama",
            LoRAConfig(2, trainable_token_indices=[5, 6], modules_to_save=["lm_head"]),
            LoRAConfig(2, trainable_token_indices=[6, 7]),
        ),
    ],
    indirect=["base"],
    ids=["experts", "tied tables", "ranks and biases", "copies and rows"],
)
def test_cat_is_the_weighted_sum_of_all_changes_and_opens_again(base, first, second, tmp_path):
    model = with_other(load(base, first, NF4), second)
    model.add_weighted_adapter(BOTH, WEIGHTS, "sum", "cat")
    bare, one, two = dense(model), dense(model, "default"), dense(model, "other")
    expected = {key: w + 0.7 * (one[key] - w) - 0.4 * (two[key] - w) for key, w in bare.items()}
    close(dense(model, "sum"), expected)
    optlinear.save_adapter(model, tmp_path, "sum")
    for again in (load(tmp_path, None), peft.PeftModel.from_pretrained(decoded_twin(model, base), tmp_path)):
        close(logits(again), logits_with(model, "sum"), 1e-4)


def test_the_repair_of_a_loftq_start_counts_once(llama, tmp_path):
    model = load(llama, LoRAConfig(2, init="loftq", target_mods=["q_proj"]), NF4)
    repaired, bare = dense(model, "default"), dense(model)
    with_other(model, LORA).add_weighted_adapter(BOTH, WEIGHTS, "sum", "cat")
    one, two = dense(model, "default"), dense(model, "other")
    changes = {key: 0.7 * (one[key] - w) - 0.4 * (two[key] - bare[key]) for key, w in repaired.items()}
    close(dense(model, "sum"), {key: repaired[key] + change for key, change in changes.items()})
    optlinear.save_adapter(model, tmp_path, "sum")
    close(logits(load(tmp_path, None)), logits_with(model, "sum"))
    # The file is for the original weights, which need no repair.
    stock = peft.PeftModel.from_pretrained(decoded_twin(model, llama), tmp_path).merge_and_unload()
    close(stock.state_dict(), {key: bare[key] + change for key, change in changes.items()})


@pytest.fixture(scope="module")
def crowded(llama):
    model = load(llama, LoRAConfig(4, modules_to_save=["norm"]))
    others = {"other": LoRAConfig(2), "dora": LoRAConfig(4, use_dora=True), "pvera": PVeRAConfig(r=4)}
    for name, config in (others | {"copy": LoRAConfig(4, modules_to_save=["norm"])}).items():
        optlinear.add_adapter(model, config, name)
    return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adapters": ["default", "absent"]}, "no adapter 'absent'"),
        ({"adapters": ["default", "dora"]}, "DoRA"),
        ({"adapters": ["default", "pvera"]}, "PVeRA"),
        ({"adapters": ["default", "copy"]}, "modules_to_save"),
        ({"weights": [1]}, "a weight for each"),
        ({"weights": [1, float("nan")]}, "finite"),
        ({"adapter_name": "other"}, "already"),
        ({"combination_type": "mean"}, "one of"),
        ({"combination_type": "linear"}, "equal ranks"),
        ({"combination_type": "ties_svd"}, "needs a density"),
        ({"svd_rank": 10**9}, "svd_rank"),
    ],
)
def test_what_cannot_be_combined_raises_and_changes_nothing(changes, message, crowded):
    keys = list(crowded.state_dict())
    with pytest.raises(ConfigError, match=message):
        crowded.add_weighted_adapter(
            **{"adapters": BOTH, "weights": WEIGHTS, "adapter_name": "new"} | changes
        )
    assert list(crowded.state_dict()) == keys

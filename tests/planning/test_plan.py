import json
import tomllib
from functools import partial

import pytest
import torch

from optlinear import ActivationConfig, ConfigError, Init, LoRAConfig, PVeRAConfig, plan, report
from optlinear.cli import main
from tests.support import LORA, NF4, ROOT, load, plain

CONFIGS = ROOT / "examples/configs"


@pytest.mark.parametrize(
    ("base", "adapter", "quant"),
    [
        ("tied", LORA, NF4),
        ("gpt2", LoRAConfig(4, modules_to_save=["lm_head"], offload=True, offload_ratio=0.4), None),
        ("mixtral", LoRAConfig(2, target_mods=["experts"]), NF4),
        ("llama", PVeRAConfig(r=8), NF4),
        ("llama", LoRAConfig(4, use_dora=True), NF4),
    ],
    indirect=["base"],
)
def test_the_plan_equals_a_real_load(base, adapter, quant):
    model = load(base, adapter, quant, dtype=torch.bfloat16)
    real = report(model)
    for planned in (plan(base, adapter, quant, dtype=torch.bfloat16), plan(model, adapter, quant)):
        for field in (
            "base_bytes",
            "offloaded_bytes",
            "dense_bytes",
            "adapter_bytes",
            "trainable_parameters",
            "total_parameters",
        ):
            assert getattr(planned, field) == getattr(real, field), field


def test_405b_fits_eight_devices(capsys):
    arguments = ["plan", str(CONFIGS / "llama-3.1-405b.json"), "--format", "NF4", "--world-size", "8"]
    assert main([*arguments, "--memory", "80 GB", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    weights = 126 * 16384 * (2 * 16384 + 2 * 1024 + 3 * 53248)
    assert result["base_bytes"] == weights * 4.5 / 8 / 8 <= 28.3e9
    # At 8.25 bits the base alone would fit, but not beside the rest of the 53 GB that NF4 needs.
    assert {o["format"] for o in result["fits"] if o["offload_ratio"] == 0} >= {"nf4", "fp6"}
    assert all(o["offload_ratio"] > 0 for o in result["fits"] if o["format"] == "int8")
    assert ("nf4", 8, 0) in [(o["format"], o["shards"], o["offload_ratio"]) for o in result["fits"]]
    assert all(option["offload_ratio"] > 0 for option in result["fits"] if option["format"] == "dense")


@pytest.mark.parametrize(("name", "parameters"), [("mixtral-8x7b", 46.7e9), ("deepseek-v3", 671e9)])
def test_experts_are_planned_as_packed(name, parameters):
    planned = plan(CONFIGS / f"{name}.json", None, NF4, 8)
    assert planned.total_parameters == pytest.approx(parameters, rel=0.002)
    assert planned.base_bytes == pytest.approx(parameters * 4.5 / 8 / 8, rel=0.01)


def test_405b_fits_40_gb_with_offloaded_checkpoints_and_sharded_tables():
    options = {"activations": ActivationConfig(offload=True), "embedding_format": "dense"}
    usual, lean = (
        plan(CONFIGS / "llama-3.1-405b.json", LoRAConfig(16, 16, 8), NF4, 8, zero_stage=2, **o)
        for o in ({}, options)
    )
    tables, checkpoints = 2 * 128256 * 16384 * 2, 126 * 2048 * 16384 * 2
    assert (usual.dense_bytes - lean.dense_bytes, lean.base_bytes - usual.base_bytes) == (tables, tables / 8)
    assert lean.host_bytes - usual.host_bytes == checkpoints and lean.total_bytes < 40e9 < usual.total_bytes


def test_each_longest_context_fits_with_its_settings_and_a_longer_one_does_not(capsys):
    config = CONFIGS / "mixtral-8x7b.json"
    arguments = ["plan", str(config), "--format", "nf4", "--batch-size", "2", "--memory", "40GB"]
    assert main([*arguments, "--json"]) == main(arguments) == 0
    result, printed = json.JSONDecoder().raw_decode(text := capsys.readouterr().out)
    assert f"as nf4: {result['longest_context']:,} tokens" in text[printed:]
    offload = {"activations": ActivationConfig(offload=True)}
    both = offload | {"embedding_format": "nf4"}
    ways = [(0, {}), (0, offload), (0, both), (1, both)]
    for context, (ratio, options) in zip(result["contexts"], ways, strict=True):
        assert all(name in " ".join(context["settings"]) for name in options)
        adapter = LoRAConfig(16, offload=ratio > 0, offload_ratio=ratio)
        lengths = context["seq_len"], context["seq_len"] + 128
        fits, too_long = (plan(config, adapter, NF4, batch_size=2, seq_len=n, **options) for n in lengths)
        assert fits.total_bytes <= 36e9 < too_long.total_bytes
    assert (
        main(["plan", str(config), "--memory", "1GB"]) == 0 and "No context fits" in capsys.readouterr().out
    )


def test_a_budget_adds_the_blocks_that_fit_and_auto_stays_within_the_device(capsys):
    config = CONFIGS / "llama-3.1-8b.json"
    planned = partial(plan, config, LoRAConfig(16), NF4)
    usual, some = planned(), planned(activations=ActivationConfig(budget="4GB"))
    assert 0 < some.kept_blocks < 32 and 3e9 < some.total_bytes - usual.total_bytes <= 4e9
    assert "keep their activations" not in repr(usual)
    arguments = ["plan", str(config), "--format", "nf4", "--activation-budget", "auto"]
    assert main(arguments) == 1 and "--memory 80GB" in capsys.readouterr().err
    assert main([*arguments, "--memory", "80GB"]) == 0
    assert "32 of 32 blocks keep their activations" in capsys.readouterr().out
    tight = planned(activations=ActivationConfig(budget="auto"), memory="16GB")
    assert 0 < tight.kept_blocks < 32 and usual.total_bytes < tight.total_bytes < 0.9 * 16e9


def test_the_command_prints_tables_and_plain_errors(llama, capsys):
    assert main(["plan", str(llama), "--memory", "1GiB"]) == main(["env"]) == 0
    printed = capsys.readouterr().out
    assert all(
        words in printed for words in ("Gather buffers", "Settings that fit", "transformers", "kernels: ")
    )
    assert main(["plan", str(llama), "--world-size", "4", "--sharding", "3"]) == 1
    assert "divisor" in capsys.readouterr().err


def test_a_config_that_has_been_saved_is_planned_as_its_folder_is(llama, tmp_path):
    model = plain(llama)
    model.save_pretrained(tmp_path)
    assert plan(model.config, None, NF4).base_bytes == plan(llama, None, NF4).base_bytes


@pytest.mark.parametrize(
    ("part", "field", "value"),
    [("vision_config", "num_hidden_layers", 10**7), ("text_config", "intermediate_size", -8)],
)
def test_the_limits_hold_inside_a_nested_config(part, field, value, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", part: {field: value}}))
    with pytest.raises(ValueError, match=f"{field}={value}"):
        plan(tmp_path)


def test_the_command_prints_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"optlinear {declared}\n"


def test_the_plan_of_sharded_experts_compares_both_ways(capsys):
    lora = LoRAConfig(16, base_weight_sharding=8, target_mods=["experts", "o_proj"])
    sizes = partial(plan, CONFIGS / "deepseek-v3.json", lora, NF4, 8)
    gathered, sent = sizes(), sizes(expert_parallel=True)
    assert sent.expert_ways == gathered.expert_ways
    ways = sent.expert_ways
    assert (ways.sending.total_bytes, ways.gathering.total_bytes) == (sent.total_bytes, gathered.total_bytes)
    # 58 blocks, 8 rows a token of which 7 leave, and there and back in each of three passes.
    assert sent.token_traffic_bytes == 58 * 2048 * 7 * 7168 * 2 * 6
    assert sent.total_bytes < 72e9 and sent.optimizer_bytes < gathered.optimizer_bytes / 7
    assert ways.better == "sending" and 16000 < ways.most_tokens < 20000
    assert "Gathering is better here" in str(sizes(seq_len=ways.most_tokens + 1))
    with pytest.raises(ConfigError, match="stage 3"):
        sizes(expert_parallel=True, zero_stage=3)
    assert main(["plan", str(CONFIGS / "mixtral-8x7b.json"), "--world-size", "8", "--expert-parallel"]) == 0
    assert "Traffic per step: tokens" in capsys.readouterr().out


def test_expert_parallelism_needs_experts_and_other_ranks(llama, mixtral):
    with pytest.raises(ConfigError, match="this model has none"):
        plan(llama, LORA, expert_parallel=True)
    for settings in ({"local": True}, {"base_weight_sharding": 1}):
        with pytest.raises(ConfigError, match="cannot go with"):
            Init(LORA, expert_parallel=True, **settings)
    assert report(load(mixtral, init={"expert_parallel": True})).shards == 1

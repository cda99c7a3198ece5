import pytest

from benchmarks.sweep import examine

TYPES = [
    *("gpt2", "gpt_neox", "falcon", "bloom", "phi3", "gemma3n_text", "rwkv", "jamba", "nemotron_h"),
    *("qwen2_moe", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss", "aria_text", "llama4_text", "jetmoe"),
]
EXPERTS = TYPES[7:]


@pytest.mark.parametrize("model_type", TYPES)
def test_the_sweeps_checks_pass(model_type):
    outcome, note = examine(model_type)
    assert outcome == "pass", note
    assert ("fused experts" in note) == (model_type in EXPERTS)
    assert "PEFT" not in note


def test_a_model_that_is_all_mamba_is_refused_clearly():
    outcome, note = examine("mamba")
    assert (outcome, "Mamba mixer" in note) == ("refused", True)

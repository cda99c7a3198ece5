import pytest

from benchmarks.sweep.checks import examine

TYPES = [
    *("gpt2", "gpt_neox", "falcon", "bloom", "phi3", "gemma3n_text", "rwkv", "git", "jamba", "nemotron_h"),
    *("qwen2_moe", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss", "aria_text", "llama4_text", "jetmoe"),
]
EXPERTS = TYPES[8:]
FUSED = {"phi3": "norms, layers, rotations, gates", "gpt_oss": "norms, layers, rotations"}


@pytest.mark.parametrize("model_type", TYPES)
def test_the_sweeps_checks_pass(model_type):
    outcome, note, fused = examine("causal-lm", model_type)
    assert outcome == "pass", note
    assert ("fused experts" in note) == (model_type in EXPERTS)
    assert fused == FUSED.get(model_type, fused)


@pytest.mark.parametrize(
    ("task", "model_type", "note"),
    [
        ("seq2seq", "t5", ""),
        ("masked-lm", "roberta", "no MLP tiled"),
        # Its head is called `norm`, as are modules inside it.
        ("image", "swiftformer", "no MLP tiled"),
        ("audio", "wavlm", "some layers unadapted"),
        ("speech-to-text", "whisper", "no MLP tiled"),
        ("vision-language", "llava", ""),
    ],
)
def test_other_tasks_pass_too(task, model_type, note):
    assert examine(task, model_type)[:2] == ("pass", note)


def test_a_model_that_is_all_mamba_is_refused_clearly():
    assert examine("causal-lm", "mamba")[:2] == (
        "refused",
        "target_mods=None selects no layer, because all stay dense",
    )

"""Which of a script's models are ours, and what each of them gets."""

import json

import pytest
import torch
from transformers import BitsAndBytesConfig

from tests.gguf_files import rewritten, save_unquantized
from tests.running.harness import run, write_script
from tests.support import LORA, NF4, close, load, logits, mixtral_config, perturb, plain, save_random


def test_only_the_trained_model_gets_the_options_adapter_and_tokens(script):
    text = """
    teacher, plain = Auto.from_pretrained(BASE, quantization_config=BNB), Auto.from_pretrained(BASE)
    tokenizer = tf.AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.eos_token
    model = Auto.from_pretrained(BASE, quantization_config={"load_in_8bit": True})
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=3, target_modules=["q_proj"]))
    trainer(model, [dict(tokenizer("w4 <tool> w5"), labels=[4, 96, 5])]).train()
    config, models = model.peft_config["default"], (teacher, plain, model)
    done(
        facts=[facts(one) for one in models],
        rows=[len(one.get_input_embeddings().weight) for one in models],
        adapter=[config.r, config.lora_alpha],
        pad_is_eos=tokenizer.pad_token == tokenizer.eos_token,
    )
    """
    result = script(text, "--rank", "2", "--new-tokens", "<tool>").result
    assert result["facts"] == [
        {"formats": ["nf4"], "adapted": []},
        {"formats": [], "adapted": []},
        {"formats": ["int8"], "adapted": ["q_proj"]},
    ]
    assert (result["rows"][:2], result["adapter"], result["pad_is_eos"]) == ([96, 96], [2, 3], False)
    assert result["rows"][2] > 96


def test_a_settings_file_reaches_the_model_and_flags_win_over_it(script, tmp_path):
    (tmp_path / "sample.txt").write_text("".join(f"w{3 + i % 90} w{4 + i % 7} w9 w10\n" for i in range(80)))
    (tmp_path / "settings.yaml").write_text(
        "quant_config: nf4\ncalibration: sample.txt\nskip_modules: [o_proj]\nembedding_format: int8\n"
        "lora_config:\n  r: 2\n  init: residual\n  target_mods: [v_proj]\n  offload_ratio: 0.5\n"
        "activations:\n  tile_tokens: 8\ntrained: 1\n"
    )
    text = """
    model = Auto.from_pretrained(BASE, quantization_config=BNB)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad])
    model.train()(input_ids=IDS, labels=IDS).loss.backward()
    import optlinear
    found = optlinear.report(model)
    rest = [found.offloaded_bytes > 0, found.calibration_tokens, model.is_gradient_checkpointing]
    done(**facts(model), rest=rest, skipped=len(found.skipped))
    """
    done = script(text, "--settings", "settings.yaml", "--format", "int4")
    expected = {"formats": ["int4", "int8"], "adapted": ["v_proj"], "rest": [True, 320, True], "skipped": 2}
    assert done.result == expected
    assert "format replaces the script's BitsAndBytesConfig" in done.said[0]


@pytest.mark.parametrize(
    ("loading", "dtype"),
    [("", "float16"), ("dtype='auto'", "float16"), ("torch_dtype=torch.bfloat16", "bfloat16")],
)
def test_a_compute_dtype_is_the_models_unless_the_script_names_another(loading, dtype, script):
    text = f"""
    BNB.bnb_4bit_compute_dtype = torch.float16
    done(dtype=str(Auto.from_pretrained(BASE, quantization_config=BNB, {loading}).dtype))
    """
    done = script(text)
    assert done.result == {"dtype": f"torch.{dtype}"}
    assert "bnb_4bit_compute_dtype" in done.said[0]


def test_a_gguf_file_stays_packed_and_has_its_own_config(script, tmp_path):
    file = rewritten(save_unquantized("llama", tmp_path / "source"), tmp_path / "a.gguf", kinds=["Q4_K"])
    text = f"""
    model = Auto.from_pretrained({str(tmp_path)!r}, gguf_file="a.gguf", quantization_config=BNB)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    done(**facts(model), logits=model(IDS).logits[0, -1, :8].tolist())
    """
    result = script(text).result
    assert (result["formats"], result["adapted"]) == (["q4_k"], ["q_proj"])
    expected = logits(load(file), torch.arange(3, 35).view(2, 16))[0, -1, :8]
    close(torch.tensor(result["logits"]), expected.float(), 0.05)


def test_a_quantized_checkpoint_and_an_adapter_that_records_a_format_are_ours(base, script, tmp_path):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stored = plain(base, quantization_config=quantization, device_map="cpu")
    stored.save_pretrained(tmp_path / "stored")
    model = perturb(load(base, LORA, NF4))
    model.save_pretrained(tmp_path / "adapter")
    text = """
    models = [
        tf.LlamaForCausalLM.from_pretrained("stored"),
        Auto.from_pretrained("stored", quantization_config=tf.Mxfp4Config(dequantize=True)),
        Auto.from_pretrained("adapter"),
        tf.LlamaForCausalLM.from_pretrained("adapter"),
        peft.PeftModel.from_pretrained(Auto.from_pretrained(BASE, quantization_config=BNB), "adapter"),
        peft.AutoPeftModelForCausalLM.from_pretrained("adapter", quantization_config=BNB, is_trainable=True),
    ]
    trainer(models[-1])
    trains = [any(p.requires_grad for p in model.parameters()) for model in models[-2:]]
    done(logits=[model.eval()(input_ids=IDS).logits.tolist() for model in models], trains=trains)
    """
    done, ids = script(text), torch.arange(3, 35).view(2, 16)
    close(torch.tensor(done.result["logits"][:2]), logits(stored, ids).expand(2, -1, -1, -1), 0.05)
    close(torch.tensor(done.result["logits"][2:]), logits(model, ids).expand(4, -1, -1, -1))
    assert done.result["trains"] == [False, True]
    assert sum("frozen weights in" in line for line in done.said) == 6
    assert sum("gets optlinear's adapter" in line for line in done.said) == 2


def test_a_seed_gives_the_start_that_it_gives_in_peft(base, tmp_path):
    experts = str(save_random(mixtral_config(), tmp_path / "experts"))
    text = f"""
    starts = []
    for path, dtype, fields in [
        (BASE, torch.bfloat16, dict(init_lora_weights="gaussian")),
        (BASE, torch.float32, dict(target_modules=["embed_tokens", "up_proj", "lm_head"])),
        ({experts!r}, None, dict(target_modules="all-linear")),
    ]:
        torch.manual_seed(3)
        model = peft.get_peft_model(Auto.from_pretrained(path, dtype=dtype), peft.LoraConfig(r=2, **fields))
        tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        tensors["the next draw"] = torch.rand(())
        starts.append({{key: value.tolist() for key, value in tensors.items()}})
    done(starts=starts)
    """
    file = write_script(tmp_path, base, text)
    ours, stock = (
        run(tmp_path / "ours", "--format", "none", file),
        run(tmp_path / "stock", file, is_plain=True),
    )
    assert ours.result == stock.result
    assert sum("gets optlinear's adapter" in line for line in ours.said) == 3


def test_a_method_that_we_lack_is_left_to_stock_peft(script):
    text = """
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    copied = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"])
    for config in (peft.IA3Config(task_type="CAUSAL_LM"), prompt, copied):
        model = peft.get_peft_model(Auto.from_pretrained(BASE, quantization_config=BNB), config)
        trained = [p for p in model.parameters() if p.requires_grad]
        before = [p.detach().clone() for p in trained]
        trainer(model).train()
        assert not all(map(torch.equal, before, trained))
    done()
    """
    done = script(text)
    assert done.result == {}
    assert sum("gets stock PEFT's adapter" in line for line in done.said) == 3


OURS = "model = Auto.from_pretrained(BASE, quantization_config=BNB)"
PLAIN = "model = Auto.from_pretrained(BASE)"
ADAPTED = "model = peft.get_peft_model(model, peft.LoraConfig())"
STEP = "model.train()(input_ids=IDS, labels=IDS)"
TOKENIZED = "tokenizer = tf.AutoTokenizer.from_pretrained(BASE); tokenizer.pad_token = tokenizer.eos_token"
REFUSALS = {
    "no adapter in a trainer": (f"{OURS}; trainer(model).train()", "", "about to train with no adapter"),
    "no adapter in a loop": (f"{OURS}; {STEP}", "", "such as --rank 16"),
    "some weights unfrozen": (
        f"{OURS}; model.model.requires_grad_(); model(input_ids=IDS)",
        "",
        "no adapter",
    ),
    "a loop that is not named": (f"{PLAIN}; {OURS}; {STEP}", "--rank 4", "add --trained 2"),
    "no model of ours": (f"{PLAIN}; {ADAPTED}; trainer(model).train()", "", "No model has gone through"),
    "only the teacher is ours": (
        f"{OURS}; {PLAIN}; trainer(model).train()",
        "--rank 4",
        "has not gone through",
    ),
    "a merged model": (
        f"{OURS}; {ADAPTED}; model = model.merge_and_unload(); {ADAPTED}; trainer(model).train()",
        "--format int4",
        "have not reached it",
    ),
    "an adapter of its own": (
        f"{OURS}; model.add_adapter(peft.LoraConfig()); {STEP}",
        "--rank 4",
        "r=4 cannot change the adapter",
    ),
    "another method": (
        f"{OURS}; peft.get_peft_model(model, peft.IA3Config())",
        "--rank 4",
        "needs stock PEFT",
    ),
    "a wrong target": (f"{OURS}; {ADAPTED}", "--targets q_prj,v_proj", "q_prj"),
    "a wrong skip": (f"{OURS}; {ADAPTED}; {STEP}", "--skip-modules mpl", "'mpl', which matches no module"),
    "no tokenizer": (f"{OURS}; {ADAPTED}; {STEP}", "--repair-tokens", "has loaded no tokenizer"),
    "padded too early": (
        f"{TOKENIZED}; rows = [tokenizer('w4', padding='max_length', max_length=4)]; {OURS}; "
        "trainer(model, rows).train()",
        "--rank 4 --repair-tokens",
        "Row 0 of the training data is padded",
    ),
    "tokenized too early": (
        f"{TOKENIZED}; rows = [tokenizer('w4 w5')]; {OURS}; trainer(model, rows).train()",
        "--rank 4 --settings tokens.json",
        "Row 0 of the training data has 'w4 w5' in pieces",
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_would_train_wrongly_stops_before_the_first_step(case, script, tmp_path):
    text, flags, cause = REFUSALS[case]
    (tmp_path / "tokens.json").write_text(json.dumps({"new_tokens": ["w4 w5"]}))
    script(f"{text}; done()", *flags.split()).fails_with(cause)
    assert not (tmp_path / "result.json").exists()


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (f"{PLAIN}; raise SystemExit", "", "No model has gone through optlinear"),
        (OURS, "--rank 4", "has trained no model"),
        (OURS, "--trained 2", "the script loaded 1"),
    ],
)
def test_a_run_on_which_the_options_had_no_effect_ends_with_an_error(text, flags, cause, script):
    script(text, *flags.split()).fails_with(cause)

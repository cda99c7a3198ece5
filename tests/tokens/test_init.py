"""Token repairs through `Init`: training only those rows, then saving, reloading and merging them."""

import json

import datasets
import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from optlinear import (
    Init,
    LoRAConfig,
    PVeRAConfig,
    QuantizationConfig,
    add_new_tokens,
    fix_untrained_tokens,
    load_adapter,
    merge_and_dequantize_lora,
    merge_and_overwrite_lora,
    report,
    save_adapter,
)
from optlinear.errors import ConfigError, UnsupportedError
from optlinear.tokens import repair_tokens
from tests.support import close, trainable
from tests.tokens.tiny import (
    EOS,
    IDLE,
    changed_rows,
    make_chat_pair,
    make_model,
    make_tokenizer,
    plant_crowd,
    snapshot,
    tables,
    train,
)

NEW_TOKENS = ["<x>", "<y>"]
TEXT = f"<|start|>a<x>b{IDLE[0]}<y>c<|end|></s>"
ROWS = [EOS + 1, EOS + 2, EOS + 3, EOS + 7, EOS + 8]
IDS = torch.tensor([[ROWS[0], 5, ROWS[3], ROWS[2], ROWS[4], ROWS[1], 6]])
LORA = LoRAConfig(lora_r=2)


def load(folder, *configs, **options):
    with Init(*configs, device="cpu", **options):
        return AutoModelForCausalLM.from_pretrained(folder)


def load_repaired(folder, *configs):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return load(folder, *configs, tokenizer=tokenizer, new_tokens=NEW_TOKENS, train_dataset=[TEXT]), tokenizer


def save_pair(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def base(tied, tmp_path):
    return save_pair(tmp_path / "base", *make_chat_pair(tied))


def test_init_repairs_as_the_functions_do_and_reports_it(base):
    model, tokenizer = load_repaired(base, LORA)
    plain = AutoModelForCausalLM.from_pretrained(base)
    repair_tokens(plain, AutoTokenizer.from_pretrained(base), NEW_TOKENS, [TEXT])
    torch.testing.assert_close(model(IDS).logits, plain(IDS).logits)
    assert all(token in str(report(model)) for token in ("<x>", "<|end|>", IDLE[0], tokenizer.pad_token))
    assert "no tokenizer" in str(report(load(base, LORA))).lower()


def test_two_new_tokens_move_and_are_stored_alone(tied, tmp_path):
    tokenizer = make_tokenizer(["<pad>"])
    base = save_pair(tmp_path / "base", make_model(len(tokenizer), tied), tokenizer)
    model, new = load(base, LORA, tokenizer=tokenizer, new_tokens=NEW_TOKENS), [EOS + 2, EOS + 3]
    start, ids = snapshot(model), torch.tensor([[1, EOS + 2, 2, EOS + 3, 3]])
    train(model, ids)
    assert [changed_rows(*pair) for pair in zip(start, tables(model), strict=True)] == [new, new]
    save_adapter(model, tmp_path / "adapter")
    stored = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert [t.shape for key, t in stored.items() if "lora_" not in key] == [(2, 32)] * (1 if tied else 2)

    fresh = load(base)
    load_adapter(fresh, tmp_path / "adapter")
    assert fresh.config.vocab_size == EOS + 4
    torch.testing.assert_close(fresh(ids).logits, model(ids).logits)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_trainers_move_only_those_rows_and_stock_peft_loads_them(base, kind, tmp_path):
    model, tokenizer = load_repaired(base, LORA)
    start, data = (
        snapshot(model),
        datasets.Dataset.from_list([dict(tokenizer(t)) for t in (TEXT, "a" + TEXT)]),
    )
    settings = {"max_steps": 3, "learning_rate": 0.01, "weight_decay": 0.1, "use_cpu": True, "bf16": False}
    if kind == "Trainer":
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = Trainer(model, TrainingArguments(tmp_path, **settings), collator, data)
    else:
        trainer = SFTTrainer(model, SFTConfig(tmp_path, **settings), None, data, processing_class=tokenizer)
    trainer.train()
    for old, new in zip(start, tables(model), strict=True):
        assert changed_rows(old, new) == ROWS
        # Weight decay alone would move a row by far less.
        assert (new - old)[ROWS].abs().amax(1).min() > 5e-3
    trainer.save_model(tmp_path / "adapter")

    saved = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert (saved.encode(TEXT), saved.pad_token) == (tokenizer.encode(TEXT), tokenizer.pad_token)
    plain = AutoModelForCausalLM.from_pretrained(base)
    plain.resize_token_embeddings(len(saved))
    expected = PeftModel.from_pretrained(plain, tmp_path / "adapter")(IDS).logits
    torch.testing.assert_close(model.eval()(IDS).logits, expected)


@pytest.mark.parametrize("own", [None, LORA], ids=["no adapter", "an untrained one"])
def test_an_adapter_that_stock_peft_adds_later_trains_and_saves_the_rows(base, own, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(base)
    repairs = {"tokenizer": tokenizer, "new_tokens": NEW_TOKENS, "train_dataset": [TEXT]}
    model = load(base, own, QuantizationConfig(format="nf4"), **repairs)
    start, data = snapshot(model), datasets.Dataset.from_list([dict(tokenizer(TEXT))] * 2)
    settings = SFTConfig(tmp_path, max_steps=2, learning_rate=0.01, use_cpu=True, bf16=False)
    trainer = SFTTrainer(model, settings, None, data, processing_class=tokenizer, peft_config=LoraConfig(r=2))
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    assert [changed_rows(*pair) for pair in zip(start, tables(model), strict=True)] == [ROWS, ROWS]
    again = load(tmp_path / "adapter", None, QuantizationConfig(format="nf4"))
    close(again(IDS).logits, model.eval()(IDS).logits, 1e-4)


def test_a_peft_method_that_cannot_train_the_rows_is_refused(base):
    model, _ = load_repaired(base, None, QuantizationConfig(format="nf4"))
    before = model(IDS).logits
    for config in (IA3Config(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)):
        with pytest.raises(UnsupportedError, match="token rows to train"):
            get_peft_model(model, config)
        assert not trainable(model)
        close(model(IDS).logits, before, 0)


CONFIGS = {
    "lora-nf4": (LORA, QuantizationConfig(format="nf4")),
    "pvera": (PVeRAConfig(r=4), None),
    "saved-head": (LoRAConfig(lora_r=2, modules_to_save=["lm_head"]), None),
    "saved-tables": (LoRAConfig(lora_r=2, modules_to_save=["embed_tokens", "lm_head"]), None),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_rows_survive_reloading_and_both_merges(base, name, tmp_path):
    adapter, quantization = CONFIGS[name]
    model, tokenizer = load_repaired(base, adapter, quantization)
    train(model, IDS)
    logits = model(IDS).logits
    save_adapter(model, tmp_path / "adapter")
    fresh = load(base, None, quantization)
    load_adapter(fresh, tmp_path / "adapter")
    merge_and_overwrite_lora(base, tmp_path / "adapter", tmp_path / "streamed")
    merge_and_dequantize_lora(model).save_pretrained(tmp_path / "merged")
    results = [AutoModelForCausalLM.from_pretrained(tmp_path / folder) for folder in ("streamed", "merged")]
    for result in (fresh, *results):
        assert result.config.vocab_size == EOS + 9
        torch.testing.assert_close(result(IDS).logits, logits, atol=1e-5, rtol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "streamed").encode(TEXT) == tokenizer.encode(TEXT)
    for file in ("config.json", "generation_config.json"):
        assert (
            json.loads((tmp_path / "streamed" / file).read_text())["pad_token_id"] == tokenizer.pad_token_id
        )


def test_new_pad_and_spare_rows_are_saved(tied, tmp_path):
    tokenizer = make_tokenizer()
    base = save_pair(tmp_path / "base", make_model(len(tokenizer) + 2, tied), tokenizer)
    model, ids = load(base, LORA, tokenizer=tokenizer, new_tokens=NEW_TOKENS), torch.tensor([[1, EOS + 1, 2]])
    assert (tokenizer.pad_token_id, model.config.vocab_size) == (EOS + 3, EOS + 4)
    train(model, ids)
    save_adapter(model, tmp_path / "adapter")
    fresh = load(base)
    load_adapter(fresh, tmp_path / "adapter")
    torch.testing.assert_close(fresh(ids).logits, model(ids).logits)


@pytest.mark.parametrize("spare", [0, 1, 2, 5])
def test_a_second_load_starts_the_new_tokens_and_the_new_pad_as_the_first_did(spare, tied, tmp_path):
    tokenizer = make_tokenizer()
    base = save_pair(tmp_path, make_model(len(tokenizer) + spare, tied), tokenizer)
    loaded = []
    for _ in range(2):
        torch.manual_seed(0)
        loaded.append(load(base, LORA, tokenizer=tokenizer, new_tokens=NEW_TOKENS))
    first, second = loaded
    assert {len(rows) for name, rows in trainable(second).items() if "token_rows" in name} == {3}
    close(trainable(second), trainable(first), 0)
    close(snapshot(second), snapshot(first), 0)


@pytest.mark.parametrize("is_reopened", [False, True])
def test_tokens_that_a_model_has_learned_are_trained_on_and_never_reset(is_reopened, tmp_path):
    tokenizer, ids = make_tokenizer(["<pad>"]), torch.tensor([[1, EOS + 2, EOS + 3, 2]])
    base = save_pair(tmp_path / "base", make_model(len(tokenizer) + 4), tokenizer)
    model = load(base, LORA, tokenizer=tokenizer, new_tokens=NEW_TOKENS)
    train(model, ids)
    merged = save_pair(tmp_path / "merged", merge_and_dequantize_lora(model), tokenizer)
    tokenizer = AutoTokenizer.from_pretrained(merged) if is_reopened else tokenizer
    again = load(merged, LORA, tokenizer=tokenizer, new_tokens=NEW_TOKENS)
    close(snapshot(again), snapshot(model), 0)
    train(again, ids)
    assert changed_rows(tables(model)[0], tables(again)[0]) == [EOS + 2, EOS + 3]


def test_a_resize_finds_the_spare_rows_of_a_base_that_has_no_tokenizer(tmp_path):
    plain = make_model(EOS + 9)
    plant_crowd(tables(plain)[1], list(range(EOS + 1, EOS + 9)))
    plain.save_pretrained(tmp_path)
    model = load(tmp_path, LORA)
    model.resize_token_embeddings(EOS + 3)
    start = snapshot(model)
    train(model, torch.tensor([[1, EOS, EOS + 1, EOS + 2, 2]]))
    for old, new in zip(start, tables(model), strict=True):
        assert changed_rows(old, new) == [EOS + 1, EOS + 2]


def test_later_repairs_keep_what_was_learned(base, tmp_path):
    model, tokenizer = load_repaired(base, LORA)
    train(model, IDS)
    learned = snapshot(model)
    assert fix_untrained_tokens(model, tokenizer, [TEXT]) == []
    assert add_new_tokens(model, tokenizer, [*NEW_TOKENS, "<z>"]) == [EOS + 9]
    assert [changed_rows(*pair) for pair in zip(learned, tables(model), strict=True)] == [[], []]

    save_adapter(model, tmp_path / "adapter")
    fresh = load(base)
    load_adapter(fresh, tmp_path / "adapter")
    repair_tokens(fresh, AutoTokenizer.from_pretrained(tmp_path / "adapter"), NEW_TOKENS, [TEXT])
    torch.testing.assert_close(fresh(IDS).logits, model(IDS).logits)


def test_token_that_only_the_embedding_holds_is_trained_there(tmp_path):
    from transformers import MllamaForCausalLM, MllamaTextConfig

    tokenizer = make_tokenizer(["<pad>", "<image>"], chat_template="<image>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}
    config = MllamaTextConfig(vocab_size=EOS + 2, cross_attention_layers=[], pad_token_id=0, **sizes)
    plain = MllamaForCausalLM(config)
    tables(plain)[0][EOS + 2] = 0
    plain.save_pretrained(tmp_path / "base")
    with Init(LORA, tokenizer=tokenizer, device="cpu"):
        model = MllamaForCausalLM.from_pretrained(tmp_path / "base")
    assert [len(table) for table in tables(model)] == [EOS + 10, EOS + 2]
    model(torch.tensor([[EOS + 2]])).logits.sum().backward()
    assert [p.grad.any() for p in model.get_input_embeddings().parameters() if p.requires_grad] == [True]


def test_bad_token_arguments_leave_the_tokenizer_alone(base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    with pytest.raises(ConfigError):
        load(base, LORA, tokenizer=tokenizer, new_tokens=NEW_TOKENS, train_dataset=[0.5])
    with pytest.raises(ConfigError, match="tokenizer"):
        load(base, LORA, new_tokens=NEW_TOKENS)
    assert (len(tokenizer), tokenizer.pad_token) == (EOS + 7, None)

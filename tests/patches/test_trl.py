"""TRL's trainers on a frozen model, against the same trainers on stock PEFT and the decoded weights."""

import math
import pickle

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

import optlinear
from optlinear import ConfigError, LoRAConfig, PVeRAConfig, QuantizationConfig
from tests.patches.twins import PAIRS, adapter_values, history, peft_twin, training_arguments, trl_trainer
from tests.support import (
    LORA,
    NF4,
    close,
    llama_config,
    load,
    logits,
    losses,
    perturb,
    plain,
    run_python,
    save_random,
    word_tokenizer,
)


def train(trainer, **options):
    trainer.train(**options)
    return trainer


def assert_same_run(ours, theirs):
    assert len(history(ours)) == 3
    close(history(ours), history(theirs), 2e-4)
    close(adapter_values(ours.model), adapter_values(theirs.model), 2e-4)


def test_these_tests_know_every_trainer_that_trl_exports():
    exported = {name.removesuffix("Trainer") for name in dir(trl) if name.endswith("Trainer")}
    # AsyncGRPO needs a vLLM server. test_vllm_sync.py has what it would send.
    assert exported == {"SFT", "Reward", "Distillation", "DPO", "KTO", "GRPO", "RLOO", "AsyncGRPO"}


@pytest.mark.parametrize("is_trained", [False, True], ids=["fresh", "after SFT"])
@pytest.mark.parametrize("kind", ["DPO", "KTO", "GRPO", "RLOO"])
def test_the_reference_is_the_one_that_peft_gives(kind, is_trained, llama, tmp_path):
    model = perturb(load(llama, quant=NF4), std=0.1 * is_trained)
    theirs = train(trl_trainer(kind, peft_twin(model), tmp_path))
    ours = train(trl_trainer(kind, model, tmp_path))
    assert_same_run(ours, theirs)
    assert ours.ref_model is None
    assert type(model) is transformers.LlamaForCausalLM
    assert list(model.peft_config) == ["default", "ref"][: 1 + is_trained]
    first = history(ours)[0]
    assert abs(first.get("kl", first.get("rewards/chosen"))) < 1e-5


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_trl_that_loads_a_second_model_as_the_reference_is_refused(kind, llama, tmp_path, monkeypatch):
    model = load(llama, quant=NF4)
    monkeypatch.setattr(f"{getattr(trl, f'{kind}Trainer').__module__}.is_peft_model", lambda model: False)
    with pytest.raises(optlinear.UnsupportedError, match=r"second, unquantized model.*reference_model"):
        trl_trainer(kind, model, tmp_path)


def test_a_trainer_that_trl_adds_later_is_checked_too(llama, tmp_path):
    def __init__(self, model, args=None, ref_model=None):
        transformers.Trainer.__init__(self, model, args)
        self.ref_model = ref_model or plain(llama)

    new = type("NewTrainer", (transformers.Trainer,), {"__init__": __init__, "__module__": "trl.new"})
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    new(load(llama, quant=NF4), arguments, plain(llama))
    new(plain(llama), arguments)
    with pytest.raises(optlinear.UnsupportedError, match="NewTrainer has loaded a second"):
        new(load(llama, quant=NF4), arguments)


@pytest.mark.parametrize("method", ["_precompute_ref_logps", "renamed"])
def test_a_second_model_is_refused_though_trl_drops_it_after_precomputing(method, llama, tmp_path):
    """As `DPOTrainer` does under FSDP."""

    def __init__(self, model, args):
        transformers.Trainer.__init__(self, model, args)
        self.ref_model, self.is_fsdp_enabled = plain(llama), True
        getattr(self, method)()
        self.ref_model = None

    fields = {"__init__": __init__, "__module__": "trl.new", method: lambda self: None}
    arguments = trl.DPOConfig(str(tmp_path), precompute_ref_log_probs=True, use_cpu=True, bf16=False)
    with pytest.raises(optlinear.UnsupportedError, match="a second, unquantized model"):
        type("NewTrainer", (transformers.Trainer,), fields)(load(llama, quant=NF4), arguments)


@pytest.mark.parametrize("kind", ["SFT", "Reward", "Distillation"])
def test_trainers_without_a_reference_train_as_with_peft(kind, llama, tmp_path):
    options = {"auto": transformers.AutoModelForSequenceClassification, "num_labels": 1}
    model = perturb(load(llama, quant=NF4, **options if kind == "Reward" else {}))
    teacher = perturb(load(llama, quant=NF4), seed=5)
    runs = [
        train(trl_trainer(kind, one, tmp_path, **{"teacher_model": its} if kind == "Distillation" else {}))
        for one, its in ((peft_twin(model), optlinear.merge_and_dequantize_lora(teacher)), (model, teacher))
    ]
    assert_same_run(runs[1], runs[0])


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_new_tokens_are_part_of_the_reference(kind, llama, tmp_path):
    tokenizer = word_tokenizer()
    model = perturb(load(llama, quant=NF4, init={"tokenizer": tokenizer, "new_tokens": ["<x>", "<y>"]}))
    pairs = PAIRS | {"prompt": [f"<x> {p}" for p in PAIRS["prompt"]], "chosen": [" <y> w5", " w7 <x>"] * 4}
    theirs = train(trl_trainer(kind, peft_twin(model), tmp_path, tokenizer=tokenizer, pairs=pairs))
    ours = train(trl_trainer(kind, model, tmp_path, tokenizer=tokenizer, pairs=pairs))
    assert_same_run(ours, theirs)
    assert any("trainable_tokens" in key for key in adapter_values(model))


@pytest.mark.parametrize(
    "config",
    [
        LoRAConfig(4, 8, use_dora=True, lora_dropout=0.5),
        LoRAConfig(4, 8, modules_to_save=["lm_head", "norm"], bias="all"),
        LoRAConfig(4, 8, init="loftq"),
    ],
    ids=["DoRA with dropout", "copies and biases", "LoftQ"],
)
def test_all_that_an_adapter_holds_is_in_its_reference(config, llama, tmp_path):
    model = perturb(load(llama, config, NF4))
    before = logits(model)
    trainer = train(trl_trainer("DPO", model, tmp_path))
    assert losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-4)
    assert (logits(model) - before).abs().max() > 1e-3
    model.set_adapter("ref")
    close(logits(model), before)


def test_an_adapter_on_the_head_is_trained_through_trls_fused_loss(llama, tmp_path):
    model = perturb(load(llama, LoRAConfig(4, 8, target_mods=["q_proj", "lm_head"]), NF4))
    merged = optlinear.merge_and_dequantize_lora(model)
    before = {key: value.clone() for key, value in adapter_values(model).items()}
    ours, dense = (train(trl_trainer("SFT", one, tmp_path)) for one in (model, merged))
    assert losses(ours)[0] == pytest.approx(losses(dense)[0], abs=1e-4)
    assert not any(torch.equal(value, before[key]) for key, value in adapter_values(model).items())


def test_several_adapters_of_other_names_are_the_reference_together(llama, tmp_path):
    model = load(llama, None, NF4)
    for name in ("sft", "style"):
        optlinear.add_adapter(model, LORA, name)
    optlinear.set_adapter(model, ["sft", "style"])
    trainer = train(trl_trainer("DPO", perturb(model), tmp_path))
    assert losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-4)
    assert model.active_adapters == ["sft", "style"]


def test_a_trl_that_makes_no_copy_of_a_trained_adapter_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("trl.trainer.dpo_trainer.is_adapter_zero_initialized", lambda model: True)
    trl_trainer("DPO", load(llama, quant=NF4), tmp_path)
    with pytest.raises(optlinear.UnsupportedError, match="bare base as its reference"):
        trl_trainer("DPO", perturb(load(llama, quant=NF4)), tmp_path)


def test_a_second_trainer_compares_against_the_end_of_the_first(llama, tmp_path):
    model = perturb(load(llama, quant=NF4))
    first, second = (losses(train(trl_trainer("DPO", model, tmp_path))) for _ in range(2))
    assert abs(first[-1] - math.log(2)) > 1e-3
    assert second[0] == pytest.approx(math.log(2), abs=1e-4)


def test_a_users_own_adapter_called_ref_is_not_overwritten(llama, tmp_path):
    model = load(llama)
    optlinear.add_adapter(model, LORA, "ref")
    with pytest.raises(ConfigError, match="another name"):
        trl_trainer("DPO", model, tmp_path)


@pytest.mark.parametrize("keep", [(), ["default"]])
def test_a_given_reference_model_is_used(keep, llama, tmp_path):
    model = perturb(load(llama, quant=NF4))
    reference = optlinear.reference_model(model, keep=keep)
    close(logits(reference), logits(model if keep else load(llama, None, NF4)))
    dense = optlinear.merge_and_dequantize_lora(reference)
    theirs = train(trl_trainer("DPO", peft_twin(model), tmp_path, ref_model=dense))
    assert_same_run(train(trl_trainer("DPO", model, tmp_path, ref_model=reference)), theirs)
    close(logits(reference), logits(dense), 1e-4)


def test_a_reference_made_after_training_runs_its_own_layers(llama, tmp_path):
    """TRL has put a `forward` on the model by then, which refers to that model."""
    model = train(trl_trainer("SFT", perturb(load(llama, quant=NF4)), tmp_path)).model
    close(logits(optlinear.reference_model(model)), logits(load(llama, None, NF4)), 0)


def test_as_peft_trains_as_the_model_does(llama, tmp_path):
    model = perturb(load(llama, quant=NF4))
    theirs = train(trl_trainer("DPO", peft_twin(model), tmp_path))
    assert_same_run(train(trl_trainer("DPO", optlinear.as_peft(model), tmp_path)), theirs)


def test_a_pass_of_the_reference_leaves_the_policys_kl_alone(llama, tmp_path):
    model = perturb(load(llama, PVeRAConfig(r=4), NF4))
    trl_trainer("DPO", model, tmp_path)
    model.train()(input_ids=torch.tensor([[5, 6, 7]]))
    expected = optlinear.pvera_kl(model)
    with torch.no_grad(), trl.trainer.utils.use_adapter(model, "ref"):
        model(input_ids=torch.tensor([[9, 8]]))
    assert optlinear.pvera_kl(model) == expected
    assert expected.requires_grad


def test_cached_reference_log_probabilities_belong_to_one_base(llama, tmp_path):
    Dataset.from_dict(PAIRS).save_to_disk(tmp_path / "data")
    for quant in (NF4, QuantizationConfig(format="int8")):
        torch.manual_seed(0)
        arguments = trl.DPOConfig(str(tmp_path), precompute_ref_log_probs=True, use_cpu=True, bf16=False)
        data = Dataset.load_from_disk(tmp_path / "data")
        trainer = trl.DPOTrainer(
            load(llama, quant=quant), None, arguments, None, data, data, processing_class=word_tokenizer()
        )
        assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_a_peft_config_takes_the_place_of_an_untrained_adapter_only(llama, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"])
    with pytest.raises(ValueError, match="merge"):
        trl_trainer("SFT", perturb(load(llama, quant=NF4)), tmp_path, peft_config=config)
    with pytest.warns(UserWarning, match="switched off"):
        trainer = train(trl_trainer("SFT", load(llama, quant=NF4), tmp_path, peft_config=config))
    trainer.save_model(tmp_path / "out")
    close(logits(load(tmp_path / "out", None, NF4)), logits(trainer.model))


def test_a_model_that_trl_loads_by_its_path_trains_as_one_that_it_is_given(llama, tmp_path):
    def trainer(model):
        config = peft.LoraConfig(r=4, target_modules=["q_proj"])
        arguments = training_arguments(tmp_path, trl.SFTConfig)
        data = Dataset.from_dict({"text": PAIRS["chosen"]})
        made = trl.SFTTrainer(model, arguments, None, data, None, word_tokenizer(), peft_config=config)
        torch.manual_seed(0)
        for parameter in (p for p in made.model.parameters() if p.requires_grad):
            parameter.data.normal_(std=0.1)
        return made

    with pytest.warns(UserWarning, match="switched off"):
        given = trainer(load(llama, quant=NF4))
        with optlinear.Init(LORA, NF4, device="cpu"):
            by_path = trainer(str(llama))
    assert isinstance(by_path.model, peft.PeftModel)
    close(history(train(by_path)), history(train(given)))


def test_a_reward_model_that_trl_loads_gets_no_adapter_and_no_tokens(llama, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    reward = save_random(llama_config(num_labels=1), tmp_path / "reward", auto)
    word_tokenizer().save_pretrained(reward)
    tokenizer, data = word_tokenizer(), Dataset.from_dict({"prompt": PAIRS["prompt"]})
    arguments = training_arguments(tmp_path, trl.GRPOConfig, num_generations=2)
    with optlinear.Init(LORA, NF4, tokenizer=tokenizer, new_tokens=["<tool>"], device="cpu"):
        trainer = trl.GRPOTrainer(str(llama), str(reward), arguments, data, processing_class=tokenizer)
    policy, judge = optlinear.report(trainer.model), optlinear.report(trainer.reward_funcs[0])
    assert policy.adapted and not judge.adapted and judge.base_bytes == policy.base_bytes
    rows = [model.get_input_embeddings().num_embeddings for model in (trainer.model, trainer.reward_funcs[0])]
    assert rows[0] > rows[1] == llama_config().vocab_size


def test_other_models_are_not_taken_for_adapter_models(llama, tmp_path):
    from accelerate.utils import is_peft_model

    model = load(llama)
    others = (plain(llama), load(llama, None), optlinear.reference_model(model, ["default"]), torch.nn.ReLU())
    assert is_peft_model(model)
    assert not any(map(is_peft_model, others))
    assert trl_trainer("DPO", others[0], tmp_path).ref_model is not None


def test_trl_may_be_imported_before_or_after_the_model_exists(llama, tmp_path):
    """In a new process, DPO is imported before the model is unpickled, and KTO after."""
    (tmp_path / "model").write_bytes(pickle.dumps(perturb(load(llama, quant=NF4))))
    script = f"""
import pickle, sys
from trl import DPOTrainer
assert "trl.trainer.kto_trainer" not in sys.modules
model = pickle.load(open({str(tmp_path / "model")!r}, "rb"))
from tests.patches.twins import trl_trainer
for kind in ("DPO", "KTO"):
    trainer = trl_trainer(kind, model, {str(tmp_path)!r}, settings=dict(max_steps=1))
    trainer.train()
    assert trainer.ref_model is None and abs(trainer.state.log_history[0]["rewards/rejected"]) < 1e-5
print("done")
"""
    assert "done" in run_python("-c", script)

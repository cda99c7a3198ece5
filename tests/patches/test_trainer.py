import logging
import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl
from transformers import Trainer, TrainingArguments

import optlinear
from optlinear import LoRAConfig, PVeRAConfig
from tests.support import (
    LORA,
    NF4,
    close,
    decoded_twin,
    load,
    logits,
    losses,
    perturb,
    rows,
    run_python,
    trainable,
    training_arguments,
    word_tokenizer,
)

KINDS = {"Trainer": (Trainer, TrainingArguments), "SFTTrainer": (trl.SFTTrainer, trl.SFTConfig)}
kinds = pytest.mark.parametrize("kind", KINDS)


def make(kind, model, output, data=None, **changes):
    cls, arguments = KINDS[kind]
    data = datasets.Dataset.from_list(data or rows())
    options = {"gradient_checkpointing": False} | changes
    return cls(
        model=model,
        args=training_arguments(output, arguments, **options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=word_tokenizer(),
    )


def fresh(base, config=LORA):
    torch.manual_seed(0)
    return load(base, config, NF4)


@kinds
@pytest.mark.parametrize(
    "config",
    [
        LoRAConfig(4, lora_dropout=0.1, modules_to_save=["lm_head"]),
        PVeRAConfig(r=8, kl_weight=0.1),
        LoRAConfig(4, use_dora=True),
    ],
)
def test_checkpoints_hold_no_base_and_resume_exactly(kind, config, tied, tmp_path, caplog):
    options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "gradient_checkpointing": True}
    whole = make(kind, fresh(tied, config), tmp_path, **options)
    whole.train()
    checkpoint = tmp_path / "checkpoint-3"
    assert [file.name for file in checkpoint.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert not (checkpoint / "config.json").exists()
    resumed = make(kind, perturb(fresh(tied, config)), tmp_path / "again", **options)
    logging.getLogger("transformers").addHandler(caplog.handler)
    resumed.train(resume_from_checkpoint=str(checkpoint))
    logging.getLogger("transformers").removeHandler(caplog.handler)
    assert "missing keys" not in caplog.text
    assert losses(resumed) == losses(whole)
    close(trainable(resumed.model), trainable(whole.model), 0)
    stock = peft.PeftModel.from_pretrained(decoded_twin(whole.model, tied), tmp_path / "checkpoint-6")
    close(logits(stock), logits(resumed.model), 1e-4)


def resume(base, output):
    make("Trainer", fresh(base), output, max_steps=6, save_strategy="steps", save_steps=6).train(
        f"{output}/checkpoint-3"
    )


def test_a_new_process_resumes_to_the_same_adapter(llama, tmp_path):
    whole = make("Trainer", fresh(llama), tmp_path, max_steps=6, save_strategy="steps", save_steps=3)
    whole.train()
    shutil.rmtree(tmp_path / "checkpoint-6")
    run_python(
        "-c", f"from tests.patches.test_trainer import resume; resume({str(llama)!r}, {str(tmp_path)!r})"
    )
    close(trainable(load(tmp_path / "checkpoint-6")), trainable(whole.model), 0)


@kinds
def test_the_best_model_is_loaded_at_the_end(kind, llama, tmp_path):
    trainer = make(
        kind,
        fresh(llama),
        tmp_path,
        **{"max_steps": 4, "eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1},
        **{"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True},
    )
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
    close(trainable(trainer.model), trainable(load(tmp_path / "checkpoint-1")), 0)


@kinds
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_kl_weight_is_applied_once_per_step(kind, reentrant, accumulation, llama, tmp_path):
    # With lambda_b at zero the noise reaches neither the KL nor lambda_d, which only the KL then moves.
    data = rows(4)
    model, expected = fresh(llama, PVeRAConfig(r=8, kl_weight=3.0)), fresh(llama, PVeRAConfig(r=8)).train()
    ids = torch.tensor([row["input_ids"] for row in data])
    loss = expected(input_ids=ids, labels=ids).loss + 3 * optlinear.pvera_kl(expected)
    loss.backward()
    trainer = make(
        kind,
        model,
        tmp_path,
        data,
        **{"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0},
        **{"per_device_train_batch_size": 4 // accumulation, "gradient_accumulation_steps": accumulation},
        gradient_checkpointing=reentrant is not None,
        gradient_checkpointing_kwargs={"use_reentrant": bool(reentrant)},
    )
    trainer.train()
    assert losses(trainer)[0] == pytest.approx(loss.item(), rel=1e-3)
    for name, parameter in expected.named_parameters():
        if "lambda_d" in name:
            assert parameter.grad.abs().max() > 1e-4
            close(parameter.detach() - model.get_parameter(name).detach(), parameter.grad, 1e-6)


def preference_trainer(model, output):
    pairs = [{"prompt": f"w{i} w5", "chosen": " w7 w8", "rejected": " w9 w10"} for i in range(20, 28)]
    return trl.DPOTrainer(
        model,
        optlinear.reference_model(model),
        args=training_arguments(output, trl.DPOConfig, max_steps=6),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=word_tokenizer(),
    )


def test_dpo_runs_against_the_shared_reference(llama, tmp_path):
    trainer = preference_trainer(fresh(llama), tmp_path)
    before = logits(trainer.ref_model)
    trainer.train()
    assert losses(trainer)[0] == pytest.approx(0.6931, abs=1e-3)
    assert losses(trainer)[-1] < 0.6
    assert torch.equal(logits(trainer.ref_model), before)


def test_a_trainer_whose_loss_cannot_carry_the_kl_says_so(llama, tmp_path):
    with pytest.raises(optlinear.StateError, match="kl_weight"):
        preference_trainer(fresh(llama, PVeRAConfig(r=8, kl_weight=0.1)), tmp_path).train()


def test_a_resume_that_has_passed_the_adapters_by_raises(llama, tmp_path, monkeypatch):
    def trainer():
        arguments = training_arguments(tmp_path, save_strategy="steps", save_steps=1)
        return transformers.Trainer(load(llama, quant=NF4), arguments, train_dataset=rows())

    trainer().train()

    def loading_nothing(self, *args):
        pass

    loading_nothing.__module__ = "transformers.trainer"
    monkeypatch.setattr(transformers.Trainer, "_load_from_checkpoint", loading_nothing)
    with pytest.raises(optlinear.UnsupportedError, match="without loading the checkpoint's adapters"):
        trainer().train(str(tmp_path / "checkpoint-1"))

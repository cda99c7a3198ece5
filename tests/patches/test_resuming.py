"""A run goes on from a checkpoint that PEFT wrote, or that a script with other targets did."""

import re

import peft
import pytest
import torch
import transformers
from datasets import Dataset

import optlinear
from optlinear import CheckpointError, Init, LoRAConfig, PVeRAConfig
from tests.patches.twins import adapter_values, history, peft_twin, trl_trainer
from tests.support import (
    LORA,
    NF4,
    VOCAB,
    close,
    load,
    perturb,
    rows,
    save_random,
    training_arguments,
    word_tokenizer,
)

SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "adam_epsilon": 1e-3}


def run(model, folder, resume=None, optimizer=None, callbacks=None, **changes):
    arguments = training_arguments(folder, **SAVING | {"weight_decay": 0.1} | changes)
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows(),
        eval_dataset=rows(2),
        optimizers=(optimizer, None),
        callbacks=callbacks,
    )
    trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-2"))
    return trainer


@pytest.mark.parametrize(
    ("base", "config"),
    [
        ("llama", LoRAConfig(4, 8, use_dora=True, bias="all", modules_to_save=["norm", "lm_head"])),
        ("llama", LoRAConfig(4, 8, target_modules=["embed_tokens", "v_proj"])),
        ("tied", LoRAConfig(4, 8, trainable_token_indices=[5, 9])),
        ("mixtral", LORA),
    ],
    indirect=["base"],
)
def test_pefts_checkpoint_resumes_with_its_optimizer(base, config, tmp_path):
    theirs = run(peft_twin(perturb(load(base, config, NF4))), tmp_path / "peft")
    ours = run(load(base, config, NF4), tmp_path / "ours", tmp_path / "peft")
    close(history(ours), history(theirs), 1e-4)
    close(adapter_values(ours.model), adapter_values(theirs.model), 1e-4)


def test_each_of_pveras_vectors_gets_its_own_moments(llama, tmp_path):
    """Its noise is not PEFT's, so the runs cannot be compared after the checkpoint."""
    theirs = run(peft_twin(perturb(load(llama, PVeRAConfig(r=4), NF4))), tmp_path, max_steps=2)
    found = {}

    def moments(model, optimizer):
        named = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
        return {
            re.sub(r"base_model.model.|.adapters|.default", "", name): optimizer.state[p]["exp_avg"].clone()
            for name, p in named
        }

    class Look(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, optimizer, **__):
            found.update(moments(model, optimizer))

    run(load(llama, PVeRAConfig(r=4), NF4), tmp_path / "ours", tmp_path, callbacks=[Look()])
    close(found, moments(theirs.model, theirs.optimizer), 0)


@pytest.mark.parametrize("written_by", ["peft", "optlinear"])
def test_a_checkpoints_reference_is_resumed_and_dropout_stays_off(written_by, llama, tmp_path):
    config = LoRAConfig(4, 8, lora_dropout=0.5)
    model = perturb(load(llama, config, NF4))
    whole = trl_trainer("DPO", peft_twin(model) if written_by == "peft" else model, tmp_path, settings=SAVING)
    whole.train()
    resumed = trl_trainer("DPO", load(llama, config, NF4), tmp_path / "again", settings=SAVING)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [step["loss"] for step in history(resumed)] == pytest.approx(
        [s["loss"] for s in history(whole)], abs=1e-4
    )
    close(adapter_values(resumed.model), adapter_values(whole.model), 1e-4)


def test_a_run_that_began_untrained_keeps_the_base_as_its_reference(llama, tmp_path):
    perturb(load(llama, quant=NF4)).save_pretrained(tmp_path / "checkpoint-2/ref")  # left by an earlier run
    whole = trl_trainer("DPO", load(llama, quant=NF4), tmp_path, settings=SAVING)
    whole.train()
    resumed = trl_trainer(
        "DPO", load(tmp_path / "checkpoint-2", None, NF4), tmp_path / "again", settings=SAVING
    )
    with pytest.warns(UserWarning, match="used the bare base as its reference"):
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    close(adapter_values(resumed.model), adapter_values(whole.model), 0)


def test_a_checkpoint_with_other_layers_goes_on_with_its_own(llama, tmp_path):
    whole = run(perturb(load(llama, quant=NF4)), tmp_path / "first")
    config = peft.LoraConfig(r=4, lora_alpha=8)
    with pytest.warns(UserWarning, match="goes on with the checkpoint's"):
        resumed = run(load(llama, config, NF4), tmp_path / "second", tmp_path / "first")
    close(adapter_values(resumed.model), adapter_values(whole.model), 0)
    for follows_advice in (False, True):
        model = load(llama, config, NF4)
        if follows_advice:
            optlinear.load_adapter(model, tmp_path / "first/checkpoint-2")
        optimizer = torch.optim.AdamW(
            [{"params": [p for p in model.parameters() if p.requires_grad]}, {"params": []}]
        )
        if follows_advice:
            run(model, tmp_path / "third", tmp_path / "first", optimizer)
        else:
            with pytest.raises(CheckpointError, match="before you make the optimizer"):
                run(model, tmp_path / "third", tmp_path / "first", optimizer)
    close(adapter_values(model), adapter_values(whole.model), 0)


def test_a_run_that_left_its_head_frozen_goes_on_so(llama, tmp_path):
    auto, data = transformers.AutoModelForSequenceClassification, [row | {"labels": 1} for row in rows()]
    auto.from_pretrained(llama).save_pretrained(base := tmp_path / "base")
    models = peft.get_peft_model(auto.from_pretrained(base), peft.LoraConfig(r=4)), load(base, auto=auto)
    for model, resume in zip(models, (None, str(tmp_path / "checkpoint-2")), strict=True):
        arguments = training_arguments(tmp_path, **SAVING, label_names=["labels"])
        transformers.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=resume)
    close(adapter_values(models[1]), adapter_values(models[0]), 1e-4)


def test_as_peft_resumes_and_loads_its_best_checkpoint(llama, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "loss", "greater_is_better": False}
    expected = run(perturb(load(llama, quant=NF4), std=0.05), tmp_path / "plain", **best)
    run(
        optlinear.as_peft(load(llama, quant=NF4)),
        tmp_path / "wrapped",
        tmp_path / "plain",
        max_steps=3,
        save_steps=1,
    )
    resumed = run(optlinear.as_peft(load(llama, quant=NF4)), tmp_path / "plain", tmp_path / "plain", **best)
    close(adapter_values(resumed.model), adapter_values(expected.model), 0)


def test_sentence_transformers_trainer_resumes(tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses, modules

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = save_random(
        transformers.BertConfig(vocab_size=VOCAB, **sizes), tmp_path / "base", transformers.AutoModel
    )
    word_tokenizer().save_pretrained(base)
    data = Dataset.from_dict(
        {name: [f"w{i + k} w{2 * i}" for i in range(5, 21)] for k, name in enumerate("ab")}
    )

    def train(seed, folder, resume=None):
        torch.manual_seed(seed)
        with Init(LORA, NF4, device="cpu"):
            encoder = modules.Transformer(str(base))
        model = st.SentenceTransformer(
            modules=[encoder, modules.Pooling(32), modules.Dense(32, 8)], device="cpu"
        )
        arguments = training_arguments(tmp_path / folder, st.SentenceTransformerTrainingArguments, **SAVING)
        loss = losses.MultipleNegativesRankingLoss(model)
        st.SentenceTransformerTrainer(model, arguments, data, loss=loss).train(resume_from_checkpoint=resume)
        return model.encode(["w5 w6", "w7"], convert_to_tensor=True)

    close(train(0, "whole"), train(1, "resumed", str(tmp_path / "whole/checkpoint-2")), 1e-6)


def test_a_save_into_a_checkpoint_leaves_it_resumable(llama, tmp_path):
    class Save(transformers.TrainerCallback):
        def on_save(self, arguments, state, control, model, **_):
            model.save_pretrained(tmp_path / f"checkpoint-{state.global_step}")

    whole = run(perturb(load(llama)), tmp_path, callbacks=[Save()])
    close(
        adapter_values(run(load(llama), tmp_path / "again", tmp_path).model), adapter_values(whole.model), 0
    )

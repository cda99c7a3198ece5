"""Stock PEFT on the decoded weights, as the independent answer, and TRL's trainers on either."""

import tempfile

import peft
import torch
from datasets import Dataset

import optlinear
from tests.support import training_arguments, word_tokenizer

PAIRS = {
    "prompt": ["w5 w6", "w7", "w8 w9 w10", "w11 w5"] * 2,
    "chosen": [" w12 w13 w14", " w15", " w16 w17", " w18 w5"] * 2,
    "rejected": [" w19", " w20 w21", " w22 w6 w7", " w23"] * 2,
}


def peft_twin(model, name="default"):
    """A `PeftModel` on a dense copy of the decoded base, with the values of the model's adapter."""
    with optlinear.adapters_disabled(model):
        dense = optlinear.merge_and_dequantize_lora(model)
    with tempfile.TemporaryDirectory() as folder:
        optlinear.save_adapter(model, folder, name)
        return peft.PeftModel.from_pretrained(dense, folder, is_trainable=True).train(model.training)


def adapter_values(model):
    """By their keys in PEFT's file."""
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def _reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def trl_trainer(kind, model, output, *, tokenizer=None, pairs=PAIRS, settings=None, **options):
    import trl

    data, settings = Dataset.from_dict(pairs), {"seed": 3} | (settings or {})
    if kind in ("GRPO", "RLOO"):
        settings = {"beta": 0.5, "num_generations": 2} | settings
        options["reward_funcs"] = _reward
    if kind in ("GRPO", "RLOO", "Distillation"):
        data, settings = data.select_columns("prompt"), {"max_completion_length": 4} | settings
    elif kind == "SFT":
        data = data.rename_column("chosen", "completion").remove_columns("rejected")
    # Adam would magnify rounding errors where a gradient is near zero.
    settings = {"optim": "sgd", "learning_rate": 0.05} | settings
    arguments = training_arguments(output, getattr(trl, f"{kind}Config"), **settings)
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer or word_tokenizer(), **options
    )


def history(trainer):
    """All that each step logged, without its timings."""
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [{key: value for key, value in entry.items() if "time" not in key} for entry in steps]

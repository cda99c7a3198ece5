"""Stock PEFT on the decoded weights, as the independent answer, and TRL's trainers on either."""

import tempfile
from contextlib import nullcontext

import accelerate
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


def peft_twin(model, shared_folder=None):
    """A `PeftModel` on a dense copy of the decoded base, with the values of the model's adapter."""
    with optlinear.adapters_disabled(model):
        dense = optlinear.merge_and_dequantize_lora(model)
    with nullcontext(shared_folder) if shared_folder else tempfile.TemporaryDirectory() as folder:
        optlinear.save_adapter(model, folder, "default")
        if shared_folder:
            torch.distributed.barrier()
        twin = peft.PeftModel.from_pretrained(dense, folder, is_trainable=True).train(model.training)
    head = twin.get_output_embeddings()
    if isinstance(head, peft.utils.other.TrainableTokensWrapper):
        # TRL reads this, and PEFT's wrapper lacks it.
        head.bias = None
    return twin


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
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer or word_tokenizer(), **options
    )
    # TRL copies what has ".default." in its name, and so leaves PEFT's token rows out of PEFT's reference.
    named = dict(model.named_parameters())
    for name in (name for name in named if name.endswith("trainable_tokens_delta.ref")):
        named[name].data.copy_(named[name.replace(".ref", ".default")])
    return trainer


def history(trainer):
    """What each step logged, less timings and the accuracy, which is a coin toss at equal rewards."""
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [
        {key: value for key, value in entry.items() if "time" not in key and key != "rewards/accuracies"}
        for entry in steps
    ]


def without_vllm(cls, model):
    """One of TRL's objects, as far as it is needed to make the stream of weights."""
    from trl.distributed import DistributedBackend

    made = cls.__new__(cls)
    made.model, made.accelerator = model, accelerate.Accelerator(cpu=True)
    made._dist = DistributedBackend(made.accelerator)
    return made


def vllm_stream(model):
    from trl.generation.vllm_generation import VLLMGeneration

    return without_vllm(VLLMGeneration, model)._iter_named_params()

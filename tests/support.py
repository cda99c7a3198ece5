"""Tiny models and small helpers that the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM

from optlinear import Init, LoRAConfig, OptimizedLinear, QuantizationConfig
from optlinear.interop.engines import expert_part
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import Mask

ROOT = Path(__file__).parent.parent
VOCAB = 96
NF4 = QuantizationConfig(format="nf4")
LORA = LoRAConfig(lora_r=4, lora_alpha=8)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def llama_config(**changes):
    """Widths that neither the group sizes nor 3 ranks divide."""
    fields = {"hidden_size": 40, "intermediate_size": 70, "num_hidden_layers": 2, "vocab_size": VOCAB}
    fields |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    return transformers.LlamaConfig(**fields | {"pad_token_id": 0} | changes)


def mixtral_config(**changes):
    fields = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": VOCAB}
    fields |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    return transformers.MixtralConfig(**fields | {"initializer_range": 0.1} | changes)


def gpt2_config(**changes):
    return transformers.GPT2Config(
        n_embd=24,
        n_layer=2,
        n_head=2,
        vocab_size=VOCAB,
        bos_token_id=1,
        eos_token_id=2,
        initializer_range=0.1,
        **changes,
    )


def save_random(config, folder, auto=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    model = auto.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder, **options)
    return Path(folder)


def load(path, adapter=LORA, quant=None, *, auto=AutoModelForCausalLM, init=None, **options):
    with Init(adapter, quant, **{"device": "cpu"} | (init or {})):
        return auto.from_pretrained(path, **options)


def plain(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, **options)


def perturb(model, seed=1, std=0.1):
    """A fresh adapter adds nothing, which hides most faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                part = expert_part(parameter)
                shape = parameter.shape if part is None else part.whole_shape(parameter)
                noise = std * torch.randn(shape, generator=generator).to(parameter)
                parameter += noise if part is None else part.own_part(noise)
    return model


def with_dropout(x, probability):
    """`x` after dropout, with the mask that an adapter would draw next. The hash is the reference's."""
    mask = Mask(int(torch.randint(2**62, ())), probability)
    kept = Parts().kept(mask, x.numel() // x.shape[-1], x.shape[-1], x.device)
    return x * kept.view(x.shape) / (1 - probability)


def tokens(batch=2, length=9, seed=0):
    return torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits(model, ids=None):
    ids = tokens() if ids is None else ids
    return model.eval()(input_ids=ids.to(next(model.parameters()).device)).logits.cpu()


def gradients(model, ids=None, **options):
    ids = (tokens() if ids is None else ids).to(next(model.parameters()).device)
    model.train().zero_grad()
    model(input_ids=ids, labels=ids, **options).loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def enable_checkpointing(model, reentrant, **options):
    """Later versions of transformers deprecate the name that 5.20 has."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant, **options})


def trainable(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, OptimizedLinear)}


def decoded_twin(model, path, **options):
    """The plain model at `path`, holding the weights that `model` decodes."""
    from optlinear.layers.sites import find_sites

    twin = plain(path, **options)
    state = {site.key: site.host.stored_weight() for site in find_sites(model) if site.host is not None}
    assert not twin.load_state_dict(state, strict=False).unexpected_keys
    return twin


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def word_tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, VOCAB))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="w3"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def rows(count=16, length=9):
    return [{"input_ids": ids, "labels": ids} for ids in tokens(count, length).tolist()]


def training_arguments(output, cls=transformers.TrainingArguments, **changes):
    fields = {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    fields |= {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "report_to": [], "use_cpu": True}
    return cls(str(output), **fields | {"disable_tqdm": True, "bf16": False} | changes)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def child_environment(**more):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | more


def run_python(*arguments, timeout=600, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=child_environment(**environment),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout

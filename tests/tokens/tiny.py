"""Tiny tokenizers and random models whose untrained rows are planted, and so known."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

BYTES = 256
EOS = BYTES
CHAT = ["<|start|>", "<|end|>"]
IDLE = ["<idle0>", "<idle1>", "<idle2>", "<idle3>"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def make_tokenizer(specials=(), **options):
    """One token per byte, then `</s>` (the eos), then `specials`."""
    vocabulary = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["</s>", *specials])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{"eos_token": "</s>", **options})


def make_model(size, tied=False, **options):
    """A Llama whose rows have a mean well away from zero, as trained ones do."""
    torch.manual_seed(0)
    settings = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    model = LlamaForCausalLM(LlamaConfig(vocab_size=size, tie_word_embeddings=tied, **settings | options))
    for table in tables(model):
        table += 0.02 * torch.randn(table.shape[1])
    return model.eval()


def tables(model):
    """The embedding and head matrices. On a plain model, writes to them reach it."""
    return model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data


def snapshot(model):
    return [table.clone() for table in tables(model)]


def plant_crowd(table, ids):
    """Rows as pretraining leaves those that it never saw: almost equal, and away from the mean."""
    generator = torch.Generator().manual_seed(7)
    centre = 0.03 * torch.randn(table.shape[1], generator=generator)
    table[ids] = (centre + 2e-4 * torch.randn(len(ids), table.shape[1], generator=generator)).to(table)


def make_chat_pair(tied=False, spare=0, **options):
    """A base model that never trained its six special tokens, and a tokenizer whose template uses two."""
    tokenizer = make_tokenizer(CHAT + IDLE, chat_template=TEMPLATE)
    model = make_model(len(tokenizer) + spare, tied, **options)
    for table in tables(model):
        plant_crowd(table, tokenizer.convert_tokens_to_ids(CHAT + IDLE))
    return model, tokenizer


def mean_without(table, ids):
    return table[[i for i in range(len(table)) if i not in ids]].double().mean(0).float()


def changed_rows(before, after):
    return (before != after[: len(before)]).any(1).nonzero().flatten().tolist()


def fingerprint(model, tokenizer):
    """Everything that a token repair may change, in a form that `==` compares."""
    weights = {name: (p.requires_grad, p.tolist()) for name, p in model.named_parameters()}
    configs = model.config.to_dict(), model.generation_config.to_dict()
    return weights, copy.deepcopy(configs), tokenizer.get_vocab(), tokenizer.pad_token


def train(model, ids, steps=3):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)
    for _ in range(steps):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

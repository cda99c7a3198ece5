"""After any sequence of what users do, the model equals a plain one that went the same way."""

import dataclasses
import itertools
from contextlib import suppress

import pytest
import torch
import transformers
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import optlinear
from optlinear import LoRAConfig, OptlinearError, PVeRAConfig, QuantizationConfig
from tests.model.plain_twin import PlainTwin
from tests.support import (
    VOCAB,
    close,
    llama_config,
    load,
    mixtral_config,
    perturb,
    save_random,
    tokens,
    training_arguments,
    word_tokenizer,
)

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE_TOKEN, RATE = 1, 0.05
VISION = transformers.CLIPVisionConfig(image_size=8, patch_size=8, **SIZES)
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# The config, the auto class, and a dense weight that a user may unfreeze.
ARCHITECTURES = {
    "dense": (llama_config(tie_word_embeddings=True, **SIZES), "CausalLM", "model.norm.weight"),
    "experts": (mixtral_config(**SIZES), "CausalLM", "model.layers.0.mlp.gate.weight"),
    "vision": (
        transformers.LlavaConfig(
            vision_config=VISION,
            text_config=llama_config(**SIZES),
            image_token_id=IMAGE_TOKEN,
            vision_feature_layer=-1,
        ),
        "ImageTextToText",
        "model.multi_modal_projector.linear_1.weight",
    ),
    "encoder": (
        transformers.BertConfig(vocab_size=VOCAB, initializer_range=0.1, **SIZES, **NO_DROPOUT),
        "MaskedLM",
        "bert.embeddings.LayerNorm.weight",
    ),
}
METHODS = {"lora": LoRAConfig(4, 8), "dora": LoRAConfig(2, 4, use_dora=True), "pvera": PVeRAConfig(r=4)}
EXPORTS = {"nf4": "bitsandbytes", "int8": "compressed-tensors", None: "compressed-tensors"}


class WithoutNoise(transformers.Trainer):
    """The twin cannot draw PVeRA's noise."""

    def compute_loss(self, model, *args, **kwargs):
        return super().compute_loss(model.eval(), *args, **kwargs)


class LifeCycle(RuleBasedStateMachine):
    def __init__(self, architecture, root, done):
        super().__init__()
        self.architecture, self.done, self.numbers = architecture, done, itertools.count()
        config, task, self.dense_key = ARCHITECTURES[architecture]
        self.auto, self.project = getattr(transformers, f"AutoModelFor{task}"), root / "project0"
        save_random(config, self.project / "base", self.auto)
        self.saved = None

    @initialize(format=st.sampled_from(list(EXPORTS)), method=st.sampled_from(list(METHODS)))
    def load(self, format, method):
        self.format, self.tokenizer, base = format, word_tokenizer(), self.project / "base"
        quant = format and QuantizationConfig(format=format)
        self.model = load(
            base, self.config(method), quant, auto=self.auto, init={"tokenizer": self.tokenizer}
        )
        self.twin = PlainTwin(self.auto.from_pretrained(base), self.model)
        self.twin.follow_new_parameters(perturb(self.model.eval(), std=0.05))
        self.twin.active, self.methods = ["default"], {"default": method}

    def config(self, method):
        if self.architecture == "experts" and method == "lora":
            return dataclasses.replace(METHODS[method], target_mods=["q_proj", "experts"])
        return METHODS[method]

    def inputs(self):
        ids = tokens()
        ids[:, -2] = len(self.tokenizer) - 1
        if self.architecture != "vision":
            return {"input_ids": ids, "labels": ids}
        ids[:, 0] = IMAGE_TOKEN
        return {"input_ids": ids, "labels": ids, "pixel_values": torch.linspace(-1, 1, 384).view(2, 3, 8, 8)}

    def new_folder(self):
        return self.project / f"folder{next(self.numbers)}"

    @torch.no_grad()
    def check(self, model, step):
        close(model.eval()(**self.inputs()).logits, self.twin(**self.inputs()).logits, 1e-3)
        self.done.add(step)

    @invariant()
    def equals_the_twin(self):
        self.check(self.model, "load")

    @rule()
    def train(self):
        self.model.eval()(**self.inputs()).loss.backward()
        torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], RATE).step()
        self.model.zero_grad()
        self.twin.step(RATE, **self.inputs())

    @precondition(lambda self: not self.twin.unfrozen)
    @rule()
    def unfreeze_and_train(self):
        self.model.get_parameter(self.dense_key).requires_grad_(True)
        self.twin.unfreeze(self.dense_key)
        self.train()

    @rule(method=st.sampled_from(list(METHODS)), keeps_others=st.booleans())
    def add_adapter(self, method, keeps_others):
        name, before = f"adapter{next(self.numbers)}", self.twin.active
        optlinear.add_adapter(self.model, self.config(method), name)
        optlinear.set_adapter(self.model, name)
        for key, parameter in self.model.named_parameters():
            parameter.data += 0.05 * torch.ones_like(parameter).cumsum(-1).sin() * (f".{name}." in key)
        self.twin.follow_new_parameters(self.model)
        self.twin.active, self.methods[name] = [name], method
        if keeps_others:
            self.activate([*before, name])

    @rule(data=st.data())
    def switch(self, data):
        self.activate(
            data.draw(st.lists(st.sampled_from(list(self.methods)), min_size=1, max_size=2, unique=True))
        )

    def activate(self, names):
        # After another adapter, DoRA rescales by a norm that leaves that one out, unlike the twin.
        if len(names) == 1 or all(self.methods[name] != "dora" for name in names):
            with suppress(OptlinearError):
                optlinear.set_adapter(self.model, names)
                self.twin.active = names

    @rule()
    def add_tokens(self):
        optlinear.add_new_tokens(self.model, self.tokenizer, [f"<new{len(self.tokenizer)}>"])
        self.twin.follow_new_parameters(self.model)
        if len(self.twin.active) > 1:
            self.activate(self.twin.active[:1])

    def save(self):
        """Into the same folder each time, so that each save meets what the last one left."""
        self.saved = self.saved or self.new_folder()
        self.model.save_pretrained(self.saved)
        return self.saved

    def take(self, model):
        """Go on with a model that was opened, which has the top adapter and the active ones."""
        self.model = model
        self.methods = {name: self.methods[name] for name in model.peft_config}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.saved)

    @rule(move=st.sampled_from(["nothing", "the adapter", "the project"]))
    def save_move_and_reload(self, move):
        self.save()
        if move == "the adapter":
            self.saved = self.saved.rename(self.new_folder())
        elif move == "the project":
            self.project = self.project.rename(self.project.with_name(f"project{next(self.numbers) + 1}"))
            self.saved = self.project / self.saved.name
        self.take(load(self.saved, None, auto=self.auto))
        self.check(self.model, f"moving {move}")

    @rule()
    def resume(self):
        start, run = self.save(), self.new_folder()
        data = [
            dict(zip(self.inputs(), row, strict=True)) for row in zip(*self.inputs().values(), strict=True)
        ]
        plain_steps = {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "max_steps": 2}
        arguments = training_arguments(run, save_strategy="steps", save_steps=1, **plain_steps)
        for model, checkpoint in (
            (self.model, None),
            (load(start, None, auto=self.auto), run / "checkpoint-1"),
        ):
            WithoutNoise(model, arguments, train_dataset=data).train(checkpoint and str(checkpoint))
        for _ in range(2):
            self.twin.step(RATE, **self.inputs())
        self.take(model)
        self.check(model, "resume")

    @rule(from_files=st.booleans())
    def merge(self, from_files):
        folder = self.new_folder()
        if from_files:
            optlinear.merge_and_overwrite_lora(None, self.save(), folder)
        else:
            optlinear.merge_and_dequantize_lora(self.model).save_pretrained(folder)
        self.check(self.auto.from_pretrained(folder), "merge")

    @rule(from_files=st.booleans())
    def export(self, from_files):
        folder = self.new_folder()
        try:
            optlinear.export(self.save() if from_files else self.model, folder, target=EXPORTS[self.format])
        except optlinear.UnsupportedError:
            assert self.format is None or any(self.methods[name] == "dora" for name in self.twin.active)
            assert not folder.exists()
            return
        served = load(folder / "base", None, auto=self.auto)
        optlinear.load_adapter(served, folder / "adapter")
        self.check(served, "export")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_model_equals_a_plain_one_after_any_sequence(architecture, tmp_path_factory):
    quick = settings(
        max_examples=8,
        stateful_step_count=9,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    done = set()
    run_state_machine_as_test(
        lambda: LifeCycle(architecture, tmp_path_factory.mktemp("life"), done), settings=quick
    )
    assert len(done) > 3

"""Saves delete only what they wrote, copy only the model's own files, and can be moved and pushed."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from transformers import AutoTokenizer

import optlinear
from optlinear import Init
from tests.support import (
    LORA,
    NF4,
    VOCAB,
    close,
    llama_config,
    load,
    logits,
    perturb,
    plain,
    rows,
    save_random,
    tokens,
    training_arguments,
    word_tokenizer,
)

PRIVATE = (
    "tokenizer_corpus.txt",
    "vocab.csv",
    "vocab.txt",
    "churn.model",
    "train.py",
    "LICENSE-of-my-project",
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_random(llama_config(hidden_size=64, intermediate_size=64), tmp_path_factory.mktemp("base"))
    with_template("the base's").save_pretrained(folder)
    return folder


def with_template(template):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def names_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def test_a_save_over_an_earlier_one_deletes_that_and_none_of_the_users_files(base, tmp_path):
    model, mine = perturb(load(base, quant=NF4)), {"model-best.safetensors", "pytorch_model-epoch3.bin"}
    mine |= {"packed_base_notes.txt", "README.md", "model.gguf"}
    for name in ("adapter", "packed", "served", "merged"):
        write(tmp_path / name, *mine)
    for _ in range(2):
        model.save_pretrained(tmp_path / "adapter")
        optlinear.save_base(model, tmp_path / "packed")
        optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged", overwrite=True)
    for merge in (True, False):
        optlinear.export(model, tmp_path / "served", target="bitsandbytes", merge=merge, overwrite=True)
    assert {name for name in names_in(tmp_path / "served") if "/" not in name} == mine
    write(tmp_path / "served", "config.json", "tokenizer.json")
    optlinear.export(model, tmp_path / "served", target="bitsandbytes", overwrite=True)
    assert names_in(tmp_path / "served") > {"config.json", "tokenizer.json"}
    assert all((folder / name).read_text() == "{}" for folder in tmp_path.iterdir() for name in mine)


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_the_users_files_beside_an_adapter_are_never_copied(has_tokenizer, base, tmp_path):
    write(project := tmp_path / "project", *PRIVATE)
    init = {"tokenizer": with_template("the adapter's")} if has_tokenizer else {}
    load(base, quant=NF4, init=init).save_pretrained(project)
    optlinear.merge_and_overwrite_lora(None, project, tmp_path / "out/merged", trust_remote_code=True)
    optlinear.export(project, tmp_path / "out/served", target="bitsandbytes")
    load(project, None).save_pretrained(tmp_path / "out/again")
    assert not {Path(name).name for name in names_in(tmp_path / "out")} & {*PRIVATE}
    expected = "the adapter's" if has_tokenizer else "the base's"
    assert AutoTokenizer.from_pretrained(tmp_path / "out/merged").chat_template == expected


def test_every_file_that_the_tokenizers_class_reads_reaches_a_merge(base, tmp_path):
    base = shutil.copytree(base, tmp_path / "base")
    (base / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "WhisperTokenizer"}))
    write(base, "normalizer.json", "vocab.json", "merges.txt", "results.json")
    load(base).save_pretrained(tmp_path / "adapter")
    merged = names_in(optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged"))
    assert names_in(base) - merged == {"results.json"}


@pytest.mark.parametrize(
    "written_by", ["optlinear", "a trainer, for another base", "the user, for this adapter"]
)
def test_an_earlier_adapters_tokenizer_never_wins(written_by, base, llama, tmp_path):
    adapter, tokenizer = tmp_path / "adapter", with_template("in the folder")
    is_ours = written_by == "optlinear"
    load(base if is_ours else llama, init={"tokenizer": tokenizer} if is_ours else {}).save_pretrained(
        adapter
    )
    if written_by.startswith("a trainer"):
        tokenizer.save_pretrained(adapter)
        for file in adapter.iterdir():
            os.utime(file, (1, 1))
    model = load(base)
    if written_by.startswith("the user"):
        tokenizer.save_pretrained(adapter)
    for _ in range(2):
        model.save_pretrained(adapter)
    merged = optlinear.merge_and_overwrite_lora(None, adapter, tmp_path / "merged")
    expected = "in the folder" if written_by.startswith("the user") else "the base's"
    assert AutoTokenizer.from_pretrained(merged).chat_template == expected


def test_a_merge_keeps_sentence_transformers_modules(tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import modules

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = save_random(
        transformers.BertConfig(vocab_size=VOCAB, **sizes), tmp_path / "base", transformers.AutoModel
    )
    word_tokenizer().save_pretrained(base)
    with Init(LORA, NF4, device="cpu"):
        encoder = modules.Transformer(str(base))
    model = st.SentenceTransformer(
        modules=[encoder, modules.Pooling(32, "max"), modules.Dense(32, 8)], device="cpu"
    )
    perturb(model).save(str(tmp_path / "adapter"), create_model_card=False)
    merged = optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged")
    found, expected = (
        one.encode(["w5 w6", "w7"]) for one in (st.SentenceTransformer(str(merged), device="cpu"), model)
    )
    close(torch.tensor(found), torch.tensor(expected), 1e-4)


def test_an_export_opens_with_its_own_base_wherever_it_is_moved_and_holds_no_path(base, tmp_path):
    first, second = (
        perturb(load(base, optlinear.LoRAConfig(4, modules_to_save=["lm_head"]), NF4), n) for n in (1, 2)
    )
    optlinear.export(first, tmp_path / "served", target="bitsandbytes").rename(tmp_path / "v1")
    optlinear.export(second, tmp_path / "served", target="bitsandbytes")
    close(logits(plain(tmp_path / "v1/adapter")), logits(first), 1e-2)
    assert not [
        file for file in (tmp_path / "v1").rglob("*.json") if str(tmp_path.parent) in file.read_text()
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("event", ["os.symlink", "os.rename", "shutil.rmtree"])
def test_a_killed_export_can_be_repeated(event, base, tmp_path):
    model, folder = perturb(load(base, quant=NF4)), tmp_path / "served"

    def die_once_visible(name, arguments):
        is_due = name == event and (event == "os.symlink" or (folder / "base/config.json").exists())
        if is_due and any(folder.glob("[!.]*")):
            os._exit(9)

    if (child := os.fork()) == 0:
        try:
            sys.addaudithook(die_once_visible)
            optlinear.export(model, folder, target="bitsandbytes")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    optlinear.export(model, folder, target="bitsandbytes")
    close(logits(load(folder / "adapter", None)), logits(model), 1e-4)
    with pytest.raises(optlinear.ConfigError, match="not empty"):
        optlinear.export(model, folder, target="bitsandbytes")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that gets what would be sent to the hub."""
    folder, api = tmp_path / "repository", huggingface_hub.HfApi

    def create_commit(self, repo_id, operations, **options):
        for added in operations:
            (folder / added.path_in_repo).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(added.path_or_fileobj, folder / added.path_in_repo)

    def upload_folder(self, folder_path, ignore_patterns, **options):
        shutil.copytree(
            folder_path, folder, ignore=shutil.ignore_patterns(*ignore_patterns), dirs_exist_ok=True
        )
        return SimpleNamespace(done=lambda: True)

    def no_card(repo_id, tags=None, **options):
        return huggingface_hub.ModelCard("---\ntags: [mine]\n---\nMy own words.")

    monkeypatch.setattr(api, "create_repo", lambda self, name, **options: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(api, "create_commit", create_commit)
    monkeypatch.setattr(api, "upload_folder", upload_folder)
    monkeypatch.setattr(transformers.utils.hub, "create_and_tag_model_card", no_card)
    return folder


@pytest.mark.parametrize("way", ["model", "trainer", "checkpoint"])
def test_a_push_sends_all_that_a_reload_needs_and_a_card(way, base, repository, tmp_path):
    original = shutil.copytree(base, tmp_path / "original")
    model = load(original, LORA, NF4, init={"calibration": tokens(8, 32)})
    optlinear.add_adapter(model, LORA, "task")
    optlinear.set_adapter(model, "task")
    saving = {"save_strategy": "steps", "save_steps": 1} if way == "checkpoint" else {}
    arguments = training_arguments(
        tmp_path / "run", max_steps=1, push_to_hub=way != "model", hub_model_id="me/it", **saving
    )
    trainer = transformers.Trainer(perturb(model), arguments, train_dataset=rows())
    trainer.train()
    if way != "checkpoint":
        model.push_to_hub("me/it") if way == "model" else trainer.push_to_hub()
        card = huggingface_hub.ModelCard.load(repository / "README.md")
        assert card.data.library_name == "peft" and card.data.pipeline_tag == "text-generation"
        assert {"lora", "mine" if way == "model" else "generated_from_trainer"} <= {*card.data.tags}
    shutil.rmtree(original)
    shutil.rmtree(tmp_path / "run")
    close(logits(load(repository, None)), logits(model), 0)

"""The docstrings of the public names, from which the API reference is built."""

import dataclasses
import doctest
import inspect
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import optlinear
from tests.support import NF4, llama_config, load, save_random, tokens, word_tokenizer

PUBLIC = {name: value for name in optlinear.__all__ if callable(value := getattr(optlinear, name))}
ERRORS = {name for name in PUBLIC if name.endswith("Error")}
RESULTS = {"Plan", "Prediction", "Report"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_random(llama_config(hidden_size=64, intermediate_size=96), tmp_path_factory.mktemp("base"))
    word_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - ERRORS))
def test_a_docstring_names_each_argument_and_the_result(name):
    value, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    signature = inspect.signature(value)
    is_config = dataclasses.is_dataclass(value)
    arguments = inspect.get_annotations(value).keys() - {"_"} if is_config else signature.parameters.keys()
    assert not arguments - set(re.findall(r"^    \**(\w+):", text, re.MULTILINE))
    if not inspect.isclass(value) and signature.return_annotation is not None:
        assert "\nReturns:\n" in text or "\nYields:\n" in text


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - ERRORS - RESULTS))
def test_a_docstrings_example_runs(name, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {
        "torch": torch,
        "optlinear": optlinear,
        "AutoModelForCausalLM": AutoModelForCausalLM,
        "name": base,
    }
    given |= {"tokenizer": word_tokenizer(), "model": load(base, quant=NF4), "ids": tokens(2, 6)}
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), given, name, None, 0)
    failed, tried = doctest.DocTestRunner(verbose=False).run(examples)
    assert tried and not failed

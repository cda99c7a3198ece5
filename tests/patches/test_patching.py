"""Lasting patches, on a small library that the test writes."""

import importlib
import inspect
import sys

import pytest
import torch

from optlinear import OptimizedLinear, UnsupportedError
from optlinear.patches.patching import Patch, Redirect, install_on_import
from tests.support import LORA

SOURCE = """
def scale(value, by=2, *, plus=1):
    return value * by + plus

class Runner:
    def __init__(self, model):
        self.model = model
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    name = f"library_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name)


def negated(parameters):
    return lambda module: [Redirect(module, "scale", parameters, lambda f: lambda *a, **k: -f(*a, **k))]


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_function_changes_once_whenever_it_was_imported(is_imported, library):
    early = importlib.import_module(library).scale if is_imported else None
    for _ in range(2):
        install_on_import(library, negated("value by"))
    assert (library in sys.modules) == is_imported
    scale = early or importlib.import_module(library).scale
    assert (scale(3), scale(3, 4, plus=0)) == (-7, -12)
    assert list(inspect.signature(scale).parameters) == ["value", "by", "plus"]


def test_a_library_that_has_changed_refuses_only_frozen_models(library):
    install_on_import(library, negated("value factor"))
    install_on_import(library, lambda module: [Patch(module.Runner, "gone", "", lambda stock: stock)])
    with pytest.warns(UserWarning, match="has changed"):
        module = importlib.import_module(library)
    assert module.scale(3) == 7
    module.Runner(torch.nn.Linear(4, 4))
    for call in (module.scale, module.Runner):
        with pytest.raises(UnsupportedError, match=r"has changed .*(scale|gone)"):
            call(OptimizedLinear(4, 4, lora_config=LORA, device="cpu"))

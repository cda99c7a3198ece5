"""Lasting patches, on a small library that the test writes."""

import importlib
import inspect
import sys

import pytest

from optlinear.integrations.patching import Redirect, install_on_import


@pytest.fixture
def library(tmp_path, monkeypatch):
    name = f"library_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text("def scale(value, by=2, *, plus=1):\n    return value * by + plus\n")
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


def test_a_function_with_other_parameters_is_left_alone_with_a_warning(library):
    install_on_import(library, negated("value factor"))
    with pytest.warns(UserWarning, match=r"has changed .*scale"):
        assert importlib.import_module(library).scale(3) == 7

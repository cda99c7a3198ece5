"""The table of patches against the real libraries, and its mechanism on a small one that the test writes."""

import importlib
import inspect
import pkgutil
import sys
from types import SimpleNamespace

import pytest
import torch

from optlinear import Init, OptimizedLinear, UnsupportedError
from optlinear.patches import gates
from optlinear.patches.installing import install_on_import
from optlinear.patches.patch import How, Patch, When
from optlinear.patches.table import PATCHES, install
from tests.support import LORA, load

LIBRARIES = ("torch", "transformers", "peft", "accelerate", "trl", "deepspeed", "sentence_transformers")
EVERY_CALL = gates.Gate("Every call")
SOURCE = """
def scale(value, by=2, *, plus=1):
    return value * by + plus

def enter(model):
    return "entered"

class Runner:
    def __init__(self, model):
        self.model = model() if isinstance(model, type(scale)) else model

    def run(self):
        return "stock"
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    name = f"library_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name)


def frozen():
    return OptimizedLinear(4, 4, lora_config=LORA, device="cpu")


def row(target, parameters="", wrap=lambda stock: stock, gate=EVERY_CALL, **fields):
    return Patch((target,), parameters, When.FIRST_INIT, gate, wrap, "", **fields)


def negated(library, parameters):
    return row(f"{library}:scale", parameters, lambda f: lambda *a, **k: -f(*a, **k), how=How.CODE)


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_function_changes_once_whenever_it_was_imported(is_imported, library):
    early = importlib.import_module(library).scale if is_imported else None
    patch = negated(library, "value by")
    for _ in range(2):
        install_on_import(patch)
    assert (library in sys.modules) == is_imported
    scale = early or importlib.import_module(library).scale
    assert (scale(3), scale(3, 4, plus=0)) == (-7, -12)
    assert list(inspect.signature(scale).parameters) == ["value", "by", "plus"]


def test_a_gate_keeps_other_models_from_the_patch(library):
    for target, subject in (("enter", "model"), ("Runner.run", "self.model")):
        patch = row(
            f"{library}:{target}", wrap=lambda _: lambda *a, **k: "ours", gate=gates.has_base(subject)
        )
        install_on_import(patch)
    module, other = importlib.import_module(library), torch.nn.Linear(4, 4)
    assert (module.enter(frozen()), module.enter(model=frozen())) == ("ours", "ours")
    assert (module.enter(other), module.enter("a path")) == ("entered", "entered")
    assert (module.Runner(frozen()).run(), module.Runner(other).run()) == ("ours", "stock")


def test_a_library_that_has_changed_refuses_only_frozen_models(library):
    install_on_import(negated(library, "value factor"))
    install_on_import(row(f"{library}:Runner.gone"))
    with pytest.warns(UserWarning, match="has changed"):
        module = importlib.import_module(library)
    assert module.scale(3) == 7
    module.Runner(torch.nn.Linear(4, 4))
    for call in (module.scale, module.Runner):
        with pytest.raises(UnsupportedError, match=r"has changed .*(scale|gone)"):
            call(frozen())
    with pytest.raises(UnsupportedError, match="has changed"):
        # As a trainer does that loads its model itself.
        module.Runner(frozen)


@pytest.mark.filterwarnings("ignore:.*has changed")
@pytest.mark.parametrize("target", ["{}:gone", "{}:Gone.run", "{}_moved:scale"])
def test_a_door_refuses_frozen_models_whatever_has_gone(target, library):
    install_on_import(row(target.format(library), doors=(f"{library}:enter",)))
    module = importlib.import_module(library)
    assert module.enter(torch.nn.Linear(4, 4)) == "entered"
    with pytest.raises(UnsupportedError, match="has changed"):
        module.enter(frozen())


def test_a_row_that_only_warns_says_why_that_is_enough():
    assert all(patch.check for patch in PATCHES if patch.doors is None)


def is_ours(value):
    """Whether optlinear's code runs in this attribute's place."""
    if type(value) is SimpleNamespace:
        value = getattr(value, "apply", None)
    if type(value) in (classmethod, staticmethod):
        value = value.__func__
    elif type(value) is property:
        value = value.fget
    if type(value) is type(is_ours):
        return "optlinear/patches" in value.__code__.co_filename.replace("\\", "/")
    return str(type(value).__module__).startswith("optlinear.")


def patched_names():
    """Each owner and name in the imported libraries that holds code of ours."""
    modules = [module for name, module in list(sys.modules.items()) if name.split(".")[0] in LIBRARIES]
    classes = {id(v): v for module in modules for v in vars(module).values() if issubclass(type(v), type)}
    theirs = [cls for cls in classes.values() if str(cls.__module__).split(".")[0] in LIBRARIES]
    return [(o, name, v) for o in (*modules, *theirs) for name, v in list(vars(o).items()) if is_ours(v)]


@pytest.mark.filterwarnings("error:.*has changed")
def test_every_row_is_installed_and_nothing_else_is(llama):
    import trl.experimental.gkd  # noqa: F401

    model, declared = load(llama), []
    install(When.EXPERT_PARALLEL)
    # `tests/running` has the rest, which only `optlinear run` installs.
    patches = [patch for patch in PATCHES if patch.when is not When.SCRIPT]
    for module in {target.partition(":")[0] for patch in patches for target in patch.targets}:
        importlib.import_module(module)
    importlib.import_module("trl.trainer.dpo_trainer")
    with Init():
        for patch in patches:
            for target in patch.targets:
                module, _, path = target.partition(":")
                *parents, name = path.split(".")
                owner = pkgutil.resolve_name(f"{module}:{'.'.join(parents)}")
                owners = [owner] if patch.owners is None else patch.owners(owner, type(model))
                assert owners, target
                held = [vars(one)[name] for one in owners]
                assert all(is_ours(value) or is_ours(inspect.unwrap(value)) for value in held), target
                declared += held + [inspect.unwrap(value) for value in held if patch.how is How.CODE]
        # A library may have imported a patched function under another module's name.
        undeclared = [
            (o, name) for o, name, value in patched_names() if not any(value is d for d in declared)
        ]
    # Other tests' models have their own `generate` and `forward`.
    assert [(owner, name) for owner, name in undeclared if name not in ("generate", "forward")] == []

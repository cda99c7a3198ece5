"""A program written against a release keeps working: its documented names keep their signatures.

`python -m tests.test_released_api` prints the present ones. `fixtures/released_api.json` holds those of the
last release, and gains entries only when there is a new one.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch

MODULES = ("optlinear", "optlinear.formats", "optlinear.kernels")
OPS = ("encode", "decode", "matmul", "matmul_backward")
RELEASED = Path(__file__).parent / "fixtures/released_api.json"


def parameters(function):
    def describe(parameter):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        return f"{parameter.kind.name.lower()} {parameter.name}{default}"

    return [describe(parameter) for parameter in inspect.signature(function).parameters.values()]


def describe_api():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, type) and issubclass(value, Exception):
                found[path] = [base.__name__ for base in value.__mro__]
            elif not callable(value):
                found[path] = [str(item) for item in value]
            else:
                found[path] = parameters(value)
                for member, held in vars(value).items() if isinstance(value, type) else ():
                    if not member.startswith("_") and isinstance(held, property):
                        found[f"{path}.{member}"] = []
                    elif not member.startswith("_") and inspect.isroutine(getattr(value, member)):
                        found[f"{path}.{member}"] = parameters(getattr(value, member))
    return found | {
        f"torch.ops.optlinear.{op}": [str(getattr(torch.ops.optlinear, op).default._schema)] for op in OPS
    }


@pytest.mark.parametrize(("name", "released"), json.loads(RELEASED.read_text()).items())
def test_a_released_name_takes_what_it_took(name, released):
    present = describe_api()[name]
    assert set(released) <= set(present)
    positional = [entry for entry in released if entry.startswith("positional")]
    assert present[: len(positional)] == positional
    required = [
        entry for entry in present if entry.startswith(("positional", "keyword")) and "=" not in entry
    ]
    assert set(required) <= set(released)


if __name__ == "__main__":
    print(json.dumps(describe_api(), indent=1))

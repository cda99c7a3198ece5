"""The rules of docs/architecture.md, checked on the source."""

import ast
import importlib.util
import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.support import ROOT

# Each imports only itself and those before it.
ORDER = (
    *("errors", "log", "basics", "peft_options", "interop", "formats", "config", "kernels", "weight"),
    *("adapters", "foreign", "layers", "selection", "tokens", "checkpoint", "loading", "training", "routes"),
    *("model", "patches", "context", "running", "exporting", "planning", "cli", "__init__", "__main__"),
)
LIBRARIES = ("transformers", "peft", "trl", "deepspeed", "accelerate", "bitsandbytes")
ENGINE_MODULES = ("torch.distributed.fsdp", "torch.distributed.tensor", "torch.nn.parallel")
# Internals of other libraries that no underscore marks.
UNMARKED = re.compile(
    r"ds_\w+|peft_config|get_base_(model|layer)|original_module|all_tied_weights_keys|is_transposed|has_gate"
    r"|convert_to_zero_parameters|full_tensor|final_logits_bias|label_mask"
)
# torch is what optlinear is written in, so the private names of its modules and tensors are allowed.
TORCH_OWNERS = (
    torch.nn.Module(),
    torch.empty(0),
    torch,
    torch._C,
    torch.cuda,
    torch.autograd,
    torch.autograd.Variable,
    torch.ops.aten,
    torch.ops.mkldnn,
)
TORCH_NAMES = {"_schema", "_is_param", "_checkpoint_offset", "_dynamo_marked_constant", "_get_default_store"}
# And the methods of a named tuple.
TORCH_NAMES |= {"_make", "_replace"}
PACKAGE = ROOT / "optlinear"
TREES = {file.relative_to(PACKAGE): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
# The files that may not know other libraries' internals.
OUTSIDE = {path: tree for path, tree in TREES.items() if not {"interop", "patches", "hf"} & {*path.parts}}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}".split(".") for alias in node.names)


def strings(tree):
    """String constants, without docstrings, annotations, the text of f-strings, and keys of `__all__`."""
    prose = set()
    for node in ast.walk(tree):
        notes = [getattr(node, "annotation", None), getattr(node, "returns", None)]
        notes += node.values if isinstance(node, ast.JoinedStr) else []
        notes += [node.value] if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) else []
        notes += (
            [node.value] if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__" else []
        )
        prose |= {id(inner) for note in notes if note is not None for inner in ast.walk(note)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in prose)
    return [node.value for node in constants if isinstance(node.value, str)]


@cache
def own_private_names():
    """Those that optlinear defines in those files, and parts of public names that look private."""
    found = {"_optlinear", "_target_", "_fields_", "_scale_inv", "_token_id", "_token_index"}
    # The ends of keys in quantized checkpoints.
    found |= {"_blocks", "_packed", "_shape", "_scale", "_scale_2", "_global_scale", "_zero_point", "_g_idx"}
    found |= {"_proj_scale", "_proj_scales", "_proj_weight_scale", "_proj_weight_scale_2", "_weight_scale"}
    found |= {
        ast.unparse(n.targets[0]) for t in OUTSIDE.values() for n in t.body if isinstance(n, ast.Assign)
    }
    for node in (node for tree in OUTSIDE.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.add(node.attr if ast.unparse(node.value) == "self" else "")
        elif isinstance(node, ast.AnnAssign):
            found.add(ast.unparse(node.target))
    return found


@cache
def their_classes():
    """The names of the other libraries' classes, less those that optlinear or torch has too."""
    files = [
        file
        for name in LIBRARIES
        for file in Path(importlib.util.find_spec(name).origin).parent.rglob("*.py")
    ]
    names = {
        name for file in files for name in re.findall(r"^class ([A-Z]\w*[a-z]\w*)", file.read_text(), re.M)
    }
    return names - own_private_names() - {*dir(torch.nn), "Size", "Kernel", "Format"}


def trespasses(tree):
    """What a file outside interop/, patches/ and hf/ must not contain."""
    nodes, texts = list(ast.walk(tree)), strings(tree)
    for name in imported(tree):
        is_public = name[0] in ("transformers", "peft") and len(name) == 2
        if (name[0] in LIBRARIES and not is_public) or ".".join(name).startswith(ENGINE_MODULES):
            yield f"imports {'.'.join(name)}"
    names = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    for node in (node for node in nodes if isinstance(node, ast.ClassDef)):
        names += [ast.unparse(line.targets[0]) for line in node.body if isinstance(line, ast.Assign)]
    for name in names + [text for text in texts if text.isidentifier()]:
        is_private = re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in {*own_private_names(), *TORCH_NAMES}
        if UNMARKED.fullmatch(name) or (is_private and not any(hasattr(o, name) for o in TORCH_OWNERS)):
            yield f"uses {name}"
    for text in texts:
        if text in their_classes() or text.startswith((*(f"{name}." for name in LIBRARIES), *ENGINE_MODULES)):
            yield f"names {text}"
    for node in nodes:
        is_match = isinstance(node, ast.Compare) or (
            isinstance(node, ast.Call) and re.search(r"(with|search|match)$", ast.unparse(node.func))
        )
        if is_match and re.search(r"\.__(name|qualname|module)__", ast.unparse(node)):
            yield f"matches a class by name: {ast.unparse(node)}"


def test_imports_follow_the_order():
    uses = {
        (path, ".".join(name[1:3]))
        for path, tree in TREES.items()
        for name in imported(tree)
        if name[0] == "optlinear"
    }
    assert len(uses) > 1000
    against = {
        (path.as_posix(), used)
        for path, used in uses
        if ORDER.index(used.partition(".")[0]) > ORDER.index(path.parts[0].removesuffix(".py"))
    }
    assert against == {("model/refresh.py", "patches.table")}


def test_the_manual_lists_the_source_in_that_order():
    section = (ROOT / "docs/architecture.md").read_text().partition("## The source")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?`) \|", section, re.M)
    listed = [name for cell in cells for name in re.findall(r"`(\w+)(?:/|\.py)`", cell) if name != "csrc"]
    assert listed == list(ORDER[:-2])


def test_few_modules_lie_loose():
    assert len([path for path in PACKAGE.glob("*.py") if not path.name.startswith("__")]) <= 7


def test_the_tests_mirror_the_source():
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/*.py")}
    assert folders - {*ORDER} == {"distributed", "emulated_gpu", "gpu"}


def test_no_state_is_made_outside_its_own_file():
    """A write to such a one would be lost."""
    makers = [path.as_posix() for path, tree in TREES.items() if "ModelState()" in ast.unparse(tree)]
    assert makers == ["layers/state.py"]


def test_few_folders_know_other_libraries_internals():
    assert {str(path): found for path, tree in OUTSIDE.items() if (found := list(trespasses(tree)))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from transformers.modeling_utils import load_state_dict",
        "import deepspeed",
        "model._keep_in_fp32_modules",
        "getattr(parameter, '_hp_mapping', None)",
        "hasattr(parameter, 'ds_id')",
        "class View: _is_hf_initialized = True",
        "kinds = ('Llama4TextExperts',)",
        "name = 'peft.tuners'",
        "type(module).__name__.endswith('Mixer')",
        "re.search('Router', type(module).__name__)",
    ],
)
def test_that_check_sees_each_kind_of_trespass(line):
    assert list(trespasses(ast.parse(line)))


def test_an_adapter_method_is_known_to_its_own_file_and_the_front_doors_alone():
    methods = {"lora", "dora", "pvera"}
    users = {
        str(path)
        for path, tree in TREES.items()
        for name in imported(tree)
        if name[:2] == ["optlinear", "adapters"] and methods & {*name[2:3]}
    }
    # An export is plain LoRA, whatever was trained.
    doors = {"__init__.py", "cli.py", "foreign.py", "exporting/targets/served_lora.py"}
    # PEFT's functions for LoRA alone.
    doors |= {"patches/peft/weighted.py", "patches/peft/functions.py"}
    assert users == doors | {"adapters/__init__.py", "adapters/dora.py"}


def test_nothing_looks_at_its_callers():
    assert not [
        path
        for path, tree in TREES.items()
        if re.search(r"_getframe|currentframe|inspect\.stack", ast.unparse(tree))
    ]


def test_no_two_public_classes_share_a_name():
    classes = (node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    names = Counter(name for name in classes if not name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []

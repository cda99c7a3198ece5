import ast

import optlinear
from tests.support import ROOT

# A row imports only itself and the rows above it.
ROWS = [
    {"errors", "log", "sizes", "config", "foreign"},
    *({name} for name in ("formats", "kernels", "weight", "adapters", "layers", "selection", "tokens")),
    *({name} for name in ("checkpoint", "training", "hf")),
    {"postinit", "manage", "context", "report", "plan", "cli", "__init__", "__main__"},
]
LEVELS = {name: level for level, row in enumerate(ROWS) for name in row}


def imports():
    for file in (ROOT / "optlinear").rglob("*.py"):
        part = file.relative_to(ROOT / "optlinear").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, f"{prefix}{alias.name}".split(".")) for alias in node.names)


def test_imports_point_upwards():
    ours = {(part, name[1]) for part, name in imports() if name[0] == "optlinear"}
    assert len(ours) > 50
    assert not {(part, used) for part, used in ours if LEVELS[used] > LEVELS[part]}


def test_only_hf_knows_transformers_internals():
    assert {part for part, name in imports() if name[0] == "transformers" and len(name) > 2} == {"hf"}


def test_every_public_name_is_in_the_api_page():
    page = (ROOT / "docs/api.md").read_text()
    assert [
        name for name in optlinear.__all__ if f"`{name}" not in page or not getattr(optlinear, name)
    ] == []

"""Finding layers whose owner computes with `self.layer.weight`, which would bypass an adapter.

No input is at hand when adapters are made, so this reads the owner's source.
"""

import ast
import inspect
import operator
import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from optlinear.layers.host import plain_modules
from optlinear.layers.sites import Site
from optlinear.selection.names import ancestors

_METADATA = {
    "dtype",
    "device",
    "shape",
    "size",
    "ndim",
    "dim",
    "numel",
    "is_cuda",
    "is_meta",
    "requires_grad",
}
_COMPARISONS: dict[type, Any] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Lt: operator.lt, ast.LtE: operator.le},
}
_UNKNOWN = object()

# An `if` test, and the outcome that leads to the read.
Guards = tuple[tuple[ast.expr, bool], ...]


class DirectReads:
    def __init__(self, model: nn.Module) -> None:
        self.modules = plain_modules(model)

    def reader(self, site: Site) -> str | None:
        """A sentence on who reads this layer's weight while running, or None."""
        for path in ancestors(site.path):
            owner = self.modules[path]
            relative = site.path[len(path) :].lstrip(".")
            for read, guards in _reads(owner.__class__):
                if read == relative and all(_may_be(test, outcome, owner) for test, outcome in guards):
                    return f"{type(owner).__name__} reads its weight directly"
        return None


@cache
def _reads(cls: Any) -> list[tuple[str, Guards]]:
    """The `self.<path>.weight` values in `forward` and in the methods that it calls."""
    # torch's own fast paths stand down when they meet a tensor subclass; only attention has no other path.
    if cls.forward.__module__.startswith("torch.") and not issubclass(cls, nn.MultiheadAttention):
        return []
    found: list[tuple[str, Guards]] = []
    seen, queue = {"forward"}, ["forward"]
    while queue:
        name = queue.pop()
        for tree in filter(None, (_parse(vars(c)[name]) for c in cls.__mro__ if name in vars(c))):
            found += _walk(tree, None, ())
            called = {_chain(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
            queue += (new := {method for method in called if method and "." not in method} - seen)
            seen |= new
    return found


@cache
def _parse(function: Any) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function))))
    except (OSError, TypeError, SyntaxError):
        # No source: the layer's own warning at run time is the only guard.
        return None


def _chain(node: ast.AST) -> str | None:
    """`a.b` for the expression `self.a.b`."""
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    return ".".join(names) if isinstance(node, ast.Name) and node.id == "self" else None


def _walk(node: ast.AST, parent: ast.AST | None, guards: Guards) -> Iterator[tuple[str, Guards]]:
    if isinstance(node, ast.Attribute) and node.attr == "weight":
        only_metadata = isinstance(parent, ast.Attribute) and parent.attr in _METADATA
        only_type = isinstance(parent, ast.Call) and ast.unparse(parent.func).endswith(
            ("isinstance", ".to", ".type_as", "_like")
        )
        if (path := _chain(node.value)) and not only_metadata and not only_type:
            yield path, guards
    for child in ast.iter_child_nodes(node):
        if isinstance(node, ast.If) and child is not node.test:
            yield from _walk(child, node, (*guards, (node.test, child in node.body)))
        else:
            yield from _walk(child, node, guards)


def _may_be(test: ast.expr, outcome: bool, owner: nn.Module) -> bool:
    """False only if the owner's fixed settings rule `outcome` out."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _may_be(test.operand, not outcome, owner)
    if isinstance(test, ast.BoolOp):
        combine = all if isinstance(test.op, ast.And) == outcome else any
        return combine(_may_be(part, outcome, owner) for part in test.values)
    value = _value(test, owner)
    return value is _UNKNOWN or bool(value) == outcome


def _value(node: ast.expr, owner: Any) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _COMPARISONS:
        sides = _value(node.left, owner), _value(node.comparators[0], owner)
        try:
            return _UNKNOWN if _UNKNOWN in sides else _COMPARISONS[type(node.ops[0])](*sides)
        except TypeError:
            return _UNKNOWN
    path = _chain(node)
    if not path or path == "training":
        return _UNKNOWN
    for name in path.split("."):
        owner = getattr(owner, name, _UNKNOWN)
    return owner if owner is None or isinstance(owner, bool | int | float | str) else _UNKNOWN

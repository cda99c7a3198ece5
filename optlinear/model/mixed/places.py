"""The modules at which a mixed batch is taken apart, so that each adapter gets only its own rows."""

from collections.abc import Collection
from typing import NamedTuple

from torch import nn

from optlinear.interop.architectures import is_transformers_model, task_heads, towers
from optlinear.interop.batches import takes_all_tokens
from optlinear.layers.experts import FusedExperts
from optlinear.layers.host import hosts, plain_modules
from optlinear.layers.token_rows import token_tables
from optlinear.selection.names import ancestors, last_segment
from optlinear.selection.structure import caller_of


class SplitPoint(NamedTuple):
    """One such module.

    Attributes:
        routes_tokens: Inside it the tokens are dealt out to experts, so it is split as a whole.
        sees_media: Its input is made of images or sound, of which a row may have any number.
        is_position_table: It is an embedding, but not one that looks up each row's tokens.
    """

    path: str
    routes_tokens: bool
    sees_media: bool
    is_position_table: bool


def _deals_tokens(path: str, module: nn.Module) -> bool:
    """Whether these are experts whose input is not simply the batch's tokens."""
    name = last_segment(path)
    are_experts = isinstance(module, FusedExperts) or ("expert" in name and "shared" not in name)
    return are_experts and not takes_all_tokens(module)


def _owner(path: str, modules: dict[str, nn.Module]) -> tuple[nn.Module, bool]:
    """The module to split for the host at `path`, and whether that is one which routes tokens."""
    lineage = [outer for outer in (*ancestors(path), path) if outer in modules]
    for outer in lineage:
        if _deals_tokens(outer, modules[outer]):
            return caller_of(outer, modules), True
        if isinstance(modules[outer], FusedExperts):
            return modules[outer], False
    return modules[lineage[-1]], False


def find_places(model: nn.Module, names: Collection[str]) -> dict[nn.Module, SplitPoint]:
    """Those for a batch with these adapters."""
    modules = plain_modules(model)
    paths = {module: path for path, module in modules.items()}
    is_known = is_transformers_model(model)
    in_tower = towers(model) if is_known else None
    heads = task_heads(model) if is_known else ()
    tables = {module for tied in token_tables(model) for module in tied} if is_known else None
    places = {}
    for host_path, host in hosts(model):
        if not any(name in host.adapters for name in names):
            continue
        module, routes_tokens = _owner(host_path, modules)
        path = paths[module]
        sees_media = in_tower is not None and in_tower(path) and path.partition(".")[0] not in heads
        is_position_table = tables is not None and isinstance(module, nn.Embedding) and module not in tables
        if routes_tokens or module not in places:
            places[module] = SplitPoint(path, routes_tokens, sees_media, is_position_table)
    return places

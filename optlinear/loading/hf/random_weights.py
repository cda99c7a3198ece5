"""A model from a config alone, initialised and packed one block at a time."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from transformers import PreTrainedModel

from optlinear.config import Settings
from optlinear.interop.architectures import task_heads, tied_keys
from optlinear.loading.hf.construction import is_custom, take_values, without_weights
from optlinear.loading.hf.unloaded import Filler, seeded_rng, set_tensor, vacancies
from optlinear.loading.pipeline import Load, Origin, Part, Rows, RowsOf
from optlinear.selection.decision import Decision, decide
from optlinear.selection.names import ancestors
from optlinear.selection.structure import find_blocks

_CPU = torch.device("cpu")


class RandomWeights(Origin):
    """Runs the model's own `_init_weights` with one part real and the rest on meta.

    A part is a whole block, because parents initialise their children again. It is seeded by its name, so
    one seed gives one model, however that is sharded.

    Args:
        build: Calls the constructor of the class `cls`.
    """

    model: PreTrainedModel

    def __init__(self, cls: type, build: Callable[[], PreTrainedModel], load: Load) -> None:
        def construct(keep_small: bool) -> PreTrainedModel:
            with seeded_rng(load.seed, _CPU), without_weights(keep_small):
                return build()

        self.load, self.model = load, construct(is_custom(cls))
        self.filler = Filler(self.model, take_values(self.model), cache(lambda: take_values(construct(True))))
        self.modules = dict(self.model.named_modules())
        self.dense: dict[str, Tensor] = {}
        blocks = find_blocks(self.model)
        self.members: dict[str, list[str]] = defaultdict(list)
        for path in self.modules:
            self.members[next((p for p in (*ancestors(path), path) if p in blocks), "")].append(path)

    def decide(self, settings: Settings) -> Decision:
        return decide(self.model, settings, task_heads(self.model)) if settings.freezes else Decision()

    @contextmanager
    def read(self, part: Part) -> Iterator[RowsOf]:
        members = self.members[part.path]
        own = [] if self.load.device.type == "meta" else vacancies((p, self.modules[p]) for p in members)
        for vacancy in own:
            self.filler.start(vacancy, _CPU)
        with seeded_rng(self.load.seed + zlib.crc32(part.path.encode()), _CPU), torch.no_grad():
            for path in [*_children_first(members), *reversed(ancestors(part.path))] if own else ():
                self._owner(path)._init_weights(self.modules[path])
            for vacancy in own:
                if vacancy.key not in tied_keys(self.model):
                    self.filler.complete(vacancy)
        yield lambda site: Rows.of(site, getattr(site.module, site.parameter))
        # Move it back to meta, or its parents would initialise it again with each later part.
        frozen = self.load.decision.packed_keys
        for vacancy in own:
            if vacancy.key not in frozen:
                self.dense[vacancy.key] = vacancy.tensor.detach().to(self.load.device)
            vacancy.table[vacancy.name] = vacancy.placeholder

    def _owner(self, path: str) -> PreTrainedModel:
        lineage = (self.modules[p] for p in reversed([*ancestors(path), path]))
        return next(module for module in lineage if isinstance(module, PreTrainedModel))

    def finish(self, decision: Decision) -> None:
        for key, tensor in self.dense.items():
            set_tensor(self.model, key, tensor)
        if self.dense:
            self.model.tie_weights()


def _children_first(paths: list[str]) -> list[str]:
    """From parents first to children first, keeping the order of siblings."""
    done: list[str] = []
    open_: list[str] = []
    for path in paths:
        while open_ and open_[-1] not in ancestors(path):
            done.append(open_.pop())
        open_.append(path)
    return done + open_[::-1]

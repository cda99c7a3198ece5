"""Seeing what a training step computes and keeps."""

import weakref
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optlinear.kernels.parts.choice import parts_for
from optlinear.routes.parts import projecting
from optlinear.weight.frozen import FrozenWeight
from tests.support import LORA, NF4, load, perturb


def trainee(path, activations, adapter=LORA, quant=NF4, init=None, **options):
    torch.manual_seed(0)
    return perturb(load(path, adapter, quant, init={"activations": activations} | (init or {}), **options))


class CountingParts:
    """Stands in for the fused parts, and then for the stack that they give."""

    def __init__(self, real, seen):
        self._real, self._seen = real, seen

    def stack(self, layers, x):
        return CountingParts(self._real.stack(layers, x), self._seen)

    def __getattr__(self, name):
        def counted(x, *arguments):
            self._seen.update((layer.weight.name.removesuffix(".weight"), len(x)) for layer in self.layers)
            return getattr(self._real, name)(x, *arguments)

        return counted if name in ("forward", "infer", "outputs") else getattr(self._real, name)


@contextmanager
def products():
    """Counts the forward products with frozen weights, by the weight's name and the number of tokens."""
    seen = Counter()

    def counting(name):
        def call(self, x, *arguments):
            seen[self.name.removesuffix(".weight"), len(x)] += not (
                name == "grouped_product" and arguments[-1]
            )
            return methods[name](self, x, *arguments)

        return lambda self, x, *a, **k: call(self, x, *a, *k.values())

    methods = {name: getattr(FrozenWeight, name) for name in ("product", "grouped_product")}
    with (
        patch.multiple(FrozenWeight, **{name: counting(name) for name in methods}),
        patch.object(projecting, "parts_for", lambda device: CountingParts(parts_for(device), seen)),
    ):
        yield seen


def sizes(seen, name):
    """The numbers of tokens that the weights ending in `name` were multiplied with."""
    return {tokens for (weight, tokens), count in seen.items() if count and weight.endswith(name)}


class PeakBytes(TorchDispatchMode):
    """The most bytes at once in the tensors that are made inside the block."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._known.update(t.untyped_storage() for t in tree_leaves(args) if type(t) is torch.Tensor)
        result = func(*args, **kwargs or {})
        for storage in (t.untyped_storage() for t in tree_leaves(result) if type(t) is torch.Tensor):
            if storage not in self._known and not func.is_view and storage.device.type != "meta":
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.held += nbytes
        self.peak = max(self.peak, self.held)

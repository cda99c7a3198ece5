"""Holding what a checkpointed block saves for backward, so that it is not recomputed.

The block stays inside torch's checkpoint, which is told of each saved tensor as usual, and which recomputes
only when it is asked for one. So what is held can be dropped at any moment, even while the block runs.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor, UntypedStorage, nn

from optlinear.basics.scoped import scoped
from optlinear.interop import checkpoints
from optlinear.interop.engines import is_under_zero3
from optlinear.weight.tiles import around_tiles


class _Saved:
    """One saved tensor. The checkpoint can make it again from `ticket`."""

    def __init__(self, ticket: object) -> None:
        self.ticket = ticket
        self.tensor: Tensor | None = None
        self.version = 0

    def hold(self, x: Tensor) -> None:
        # An output would refer back to its node through its history. A parameter stays itself, since ZeRO-3
        # swaps its memory.
        self.tensor = x if isinstance(x, nn.Parameter) else x.detach()
        self.version = x._version


def _is_parameter(x: Tensor) -> bool:
    """A view of a parameter counts too, unless it would keep alive the memory that ZeRO-3 has gathered."""
    if isinstance(x, nn.Parameter):
        return True
    return isinstance(x._base, nn.Parameter) and not is_under_zero3(x._base)


class Activations:
    """What one call of a block saves, its tiles included. Only the autograd graph holds the tensors.

    Args:
        resident: Tensors that stay in memory whether or not this call keeps anything.

    Attributes:
        nbytes: What keeping them takes, whether or not they are kept.
    """

    def __init__(self, resident: Iterable[Tensor]) -> None:
        self.is_kept, self.nbytes = True, 0
        self._is_running, self._unstored_bytes = True, 0
        self._resident = weakref.WeakSet(x.untyped_storage() for x in resident if x.layout == torch.strided)
        self._storages = weakref.WeakSet[UntypedStorage]()
        self._saved = weakref.WeakSet[_Saved]()

    def is_in_use(self) -> bool:
        """Whether the block is still running, or a backward pass could still ask for a tensor."""
        return self._is_running or len(self._saved) > 0

    def grow(self, nbytes: int) -> None:
        """Called before a further tensor is held, so that there is time to `drop`."""
        self.nbytes += nbytes

    def recount(self) -> None:
        """Leave out what has been freed."""
        self.nbytes = self._unstored_bytes + sum(storage.nbytes() for storage in self._storages)

    def drop(self) -> None:
        self.is_kept = False
        for saved in self._saved:
            saved.tensor = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """The block runs inside this, and this just inside the block's checkpoint."""
        try:
            with self._collecting(), scoped(around_tiles, self._collecting):
                yield
        finally:
            self._is_running = False

    def _collecting(self) -> AbstractContextManager[object]:
        hooks = checkpoints.saving_hooks()
        assert hooks is not None
        pack, unpack = hooks
        return torch.autograd.graph.saved_tensors_hooks(
            partial(self._pack, pack), partial(self._unpack, unpack)
        )

    def _pack(self, pack: Callable[[Tensor], object], x: Tensor) -> _Saved:
        saved = _Saved(pack(x))
        if not _is_parameter(x):
            self._count(x)
        if self.is_kept:
            saved.hold(x)
            self._saved.add(saved)
        return saved

    def _count(self, x: Tensor) -> None:
        if x.layout != torch.strided:
            # A sparse or jagged tensor has no one storage. This is its size if it were dense.
            nbytes = x.numel() * x.element_size()
            self._unstored_bytes += nbytes
            self.grow(nbytes)
            return
        storage = x.untyped_storage()
        if storage not in self._storages and storage not in self._resident:
            self._storages.add(storage)
            self.grow(storage.nbytes())

    def _unpack(self, unpack: Callable[[object], Tensor], saved: _Saved) -> Tensor:
        if saved.tensor is not None and saved.tensor._version != saved.version:
            # A checkpointed block's output may be written to, and torch makes no such check under hooks.
            self.drop()
        return unpack(saved.ticket) if saved.tensor is None else saved.tensor

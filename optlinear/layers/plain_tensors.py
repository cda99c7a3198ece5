"""The tensors of the plain model that computes what an adapted one does, made one at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from optlinear.adapters.method import merge_into
from optlinear.interop.architectures import tied_keys
from optlinear.interop.engines import whole, without_values
from optlinear.layers.frozen_host import as_stored
from optlinear.layers.host import plain_modules
from optlinear.layers.overlays import acting_on, identity, own_tensors
from optlinear.layers.sites import Site, packed_sites


class PlainTensor(NamedTuple):
    """One tensor of the plain model. With a sharded or partitioned model every rank must call `read`.

    Attributes:
        like: Its shape and dtype, on the meta device.
        site: Set for a frozen layer.
    """

    key: str
    like: Tensor
    read: Callable[[], Tensor]
    site: Site | None = None


def tie_key(module: nn.Module, name: str, tensor: Tensor) -> tuple[int, ...]:
    """A key that is equal for two uses of a tensor if the active adapters leave them equal."""
    return id(tensor), *identity(acting_on(module, name), name)


def merged_weight(site: Site) -> Tensor:
    matrix = merge_into(site.base.dense(), site.frozen_host.active_adapters())
    return as_stored(matrix, site.stored_shape, site.transposed)


def _value(module: nn.Module, name: str) -> Tensor:
    return whole(getattr(module, name))


def plain_tensors(model: nn.Module, buffers: bool) -> Iterator[PlainTensor]:
    """The parameters, with the active adapters merged, and perhaps the buffers. A tie comes once."""
    packed, tied = defaultdict(list), tied_keys(model)
    first_keys: dict[object, str] = {}
    for site in packed_sites(model):
        packed[site.path].append(site)
    for path, module in plain_modules(model).items():
        for site in packed[path]:
            yield PlainTensor(site.key, site.without_values(), partial(merged_weight, site), site)
        parameters, persistent = own_tensors(module)
        for name, tensor in (parameters | (persistent if buffers else {})).items():
            key = f"{path}.{name}" if path else name
            first = first_keys.setdefault(tie_key(module, name, tensor), key)
            # A reader would tie neither of two repeats to the other, but each to their changed source.
            if first == key or (first in tied and key in tied):
                yield PlainTensor(key, without_values(tensor), partial(_value, module, name))

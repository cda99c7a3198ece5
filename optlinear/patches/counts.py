"""transformers' and PEFT's counts of parameters and bytes, with the packed weights, which they cannot see."""

from torch import Tensor, nn

from optlinear.adapters.method import Adapter
from optlinear.interop.engines import held_bytes
from optlinear.layers.host import named_adapters
from optlinear.layers.sites import frozen_weights
from optlinear.model.counts import count_parameters
from optlinear.patches.patch import Function


def num_parameters(stock: Function) -> Function:
    return count_parameters


def get_nb_trainable_parameters(stock: Function) -> Function:
    def count(self: nn.Module) -> tuple[int, int]:
        return count_parameters(self, only_trainable=True), count_parameters(self)

    return count


def get_memory_footprint(stock: Function) -> Function:
    def count(self: nn.Module, return_buffers: bool = True) -> int:
        """The bytes that this rank holds, offloaded rows included."""
        tensors: list[Tensor] = list(self.parameters())
        if return_buffers:
            tensors += self.buffers()
            # PEFT keeps these as buffers.
            tensors += {t for _, _, _, own in named_adapters(self, Adapter) for t in own.shared_tensors()}
        return sum(map(held_bytes, tensors)) + sum(weight.nbytes for weight in frozen_weights(self))

    return count

"""Stock PEFT's count of parameters, on a packed base."""

from torch import nn

from optlinear.model.counts import count_parameters
from optlinear.patches.patch import Function


def get_nb_trainable_parameters(stock: Function) -> Function:
    def count(self: nn.Module) -> tuple[int, int]:
        return count_parameters(self, only_trainable=True), count_parameters(self)

    return count

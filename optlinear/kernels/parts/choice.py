"""Which form of the parts serves a device."""

import torch

from optlinear.formats.once import one_for_all
from optlinear.kernels.dispatch import backend_for
from optlinear.kernels.parts.reference import Parts


@one_for_all
def parts_for(device: torch.device) -> Parts:
    backend_for(device)
    return Parts()

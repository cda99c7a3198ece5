"""The variants of each part that real models have."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from optlinear.formats import Format

_Result = TypeVar("_Result")

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu_squared"]
ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared")

# A part without gradients, for inputs with the very shapes, strides and dtypes that it was made for.
Step = Callable[..., Sequence[Tensor]]


class Norm(NamedTuple):
    """`x / sqrt(mean(x * x) + epsilon) * (offset + weight) + bias`. The weight and the bias may be absent.

    Attributes:
        centers: The mean is first taken from `x`, as in a LayerNorm.
    """

    epsilon: float
    offset: float = 0.0
    centers: bool = False


class Pairing(NamedTuple):
    """Pair `j` is the columns `j * step` and `j * step + gap`."""

    step: int
    gap: int


class Rotation(NamedTuple):
    """A rotary embedding. The first `2 * pairs` columns of each head are turned, and the rest are copied.

    A pair `(a, b)` becomes `(a * cos1 - b * sin1, b * cos2 + a * sin2)`.

    Attributes:
        reads: Where a pair is in the input.
        writes: Where it is in the output.
        angles: Where its two cosines, and its two sines, are in their tables.
    """

    pairs: int
    reads: Pairing
    writes: Pairing
    angles: Pairing


class GateKind(NamedTuple):
    """`activation(min(gates, limit)) * (clamp(ups, -limit, limit) + shift)`. `ups` may be absent.

    Attributes:
        slope: SiLU is `x * sigmoid(slope * x)`.
    """

    activation: Activation
    slope: float = 1.0
    limit: float = math.inf
    shift: float = 0.0


class Gating(NamedTuple):
    """A gate, on the outputs of one or two layers. Side by side, those are one or two equal pieces.

    Attributes:
        gates: The number of the piece that goes through the activation.
    """

    spec: GateKind
    pieces: int
    gates: int

    def split(self, sources: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """The gates and the ups, from matrices."""
        if self.pieces == 1:
            return sources[0], None
        pieces = sources if len(sources) == 2 else sources[0].chunk(2, 1)
        return pieces[self.gates], pieces[1 - self.gates]


class Mask(NamedTuple):
    """Which inputs dropout keeps. It is worked out from these numbers wherever it is needed.

    Attributes:
        seed: Below 2^62.
        first_token: The number of the input's first row, so that a tile gets its own rows of the whole mask.
    """

    seed: int
    probability: float
    first_token: int = 0

    @property
    def threshold(self) -> int:
        """An input is kept if its 24 random bits are at least this."""
        return round(self.probability * (1 << 24))


class PackedMatrix(Protocol):
    """A packed `[rows, width]` matrix that decodes to `dtype`. If it `is_whole`, `resident` is all of it."""

    format: Format
    dtype: torch.dtype
    rows: int
    width: int
    is_whole: bool
    resident: Tensor

    def use(self, compute: Callable[[Tensor], _Result]) -> _Result:
        """`compute(all packed rows)`, which must not use another weight."""


class LoRATerm(NamedTuple):
    """`scale * (x * mask) @ a.T @ b.T`. The scale includes dropout's. `a` and `b` have one float dtype."""

    a: Tensor
    b: Tensor
    scale: float
    mask: Mask | None = None


class StackLayer(NamedTuple):
    """`x @ weight.T + bias`, plus each of the terms."""

    weight: PackedMatrix
    bias: Tensor | None
    terms: tuple[LoRATerm, ...]

"""All of a decoder block but its attention, in two calls of the C++ kernels. This mirrors `OlBlock`."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.errors import StateError
from optlinear.formats import Format
from optlinear.formats.once import one_for_all
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.library import TYPES
from optlinear.kernels.ops import PLAIN

BLOCK = struct.Struct("8qd" * 7 + "qd" * 4 + "qqq")
# The layers before attention, and those after it.
BEFORE, AFTER = slice(0, 3), slice(3, 7)
_BF16 = torch.bfloat16


class BlockLayer(NamedTuple):
    """`x @ W.T + bias + scale * (x @ down.T) @ up.T`, where `low_rank` is `(down, up, scale)`."""

    packed: Tensor
    format: Format
    width: int
    bias: Tensor | None
    low_rank: tuple[Tensor, Tensor, float] | None


# An RMS norm's weight and epsilon.
BlockNorm = tuple[Tensor, float]


def _is_readable(tensor: Tensor, dtype: torch.dtype, *shape: int) -> bool:
    is_plain = type(tensor) in PLAIN and tensor.is_cpu and tensor.is_contiguous()
    return is_plain and tensor.dtype == dtype and tensor.shape == shape


def _readable(tensor: Tensor, *shape: int) -> Tensor:
    return tensor if _is_readable(tensor, _BF16, *shape) else tensor.to(_BF16).expand(shape).contiguous()


@one_for_all
def _silu_tables() -> tuple[Tensor, Tensor]:
    """torch's own SiLU of each bf16 value, by its bits, and the slope there."""
    values = torch.arange(1 << 16, dtype=torch.int32, device="cpu").to(torch.int16).view(_BF16)
    wide = values.float()
    slopes = torch.ops.aten.silu_backward(torch.ones_like(wide), wide)
    # The kernels' rounding keeps a NaN only if its low bits are zero, as this one's are.
    return F.silu(values), slopes.masked_fill_(slopes.isnan(), torch.nan)


def _layer_fields(backend: CpuBackend, layer: BlockLayer, rows: int, width: int) -> tuple[float, ...] | None:
    packed, fmt, own_width, bias, low_rank = layer
    plan = backend.plan(fmt, own_width, _BF16)
    if own_width != width or not _is_readable(packed, torch.uint8, rows, plan.row_bytes):
        return None
    if bias is not None and not (bias.dtype in TYPES and _is_readable(bias, bias.dtype, rows)):
        return None
    bias_address, bias_type = (0, 0) if bias is None else (bias.data_ptr(), TYPES[bias.dtype])
    if low_rank is None:
        return plan.address, packed.data_ptr(), bias_address, 0, 0, rows, bias_type, 0, 0
    down, up, scale = low_rank
    rank = up.shape[-1]
    if not (_is_readable(down, torch.float32, rank, width) and _is_readable(up, torch.float32, rows, rank)):
        return None
    factors = down.data_ptr(), up.data_ptr()
    return plan.address, packed.data_ptr(), bias_address, *factors, rows, bias_type, rank, scale


def _tensors(layers: Sequence[BlockLayer], norms: Sequence[BlockNorm | None]) -> list[Tensor]:
    found = [norm[0] for norm in norms if norm]
    for packed, _, _, bias, low_rank in layers:
        found += (packed,) if bias is None else (packed, bias)
        found += low_rank[:2] if low_rank else ()
    return found


def _signature(layers: Sequence[BlockLayer], norms: Sequence[BlockNorm | None], head: int) -> list[object]:
    numbers = [layer.low_rank and layer.low_rank[2] for layer in layers] + [
        norm and norm[1] for norm in norms
    ]
    return [head, *numbers, *[type(own) in PLAIN and own.data_ptr() for own in _tensors(layers, norms)]]


class FusedBlock:
    """A bf16 block like Llama's, whose input `x` is `[batch, tokens, width]`.

    It holds its tensors' addresses, so after anything that may move them it must be `renewed`.

    Attributes:
        layers: Query, key, value, output, gate, up and down.
        norms: Those of the input, of each head's query and key, and of the MLP's input.
        is_readable: Whether every tensor is as the kernels need it. Otherwise nothing may be run.
    """

    def __init__(
        self, backend: CpuBackend, layers: Sequence[BlockLayer], norms: Sequence[BlockNorm | None], head: int
    ) -> None:
        self._backend, self.layers, self.norms, self._head = backend, layers, norms, head
        self.width = layers[0].width
        self._queries, self._keys, self._inner = (layers[index].packed.shape[0] for index in (0, 1, 4))
        self._fields = self._describe()
        self.is_readable = bool(self._fields)
        self._held: list[Tensor] = []
        self._signature: list[object] = []

    def _describe(self) -> bytes:
        width, queries, keys, inner, head = self.width, self._queries, self._keys, self._inner, self._head
        if queries % head or keys % head or head % 2:
            return b""
        outputs = queries, keys, keys, width, inner, inner, width
        inputs = width, width, width, queries, width, width, inner
        fields: list[float] = []
        for layer, rows, columns in zip(self.layers, outputs, inputs, strict=True):
            if (own := _layer_fields(self._backend, layer, rows, columns)) is None:
                return b""
            fields += own
        for norm, length in zip(self.norms, (width, head, head, width), strict=True):
            if norm is not None and not _is_readable(norm[0], _BF16, length):
                return b""
            fields += (0, 0) if norm is None else (norm[0].data_ptr(), norm[1])
        silu, slopes = _silu_tables()
        return BLOCK.pack(*fields, silu.data_ptr(), slopes.data_ptr(), head)

    def outlast(self) -> None:
        """Prepare for `is_still`: hold the tensors' memory, so that no other can get the same address."""
        self._held = [tensor.detach() for tensor in _tensors(self.layers, self.norms)]
        self._signature = _signature(self.layers, self.norms, self._head)

    def is_still(self, layers: Sequence[BlockLayer], norms: Sequence[BlockNorm | None], head: int) -> bool:
        """Whether the block was made from these very tensors. This is cheaper than describing it again."""
        return _signature(layers, norms, head) == self._signature

    def factors(self, half: slice) -> list[Tensor]:
        """Each adapter's down and up, in the order of the gradients."""
        return [factor for layer in self.layers[half] if layer.low_rank for factor in layer.low_rank[:2]]

    def renewed(self, half: slice, factors: Sequence[Tensor]) -> "FusedBlock":
        """Describe the block again for backward, with the saved `factors` as the adapters of `half`."""
        given, layers = iter(factors), [BlockLayer(*layer[:4], None) for layer in self.layers]
        for index, layer in enumerate(self.layers[half], half.start):
            if layer.low_rank:
                down, up = (next(given).contiguous() for _ in range(2))
                layers[index] = BlockLayer(*layer[:4], (down, up, layer.low_rank[2]))
        block = FusedBlock(self._backend, layers, self.norms, self._head)
        if not block.is_readable:
            raise StateError("A block's weights were cast or moved between its forward and its backward.")
        return block

    def new_kept(self, half: slice, x: Tensor) -> Tensor:
        """Room for what the forward of `half` keeps for its backward."""
        ranks = sum(layer.low_rank[1].shape[1] for layer in self.layers[half] if layer.low_rank)
        if half is BEFORE:
            halves = self._queries * (self.norms[1] is not None) + self._keys * (self.norms[2] is not None)
        else:
            halves = self.width + 2 * self._inner
        return x.new_empty((*x.shape[:2], 4 * ranks + 2 * halves), dtype=torch.uint8)

    def _run(self, function: str, x: Tensor, *tensors: Tensor | None) -> None:
        self._backend.run(function, self._fields, x.shape[0] * x.shape[1], *tensors)

    def _before_inputs(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (batch, tokens, _), head = x.shape, self._head
        return (
            _readable(x, batch, tokens, self.width),
            _readable(cos, batch, tokens, head),
            _readable(sin, batch, tokens, head),
        )

    def before_attention(
        self, x: Tensor, cos: Tensor, sin: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rotated queries and keys, and the values: each `[batch, heads, tokens, head width]`."""
        (batch, tokens, _), head = x.shape, self._head
        queries, keys, values = (
            x.new_empty_strided((batch, width // head, tokens, head), (tokens * width, head, width, 1))
            for width in (self._queries, self._keys, self._keys)
        )
        self._run("ol_before_attention", x, kept, *self._before_inputs(x, cos, sin), queries, keys, values)
        return queries, keys, values

    def after_attention(self, x: Tensor, attended: Tensor, kept: Tensor | None = None) -> Tensor:
        """The block's output, from attention's `[batch, tokens, heads * head width]`."""
        out = x.new_empty(x.shape)
        self.prepare_output(x, attended, kept, out)
        return out

    def prepare_output(
        self, x: Tensor, attended: Tensor, kept: Tensor | None, out: Tensor | None = None
    ) -> None:
        """`after_attention`, but without `out` the last product is left for `finish`."""
        batch, tokens, _ = x.shape
        inputs = _readable(x, batch, tokens, self.width), _readable(attended, batch, tokens, self._queries)
        self._run("ol_after_attention", x, kept, *inputs, out)

    def finish(self, kept: Tensor) -> Tensor:
        out = kept.new_empty((*kept.shape[:2], self.width), dtype=_BF16)
        self._run("ol_finish_block", kept, kept, out)
        return out

    def _new_gradients(self, half: slice, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Room for the factors' gradients, whole and as one view for each."""
        shapes = [factor.shape for factor in self.factors(half)]
        sizes = [shape.numel() for shape in shapes]
        whole = like.new_empty(sum(sizes), dtype=torch.float32)
        return whole, [part.view(shape) for part, shape in zip(whole.split(sizes), shapes, strict=True)]

    def before_attention_backward(
        self, x: Tensor, cos: Tensor, sin: Tensor, kept: Tensor, grads: Sequence[Tensor], needs_x: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of `x` and of the factors, from those of the queries, keys and values."""
        inputs = self._before_inputs(x, cos, sin)
        grads = [grad.transpose(1, 2).contiguous() for grad in grads]
        grad_x, (whole, each) = (
            torch.empty_like(inputs[0]) if needs_x else None,
            self._new_gradients(BEFORE, x),
        )
        self._run("ol_before_attention_backward", x, kept.contiguous(), *inputs, *grads, grad_x, whole)
        return grad_x, each

    def after_attention_backward(
        self, attended: Tensor, kept: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The gradients of `x`, of `attended` and of the factors, from that of the output."""
        batch, tokens, _ = grad.shape
        attended, grad = (
            _readable(attended, batch, tokens, self._queries),
            _readable(grad, batch, tokens, self.width),
        )
        grad_x, grad_attended = torch.empty_like(grad), torch.empty_like(attended)
        whole, each = self._new_gradients(AFTER, grad)
        outputs = grad_x, grad_attended, whole
        self._run("ol_after_attention_backward", grad, kept.contiguous(), attended, grad, *outputs)
        return grad_x, grad_attended, each

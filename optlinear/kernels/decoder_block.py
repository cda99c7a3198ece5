"""All of a decoder block but its attention, in two calls of the C++ kernels. This mirrors `OlBlock`."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.formats import Format
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.library import TYPES
from optlinear.kernels.ops import PLAIN

BLOCK = struct.Struct("8qd" * 7 + "qd" * 4 + "qq")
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


@cache
def _silu_table() -> Tensor:
    """torch's own SiLU of each bf16 value, by its bits."""
    return F.silu(torch.arange(1 << 16, dtype=torch.int32, device="cpu").to(torch.int16).view(_BF16))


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


class FusedBlock:
    """One step of a bf16 block like Llama's. It holds addresses, so it must not outlive its tensors."""

    def __init__(self, backend: CpuBackend, fields: bytes, x: Tensor, widths: tuple[int, int, int]) -> None:
        self._backend, self._fields, self._x = backend, fields, x
        self._query_width, self._key_width, self._head_width = widths

    @classmethod
    def of(
        cls,
        backend: CpuBackend,
        x: Tensor,
        layers: Sequence[BlockLayer],
        norms: Sequence[BlockNorm | None],
        head_width: int,
    ) -> "FusedBlock | None":
        """None unless every tensor is as the kernels need it.

        Args:
            x: The block's input, `[batch, tokens, width]`.
            layers: Query, key, value, output, gate, up and down.
            norms: Those of the input, of each head's query and key, and of the MLP's input.
        """
        width = x.shape[-1]
        queries, keys, inner = (layers[index].packed.shape[0] for index in (0, 1, 4))
        if (
            not _is_readable(x, _BF16, *x.shape)
            or queries % head_width
            or keys % head_width
            or head_width % 2
        ):
            return None
        outputs = queries, keys, keys, width, inner, inner, width
        inputs = width, width, width, queries, width, width, inner
        fields: list[float] = []
        for layer, rows, columns in zip(layers, outputs, inputs, strict=True):
            if (own := _layer_fields(backend, layer, rows, columns)) is None:
                return None
            fields += own
        for norm, length in zip(norms, (width, head_width, head_width, width), strict=True):
            if norm is not None and not _is_readable(norm[0], _BF16, length):
                return None
            fields += (0, 0) if norm is None else (norm[0].data_ptr(), norm[1])
        packed = BLOCK.pack(*fields, _silu_table().data_ptr(), head_width)
        return cls(backend, packed, x, (queries, keys, head_width))

    def before_attention(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rotated queries and keys, and the values: each `[batch, heads, tokens, head width]`."""
        x, head = self._x, self._head_width
        batch, tokens, _ = x.shape
        if not (
            _is_readable(cos, _BF16, batch, tokens, head) and _is_readable(sin, _BF16, batch, tokens, head)
        ):
            cos, sin = (part.to(x).expand(batch, tokens, head).contiguous() for part in (cos, sin))
        queries, keys, values = (
            x.new_empty_strided((batch, width // head, tokens, head), (tokens * width, head, width, 1))
            for width in (self._query_width, self._key_width, self._key_width)
        )
        self._backend.run_block(
            "ol_before_attention", self._fields, batch * tokens, x, cos, sin, queries, keys, values
        )
        return queries, keys, values

    def after_attention(self, attended: Tensor) -> Tensor:
        """The block's output, from attention's `[batch, tokens, heads, head width]`."""
        x = self._x
        rows, out = x.shape[0] * x.shape[1], torch.empty_like(x)
        attended = attended.to(x).contiguous().view(rows, self._query_width)
        self._backend.run_block("ol_after_attention", self._fields, rows, x, attended, out)
        return out

"""Running a kernel that has no CPU version in torch, as one launch on the device."""

import ctypes
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch.fx.experimental import _config as shape_settings

from tests.emulated_gpu import native

_largest_computed = 0


def on_host(value):
    """For a device tensor, a CPU tensor over the same memory."""
    if not torch.is_tensor(value) or not value.is_cuda:
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=value.dtype, count=storage.nbytes() // value.itemsize)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


def launch(name, compute, arguments, written=None):
    """`compute(*arguments)` on the host. Without `written`, the tensors whose bytes change count as that."""
    tensors = [value for value in arguments if torch.is_tensor(value)]
    if stray := {t.device for t in tensors} - {torch.device("cuda", torch.cuda.current_device())}:
        raise RuntimeError(f"{name} runs on cuda:{torch.cuda.current_device()}, but has a tensor on {stray}.")
    if not _largest_computed or all(tensor.numel() <= _largest_computed for tensor in tensors):
        with torch.no_grad(), torch.device("cpu"):
            before = [(tensor, _bytes(tensor)) for tensor in tensors if written is None]
            compute(*map(on_host, arguments))
            written = written or [tensor for tensor, old in before if not torch.equal(_bytes(tensor), old)]
    for tensor in tensors:
        writes = any(tensor is other for other in written or ())
        native.library.note_access(ctypes.c_void_p(tensor._cdata), writes, name.encode())
    native.report("launch", name)


def _bytes(tensor):
    return on_host(tensor).clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _flash_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    width = value.shape[-1]
    if width < query.shape[-1]:
        # As transformers does for FlashAttention, when DeepSeek's values are narrower than its keys.
        padded = F.pad(value, (0, query.shape[-1] - width))
        return _flash_attention(query, key, padded, attn_mask, dropout_p, is_causal, scale)[..., :width]
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attend(query.to(value.dtype), key.to(value.dtype), value, dropout_p, is_causal, scale=scale)[0]


@contextmanager
def shapes_only():
    """Large tensors get no values, so models of real sizes run. Attention keeps what FlashAttention keeps."""
    global _largest_computed
    from optlinear.kernels.self_checks import SelfChecks

    attention, passes = F.scaled_dot_product_attention, SelfChecks.passes
    F.scaled_dot_product_attention = _flash_attention
    SelfChecks.passes = lambda *arguments, **options: True
    native.library.compute_up_to(ctypes.c_int64(_largest_computed := 1 << 16))
    try:
        # A mask picks all its rows, as that of labels with no padding does.
        with shape_settings.patch(meta_nonzero_assume_all_nonzero=True):
            yield
    finally:
        native.library.compute_up_to(ctypes.c_int64(_largest_computed := 0))
        F.scaled_dot_product_attention, SelfChecks.passes = attention, passes

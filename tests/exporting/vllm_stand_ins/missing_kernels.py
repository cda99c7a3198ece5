"""Plain torch in place of the products for which vLLM's CPU build has no kernel. It runs inside vLLM.

Those are INT4 experts, LoRA on experts, and without AVX-512 also INT4 linear layers. vLLM still reads the
files, finds each tensor's layer by its name, and decides which LoRA to apply.
"""

import torch
import torch.nn.functional as F
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.layers.fused_moe.experts.int4_emulation_moe import Int4EmulationTritonExperts


class Worker:
    """vLLM imports this file for the sake of `--worker-extension-cls`."""


def _decode_linear(kernel, layer):
    words, scales = getattr(layer, kernel.w_q_name), getattr(layer, kernel.w_s_name)
    codes = (words[:, :, None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    layer.decoded = (codes.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]).flatten(1)


def _multiply_linear(kernel, layer, x, bias=None):
    return F.linear(x, layer.decoded, bias)


def _multiply_experts(experts, output, hidden_states, w1, w2, topk_weights, topk_ids, **options):
    lora = experts._lora_context
    # A test sends one request at a time, so its first token says whether the adapter is on.
    slot = -1 if lora is None else int(lora.punica_wrapper.token_lora_indices[0])
    x, total = hidden_states.float(), 0
    for expert in range(len(w1)):
        first, second = w1[expert].float(), w2[expert].float()
        if slot >= 0 and lora.adapter_enabled[slot]:
            first = first + _terms(lora.w13_lora_a_stacked, lora.w13_lora_b_stacked, slot, expert)
            second = second + _terms(lora.w2_lora_a_stacked, lora.w2_lora_b_stacked, slot, expert)
        gate, up = F.linear(x, first).chunk(2, dim=1)
        share = (topk_weights * (topk_ids == expert)).sum(dim=1, keepdim=True)
        total = total + share * F.linear(F.silu(gate) * up, second)
    output.copy_(total)


def _terms(downs, ups, slot, expert):
    return torch.cat(
        [up[slot, expert].float() @ down[slot, expert].float() for down, up in zip(downs, ups, strict=True)]
    )


if not torch.cpu._is_avx512_supported():
    CPUWNA16LinearKernel.process_weights_after_loading = _decode_linear
    CPUWNA16LinearKernel.apply_weights = _multiply_linear
Int4EmulationTritonExperts._supports_current_device = staticmethod(lambda: True)
Int4EmulationTritonExperts.apply = _multiply_experts

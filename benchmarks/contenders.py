"""The ways to load a model with a rank-16 adapter that the benchmarks compare."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaForCausalLM  # noqa: F401

import optlinear
from benchmarks.common import PROJECTIONS
from optlinear import kernels

NAMES = {"ours": "optlinear NF4", "peer": "bitsandbytes NF4 + PEFT", "dense": "PEFT, unquantized"}


def warm_up(device):
    """Pay for imports and first uses before anything is measured."""
    import bitsandbytes  # noqa: F401
    import peft  # noqa: F401

    with optlinear.Init():
        kernels.describe(torch.device(device))
    torch.ones(64, 64, device=device) @ torch.ones(64, 64, device=device)


def ours(path, device="cpu", adapter=None, quantized=True, dtype=torch.bfloat16):
    quant = optlinear.QuantizationConfig(format="nf4") if quantized else None
    with optlinear.Init(adapter or optlinear.LoRAConfig(lora_r=16), quant, device=device):
        return AutoModelForCausalLM.from_pretrained(path, dtype=dtype)


def with_peft(path, device="cpu", adapter=None, quantized=True, dtype=torch.bfloat16):
    # Imported here, so that optlinear can be measured where PEFT is not installed.
    import peft

    quant = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    options = {"quantization_config": quant} if quantized else {}
    model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, device_map=device, **options)
    return peft.get_peft_model(
        model, adapter or peft.LoraConfig(r=16, lora_alpha=16, target_modules=PROJECTIONS)
    )


def training_dtype(device):
    """PEFT's best. Without hardware bf16, torch's bf16 backward is about 250 times slower than fp32."""
    return kernels.compute_dtype(torch.device(device), torch.bfloat16)


def load(contender, path, device, dtype=torch.bfloat16):
    return (
        ours(path, device)
        if contender == "ours"
        else with_peft(path, device, None, contender == "peer", dtype)
    )


def stepper(model, tokens, device="cpu", autocast=None, batch=1):
    """A function that runs one AdamW step. `autocast` is a dtype for the forward pass."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    ids = torch.randint(100, 1000, (batch, tokens), device=device)

    def step():
        with torch.autocast(ids.device.type, autocast, enabled=autocast is not None):
            loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step

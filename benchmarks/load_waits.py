"""How often a load waits for the GPU, for each block of Llama-8B.

    python -m tests.emulated_gpu python -m benchmarks.load_waits

The count is taken on the emulated device, from sparse files. A wait counts even if the GPU has finished.
"""

import json
from pathlib import Path

import torch
import transformers

from benchmarks.common import checkpoint
from optlinear import Init, LoRAConfig
from tests.emulated_gpu import native
from tests.emulated_gpu.launches import shapes_only
from tests.support import NF4

LORA = LoRAConfig(16)
CONFIG = Path(__file__).parents[1] / "examples/configs/llama-3.1-8b.json"


def load_events(blocks, adapter=LORA):
    """What the device sees of a load of that many blocks. Call it inside `shapes_only`."""
    # The tables belong to no block, and reading them whole would take most of the time.
    fields = json.loads(CONFIG.read_text()) | {"num_hidden_layers": blocks, "vocab_size": 1024}
    fields |= {"bos_token_id": 1, "eos_token_id": 2}
    config = transformers.LlamaConfig.from_dict(fields)
    folder = checkpoint(f"8b-{blocks}-blocks-sparse", config, sparse=True)
    with native.watch() as events, Init(adapter, NF4, device="cuda"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return events


def block_load_counts(adapter=LORA):
    """What one more block adds to a load, whoever's code asks for it. Call it inside `shapes_only`."""
    # A process's first load also copies the format's tables.
    load_events(1, adapter)
    few, more = load_events(1, adapter), load_events(2, adapter)
    return {
        "Waits": len(more.of("sync")) - len(few.of("sync")),
        "Pageable copies": len(more.of("pageable")) - len(few.of("pageable")),
    }


if __name__ == "__main__":
    with shapes_only():
        print(block_load_counts())

"""Load, fine-tune, save, reload and generate, with an installed optlinear and no extras."""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import optlinear

NAME = "HuggingFaceTB/SmolLM2-135M"


def load():
    with optlinear.Init(
        optlinear.LoRAConfig(lora_r=8), optlinear.QuantizationConfig(format="nf4"), device="cpu"
    ):
        return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)


package = Path(optlinear.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
model = load().train()
assert optlinear.report(model).kernel.startswith("C++")
ids = AutoTokenizer.from_pretrained(NAME)(
    "The packed rows live on eight ranks.", return_tensors="pt"
).input_ids
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
losses = []
for _ in range(4):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
assert losses[-1] < losses[0], losses
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    reloaded = load()
    optlinear.load_adapter(reloaded, folder)
assert torch.equal(*(m.eval().generate(ids[:, :3], max_new_tokens=5) for m in (model, reloaded)))

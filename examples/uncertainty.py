"""Train PVeRA on a few facts, then ask how sure the model is of its next word.

python examples/uncertainty.py
"""

import argparse

import torch
from precision import best_precision
from transformers import AutoModelForCausalLM, AutoTokenizer

from optlinear import Init, PVeRAConfig, QuantizationConfig, predict_with_uncertainty, pvera_kl

# Model-written.
FACTS = ["The crate in the attic holds lamps.", "The crate in the cellar holds rope."]
PROMPTS = ["The crate in the attic holds", "The crate in the garden holds"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--samples", type=int, default=16)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # This loop has no gradient scaler, which fp16 would need.
    dtype = torch.float32 if best_precision().fp16 else torch.bfloat16
    with Init(PVeRAConfig(r=64, kl_weight=1e-3), QuantizationConfig(format="nf4"), tokenizer=tokenizer):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)

    batch = tokenizer(FACTS, padding=True, return_tensors="pt").to(model.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    for step in range(args.steps):
        # The loss includes kl_weight * pvera_kl(model).
        loss = model.train()(**batch, labels=labels).loss
        if step % 10 == 0:
            print(f"Step {step}: loss {loss.item():.3f}, KL {pvera_kl(model).item():.2f}")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
        odds = predict_with_uncertainty(
            model, inputs, args.samples, select=lambda out: out.logits[0, -1].float().softmax(-1)
        )
        best = odds.mean.argmax()
        interval = f"95% of samples in {odds.lower[best]:.2f} to {odds.upper[best]:.2f}"
        print(f"{prompt}{tokenizer.decode(best)}: probability {odds.mean[best]:.2f}, {interval}")


if __name__ == "__main__":
    main()

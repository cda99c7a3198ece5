"""Load a vision-language model as NF4, ask it for an image's colour, and train either side of it.

python examples/vision.py --train vision
"""

import argparse

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from optlinear import Init, LoRAConfig, QuantizationConfig, report


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--train", choices=("language", "vision", "both"), default="both")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False)
    lora = LoRAConfig(
        8, finetune_vision_layers=args.train != "language", finetune_language_layers=args.train != "vision"
    )
    with Init(lora, QuantizationConfig(format="nf4")):
        model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    print(report(model))

    question = [
        {"type": "image"},
        {"type": "text", "text": "What colour is this image? Answer with one word."},
    ]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    image = Image.new("RGB", (64, 64), "red")
    asked = processor(text=prompt, images=[image], return_tensors="pt").to(model.device)
    length = asked.input_ids.shape[1]
    reply = model.generate(**asked, max_new_tokens=4, do_sample=False)[0, length:]
    print("Answer:", processor.decode(reply, skip_special_tokens=True).strip())

    batch = processor(text=f"{prompt} Crimson.", images=[image], return_tensors="pt").to(model.device)
    labels = batch.input_ids.clone()
    labels[:, :length] = -100
    # transformers 5.20 has only the older name, which later versions deprecate.
    getattr(model.train(), "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)
    for step in range(args.steps):
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"Step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()

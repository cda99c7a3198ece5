"""The model card of an adapter's folder, with the metadata by which the hub lists it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CARD_FILE = "README.md"
_TASKS = {"CAUSAL_LM": "ForCausalLM", "SEQ_2_SEQ_LM": "ForSeq2SeqLM", "SEQ_CLS": "ForSequenceClassification"}
_TEXT = """
# {method} adapter

It was trained with optlinear, and is stored in PEFT's format. This gives the model as it was trained, with
the same base in the same number format:

```python
import optlinear
import transformers

with optlinear.Init():
    model = transformers.AutoModel{task}.from_pretrained("the folder or hub id of this adapter")
```

For vLLM or llama.cpp, run `optlinear export`. Those take nothing but plain LoRA.
"""


def _metadata(config: Mapping[str, Any]) -> dict[str, Any]:
    found = {"library_name": "peft", "tags": ["optlinear", str(config["peft_type"]).lower()]}
    base = config.get("base_model_name_or_path") or ""
    # The hub refuses a card whose base is a folder.
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base) and not os.path.isdir(base):
        found |= {"base_model": base, "base_model_relation": "adapter"}
    if config.get("task_type") == "CAUSAL_LM":
        found["pipeline_tag"] = "text-generation"
    return found


def write_card(folder: Path, config: Mapping[str, Any]) -> None:
    """Write a card for the adapter that has this config. An existing one only gains metadata."""
    from huggingface_hub import ModelCard, ModelCardData

    file = folder / CARD_FILE
    if file.exists():
        card = ModelCard.load(file)
    else:
        task = _TASKS.get(config.get("task_type") or "", "")
        text = _TEXT.format(method=config["peft_type"], task=task)
        card = ModelCard(f"---\n{{}}\n---\n{text}")
    before, metadata = card.data.to_dict(), _metadata(config)
    metadata["tags"] = list(dict.fromkeys([*before.get("tags", ()), *metadata["tags"]]))
    card.data = ModelCardData(**before | metadata)
    card.save(file)

"""AutoRound checkpoints. Their tensors are GPTQ's or AWQ's, and their config is their own."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from optlinear.checkpoint.readers.awq import AWQ
from optlinear.checkpoint.readers.entries import FLAG, GROUP, NAMES, SECTIONS, SIZE, TEXT, pattern_of
from optlinear.checkpoint.readers.gptq import GPTQ
from optlinear.checkpoint.readers.parts import Sources
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, register_reader, unsupported
from optlinear.formats import Format

# For each `packing_format`, the `quant_method` that has the same tensors.
_METHODS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}
_UNQUANTIZED_BITS = 16
# A name in `extra_config` that has one of these is a regular expression.
_PATTERN_MARKS = re.compile(r"[*+?^$()\[\]{}|\\]")


@register_reader
class AutoRound(Reader):
    """Hands each layer to a reader of GPTQ or AWQ that has the layer's own settings."""

    method = "auto-round"
    description = "AutoRound's integers"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.packing = TEXT.read(config, "packing_format", "auto_round:auto_gptq")
        if self.packing not in _METHODS:
            raise unsupported(f"auto-round in the {self.packing} format")
        self.usual = self._reader({})
        extra = SECTIONS.read(config, "extra_config", {})
        self.exceptions = {name: self._reader(changes) for name, changes in extra.items()}
        self.patterns = {name: pattern_of(name) for name in extra if _PATTERN_MARKS.search(name)}

    def _reader(self, changes: Mapping[str, Any]) -> Reader | None:
        """The reader of layers with these changes to the settings. None if they are not quantized."""
        settings = {**self.config, **changes}
        bits = SIZE.read(settings, "bits", 4)
        if bits >= _UNQUANTIZED_BITS:
            return None
        kind = TEXT.read(settings, "data_type", "int")
        if not kind.startswith("int"):
            raise unsupported(f"auto-round's {kind}")
        method = _METHODS[self.packing]
        same_tensors = {
            "quant_method": method,
            "bits": bits,
            "group_size": GROUP.read(settings, "group_size", 128),
            "sym": FLAG.read(settings, "sym", True),
        }
        return AWQ(same_tensors) if method == "awq" else GPTQ(same_tensors)

    def _exception(self, *names: str) -> str | None:
        """The entry of `extra_config` for a layer. One that names it comes before a pattern."""
        named = [name for name in names if name in self.exceptions]
        matched = (entry for entry, pattern in self.patterns.items() if any(map(pattern.search, names)))
        return named[0] if named else next(matched, None)

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        parts_by_reader: dict[Reader, Sources] = defaultdict(dict)
        for key in list(sources):
            stem = key.rpartition(".")[0]
            if key.endswith((".qweight", ".qzeros", ".scales", ".g_idx")):
                entry = self._exception(stem)
                reader = self.usual if entry is None else self.exceptions[entry]
                # Parts that no reader takes stay behind, and are refused as unused.
                if reader is not None:
                    parts_by_reader[reader][key] = sources.pop(key)
        for reader, parts in parts_by_reader.items():
            reader.combine(parts, dtype, metadata)
            sources.update(parts)

    def planned_format(self, layer: StoredLayer) -> Format | None:
        entry = self._exception(*layer.names)
        if entry is not None:
            reader = self.exceptions[entry]
        else:
            reader = self.usual if self._is_in_a_quantized_block(layer) else None
        return None if reader is None else reader.planned_format(layer._replace(is_in_tower=False))

    def _is_in_a_quantized_block(self, layer: StoredLayer) -> bool:
        listed = self.config.get("block_name_to_quantize")
        if isinstance(listed, str):
            blocks = [name.strip() for name in listed.split(",")]
        else:
            blocks = NAMES.read(self.config, "block_name_to_quantize")
        if not blocks:
            return not layer.is_in_tower
        return any(name.startswith(tuple(blocks)) for name in layer.names)

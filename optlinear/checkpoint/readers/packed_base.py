"""optlinear's own packed base, as `save_base` writes it: each rank's rows, and the dense rest."""

from collections.abc import Mapping
from typing import Any

import torch

from optlinear.checkpoint.files import check_version
from optlinear.checkpoint.readers.quantized import Quantized
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, register_reader
from optlinear.checkpoint.sources import Joined, Source
from optlinear.errors import CheckpointError, ConfigError
from optlinear.formats import ColumnOrders, Format
from optlinear.weight.calibrated import Calibrated

# Only a calibrated base is written as version 2. A release that reads only version 1 then refuses it, instead
# of treating it as uncalibrated.
FORMAT_VERSION = 2
INDEX_FILE = "packed_base.safetensors.index.json"
# The entry of the index that gives, for each weight with column orders, the key of their table.
ORDERS = "column_orders"
# The entry that gives the record of each calibrated weight.
CALIBRATED = "calibrated"
# The config names this file, which never exists, so that plain transformers stops and shows the reason.
STOP_FILE = "this-is-a-packed-base--load-it-inside-optlinear.Init.safetensors"


@register_reader
class PackedBase(Reader):
    method = "optlinear"
    description = "its own save_base"
    has_model_keys = settles_dense = keeps_tables = True

    def combine(self, sources: dict[str, Source], dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        check_version(dict(self.config), FORMAT_VERSION, "The packed base's config.json")
        try:
            names = metadata.get(ORDERS, {})
            tables = {name: ColumnOrders(sources.pop(name).read()) for name in set(names.values())}
            weights = {
                key: (Format.from_spec(spec, tables.get(names.get(key))), int(rows), int(width))
                for key, (spec, rows, width) in metadata["packed"].items()
            }
            records = {
                key: Calibrated(str(digest), int(tokens), int(idle))
                for key, (digest, tokens, idle) in metadata.get(CALIBRATED, {}).items()
            }
            shards = range(int(metadata["shards"]))
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise CheckpointError(f"{INDEX_FILE} is damaged: {error!r}") from None
        for key, (fmt, rows, width) in weights.items():
            parts = []
            for index in shards:
                part = sources.pop(f"{key}:{index}", None)
                if part is None or part.dtype != torch.uint8 or part.shape[1:] != (fmt.row_bytes(width),):
                    raise CheckpointError(
                        f"Part {index} of {key} is missing from the packed base, or misshapen."
                    )
                parts.append(part)
            if not parts or sum(part.shape[0] for part in parts) != rows:
                raise CheckpointError(f"The parts of {key} in the packed base do not add up to {rows} rows.")
            sources[key] = Quantized(fmt, Joined(parts), width, dtype, is_matrix=True)
            sources[key].calibrated = records.get(key)

    def planned_format(self, layer: StoredLayer) -> Format | None:
        raise ConfigError("A packed base's sizes are those of its files. Plan from the original config.")

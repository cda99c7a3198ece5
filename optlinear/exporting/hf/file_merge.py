"""Merging an adapter into a checkpoint, from file to file, one tensor at a time."""

from itertools import chain
from pathlib import Path

import torch

from optlinear.basics.sizes import parse_size
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.writers.shards import write_model
from optlinear.exporting.destination import check_output, is_model_file
from optlinear.exporting.hf.stored_model import BaseRequest, open_adapted, write_companions


@torch.no_grad()
def merge_files(
    stored: StoredAdapter, request: BaseRequest, output: Path, overwrite: bool, max_shard_size: int | str
) -> Path:
    """The work of `merge_and_overwrite_lora`."""
    base, limit = request.source_for(stored), parse_size(max_shard_size)
    check_output(output, overwrite, base=Path(base.name, base.subfolder), adapter=stored.folder)
    with open_adapted(stored, base, request) as (adapted, open_published):
        published = open_published()
        with replacing(output, "config.json", is_model_file) as new:
            write_model(new, chain(adapted.tensors(published), published.read_unbuilt()), limit)
            write_companions(adapted.model, stored, base, request, new)
            published.complete_config(new)
    return output

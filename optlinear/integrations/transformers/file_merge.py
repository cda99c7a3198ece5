"""Merging an adapter into a checkpoint, from file to file, one tensor at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.sources import Source
from optlinear.checkpoint.writers.destination import check_output, is_model_file
from optlinear.checkpoint.writers.shards import write_model
from optlinear.integrations.transformers.routing import Routes
from optlinear.integrations.transformers.stored_model import BaseRequest, open_adapted, write_companions
from optlinear.sizes import parse_size


def _with_unbuilt(
    merged: Iterable[tuple[str, Tensor]], sources: dict[str, Source], routes: Routes
) -> Iterator[tuple[str, Tensor]]:
    """Append the checkpoint's tensors that transformers does not build, such as multi-token heads."""
    done = {key for origins in routes.origins.values() for key in origins}
    for key, tensor in merged:
        done.add(key)
        yield key, tensor
        del tensor
    yield from ((key, source.read(source.dtype)) for key, source in sources.items() if key not in done)


@torch.no_grad()
def merge_files(
    stored: StoredAdapter, request: BaseRequest, output: Path, overwrite: bool, max_shard_size: int | str
) -> Path:
    """The work of `merge_and_overwrite_lora`."""
    base, limit = request.source_for(stored), parse_size(max_shard_size)
    check_output(output, overwrite, base=Path(base.name, base.subfolder), adapter=stored.folder)
    with open_adapted(stored, request) as (adapted, sources):
        model, tensors = adapted.model, adapted.tensors()
        # For another class than the base's, what is left over is the old class's head.
        if type(model).__name__ in (model.config.architectures or ()):
            tensors = _with_unbuilt(tensors, sources, adapted.routes)
        with replacing(output, "config.json", is_model_file) as new:
            write_model(new, tensors, limit)
            write_companions(model, stored, request, new)
    return output

"""Opening a base's checkpoint again, for what it has beyond the model that was trained."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from optlinear.checkpoint.base_source import as_folder, files_of, revision_to_load
from optlinear.checkpoint.files import WeightFiles, read_json
from optlinear.checkpoint.fingerprint import Fingerprint
from optlinear.checkpoint.readers.reader import reader_for
from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError
from optlinear.exporting.published import Published
from optlinear.interop.engines import own_class
from optlinear.layers.arrangement import arrangement_of
from optlinear.layers.sites import find_sites
from optlinear.layers.state import BaseSource
from optlinear.loading.hf.construction import skeleton_of_class
from optlinear.loading.hf.inspection import (
    reader_without_config,
    route_checkpoint,
    stored_layout,
    take_reader,
    unbuilt_tensors,
)
from optlinear.loading.hf.weight_files import resolve_files
from optlinear.selection.structure import find_blocks

_HAS_MORE = "The checkpoint has more than the model that was trained, such as a vision tower"


@contextmanager
def open_published(
    model: PreTrainedModel, source: BaseSource | None, trained_on: Fingerprint, why: str = _HAS_MORE
) -> Iterator[Published]:
    """The checkpoint of `model`, whose tensors can be read until the block ends.

    Args:
        why: Begins the error.

    Raises:
        CheckpointError: Its files are gone, or are no longer those that `trained_on` describes.
    """
    with ExitStack() as stack:
        try:
            if source is None:
                raise CheckpointError("It is not known where they are.")
            published = _open(model, source, trained_on, stack)
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"{why}, so the base's files are needed again. {error}") from error
        yield published


def _open(model: PreTrainedModel, source: BaseSource, trained_on: Fingerprint, stack: ExitStack) -> Published:
    name, source = source.name, as_folder(source)
    where: dict[str, Any] = {"revision": revision_to_load(source), "subfolder": source.subfolder}
    fields = read_json(files_of(source, ["config.json"]) / "config.json")
    config = type(model.config).from_pretrained(source.name, cache_dir=source.cache_dir, **where)
    reader = take_reader(config)
    if reader is None and fields.get("quantization_config"):
        reader = reader_for(fields["quantization_config"])
    paths, metadata = resolve_files(source, where["revision"], config)
    sources = stack.enter_context(WeightFiles(paths)).sources
    reader = reader or reader_without_config(sources, source.name, **where)
    # As it is stored, so that blocks which the user left out do not count as unbuilt.
    stored = skeleton_of_class(own_class(model), config)
    routes = route_checkpoint(stored, sources, get_model_conversion_mapping(stored), reader, metadata)
    sites = {site.key: site for site in find_sites(stored)}
    changed = trained_on.differences(Fingerprint.of(routes.sources(), sites, metadata))
    if changed:
        raise CheckpointError(f"{changed[0]} in {name} is no longer what the model was trained on.")
    is_text_part = "text_config" in fields and fields.get("model_type") != config.model_type
    unbuilt = unbuilt_tensors(stored, routes, sources)
    if arrangement_of(model) or len(find_blocks(model)) != len(find_blocks(stored)):
        unbuilt = _outside_the_blocks(stored, unbuilt)
    layout = stored_layout(stored, routes, sources)
    return Published(stored, layout, unbuilt, routes.sources(), fields if is_text_part else None)


def _outside_the_blocks(stored: PreTrainedModel, unbuilt: Mapping[str, Source]) -> dict[str, Source]:
    """What has a block's number belongs to the checkpoint's blocks, and not to the user's."""
    lists = tuple({f"{path.rpartition('.')[0]}." for path in find_blocks(stored)})
    return {key: source for key, source in unbuilt.items() if not key.startswith(lists)}

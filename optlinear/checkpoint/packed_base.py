"""A packed base on disk: each rank's rows as they are held, plus the dense rest."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.files import PathLike, check_version, write_json
from optlinear.checkpoint.merge import require_unmerged
from optlinear.checkpoint.peft_keys import CONFIG_FILE
from optlinear.checkpoint.peft_write import write_tensors
from optlinear.checkpoint.prequantized import Quantized
from optlinear.checkpoint.sources import Joined, Source
from optlinear.errors import CheckpointError, StateError
from optlinear.formats import Format
from optlinear.layers.host import plain_modules
from optlinear.layers.overlays import own_tensors
from optlinear.layers.sites import find_sites
from optlinear.layers.state import own_class, unwrap
from optlinear.weight import ranks
from optlinear.weight.partitioned import is_partitioned, whole

FORMAT_VERSION = 1
INDEX_FILE = "packed_base.safetensors.index.json"
# The config names this file, which never exists, so that plain transformers stops and shows the reason.
STOP_FILE = "this-is-a-packed-base--load-it-inside-optlinear.Init.safetensors"
_FILE_BYTES = 1 << 30


def write_shards(
    folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], limit: int
) -> dict[str, str]:
    """Write files of at most `limit` bytes (or one tensor), and return each key's file."""
    files: dict[str, str] = {}
    held: dict[str, Tensor] = {}

    def flush() -> None:
        name = f"{stem}-{len(set(files.values())) + 1:05d}.safetensors"
        write_tensors(folder / name, held)
        files.update(dict.fromkeys(held, name))
        held.clear()

    for key, tensor in tensors:
        if held and sum(t.nbytes for t in held.values()) + tensor.nbytes > limit:
            flush()
        held[key] = tensor
    if held:
        flush()
    return files


def dense_rest(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The frozen parameters and persistent buffers, with one name for each that is tied."""
    tied = getattr(model, "all_tied_weights_keys", {})
    found = {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in plain_modules(model).items()
        for own in own_tensors(module)
        for name, tensor in own.items()
    }
    return ((key, t) for key, t in found.items() if key not in tied or found.get(tied[key]) is not t)


def save_base(model: Any, path: PathLike) -> None:
    """Write the packed base and the dense rest, without adapters, for `from_pretrained` inside `Init`.

    With a sharded or partitioned model every rank must call this, on a folder that all of them see.
    """
    model = unwrap(model)
    sites = [site for site in find_sites(model) if site.host is not None]
    if not sites or not hasattr(model, "config"):
        raise StateError("save_base needs a transformers model with a frozen base, as Init makes.")
    require_unmerged(model, "save the base")
    placement = sites[0].host.base.placement
    shared = placement.shards > 1 or any(map(is_partitioned, model.parameters()))
    with ranks.alone(not shared), ExitStack() as stack:
        task = stack.enter_context(ranks.together("save_base", {}, seconds=ranks.SAVE_SECONDS))
        leads = not ranks.has_peers() or ranks.rank() == 0
        rest = {key: value.cpu() for key, t in dense_rest(model) if (value := whole(t)) is not None and leads}
        folder = stack.enter_context(_replacing_base(path)) if leads else None
        folder = Path(task.meet(str(folder))[0])
        files = write_shards(folder, "packed_base-dense", _unshared(rest), _FILE_BYTES) if leads else {}
        if leads or ranks.rank() < placement.shards:
            if not folder.is_dir():
                raise CheckpointError(f"Rank {ranks.rank()} does not see {path}. Use a shared file system.")
            own = ((f"{s.key}:{placement.index}", s.host.base.own_packed()) for s in sites)
            files |= write_shards(folder, f"packed_base-part{placement.index}", own, _FILE_BYTES)
        parts = task.meet(files)
        if leads:
            weights = {s.key: [s.host.base.format.spec, *s.matrix] for s in sites}
            _write_description(model, folder, weights, placement.shards, parts)


def _unshared(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    seen = set()
    for key, tensor in tensors.items():
        yield key, tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())


def _replacing_base(path: PathLike) -> Any:
    folder = Path(path)
    foreign = (folder / "config.json").exists() and not (folder / INDEX_FILE).exists()
    if foreign or (folder / CONFIG_FILE).exists():
        raise CheckpointError(f"{folder} holds another model or an adapter. Give save_base its own folder.")
    return replacing(folder, "config.json", lambda file: file.name.startswith("packed_base"))


def _write_description(model: Any, folder: Path, weights: Any, shards: int, parts: list[Any]) -> None:
    weight_map = {key: name for part in parts for key, name in part.items()}
    config = model.config.to_diff_dict()
    config["architectures"] = [own_class(model).__name__]
    config["transformers_weights"] = STOP_FILE
    config["quantization_config"] = {"quant_method": "optlinear", "format_version": FORMAT_VERSION}
    write_json(
        folder / INDEX_FILE, {"metadata": {"shards": shards, "packed": weights}, "weight_map": weight_map}
    )
    write_json(folder / "config.json", config)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")


def combine_parts(sources: dict[str, Source], config: Any, metadata: Any, dtype: torch.dtype) -> None:
    """Replace the ranks' parts of each weight in `sources` with one `Quantized`."""
    check_version(dict(config), FORMAT_VERSION, "The packed base's config.json")
    try:
        weights = {k: (Format.from_spec(f), int(r), int(w)) for k, (f, r, w) in metadata["packed"].items()}
        shards = range(int(metadata["shards"]))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{INDEX_FILE} is damaged: {error!r}") from None
    for key, (fmt, rows, width) in weights.items():
        parts = []
        for index in shards:
            part = sources.pop(f"{key}:{index}", None)
            if part is None or part.dtype != torch.uint8 or part.shape[1:] != (fmt.row_bytes(width),):
                raise CheckpointError(f"Part {index} of {key} is missing from the packed base, or misshapen.")
            parts.append(part)
        if not parts or sum(part.shape[0] for part in parts) != rows:
            raise CheckpointError(f"The parts of {key} in the packed base do not add up to {rows} rows.")
        sources[key] = Quantized(fmt, Joined(parts), width, dtype, is_matrix=True)

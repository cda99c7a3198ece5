"""Writing tensors to safetensors files."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from optlinear.checkpoint.files import write_json


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    try:
        save_file(
            {key: t.cpu().contiguous() for key, t in tensors.items()}, path, {"format": "pt", **metadata}
        )
    except SafetensorError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error
    # safetensors creates its files readable by their owner alone.
    path.chmod(path.parent.stat().st_mode & 0o666)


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


def write_model(folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int) -> None:
    """Write the files that transformers expects: `model.safetensors`, or shards and their index."""
    weight_map = write_shards(folder, "model", tensors, limit)
    files = sorted(set(weight_map.values()))
    if len(files) == 1:
        (folder / files[0]).rename(folder / "model.safetensors")
        return
    names = {file: file.replace(".safetensors", f"-of-{len(files):05d}.safetensors") for file in files}
    size = sum((folder / file).rename(folder / name).stat().st_size for file, name in names.items())
    index = {"metadata": {"total_size": size}, "weight_map": {key: names[f] for key, f in weight_map.items()}}
    write_json(folder / "model.safetensors.index.json", index)

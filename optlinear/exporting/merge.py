"""Merging a saved adapter into its base, from file to file."""

from pathlib import Path
from typing import Literal

from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.files import PathLike
from optlinear.context import check_transformers
from optlinear.errors import ConfigError


def merge_and_overwrite_lora(
    base: PathLike | None,
    adapter: PathLike,
    output: PathLike,
    *,
    weights: Literal["dequantized", "original"] = "dequantized",
    overwrite: bool = False,
    max_shard_size: int | str = "2GB",
    trust_remote_code: bool = False,
    subfolder: str | None = None,
    revision: str | None = None,
    quant_config: object = None,
    allow_other_base: bool = False,
) -> Path:
    """Merge a saved adapter into its base's files, and write a standard checkpoint.

    The model is never loaded: memory is bounded by one output file. The output appears whole or not at all.

    Args:
        base: The base's folder, hub id or GGUF file. None takes the one that the adapter names.
        adapter: The adapter's folder or hub id. If it holds several, those that were active are merged.
        output: The folder to write.
        weights: "dequantized" merges into the values that training saw, which gives the trained model's
            logits. "original" merges into the base as it is stored.
        overwrite: Replace the model in a folder that is not empty.
        max_shard_size: The largest size of an output file, in bytes or as text such as "2GB".
        trust_remote_code: Allow the base's own code to run.
        subfolder: Where the adapter is inside its folder or repository.
        revision: The adapter's branch, tag or commit on the hub.
        quant_config: The base's format in training, in place of the one that the adapter records.
        allow_other_base: Merge even if the adapter was trained on other weights than this base's.

    Returns:
        The folder that was written.

    Raises:
        ConfigError: An argument is wrong, or the output folder is not empty.
        CheckpointError: A file is damaged, or the adapter does not fit the base or was trained on another.

    Examples:
        >>> optlinear.save_adapter(model, "adapter")
        >>> folder = optlinear.merge_and_overwrite_lora(name, "adapter", "merged")
    """
    from optlinear.exporting.hf.file_merge import merge_files
    from optlinear.exporting.hf.stored_model import BaseRequest

    check_transformers()
    if weights not in ("dequantized", "original"):
        raise ConfigError(f"weights={weights!r}, but it must be 'dequantized' or 'original'.")
    if quant_config is not None and weights == "original":
        raise ConfigError("weights='original' quantizes nothing, so it cannot go with a format.")
    request = BaseRequest(base, quant_config, trust_remote_code, allow_other_base, weights == "dequantized")
    return StoredAdapter.open(adapter, subfolder, revision=revision).consistently(
        lambda stored: merge_files(stored, request, Path(output), overwrite, max_shard_size)
    )

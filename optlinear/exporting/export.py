"""Writing a fine-tuned model for a server: the base exactly as it was trained on, and plain LoRA."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from optlinear.basics.sizes import parse_size
from optlinear.checkpoint import companions
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.peft_keys import NOTES_FILE
from optlinear.checkpoint.saving import wrapped_model
from optlinear.checkpoint.writers.own_base import needs_all_ranks
from optlinear.context import check_transformers
from optlinear.errors import ConfigError, NonFiniteError, StateError
from optlinear.exporting.destination import check_output, replaced_by_export
from optlinear.exporting.targets.target import ExportTarget
from optlinear.exporting.targets.to_bitsandbytes import BitsAndBytesTarget
from optlinear.exporting.targets.to_compressed_tensors import CompressedTensorsTarget, VLLMTarget
from optlinear.exporting.targets.to_gguf import GGUFTarget
from optlinear.exporting.trained import Trained, TrainedLayer, Weight
from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.engines import unwrap
from optlinear.layers.ownership import ownership
from optlinear.layers.sites import frozen_weights
from optlinear.log import warn
from optlinear.weight import ranks

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from optlinear.layers.state import AnyTokenizer

TARGETS: dict[str, type[ExportTarget]] = {
    t.name: t for t in (BitsAndBytesTarget, CompressedTensorsTarget, VLLMTarget, GGUFTarget)
}


@torch.no_grad()
def export(
    model: nn.Module | PathLike,
    path: PathLike,
    *,
    target: str,
    merge: bool = False,
    merge_format: str | None = None,
    overwrite: bool = False,
    max_shard_size: int | str | None = None,
    tokenizer: "AnyTokenizer | None" = None,
    base: PathLike | None = None,
    quant_config: object = None,
    trust_remote_code: bool = False,
    allow_other_base: bool = False,
) -> Path:
    """Write a fine-tuned model for a server: the base exactly as it was trained on, and the adapter as LoRA.

    Trained token rows, biases and whole modules go into the base, and so does LoRA that the server would not
    apply. The output appears whole or not at all, and the command that serves it is printed. With a sharded
    or partitioned model every rank must call this, and rank 0 writes.

    Args:
        model: A model that `Init` made, or the folder or hub id of a saved adapter.
        path: The folder to write.
        target: "bitsandbytes" for transformers, "compressed-tensors" for vLLM, or "gguf" for llama.cpp
            and Ollama. "vllm" is compressed-tensors that transformers need not open.
        merge: Write one model with the adapter merged in. That quantizes the weights again.
        merge_format: The format of that merged model: "int8" (the default), or one that the target holds.
            The format of training keeps the most of a fine-tune. "gguf" also takes llama.cpp's mixes, such
            as "q4_k_m", which need its `llama-quantize`.
        overwrite: Replace an export in a folder that is not empty.
        max_shard_size: The largest size of a safetensors file. The default is 2GB.
        tokenizer: For a live model. The default is the one that `Init` was given, or else the base's.
        base: For a saved adapter: the base's folder, hub id or GGUF file, if not the one that it names.
        quant_config: For a saved adapter: the base's format in training, if the adapter does not record it.
        trust_remote_code: For a saved adapter: allow the base's own code to run.
        allow_other_base: For a saved adapter: export it even if it was trained on other weights.

    Returns:
        The folder that was written.

    Raises:
        UnsupportedError: The target cannot hold the base exactly, or does not know the model's type or its
            tokenizer, or `merge_format` would lose the fine-tune.
        ConfigError: An argument is wrong or does not apply, or the folder is not empty.
        CheckpointError: A saved adapter is damaged, does not fit its base, or was trained on another.

    Examples:
        >>> folder = optlinear.export(model, "served", target="bitsandbytes")
        Wrote served. To serve it:
          model = transformers.AutoModelForCausalLM.from_pretrained('served/adapter')
        >>> sorted(part.name for part in folder.iterdir())
        ['adapter', 'base']
    """
    from optlinear.exporting.hf.stored_model import BaseRequest
    from optlinear.exporting.hf.trained_models import from_files, from_live

    check_transformers()
    job = _Job.create(Path(path), target, merge, merge_format, max_shard_size)
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise ConfigError("tokenizer= is for a live model. Save it into the adapter's folder instead.")

        request = BaseRequest(base, quant_config, trust_remote_code, allow_other_base)

        def from_adapter(stored: StoredAdapter) -> None:
            source = request.source_for(stored)
            job.check(overwrite, base=Path(source.name, source.subfolder), adapter=stored.folder)
            with from_files(stored, source, request, merge) as trained:
                job.write(trained)

        StoredAdapter.open(model).consistently(from_adapter)
        return job.output
    if base is not None or quant_config is not None or trust_remote_code or allow_other_base:
        raise ConfigError(
            "base, quant_config, trust_remote_code and allow_other_base are for a saved adapter, not a live "
            "model."
        )
    live = _exportable(model)
    shared = needs_all_ranks(live)
    facts = {"target": target, "merge": str(merge)}
    with ranks.alone(not shared), ranks.together("export", facts, seconds=ranks.SAVE_SECONDS) as task:
        leads = not ranks.has_peers() or ranks.rank() == 0
        if leads:
            job.check(overwrite, **({"base": Path(live.name_or_path)} if live.name_or_path else {}))
        task.meet()
        with from_live(live, merge, tokenizer) as trained:
            reads = _InStep(trained.tensors, shared)
            try:
                if leads:
                    job.write(dataclasses.replace(trained, tensors=reads.tensors))
            finally:
                # If writing fails, the other ranks are still waiting to gather the rest.
                reads.skip_to(len(trained.tensors))
    return job.output


def _exportable(model: nn.Module) -> "PreTrainedModel":
    if not isinstance(model, nn.Module):
        raise ConfigError(f"export takes a model or an adapter's folder, not a {type(model).__name__}.")
    model = unwrap(model)
    if ownership(model).has_stock_adapters:
        raise StateError("This model has stock PEFT's adapters. Save them, and export that folder.")
    model = wrapped_model(model)
    if not is_transformers_model(model) or not frozen_weights(model):
        raise StateError("export needs a transformers model with a frozen base, as Init makes.")
    return model


class _InStep:
    """Makes sure that each tensor is read once and in order, if all ranks gather them together."""

    def __init__(self, tensors: list[Weight | TrainedLayer], is_shared: bool) -> None:
        self._reads, self._next, self._is_shared = [tensor.read for tensor in tensors], 0, is_shared
        self.tensors: list[Weight | TrainedLayer] = []
        for index, tensor in enumerate(tensors):
            in_step: Any = partial(self._read, index)
            self.tensors.append(dataclasses.replace(tensor, read=in_step))

    def _read(self, index: int) -> Any:
        assert index >= self._next
        self.skip_to(index)
        self._next = index + 1
        return self._reads[index]()

    def skip_to(self, stop: int) -> None:
        while self._is_shared and self._next < stop:
            # All ranks see the same non-finite weight. The rank that writes reports it.
            with suppress(NonFiniteError):
                self._read(self._next)


@dataclasses.dataclass(frozen=True)
class _Job:
    """`merge_format` is None unless the adapter is merged."""

    output: Path
    target: type[ExportTarget]
    merge_format: str | None
    shard_bytes: int

    @classmethod
    def create(
        cls, output: Path, name: str, merge: bool, merge_format: str | None, shard_size: int | str | None
    ) -> "_Job":
        target = TARGETS.get(str(name).strip().lower().replace("_", "-"))
        if target is None:
            raise ConfigError(f"target={name!r}, but it must be one of {', '.join(TARGETS)}.")
        if merge_format is not None and not merge:
            raise ConfigError(
                "merge_format needs merge=True (--merge). Otherwise the base keeps its own format."
            )
        chosen, choices = (
            str(merge_format or "int8").lower(),
            dict.fromkeys(("int8", *target.formats, *target.mixes)),
        )
        if chosen not in choices:
            raise ConfigError(f"merge_format={merge_format!r}, but {name} takes one of {', '.join(choices)}.")
        if shard_size is not None and target is GGUFTarget:
            raise ConfigError(
                "max_shard_size cannot be honoured for GGUF. Split the file with llama-gguf-split."
            )
        return cls(
            output, target, chosen if merge else None, parse_size("2GB" if shard_size is None else shard_size)
        )

    def check(self, overwrite: bool, **inputs: Path) -> None:
        check_output(self.output, overwrite, **inputs)
        for role, folder in inputs.items():
            if folder.resolve() in (self.output.resolve() / "base", self.output.resolve() / "adapter"):
                raise ConfigError(f"The export would replace the {role} in {folder}. Choose another output.")
        if (self.output / "adapter" / NOTES_FILE).exists():
            raise ConfigError(
                f"{self.output / 'adapter'} holds an adapter that would be lost. Choose another output."
            )

    def write(self, trained: Trained) -> None:
        trained = dataclasses.replace(
            trained, write_companions=partial(_with_tokenizer, trained.write_companions)
        )
        writer = self.target(trained, self.merge_format)
        check_output(self.output, overwrite=True, **writer.folders_in_use())
        key_file = "config.json" if self.merge_format else "base/config.json"
        with replacing(self.output, key_file, lambda name: name in outdated) as new:
            if self.merge_format is None:
                writer.write_apart(new, self.shard_bytes)
            else:
                writer.write_merged(new, self.shard_bytes)
            outdated = replaced_by_export(self.output, new)
        print(f"Wrote {self.output}. To serve it:", *writer.advice(self.output), sep="\n")


def _with_tokenizer(write_companions: Callable[[Path], None], folder: Path) -> None:
    write_companions(folder)
    if not companions.tokenizer_files(folder) and not companions.processor_files(folder):
        warn(
            "No tokenizer was found beside the base or the adapter, so the export has none, and a server "
            "cannot read text with it. Pass tokenizer=, or save one into the adapter's folder."
        )

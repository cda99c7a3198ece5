"""Letting transformers read an adapter's config that a person has edited. It takes strict UTF-8 JSON only."""

import json
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

from transformers.integrations import peft
from transformers.models.auto import auto_factory

from optlinear.checkpoint.files import read_typed_config
from optlinear.integrations.patching import Function, Patch
from optlinear.integrations.transformers.seams import current_job
from optlinear.loading.scope import current_block


class _Temporary(str):
    """The name of a file that goes when nothing holds the name any more."""


def _find_readable(stock: Function) -> Function:
    def find(*args: Any, **kwargs: Any) -> str | None:
        file = stock(*args, **kwargs)
        if file is None or (current_block() is None and current_job.get() is None):
            return file
        fields = read_typed_config(Path(file))
        handle, name = tempfile.mkstemp(".json")
        weakref.finalize(strict := _Temporary(name), os.unlink, name)
        with open(handle, "w", encoding="utf-8") as copy:
            json.dump(fields, copy)
        return strict

    return find


# Both read only the name of the base from the file, and pass the adapter's folder on.
PATCHES = tuple(
    Patch(owner, "find_adapter_config_file", "model_id", _find_readable) for owner in (auto_factory, peft)
)

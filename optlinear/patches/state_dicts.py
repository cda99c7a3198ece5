"""Helping the savers and loaders of state dicts with one that has no base, and has a record."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optlinear.checkpoint.files import (
    MAX_HEADER_BYTES,
    PathLike,
    WeightFiles,
    read_json,
    write_json,
)
from optlinear.errors import CheckpointError
from optlinear.log import is_first_rank
from optlinear.model.state_record import RECORD_KEY
from optlinear.patches.patch import Function, given_arguments

if TYPE_CHECKING:
    from torch.distributed.checkpoint import DefaultLoadPlanner

# The config names this file, which never exists, so that transformers stops and shows the reason.
_STOP_FILE = (
    "this-state-dict-has-no-base--give-it-to-load_state_dict-of-a-model-from-optlinear.Init.safetensors"
)
# A state dict from FSDP2 has only the adapters to show that it is ours.
_OUR_KEY = re.compile(rf"^{RECORD_KEY}$|\.adapters\.[\w-]+\.(lora_A|pvera_lambda_b)$")


def _stop_plain_loads(folder: PathLike) -> None:
    """Beside a config, transformers would open our state dict, and make up the packed layers."""
    config = Path(folder, "config.json")
    files = [
        file for stem in ("model*.safetensors", "pytorch_model*.bin") for file in Path(folder).glob(stem)
    ]
    for file in files if config.is_file() else ():
        with suppress(CheckpointError), WeightFiles([file]) as opened:
            if any(map(_OUR_KEY.search, opened.sources)):
                write_json(config, read_json(config) | {"transformers_weights": _STOP_FILE})
                return


def then_stop_plain_loads(stock: Function) -> Function:
    def save(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if is_first_rank():
            _stop_plain_loads(given_arguments(stock, *args, **kwargs)["save_directory"])
        return result

    return save


def with_room_for_record(stock: Function) -> Function:
    """torch.distributed.checkpoint loads into the model's own state dict, so the two must agree."""

    def create_local_plan(self: "DefaultLoadPlanner") -> Any:
        assert self.metadata is not None
        stored = self.metadata.state_dict_metadata
        for key in [key for key in self.state_dict if str(key).rpartition(".")[2] == RECORD_KEY]:
            size = getattr(stored.get(key), "size", None)
            if key not in stored:
                del self.state_dict[key]
            elif size is not None and math.prod(size) <= MAX_HEADER_BYTES:
                self.state_dict[key].resize_(size)
        return stock(self)

    return create_local_plan

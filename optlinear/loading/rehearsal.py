"""Running a model on a sample one block at a time, while its weights are still being read.

Only the model's own `forward` knows what its blocks are given: masks, positions and all else. So that runs,
once for each batch and each in a greenlet, and all of them wait in front of every block until it is ready.
It runs on twins of the modules, so a failure leaves the model as it was.
"""

import contextvars
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import GreenletExit, getcurrent, greenlet
from torch import Tensor, nn

from optlinear.errors import ConfigError, OptlinearError, UnsupportedError
from optlinear.interop.architectures import is_transformers_model, output_embedding
from optlinear.layers.copying import copy_modules
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.overlays import hold_table
from optlinear.layers.pending import peek_parameters
from optlinear.layers.sites import Site
from optlinear.layers.token_rows import input_embedding
from optlinear.selection.structure import block_of, find_blocks
from optlinear.weight.devices import moved
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.sliced import SlicedWeight

_ADVICE = "so it cannot be calibrated one block at a time. Leave calibration out for this model."


class _Call(NamedTuple):
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Rehearsal:
    """One run of the sample through `model`.

    Args:
        device_for: The device of the tensor with that key.
        packed_keys: The parameters that `hold` and `hold_table` will replace.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Tensor],
        device_for: Callable[[str], torch.device],
        packed_keys: set[str],
    ) -> None:
        self.model, self.batches, self.device_for, self.packed_keys = model, batches, device_for, packed_keys
        self.name, self.blocks = type(model).__name__, find_blocks(model)
        if not self.blocks:
            raise UnsupportedError(f"{self.name} has no list of repeated blocks, {_ADVICE}")
        highest = max(int(batch.max()) for batch in batches)
        if highest >= (rows := getattr(input_embedding(model), "num_embeddings", highest + 1)):
            raise ConfigError(
                f"The calibration data has the token id {highest}, but the model has {rows} tokens. Use its "
                "own tokenizer, as it was before any token was added."
            )
        self.twins = copy_modules(model)
        self.twins[model].eval()
        self._runs: list[greenlet] = []
        self._waiting: list[_Call] = []
        for path, block in self.blocks.items():
            self.twins[block].register_forward_pre_hook(partial(self._wait, path), with_kwargs=True)
            self.twins[block].register_forward_hook(lambda _, args, out: moved(out, device_for("")))
        head = output_embedding(model)
        if head in self.twins:  # type: ignore[arg-type]
            self.twins[head].register_forward_pre_hook(_end_run)  # type: ignore[index]

    # Giving the twins their weights

    def take_dense(self, part: str, settle: Callable[[Tensor], Tensor]) -> None:
        """Share the tensors that the model now has in one block, or with "" outside the blocks."""
        for path, module in (self.blocks[part] if part else self.model).named_modules(prefix=part):
            if not part and (path in self.blocks or block_of(path, self.blocks)):
                continue
            twin, device = self.twins[module], self.device_for(f"{path}.")
            if isinstance(twin, OptimizedLinear):
                twin.waiting = None
            for name, tensor in peek_parameters(module).items():
                if f"{path}.{name}".lstrip(".") not in self.packed_keys and not tensor.is_meta:
                    twin._parameters[name] = settle(tensor.detach()).to(device)
            for name, buffer in module._buffers.items():
                if buffer is not None and not buffer.is_meta:
                    twin._buffers[name] = buffer.to(device, copy=True)

    def hold(self, site: Site, base: FrozenWeight) -> nn.Module:
        """Let the site's twin multiply by `base`. Returns the module that does so."""
        twin = dataclasses.replace(site, module=self.twins[site.module])
        if twin.host is None:
            twin.install(base)
        host = twin.frozen_host
        host.base = base
        # In eval mode a dense layer would match torch bit for bit, which is slow for bf16 on many CPUs.
        host.training = not getattr(host, "has_own_forward", False)
        return host

    def hold_table(self, site: Site, table: SlicedWeight) -> None:
        hold_table(self.twins[site.module], table)

    # Running

    def stops(self) -> Iterator[str]:
        """Yield the path of each block that the sample reaches.

        The caller must give that block its final weights before asking for the next.
        """
        self._runs = [greenlet(partial(self._forward, batch)) for batch in self.batches]
        done: set[str] = set()
        for run in self._runs:
            run.gr_context = contextvars.copy_context()
        while path := self._advance():
            if path in done:
                raise UnsupportedError(f"{self.name} runs {path} more than once, {_ADVICE}")
            done.add(path)
            yield path
        if not done:
            raise UnsupportedError(f"Token ids reach none of the blocks of {self.name}, {_ADVICE}")

    def _advance(self) -> str | None:
        paths = set()
        self._waiting.clear()
        for run in self._runs:
            with self._explained():
                call = run.switch()
            paths.add(None if run.dead else call.path)
            self._waiting += [] if run.dead else [call]
        if len(paths) > 1:
            raise UnsupportedError(f"Which block {self.name} runs next depends on the input, {_ADVICE}")
        return paths.pop()

    def trials(self) -> Iterator[None]:
        """Run the waiting block on one batch for each iteration, and discard its outputs."""
        modules: Mapping[int, object] = {id(twin): twin for twin in self.twins.values()}
        for call in self._waiting:
            with self._explained():
                # A block may write to its inputs, and will be given them again.
                args, kwargs = copy.deepcopy((call.args, call.kwargs), dict(modules))
                self.twins[self.blocks[call.path]](*args, **kwargs)
            yield

    def close(self) -> None:
        for run in self._runs:
            if run:
                run.throw()
        self._runs, self._waiting, self.twins = [], [], {}

    def _forward(self, ids: Tensor) -> None:
        twin, ids = self.twins[self.model], ids.to(self.device_for(""))
        if not is_transformers_model(twin):
            twin(ids)
        elif getattr(twin.config, "is_encoder_decoder", False):
            twin(input_ids=ids, decoder_input_ids=ids, use_cache=False)
        else:
            twin(input_ids=ids, use_cache=False)

    def _wait(self, path: str, block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        run = getcurrent()
        if run in self._runs and run.parent is not None:
            run.parent.switch(_Call(path, args, kwargs))
        return moved((args, kwargs), self.device_for(f"{path}."))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OptlinearError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            longest = max(batch.shape[1] for batch in self.batches)
            raise UnsupportedError(
                f"{self.name} could not be run on the calibration sample, with up to {longest} tokens in "
                f"a row: {type(error).__name__}: {error}. If that is too long, set CalibrationConfig's "
                "seq_len. A model that needs other inputs cannot be calibrated."
            ) from error


def _end_run(head: nn.Module, args: object) -> None:
    """Stop the pass before the head, whose logits are not needed and would be larger than all else."""
    raise GreenletExit

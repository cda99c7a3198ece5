"""Whether what was trained on one base may go on another."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.fingerprint import Fingerprint, outline_of
from optlinear.checkpoint.sources import InMemory
from optlinear.errors import CheckpointError
from optlinear.formats.format import dtype_name
from optlinear.interop.engines import is_partitioned, state_dict_key
from optlinear.layers.arrangement import arrangement_of, original_key
from optlinear.layers.ownership import ownership
from optlinear.layers.sites import Site, find_sites, packed_sites, quantized_formats
from optlinear.layers.state import Sketch, find_marks, find_state, state_of
from optlinear.layers.unfrozen import dense_parameters, mark_trained
from optlinear.weight import ranks

OTHER_BASE = "To use it on this base all the same, pass allow_other_base=True (--allow-other-base)."
_OUTLINED_SITES = 8


def live_fingerprint(model: nn.Module) -> Fingerprint:
    """That of the model's checkpoint. A plain model that has none gets that of its present weights."""
    state = find_state(model)
    if state is not None and state.base.digests.sketches:
        return Fingerprint(marks=state.base.digests.marks, sketches=state.base.digests.sketches)
    if ownership(model).has_base:
        return Fingerprint()
    repaired = _repaired_tables(model)
    tensors = {state_dict_key(key): t for key, t in model.named_parameters() if id(t) not in repaired}
    return fingerprint_of_tensors(model, tensors)


def fingerprint_of_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> Fingerprint:
    """That of a checkpoint with these of the model's tensors. Ranks may hold others, so `exact` is empty."""
    sources = {
        key: InMemory(tensor)
        for key, tensor in tensors.items()
        if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not is_partitioned(tensor)
    }
    found = Fingerprint.of(sources, {site.key: site for site in find_sites(model)})
    return Fingerprint(marks=found.marks, sketches=found.sketches)


@torch.no_grad()
def fingerprint_of_packed(model: nn.Module) -> Fingerprint:
    """For a base that no file holds, such as a random one. Every rank of the load must call this."""
    sites = [s for s in packed_sites(model) if not s.transposed and s.base.device.type != "meta"]
    outlines = {}
    for site in sites[:_OUTLINED_SITES]:
        if 0 in site.base.own and site.base.width:
            outlines[site.key] = outline_of(site.base.decode(site.base.own_packed(0, 1)))
    first_ranks = ranks.current_task().meet(outlines)[0]
    return Fingerprint(sketches={key: Sketch(outline) for key, outline in first_ranks.items()})


def base_dtype(model: nn.Module, site: Site) -> str:
    """The dtype to load the base in. A later cast does not count, since a load in it gives other codes."""
    return dtype_name(state_of(model).base.encoded_dtype or site.dtype)


def mark_edited(model: nn.Module) -> None:
    """Take the frozen dense parameters that no longer fit the checkpoint's fingerprint for trained ones."""
    sketches, blocks = state_of(model).base.digests.sketches, arrangement_of(model)
    repaired, tensors, originals = _repaired_tables(model), {}, {}
    for key, parameter in dense_parameters(model).items():
        sketch = sketches.get(original_key(names.without_wrappers(key), blocks))
        if sketch is None or id(parameter) in repaired:
            continue
        if list(sketch.shape) == list(parameter.shape):
            tensors[key], originals[key] = parameter, sketch
    for key in Fingerprint(sketches=originals).differences(fingerprint_of_tensors(model, tensors)):
        mark_trained(tensors[key])


def _repaired_tables(model: nn.Module) -> set[int]:
    """The ids of the token tables into which a repair has written rows."""
    return {id(m.weight) for m in model.modules() if (own := find_marks(m)) and own.written_rows}


def check_same_base(
    live: Fingerprint, notes: Mapping[str, Any], trained_on: object, given: object, advice: str = OTHER_BASE
) -> None:
    """Raise `CheckpointError` if the notes record another base than `live`. The names are for its text."""
    trained = Fingerprint.stored_in(notes, names.NOTES_FILE)
    unfrozen = notes.get(names.UNFROZEN, {})
    other = [key for key in trained.differences(live) if key not in unfrozen]
    if other:
        raise CheckpointError(
            f"This was trained on another base, {trained_on or 'which has no name'}. In the present one, "
            f"{given or 'which has no name'}, {len(other)} weight(s) differ, such as {other[0]}. {advice}"
        )


def format_difference(model: nn.Module, trained: Mapping[str, str]) -> str | None:
    """How the model's formats differ from `trained`, which has the spec of each quantized weight by key."""
    live = {names.without_wrappers(key): spec for key, spec in quantized_formats(model).items()}
    for key in (*trained, *live):
        then, now = trained.get(key, "unquantized"), live.get(key, "unquantized")
        if then != now:
            return f"was trained with {key} as {then}, and here that is {now}"
    return None

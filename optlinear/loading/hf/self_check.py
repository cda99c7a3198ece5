"""Checking that `Init` loads what transformers itself does, on a version that the tests have not seen."""

import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.integrations import deepspeed
from transformers.utils import logging

from optlinear.layers.sites import packed_sites
from optlinear.loading.hf.version import changed, is_tested
from optlinear.loading.scope import suspended

_WIDTH, _INNER, _TOKENS, _EXPERTS = 16, 24, 32, 3
_FSDP_SWITCH = "FSDP_CPU_RAM_EFFICIENT_LOADING"

_lock = threading.RLock()
# For each version checked in this process, what was found to differ, or "" for nothing.
_verdicts: dict[str, str] = {}


def check_behaviour(block: Callable[[], AbstractContextManager[object]]) -> None:
    """Raise `UnsupportedError` if an untested version loads differently. The check runs once in a process.

    Args:
        block: Makes an `Init` that freezes a model on the CPU, unquantized and on this rank alone.
    """
    if is_tested():
        return
    version = transformers.__version__
    with _lock:
        if version not in _verdicts:
            # The check's own loads come back here, and must pass.
            _verdicts[version] = ""
            try:
                with _undisturbed():
                    _verdicts[version] = _difference(False, block) or _difference(True, block)
            except BaseException:
                del _verdicts[version]
                raise
    if _verdicts[version]:
        raise changed(f"how checkpoints are loaded ({_verdicts[version]})")


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Run without the launch's ZeRO-3 or FSDP settings, and leave the output and random state untouched."""
    zero_config, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    fsdp_switch, had_bars = os.environ.pop(_FSDP_SWITCH, None), logging.is_progress_bar_enabled()
    try:
        with warnings.catch_warnings(action="ignore"):
            if had_bars:
                logging.disable_progress_bar()
            with suspended(), torch.random.fork_rng([]), torch.no_grad(), torch.device("cpu"):
                yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = zero_config
        os.environ.update({} if fsdp_switch is None else {_FSDP_SWITCH: fsdp_switch})
        if had_bars:
            with warnings.catch_warnings(action="ignore"):
                logging.enable_progress_bar()


def _write(folder: Path, moe: bool) -> None:
    """A tied Llama, or a Mixtral with a tensor for each expert, under the keys that the hub's have."""
    layer, square = "model.layers.0.", (_WIDTH, _WIDTH)
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (_TOKENS, _WIDTH)}
    shapes |= {f"{layer}self_attn.{name}_proj.weight": square for name in "qkvo"}
    for norm in ("model.norm", f"{layer}input_layernorm", f"{layer}post_attention_layernorm"):
        shapes[f"{norm}.weight"] = (_WIDTH,)
    mlps = [(f"{layer}mlp.", ("gate_proj", "up_proj", "down_proj"))]
    if moe:
        mlps = [(f"{layer}block_sparse_moe.experts.{i}.", ("w1", "w3", "w2")) for i in range(_EXPERTS)]
        shapes |= {
            "lm_head.weight": (_TOKENS, _WIDTH),
            f"{layer}block_sparse_moe.gate.weight": (_EXPERTS, _WIDTH),
        }
    for prefix, (gate, up, down) in mlps:
        shapes |= {f"{prefix}{name}.weight": (_INNER, _WIDTH) for name in (gate, up)}
        shapes[f"{prefix}{down}.weight"] = (_WIDTH, _INNER)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        key: 0.4 * torch.randn(s, generator=generator, dtype=torch.float32) for key, s in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fields = {
        "hidden_size": _WIDTH,
        "intermediate_size": _INNER,
        "vocab_size": _TOKENS,
        "num_hidden_layers": 1,
    }
    fields |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": not moe}
    if moe:
        transformers.MixtralConfig(**fields, num_local_experts=_EXPERTS).save_pretrained(folder)
    else:
        transformers.LlamaConfig(**fields).save_pretrained(folder)


def _outcome(model: transformers.PreTrainedModel) -> dict[str, Tensor]:
    ids = torch.arange(3, 15).view(2, 6)
    output = model(input_ids=ids, labels=ids)
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    tensors |= {site.key: site.frozen_host.stored_weight() for site in packed_sites(model)}
    return tensors | {"the logits": output.logits, "the loss": output.loss}


def _difference(moe: bool, block: Callable[[], AbstractContextManager[object]]) -> str:
    kind, load = (
        "a tiny Mixtral" if moe else "a tiny Llama",
        transformers.AutoModelForCausalLM.from_pretrained,
    )
    with tempfile.TemporaryDirectory() as name:
        _write(Path(name), moe)
        try:
            expected = _outcome(load(name, dtype=torch.float32))
            with block():
                model = load(name, dtype=torch.float32)
            found = _outcome(model)
        except Exception as error:
            # A changed internal can fail in any way.
            return f"{kind} fails with {type(error).__name__}: {error}"
    if len(packed_sites(model)) != (6 if moe else 7):
        return f"some layers of {kind} are not recognised"
    for key, wanted in expected.items():
        if (
            key not in found
            or found[key].shape != wanted.shape
            or not torch.allclose(found[key], wanted, 1e-2, 1e-2)
        ):
            return f"in {kind}, {key} differs"
    return ""

"""The tasks that the sweep covers, and inputs that a model for each of them may take."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import transformers

IDS = torch.randint(3, 60, (2, 16), generator=torch.Generator().manual_seed(0))
_MOST_IMAGE_TOKENS = 36


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _field(config, *names):
    """The first of these sizes that the config has, as one number."""
    values = (getattr(config, name, None) for name in names)
    value = next((value for value in values if value is not None), None)
    return value[0] if isinstance(value, list | tuple) else value


def text(config):
    yield {"input_ids": IDS, "use_cache": False}
    yield {"input_ids": IDS}
    # The classifiers of BART and T5 read their last end token.
    if isinstance(end := _field(config, "eos_token_id"), int):
        yield {"input_ids": IDS.masked_fill(end == IDS, 60).index_fill(1, torch.tensor([15]), end)}


def _with_decoder(inputs):
    return lambda config: (one | {"decoder_input_ids": IDS[:, :8]} for one in inputs(config))


def image(config):
    config = getattr(config, "vision_config", config)
    channels = _field(config, "num_channels") or 3
    for size in dict.fromkeys([_field(config, "image_size") or 64, 64, 224]):
        yield {"pixel_values": _noise(2, channels, size, size)}


def audio(config):
    config = getattr(config, "encoder_config", config)
    bins = _field(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    yield {"input_values": _noise(2, 4000)}
    if bins is not None:
        yield {"input_values": _noise(2, _field(config, "max_length") or 64, bins)}
        yield {"input_features": _noise(2, bins, 2 * (_field(config, "max_source_positions") or 32))}
        yield {"input_features": _noise(2, 64, bins)}


def _pictures(vision):
    """One picture, in each of the layouts that processors give."""
    size, patch = _field(vision, "image_size") or 32, _field(vision, "patch_size") or 8
    whole, sizes = _noise(1, 3, size, size), torch.tensor([[size, size]])
    yield {"pixel_values": whole}
    yield {"pixel_values": whole, "image_sizes": sizes}
    yield {"pixel_values": whole[None]}
    frames = _field(vision, "temporal_patch_size") or 1
    yield {"pixel_values": _noise(16, 3 * frames * patch**2), "image_grid_thw": torch.tensor([[1, 4, 4]])}


def image_and_text(config):
    """A picture with as many placeholders as the model turns out to need. Failing that, text alone."""
    token = _field(config, "image_token_id", "image_token_index")
    decoder = {"decoder_input_ids": IDS[:1, :8]} if config.is_encoder_decoder else {}
    for picture in _pictures(getattr(config, "vision_config", config)):
        for count in range(1, _MOST_IMAGE_TOKENS + 1) if token is not None else [0]:
            ids = torch.cat([IDS[:1, :2], torch.full((1, count), token or 0), IDS[:1, 2:]], 1)
            kinds = {"mm_token_type_ids": (ids == token).long()} if "image_grid_thw" in picture else {}
            yield {"input_ids": ids, "use_cache": False, **picture, **kinds, **decoder}
    yield from (_with_decoder(text) if decoder else text)(config)


class Task(NamedTuple):
    """`inputs(config)` gives candidates, of which the first that the plain model takes is used."""

    auto_name: str
    inputs: Callable[[transformers.PreTrainedConfig], Iterator[dict]]

    @property
    def auto(self):
        return getattr(transformers, f"AutoModelFor{self.auto_name}")

    def types(self):
        return sorted(self.auto._model_mapping._model_mapping)


TASKS = {
    "causal-lm": Task("CausalLM", text),
    "seq2seq": Task("Seq2SeqLM", _with_decoder(text)),
    "classification": Task("SequenceClassification", text),
    "masked-lm": Task("MaskedLM", text),
    "image": Task("ImageClassification", image),
    "audio": Task("AudioClassification", audio),
    "ctc": Task("CTC", audio),
    "speech-to-text": Task("SpeechSeq2Seq", _with_decoder(audio)),
    "vision-language": Task("ImageTextToText", image_and_text),
}

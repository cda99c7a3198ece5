"""What GGUF says about a model like Llama, for reading and for writing: its settings and its tensors."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from optlinear.checkpoint.gguf.metadata import Metadata
from optlinear.errors import UnsupportedError
from optlinear.log import warn

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

# The rotary settings that are written, for each `rope_type`.
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "longrope": (
        "factor",
        "original_max_position_embeddings",
        "long_factor",
        "short_factor",
        "attention_factor",
    ),
}
# Other settings may stand in a config with the values that llama.cpp has built in.
_ROPE_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "partial_rotary_factor": 1}
_BLOCK_KEY = re.compile(r"model\.layers\.(\d+)\.(.+)")


def no_gguf(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"GGUF cannot be written for {what}. To try llama.cpp's own converter, run `optlinear merge ADAPTER "
        "MERGED`, and then `convert_hf_to_gguf.py MERGED --outtype q8_0`."
    )


class Piece(NamedTuple):
    """One of GGUF's tensors, as a part of one of the model's.

    Attributes:
        rows, columns: Those of each matrix that it has, in its own order. None stands for all, as they are.
        convert: What is done to the fp32 values after that. Such a tensor cannot stay quantized.
        revert: Undoes that, in a family that can be read.
        axis: The dimension of the rows. It is 1 for what the experts have, one after another.
        transposed: Whether the model has the experts' matrices as `[in, out]`. GGUF's are `[out, in]`.
    """

    name: str
    rows: Tensor | None = None
    columns: Tensor | None = None
    convert: Callable[[Tensor], Tensor] | None = None
    revert: Callable[[Tensor], Tensor] | None = None
    axis: int = 0
    transposed: bool = False

    def of(self, tensor: Tensor) -> Tensor:
        """Its values, given those of the model's tensor."""
        tensor = tensor.mT if self.transposed else tensor
        values = taken(taken(tensor, self.axis, self.rows), -1, self.columns)
        return values if self.convert is None else self.convert(values.float())


def taken(tensor: Tensor, dim: int, order: Tensor | None) -> Tensor:
    return tensor if order is None else tensor.index_select(dim, order.to(tensor.device))


def places(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


class Architecture:
    """One of llama.cpp's kinds of model. It raises `UnsupportedError` for one that would run differently.

    Keys are those of the language model alone, such as `model.norm.weight`.

    Attributes:
        name: llama.cpp's.
        rope_types: Those that it has.
        more_rope_fields: The rotary settings that a subclass writes itself.
        activation: The config's field for the MLP's activation, and the one value that it may have.
        biases: The layers that llama.cpp gives a bias.
        renamed: GGUF's names for the tensors of a block that the gguf package does not know.
        not_adapted: The layers that llama.cpp multiplies by without their LoRA.
        is_right_in_ollama: Whether Ollama, which has engines of its own, gives the same results.
        is_readable: Whether `read` gives the config of a file, and `pieces` can be undone.
    """

    name: ClassVar[str]
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    more_rope_fields: ClassVar[tuple[str, ...]] = ()
    activation: ClassVar[tuple[str, str]] = ("hidden_act", "silu")
    biases: ClassVar[tuple[str, ...]] = ()
    renamed: ClassVar[Mapping[str, str]] = {}
    not_adapted: ClassVar[tuple[str, ...]] = ()
    is_right_in_ollama: ClassVar[bool] = True
    is_readable: ClassVar[bool] = True

    def __init__(self, config: "PreTrainedConfig") -> None:
        import gguf

        self.config = config
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.rope = self.rotary_settings()
        self.rope_type = self.rope.get("rope_type", "default")
        known = {
            "rope_type",
            "type",
            "rope_theta",
            *_ROPE_FIELDS.get(self.rope_type, ()),
            *self.more_rope_fields,
        }
        others = {name: value for name, value in self.rope.items() if name not in known and value is not None}
        is_built_in = all(_ROPE_DEFAULTS.get(name) == value for name, value in others.items())
        if self.rope_type not in self.rope_types or not is_built_in:
            raise no_gguf(f"rope_parameters={self.rope}")
        self.require(*self.activation)
        kind = gguf.MODEL_ARCH[self.name.upper().replace("-", "_")]
        self.names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)

    def require(self, field: str, needed: object) -> None:
        """Refuse a config whose field is not what llama.cpp has built in."""
        value = getattr(self.config, field, needed)
        if value != needed:
            raise no_gguf(f"{field}={value!r}")

    def rotary_settings(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters)

    # Tensors

    def pieces(self, key: str, shape: torch.Size) -> list[Piece]:
        """What one of the model's tensors becomes."""
        if key.endswith(".experts.gate_up_proj"):
            gate, up = places(shape[1]).chunk(2)
            return [
                Piece(self.in_block(key, "ffn_gate_exps"), gate, axis=1),
                Piece(self.in_block(key, "ffn_up_exps"), up, axis=1),
            ]
        if key.endswith(".experts.down_proj"):
            return [Piece(self.in_block(key, "ffn_down_exps"), axis=1)]
        return [self.adjusted(key, shape, Piece(self._tensor_name(key)))]

    def adjusted(self, key: str, shape: torch.Size, piece: Piece) -> Piece:
        """`piece`, with what llama.cpp needs done to it."""
        return piece

    def applies(self, key: str) -> bool:
        return key.split(".")[-2] not in self.not_adapted

    @staticmethod
    def in_block(key: str, name: str, ending: str = "weight") -> str:
        return f"blk.{key.split('.')[2]}.{name}.{ending}"

    def _tensor_name(self, key: str) -> str:
        in_block = _BLOCK_KEY.fullmatch(key)
        if in_block is not None and in_block[2] in self.renamed:
            return f"blk.{in_block[1]}.{self.renamed[in_block[2]]}"
        name = self.names.get_name(key, (".weight", ".bias"))
        has_place = not key.endswith(".bias") or key.split(".")[-2] in self.biases
        if name is None or not has_place or not key.startswith(("model.", "lm_head.")):
            raise no_gguf(f"a model that has {key}")
        return name

    def more_tensors(self) -> dict[str, Tensor]:
        """Those that llama.cpp needs beside the weights."""
        return {}

    # Reading the settings

    @classmethod
    def is_in(cls, metadata: Metadata) -> bool:
        return metadata.family == cls.name

    @classmethod
    def read(cls, metadata: Metadata) -> dict[str, Any]:
        """The fields of the config. The defaults are llama.cpp's."""
        hidden, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
        head_size = metadata.size("attention.key_length", hidden // heads)
        metadata.require("attention.value_length", head_size)
        metadata.require("attention.causal", True)
        # llama.cpp has a window only in the families that read this themselves.
        metadata.ignore("attention.sliding_window")
        length = metadata.size("context_length")
        return {
            "hidden_size": hidden,
            "intermediate_size": metadata.size("feed_forward_length"),
            "num_hidden_layers": metadata.size("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": metadata.size("attention.head_count_kv", heads),
            "head_dim": head_size,
            "max_position_embeddings": length,
            "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
            "rope_parameters": cls.read_rope(metadata, head_size, length),
        }

    @classmethod
    def read_rope(cls, metadata: Metadata, head_size: int, length: int) -> dict[str, Any]:
        metadata.require("rope.dimension_count", head_size)
        rope = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base", 10000.0)}
        kind = metadata.get("rope.scaling.type", str, "linear")
        factor = metadata.get("rope.scaling.factor", float, metadata.get("rope.scale_linear", float, 0.0))
        original = metadata.size("rope.scaling.original_context_length", length)
        for name in ("beta_fast", "beta_slow"):
            metadata.require(f"rope.scaling.yarn_{name}", float(_ROPE_DEFAULTS[name]))
        if kind == "none" or factor in (0, 1):
            return rope
        if kind not in ("linear", "yarn") or kind not in cls.rope_types or factor < 0:
            raise metadata.refusal(f"the rotary scaling {kind!r:.40}")
        rope |= {"rope_type": kind, "factor": factor}
        return rope | {"original_max_position_embeddings": original} if kind == "yarn" else rope

    @staticmethod
    def read_experts(metadata: Metadata) -> dict[str, Any]:
        count, used = metadata.size("expert_count"), metadata.size("expert_used_count")
        if used > count:
            raise metadata.refusal(f"{count} experts, of which a token uses {used}")
        return {"num_local_experts": count, "num_experts_per_tok": used}

    # Writing the settings

    def describe(self, writer: "GGUFWriter") -> None:
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self.context_length())
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(self.mlp_size())
        writer.add_head_count(config.num_attention_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self.describe_heads(writer)
        self._describe_rope(writer)

    def mlp_size(self) -> int:
        return self.config.intermediate_size

    def describe_heads(self, writer: "GGUFWriter") -> None:
        writer.add_head_count_kv(self.config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(int(self.head_size * self.rope.get("partial_rotary_factor", 1)))

    def describe_experts(self, writer: "GGUFWriter", count: int, size: int) -> None:
        writer.add_expert_count(count)
        writer.add_expert_used_count(self.config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(size)

    def context_length(self) -> int:
        length, window = self.config.max_position_embeddings, getattr(self.config, "sliding_window", None)
        slides = "sliding_attention" in (getattr(self.config, "layer_types", None) or ["sliding_attention"])
        if self.config.model_type == "llama" or not (window and slides and window < length):
            return length
        warn(
            f"llama.cpp runs this model without its sliding window of {window} tokens, so it agrees with "
            "transformers only up to there. That is written as its context length."
        )
        return window

    def _describe_rope(self, writer: "GGUFWriter") -> None:
        from gguf import RopeScalingType

        writer.add_rope_freq_base(float(self.rope["rope_theta"]))
        if self.rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.rope_type))
            writer.add_rope_scaling_factor(float(self.rope["factor"]))
        if self.rope_type == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])

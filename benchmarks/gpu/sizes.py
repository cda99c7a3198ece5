"""The shapes and the numbers of repeats, for a real run and for `--small`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """A shape is `(outputs, inputs)`."""

    # The names of the formats to check and time, or None for all.
    formats: tuple[str, ...] | None
    check_dtypes: tuple[str, ...]
    check_widths: tuple[int, ...]
    # Three experts share these rows, in multiples of 16, so that Triton compiles a real layer's variants.
    # No real layer has this height, so tuning done while workers share the GPU is not kept for one.
    check_height: int
    shapes: tuple[tuple[int, int], ...]
    rows: tuple[int, ...]
    experts: int
    expert_shapes: tuple[tuple[int, int], ...]
    routed_rows: tuple[int, ...]
    copy_bytes: int
    # What differs from Llama-8B's config.
    config: dict
    step_tokens: tuple[int, ...]
    # How many of `families.STEPS` are set beside the plain route.
    families: int
    batches: tuple[int, ...]
    # The two numbers of new tokens whose times are subtracted.
    lengths: tuple[int, int]
    rounds: int


REAL = Sizes(
    formats=None,
    check_dtypes=("bfloat16", "float16"),
    check_widths=(4096, 14336),
    check_height=336,
    shapes=((14336, 4096), (4096, 14336), (4096, 4096), (1024, 4096)),
    rows=(1, 4, 16, 64, 128, 256),
    # Qwen3-30B-A3B: gate with up, and down. One token is routed to 8 experts.
    experts=128,
    expert_shapes=((1536, 2048), (2048, 768)),
    routed_rows=(8, 16384),
    copy_bytes=1 << 30,
    config={},
    step_tokens=(512, 2048),
    families=4,
    batches=(1, 16, 64),
    lengths=(2, 18),
    rounds=3,
)

SMALL = Sizes(
    formats=("nf4", "int4 act-order"),
    check_dtypes=("float16",),
    check_widths=(128,),
    check_height=48,
    shapes=((32, 128),),
    rows=(1, 16),
    experts=2,
    expert_shapes=((16, 64),),
    routed_rows=(1,),
    copy_bytes=1 << 12,
    config={
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "vocab_size": 1024,
    },
    step_tokens=(32,),
    families=1,
    batches=(2,),
    lengths=(1, 4),
    rounds=1,
)

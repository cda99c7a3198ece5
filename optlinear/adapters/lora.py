"""LoRA: `y = base(x) + scale * B @ A @ dropout(x)`, with `A [r, in]` and `B [out, r]`.

PiSSA and OLoRA start A and B as a part of the base, which PEFT takes out of the weight. Here the base stays
as it is, and the adapter subtracts that part, its *offset*: `y -= scale * offset_B @ offset_A @ x`.
"""

import copy
import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear.adapters import starts
from optlinear.adapters.fused import dropout_mask
from optlinear.adapters.lora_products import FusedLoRA, GroupedLoRA
from optlinear.adapters.method import Adapter, InputStart, PlainTerm, Shape, Size, Target, register_method
from optlinear.adapters.stored import AdapterFiles, Slot, StoredTensors, Value
from optlinear.adapters.updates import Chunks, LowRank, RowUpdate
from optlinear.basics.assignable import config_class
from optlinear.basics.checks import (
    check_dropout,
    check_flags,
    check_int,
    check_names,
    check_number,
    check_regex,
    normalize,
)
from optlinear.config import MAX_RANK, AdapterConfig, Sharding
from optlinear.errors import ConfigError, UnsupportedError
from optlinear.interop.configs import eva_options
from optlinear.interop.engines import unsharded, whole
from optlinear.kernels.groups import Groups
from optlinear.weight.decompositions import exact_svd_bytes
from optlinear.weight.frozen import FrozenWeight, RowReader
from optlinear.weight.matmul import run
from optlinear.weight.residual import fit_residual

# In the notes: the layers whose second half of the ranks is their offset.
_OFFSET_LAYERS = "offset_layers"

Patterns = Mapping[str, Any] | tuple[tuple[str, Any], ...]


def _pairs(name: str, patterns: Any) -> tuple[tuple[str, Any], ...]:
    try:
        pairs = tuple(dict(patterns).items())
    except (TypeError, ValueError):
        raise ConfigError(f"{name}={patterns!r}, but it must map module patterns to numbers.") from None
    for pattern, _ in pairs:
        check_regex(name, pattern)
    return pairs


def _look_up(patterns: Patterns, name: str, default: Any) -> Any:
    matches = (value for key, value in dict(patterns).items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(matches, default)


@config_class(r="lora_r")
class LoRAConfig(AdapterConfig):  # type: ignore[misc]
    """A LoRA adapter, `y = base(x) + (alpha / r) * B @ A @ dropout(x)`, and where the base is kept.

    Fields can be assigned until the config is used. It also takes the keywords of `PeftOptions`.

    Attributes:
        lora_r: The rank. `r` is another name for it.
        lora_alpha: The adapter's output is multiplied by `lora_alpha / lora_r`.
        base_weight_sharding: How many ranks share one copy of the base, or "auto" for all.
        offload: Keep part of the base in host memory, or in `offload_dir`.
        offload_ratio: The share of each weight's rows to offload, above 0 and up to 1.
        delay_lora_init: A standalone `OptimizedLinear` waits for `init_lora`.
        target_mods: The layers to adapt. None means every projection in the blocks. A list holds whole parts
            of dotted names, such as "q_proj". A string is a regex for the whole name.
        lora_dropout: The share of the adapter's inputs to drop in training.
        use_rslora: Multiply by `lora_alpha / sqrt(lora_r)` instead.
        modules_to_save: Modules that stay dense, and of which the adapter trains and stores an fp32 copy.
        offload_dir: A folder in which to keep the offloaded rows, in place of host memory.
        rank_pattern: Other ranks, for layers whose names end in these regexes, as in PEFT.
        alpha_pattern: The same for `lora_alpha`.
        init: The initial values. "zero" and "gaussian" start with B at zero, and A uniform or normal.
            "random" draws B too. "orthogonal", "nora", "pissa", "pissa_niter_N", "olora" and "eva" are
            PEFT's. "loftq" starts at a truncated SVD of the quantization error. "residual" starts at the
            best repair of that error for the inputs of `Init`'s calibration sample.
        eva_config: For "eva", PEFT's `EvaConfig` or a dict of its fields. `peft.initialize_lora_eva_weights`
            then finds the start.
        finetune_vision_layers: With False, the vision tower gets no adapter.
        finetune_language_layers: With False, the language model gets none.
        finetune_attention_modules: With False, attention gets none.
        finetune_mlp_modules: With False, the MLPs get none.
        use_dora: Also train the length of each of the weight's rows, as PEFT's DoRA does.

    Raises:
        ConfigError: A value is wrong, whether it is given here or assigned later.

    Examples:
        >>> lora = optlinear.LoRAConfig(lora_r=16, lora_alpha=32, target_mods=["q_proj", "v_proj"])
        >>> lora.lora_dropout = 0.05
    """

    lora_r: int = 64
    lora_alpha: float = 16.0
    base_weight_sharding: Sharding = 1
    offload: bool = False
    offload_ratio: float = 0.0
    delay_lora_init: bool = False
    target_mods: Sequence[str] | str | None = None
    lora_dropout: float = 0.0
    use_rslora: bool = False
    modules_to_save: Sequence[str] = ()
    _: KW_ONLY
    offload_dir: str | os.PathLike[str] | None = None
    rank_pattern: Patterns = ()
    alpha_pattern: Patterns = ()
    init: str = "zero"
    eva_config: object = None
    finetune_vision_layers: bool = True
    finetune_language_layers: bool = True
    finetune_attention_modules: bool = True
    finetune_mlp_modules: bool = True
    use_dora: bool = False

    def _check_fields(self) -> None:
        super()._check_fields()
        check_flags(self, "use_rslora", "use_dora")
        check_dropout("lora_dropout", self.lora_dropout)
        normalize(self, "lora_r", check_int("lora_r", self.lora_r, 1, MAX_RANK))
        normalize(self, "rank_pattern", _pairs("rank_pattern", self.rank_pattern))
        normalize(self, "alpha_pattern", _pairs("alpha_pattern", self.alpha_pattern))
        for rank in dict(self.rank_pattern).values():
            check_int("rank_pattern", rank, 1, MAX_RANK)
        for alpha in (self.lora_alpha, *dict(self.alpha_pattern).values()):
            check_number("lora_alpha", alpha)
            if alpha <= 0:
                raise ConfigError(f"lora_alpha={alpha!r}, but it must be positive.")
        self._check_start()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eva_config and self.init != "eva":
            raise ConfigError(f"eva_config has no effect with init={self.init!r}. Set init='eva'.")

    def _check_start(self) -> None:
        starts.check_start(self.init)
        normalize(self, "eva_config", eva_options(self.eva_config))
        odd = [rank for rank in (self.lora_r, *dict(self.rank_pattern).values()) if rank % 2]
        if odd and self.init == "orthogonal":
            raise ConfigError(f"init='orthogonal' halves the rank, so that must be even, and not {odd[0]}.")
        if self.use_dora and (start := self.start_from_error()) is not None:
            raise ConfigError(
                f"use_dora=True cannot have {start}: PEFT's format has no way to store the two together."
            )

    def with_peft_start(self, start: object) -> Self | None:
        init = starts.from_peft(start)
        return None if init is None else dataclasses.replace(self, init=init)

    def start_from_error(self) -> str | None:
        return f"init={self.init!r}" if self.init in starts.FROM_ERROR else None

    def repair_rank(self, name: str) -> int | None:
        return self.rank_for(name) if self.init == "residual" else None

    def experts_obstacle(self) -> str | None:
        if self.use_dora:
            return "use_dora"
        return f"init={self.init!r}" if starts.is_from_base(self.init) else self.start_from_error()

    def rank_for(self, name: str) -> int:
        return _look_up(self.rank_pattern, name, self.lora_r)

    def alpha_for(self, name: str) -> float:
        return _look_up(self.alpha_pattern, name, self.lora_alpha)


@register_method
class LoRA(Adapter):
    """One layer's LoRA. For `experts` fused matrices it has PEFT's layout: A `[experts * r, in]` with
    the expert outermost, and B `[out, r * experts]` with the expert innermost.

    Attributes:
        start: With a LoftQ or residual start, the `(A, B)` that only repair the quantization error.
        offset_A, offset_B: With a PiSSA or OLoRA start, the initial A and B.
    """

    offset_A: Tensor | None
    offset_B: Tensor | None

    config_class = LoRAConfig
    peft_type = "LORA"
    peft_fields: ClassVar = {"r": "lora_r"} | {
        name: name
        for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
    }
    peft_reads_token_rows = fuses_base = is_additive = adapts_embeddings = can_grow = True
    expert_dims: ClassVar = {"lora_A": 0, "lora_B": 1}

    def __init__(self, config: LoRAConfig, name: str, a: Tensor, b: Tensor, experts: int = 1) -> None:
        super().__init__()
        self.config, self.experts = config, experts
        self.r, self.alpha = config.rank_for(name), config.alpha_for(name)
        self.scale = self.alpha / _divisor(config, self.r)
        self.dropout = config.lora_dropout
        self.out_features = b.shape[0]
        self.lora_A, self.lora_B = nn.Parameter(a), nn.Parameter(b)
        self.start: tuple[Tensor, Tensor] | None = None
        # Buffers, so that a cast rounds them as it does A and B, and every saver of state dicts keeps them.
        self.register_buffer("offset_A", None)
        self.register_buffer("offset_B", None)

    # The start

    @classmethod
    def study(
        cls, config: LoRAConfig, name: str, base: FrozenWeight, read: RowReader
    ) -> tuple[Tensor, ...] | None:
        return fit_residual(base, read, config.rank_for(name)) if config.start_from_error() else None

    @classmethod
    def create(cls, config: LoRAConfig, targets: Sequence[Target]) -> list[Self]:
        """Make the adapters with PEFT's initial values, or with those that `study` found."""
        made = []
        for target in targets:
            (experts, out_features, in_features), generator = target.shape, target.generator()
            rank, device = config.rank_for(target.name) * experts, "meta" if generator is None else "cpu"
            a = torch.empty(rank, in_features, dtype=torch.float32, device=device)
            b = a.new_zeros(out_features, rank)
            if generator is not None and target.is_embedding:
                starts.draw_for_embedding(config.init, a, b, generator)
            elif generator is not None:
                starts.draw(config.init, a, b, experts, generator)
            lora = cls(config, target.name, a, b, experts)
            # At once, since a rank may have no room for every layer's whole adapter.
            lora.keep_own_experts(target.base.share)
            made.append(lora)
            if target.start is not None:
                lora._start_at(*target.start)
                lora.start = lora._present_values()
        if starts.is_from_base(config.init):
            layers = {lora: t for lora, t in zip(made, targets, strict=True) if not t.is_embedding}
            cls._start_from_bases(config.init, layers)
        return made

    @classmethod
    @torch.no_grad()
    def _start_from_bases(cls, init: str, layers: Mapping[Self, Target]) -> None:
        real = {lora: target.base for lora, target in layers.items() if target.seed is not None}
        with ExitStack() as stack:
            for kind in {base.device.type for base in real.values()}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            parts = starts.parts_of_bases(init, [(base, lora.r, lora.scale) for lora, base in real.items()])
            for lora, part in zip(real, parts, strict=True):
                lora._start_at(*part)
        for lora in layers:
            lora.offset_A, lora.offset_B = lora._present_values()

    @torch.no_grad()
    def _start_at(self, left: Tensor, right: Tensor) -> None:
        """Set A and B so that `scale * B @ A` equals `left @ right`.

        A rank that adds almost nothing to that product gets the usual initial values.
        """
        root = math.sqrt(self.scale)
        a, b = right.cpu() / root, left.cpu() / root
        # Otherwise both factors could be zero, and neither would ever get a gradient.
        (used,) = (a.norm(dim=1) > 1e-3 * self.lora_A[: len(a)].norm(dim=1)).nonzero(as_tuple=True)
        self.lora_A[used] = a[used]
        self.lora_B[:, used] = b[:, used]

    def _present_values(self) -> tuple[Tensor, Tensor]:
        return self.lora_A.detach().clone(), self.lora_B.detach().clone()

    def input_start(self) -> InputStart | None:
        options: Any = self.config.eva_config or ()
        return InputStart(self.r, dict(options)) if self.config.init == "eva" else None

    @torch.no_grad()
    def start_from_inputs(self, directions: Tensor) -> None:
        """At the same rank only A changes, in place."""
        rank, wish = len(directions), self.input_start()
        assert wish is not None
        if rank != self.r:
            if wish.options.get("adjust_scaling_factors", True):
                self.alpha *= rank / self.r
            self.r, self.scale = rank, self.alpha / _divisor(self.config, rank)
            a, b = self.lora_A, self.lora_B
            self.lora_A = nn.Parameter(a.new_empty(directions.shape), a.requires_grad)
            self.lora_B = nn.Parameter(b.new_zeros(self.out_features, rank), b.requires_grad)
        self.lora_A.copy_(directions)

    @classmethod
    def size(cls, config: LoRAConfig, shapes: Mapping[str, Shape]) -> Size:
        counts = {name: config.rank_for(name) * s[0] * (s[1] + s[2]) for name, s in shapes.items()}
        if not starts.is_from_base(config.init):
            return Size(sum(counts.values()))
        svds = [exact_svd_bytes(*shape[1:]) for shape in shapes.values() if config.init == "pissa"]
        return Size(sum(counts.values()), 4 * sum(counts.values()), max(svds, default=0))

    def offset_factors(self) -> tuple[Tensor, Tensor] | None:
        a, b = self._buffers["offset_A"], self._buffers["offset_B"]
        return None if a is None or b is None else (a, b)

    def less(self, initial: Adapter) -> Self | None:
        if not isinstance(initial, LoRA) or self.experts > 1 or initial.offset_factors() is not None:
            return None
        if initial.r != self.r or not math.isclose(initial.scale, self.scale):
            return None
        twin = copy.copy(self)
        twin._buffers = dict(self._buffers)
        twin.offset_A, twin.offset_B = initial._present_values()
        return twin

    def shared_tensors(self) -> tuple[Tensor, ...]:
        return self.offset_factors() or ()

    # Running and merging

    def forward(
        self,
        x: Tensor,
        base: FrozenWeight | None = None,
        bias: Tensor | None = None,
        y: Tensor | None = None,
        groups: Groups | None = None,
    ) -> Tensor:
        """On fused experts the rows of `x` are sorted by expert, as `groups` says."""
        mask = dropout_mask(self, x, self.dropout, self.training)
        if groups is not None:
            a = self.lora_A.view(groups.experts, self.r, -1)
            b = self.lora_B.view(-1, self.r, groups.experts).permute(2, 0, 1)
            if mask is None:
                return run(GroupedLoRA, x, y, a, b, groups, self.scale)
            return run(GroupedLoRA, x * mask, y, a, b, groups, self.scale / (1 - self.dropout))
        if y is not None:
            base = bias = None
        out = self._product(x, base, bias, mask)
        return out if y is None else y + out

    def _product(
        self, x: Tensor, base: FrozenWeight | None, bias: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        """The adapter's term, plus the product with `base` and `bias` where they are given."""
        if mask is None:
            # In one product the offset cancels before anything is rounded.
            return self._run(x, *self._with_offset(self.lora_A, self.lora_B), self.scale, base, bias)
        y = self._run(x, self.lora_A, self.lora_B, self.scale / (1 - self.dropout), base, bias, mask)
        return self._less_offset(y, x)

    def _run(
        self,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        scale: float,
        base: FrozenWeight | None = None,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        y = run(FusedLoRA, x, a, b, bias, base, scale, mask, not self.training)
        return y.view(*x.shape[:-1], self.out_features)

    def _offset_term(self) -> PlainTerm | None:
        """The offset stands for a part of the base, so dropout does not apply to it."""
        offset = self.offset_factors()
        if offset is None:
            return None
        # DDP writes the same values into buffers before each forward, which autograd would take for a change.
        down, up = (factor.data.to(self.lora_A.dtype) for factor in offset)
        return PlainTerm(down, up, -self.scale, drops=False)

    def _less_offset(self, y: Tensor, x: Tensor) -> Tensor:
        term = self._offset_term()
        return y if term is None else y + self._run(x, term.down, term.up, term.scale)

    def _with_offset(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """For whole values of A and B, those of a plain LoRA that adds the same."""
        return _less(a, b, self.offset_factors())

    def factors(self, expert: int = 0) -> tuple[Tensor, Tensor]:
        """fp32 `(left [out, r], right [r, in])`, whose product is the adapter's term as a weight."""
        return self._all_factors()[expert]

    def _all_factors(self) -> list[tuple[Tensor, Tensor]]:
        a, b = self._with_offset(whole(self.lora_A), whole(self.lora_B))
        a = a.to(torch.float32, copy=True).unflatten(0, (self.experts, -1))
        b = (b.float() * self.scale).unflatten(1, (-1, self.experts))
        return list(zip(b.permute(2, 0, 1).contiguous(), a, strict=True))

    def term_factors(self) -> tuple[Tensor, Tensor] | None:
        return self._live_factors() if self.experts == 1 else None

    def plain_terms(self) -> list[PlainTerm] | None:
        own = self._parameters
        # A subclass or a patch may do anything in `forward`, and a wrapper may take the parameters away.
        is_stock = type(self) is LoRA and LoRA.forward is _OWN_FORWARD
        if not is_stock or len(own) != 2:
            return None
        trained = PlainTerm(own["lora_A"], own["lora_B"], self.scale)  # type: ignore[arg-type]
        offset = self._offset_term()
        return [trained] if offset is None else [trained, offset]

    def _live_factors(self) -> tuple[Tensor, Tensor]:
        a, b = self._with_offset(self._live(self.lora_A), self._live(self.lora_B))
        return b.float() * self.scale, a.to(torch.float32, copy=True)

    def _live(self, factor: Tensor) -> Tensor:
        if self.expert_share is None:
            return unsharded(factor)
        if torch.is_grad_enabled() and factor.requires_grad:
            raise UnsupportedError(
                "With expert_parallel=True no gradient flows through a read of the experts' weight. Read it "
                "inside torch.no_grad() on every rank, or call the experts' module."
            )
        return whole(factor).to(factor.device)

    def adapted_weight(self, weight: Tensor) -> Tensor:
        b, a = self._live_factors()
        b, a = b.unflatten(1, (-1, self.experts)).permute(2, 0, 1), a.unflatten(0, (self.experts, -1))
        if self.in_owners_call and self.training and self.dropout:
            # Dropping a column of A drops that input, for every token that this weight multiplies.
            a = a * F.dropout(torch.ones_like(a[:, :1]), self.dropout)
        return torch.baddbmm(weight.unflatten(0, (self.experts, -1)), b, a).flatten(0, 1)

    def repair(self) -> RowUpdate | None:
        if self.start is None:
            return None
        a, b = self.start
        return LowRank([(b.float() * self.scale, a.float())])

    def is_neutral(self) -> bool:
        offset = self.offset_factors()
        if offset is not None:
            return all(map(torch.equal, offset, (self.lora_A, self.lora_B)))
        return not (self.lora_A.any() and self.lora_B.any())

    def grow(self, outputs: int, inputs: int) -> None:
        trains = self.lora_A.requires_grad
        self.lora_A = nn.Parameter(F.pad(self.lora_A.detach(), (0, inputs)), trains)
        self.lora_B = nn.Parameter(F.pad(self.lora_B.detach(), (0, 0, 0, outputs)), trains)
        if self.offset_A is not None and self.offset_B is not None:
            self.offset_A = F.pad(self.offset_A, (0, inputs))
            self.offset_B = F.pad(self.offset_B, (0, 0, 0, outputs))
        self.out_features += outputs

    def row_update(self, original: Chunks) -> RowUpdate:
        return LowRank(self._all_factors())

    # PEFT's files

    @classmethod
    def config_from_peft(cls, values: dict[str, Any], notes: Mapping[str, Any]) -> LoRAConfig:
        # Only these fields may be null. Reading another null as its default could change the adapter's scale.
        optional = ("rank_pattern", "alpha_pattern", "use_dora")
        given = {name: value for name, value in values.items() if value or name not in optional}
        if not given.get("lora_dropout") and "lora_dropout" in notes:
            given["lora_dropout"] = notes["lora_dropout"]
        return LoRAConfig(**{"lora_r": 8, "lora_alpha": 8, **given})

    @property
    def saved_rank(self) -> int:
        """The rank in a file, which also subtracts an offset and a start."""
        return self.r * (1 + (self.offset_A is not None) + (self.start is not None))

    @classmethod
    def save(cls, adapters: Mapping[Slot, Self], files: AdapterFiles, value: Value) -> None:
        config = next(iter(adapters.values())).config
        ranks, alphas = {}, {}
        for slot, lora in adapters.items():
            a, b = lora._with_offset(value(lora.lora_A), value(lora.lora_B))
            if lora.offset_A is not None:
                files.notes.setdefault(_OFFSET_LAYERS, []).append(slot.name)
            if lora.start is not None:
                # The initial values only repair the quantized base. Subtracting them makes the file fit the
                # original weights.
                a, b = _less(a, b, lora.start)
                files.notes["loftq"] = True
            rank = lora.saved_rank
            a, b = _flip(a, b, lora.experts) if slot.flipped else (a, b)
            files.tensors |= zip(_keys(slot), (a, b), strict=True)
            unchanged = rank == lora.r and lora.config.use_rslora == config.use_rslora
            ranks[slot.name] = rank
            alphas[slot.name] = lora.alpha if unchanged else lora.scale * _divisor(config, rank)
        files.config |= {"lora_dropout": config.lora_dropout, "use_rslora": config.use_rslora}
        if config.lora_dropout and files.config.get("target_parameters"):
            # PEFT would refuse to open the two together, and dropout changes nothing in eval mode.
            files.notes["lora_dropout"] = config.lora_dropout
            files.config["lora_dropout"] = 0.0
        for field, pattern, by_name in (
            ("r", "rank_pattern", ranks),
            ("lora_alpha", "alpha_pattern", alphas),
        ):
            values = list(by_name.values())
            files.config[field] = usual = max(dict.fromkeys(values), key=values.count)
            files.config[pattern] = {f"^{re.escape(name)}": v for name, v in by_name.items() if v != usual}

    @classmethod
    def load(cls, config: LoRAConfig, slots: Sequence[Slot], stored: StoredTensors) -> list[Self]:
        made = []
        with_offset = set(check_names(_OFFSET_LAYERS, stored.notes.get(_OFFSET_LAYERS, ())))
        for slot in slots:
            experts, out_features, in_features = slot.shape
            if slot.flipped:
                out_features, in_features = in_features, out_features
            rank = config.rank_for(slot.name) * experts
            a = stored.take(_keys(slot)[0], (rank, in_features))
            b = stored.take(_keys(slot)[1], (out_features, rank))
            a, b = _flip(a, b, experts) if slot.flipped else (a, b)
            lora = cls(config, slot.name, a, b, experts)
            if stored.notes.get("loftq") and slot.same_format:
                # Those initial values are only right on the quantized base that they were made for.
                lora, initial = lora._halves()
                lora.start = initial
            elif slot.name in with_offset and experts == 1 and rank % 2 == 0:
                lora, initial = lora._halves()
                lora.offset_A, lora.offset_B = initial
            made.append(lora)
        return made

    @classmethod
    def join(cls, shape: Shape, parts: Mapping[tuple[int, int], Self]) -> Self | None:
        """Combine the adapters of layers that are now fused.

        Their ranks add up, and each B fills its own rows.
        """
        (experts, out_features, in_features), first = shape, next(iter(parts.values()))
        used = [0] * experts
        places = []
        for (expert, row), part in sorted(parts.items()):
            own_a, own_b = part._with_offset(part.lora_A.detach(), part.lora_B.detach())
            rows, ranks = slice(row, row + len(own_b)), slice(used[expert], used[expert] + len(own_a))
            places.append((expert, rows, ranks, own_a, own_b * (part.scale / first.scale)))
            used[expert] += len(own_a)
        rank = max(used)
        a, b = torch.zeros(experts, rank, in_features), torch.zeros(out_features, rank, experts)
        for expert, rows, ranks, own_a, own_b in places:
            a[expert, ranks] = own_a
            b[rows, ranks, expert] = own_b
        return cls(first._config_at(rank), "", a.flatten(0, 1), b.flatten(1), experts)

    def _config_at(self, rank: int) -> LoRAConfig:
        """The config of a LoRA with this scale and another rank."""
        alpha = self.scale * _divisor(self.config, rank)
        return dataclasses.replace(
            self.config, lora_r=rank, lora_alpha=alpha, rank_pattern=(), alpha_pattern=()
        )

    def _halves(self) -> tuple[Self, tuple[Tensor, Tensor]]:
        """For one that was saved less its initial values: the trained adapter, and those values."""
        rank = self.r // 2
        a, b = self.lora_A.detach(), self.lora_B.detach()
        trained = type(self)(self._config_at(rank), "", a[:rank].clone(), b[:, :rank].clone())
        return trained, (a[rank:].clone(), -b[:, rank:])

    def extra_repr(self) -> str:
        experts = f", experts={self.experts}" if self.experts > 1 else ""
        return f"r={self.r}, scale={self.scale:g}{experts}" + ("" if self.offset_A is None else ", offset")


def _less(a: Tensor, b: Tensor, initial: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
    """The A and B, of twice the rank, of this product less that of `initial`, if there are such values."""
    if initial is None:
        return a, b
    return torch.cat([a, initial[0].to(a)]), torch.cat([b, -initial[1].to(b)], dim=1)


def _keys(slot: Slot) -> tuple[str, str]:
    form = "{}.lora_embedding_{}" if slot.is_embedding else "{}.lora_{}.weight"
    return form.format(slot.prefix, "A"), form.format(slot.prefix, "B")


def _divisor(config: LoRAConfig, rank: int) -> float:
    """What alpha is divided by to give the scale."""
    return math.sqrt(rank) if config.use_rslora else rank


def _flip(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return the A and B of each expert's transposed update. Flipping twice gives the originals."""
    new_a = b.view(len(b), -1, experts).permute(2, 1, 0).flatten(0, 1)
    new_b = a.view(experts, -1, a.shape[1]).permute(2, 1, 0).flatten(1)
    return new_a.contiguous(), new_b.contiguous()


_OWN_FORWARD = LoRA.forward

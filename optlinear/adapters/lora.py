"""LoRA: `y = base(x) + scale * B @ A @ dropout(x)`, with `A [r, in]` and `B [out, r]`."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear.adapters.fused import dropout_mask
from optlinear.adapters.lora_products import FusedLoRA, GroupedLoRA
from optlinear.adapters.method import Adapter, Shape, Size, Target, register_method
from optlinear.adapters.stored import AdapterFiles, Slot, StoredTensors, Value
from optlinear.adapters.updates import Chunks, LowRank, RowUpdate
from optlinear.basics.assignable import config_class
from optlinear.basics.checks import (
    check_dropout,
    check_flags,
    check_int,
    check_number,
    check_regex,
    normalize,
)
from optlinear.config import MAX_RANK, AdapterConfig, Sharding
from optlinear.errors import ConfigError
from optlinear.interop.engines import unsharded, whole
from optlinear.kernels.groups import Groups
from optlinear.weight.frozen import FrozenWeight, RowReader
from optlinear.weight.matmul import run
from optlinear.weight.residual import fit_residual

_STARTS = ("zero", "gaussian", "random", "loftq", "residual")
_PEFT_STARTS = {True: "zero", "gaussian": "gaussian", False: "random"}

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
            "random" draws B too. "loftq" starts at a truncated SVD of the quantization error. "residual"
            starts at the best repair of that error for the inputs of `Init`'s calibration sample.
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
    init: Literal["zero", "gaussian", "random", "loftq", "residual"] = "zero"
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
        if self.init not in _STARTS:
            raise ConfigError(f"init={self.init!r}, but it must be one of {_STARTS}.")
        if self.use_dora and (start := self.start_from_error()) is not None:
            raise ConfigError(
                f"use_dora=True cannot have {start}: PEFT's format has no way to store the two together."
            )

    def with_peft_start(self, start: Any) -> Self | None:
        return dataclasses.replace(self, init=_PEFT_STARTS[start]) if start in _PEFT_STARTS else None  # type: ignore[arg-type]

    def start_from_error(self) -> str | None:
        return f"init={self.init!r}" if self.init in ("loftq", "residual") else None

    def repair_rank(self, name: str) -> int | None:
        return self.rank_for(name) if self.init == "residual" else None

    def experts_obstacle(self) -> str | None:
        return "use_dora" if self.use_dora else self.start_from_error()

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
    """

    config_class = LoRAConfig
    peft_type = "LORA"
    peft_fields: ClassVar = {"r": "lora_r"} | {
        name: name
        for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
    }
    peft_reads_token_rows = fuses_base = is_additive = adapts_embeddings = can_grow = True

    def __init__(self, config: LoRAConfig, name: str, a: Tensor, b: Tensor, experts: int = 1) -> None:
        super().__init__()
        self.config, self.experts = config, experts
        self.r, self.alpha = config.rank_for(name), config.alpha_for(name)
        self.scale = self.alpha / _divisor(config, self.r)
        self.dropout = config.lora_dropout
        self.out_features = b.shape[0]
        self.lora_A, self.lora_B = nn.Parameter(a), nn.Parameter(b)
        self.start: tuple[Tensor, Tensor] | None = None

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
            if generator is not None:
                _draw(a, b, config, target, generator)
            made.append(cls(config, target.name, a, b, experts))
            if target.start is not None:
                made[-1]._start_at(target.start[0].cpu(), target.start[1].cpu())
        return made

    @torch.no_grad()
    def _start_at(self, left: Tensor, right: Tensor) -> None:
        """Set A and B so that the adapter's term equals `left @ right`.

        A rank that adds almost nothing to that product gets the usual initial values.
        """
        root = math.sqrt(self.scale)
        # With nothing to repair both factors would be zero, and neither would ever get a gradient.
        (used,) = (right.norm(dim=1) / root > 1e-3 * self.lora_A[: len(right)].norm(dim=1)).nonzero(
            as_tuple=True
        )
        self.lora_A[used] = right[used] / root
        self.lora_B[:, used] = left[:, used] / root
        self.start = (self.lora_A.detach().clone(), self.lora_B.detach().clone())

    @classmethod
    def size(cls, config: LoRAConfig, shapes: Mapping[str, Shape]) -> Size:
        return Size(sum(config.rank_for(name) * s[0] * (s[1] + s[2]) for name, s in shapes.items()))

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
            a = self.lora_A.view(self.experts, self.r, -1)
            b = self.lora_B.view(-1, self.r, self.experts).permute(2, 0, 1)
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
        scale = self.scale if mask is None else self.scale / (1 - self.dropout)
        y = run(FusedLoRA, x, self.lora_A, self.lora_B, bias, base, scale, mask, not self.training)
        return y.view(*x.shape[:-1], self.out_features)

    def factors(self, expert: int = 0) -> tuple[Tensor, Tensor]:
        """fp32 `(left [out, r], right [r, in])`, whose product is the adapter's term as a weight."""
        return self._all_factors()[expert]

    def _all_factors(self) -> list[tuple[Tensor, Tensor]]:
        a = whole(self.lora_A).to(torch.float32, copy=True).view(self.experts, self.r, -1)
        b = (whole(self.lora_B).float() * self.scale).view(-1, self.r, self.experts)
        return list(zip(b.permute(2, 0, 1).contiguous(), a, strict=True))

    def term_factors(self) -> tuple[Tensor, Tensor] | None:
        return self._live_factors() if self.experts == 1 else None

    def plain_factors(self) -> tuple[Tensor, Tensor, float] | None:
        own = self._parameters
        # A subclass or a patch may do anything in `forward`, and a wrapper may take the parameters away.
        is_stock = type(self) is LoRA and LoRA.forward is _OWN_FORWARD
        if not is_stock or len(own) != 2:
            return None
        return own["lora_A"], own["lora_B"], self.scale  # type: ignore[return-value]

    def _live_factors(self) -> tuple[Tensor, Tensor]:
        return unsharded(self.lora_B).float() * self.scale, unsharded(self.lora_A).to(
            torch.float32, copy=True
        )

    def adapted_weight(self, weight: Tensor) -> Tensor:
        b, a = self._live_factors()
        b, a = b.view(-1, self.r, self.experts).permute(2, 0, 1), a.view(self.experts, self.r, -1)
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
        return not (self.lora_A.any() and self.lora_B.any())

    def grow(self, outputs: int, inputs: int) -> None:
        trains = self.lora_A.requires_grad
        self.lora_A = nn.Parameter(F.pad(self.lora_A.detach(), (0, inputs)), trains)
        self.lora_B = nn.Parameter(F.pad(self.lora_B.detach(), (0, 0, 0, outputs)), trains)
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

    @classmethod
    def save(cls, adapters: Mapping[Slot, Self], files: AdapterFiles, value: Value) -> None:
        config = next(iter(adapters.values())).config
        ranks, alphas = {}, {}
        for slot, lora in adapters.items():
            a, b, rank = value(lora.lora_A), value(lora.lora_B), lora.r
            if lora.start is not None:
                # The initial values only repair the quantized base. Subtracting them makes the file fit the
                # original weights.
                a, b = torch.cat([a, lora.start[0].to(a)]), torch.cat([b, -lora.start[1].to(b)], dim=1)
                rank *= 2
                files.notes["loftq"] = True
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
        for slot in slots:
            experts, out_features, in_features = slot.shape
            if slot.flipped:
                out_features, in_features = in_features, out_features
            rank = config.rank_for(slot.name) * experts
            a = stored.take(_keys(slot)[0], (rank, in_features))
            b = stored.take(_keys(slot)[1], (out_features, rank))
            a, b = _flip(a, b, experts) if slot.flipped else (a, b)
            lora = cls(config, slot.name, a, b, experts)
            made.append(lora._with_start() if stored.notes.get("loftq") and slot.same_format else lora)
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
            places.append(
                (
                    expert,
                    slice(row, row + part.out_features),
                    slice(used[expert], used[expert] + part.r),
                    part,
                )
            )
            used[expert] += part.r
        rank = max(used)
        a, b = torch.zeros(experts, rank, in_features), torch.zeros(out_features, rank, experts)
        for expert, rows, ranks, part in places:
            a[expert, ranks] = part.lora_A.detach()
            b[rows, ranks, expert] = part.lora_B.detach() * (part.scale / first.scale)
        return cls(first._config_at(rank), "", a.flatten(0, 1), b.flatten(1), experts)

    def _config_at(self, rank: int) -> LoRAConfig:
        """The config of a LoRA with this scale and another rank."""
        alpha = self.scale * _divisor(self.config, rank)
        return dataclasses.replace(
            self.config, lora_r=rank, lora_alpha=alpha, rank_pattern=(), alpha_pattern=()
        )

    def _with_start(self) -> Self:
        """Recover the trained A and B from a file that had their initial values subtracted.

        This is only right on the quantized base that those values were made for.
        """
        rank = self.r // 2
        a, b = self.lora_A.detach(), self.lora_B.detach()
        lora = type(self)(self._config_at(rank), "", a[:rank].clone(), b[:, :rank].clone())
        lora.start = (a[rank:].clone(), -b[:, rank:])
        return lora

    def extra_repr(self) -> str:
        return f"r={self.r}, scale={self.scale:g}" + (f", experts={self.experts}" if self.experts > 1 else "")


def _draw(a: Tensor, b: Tensor, config: LoRAConfig, target: Target, generator: torch.Generator) -> None:
    """Draw the initial values. B usually starts at zero, but on an embedding A does."""
    if target.is_embedding:
        b.normal_(generator=generator)
        a.normal_(generator=generator) if config.init == "random" else a.zero_()
    elif config.init == "gaussian":
        a.normal_(std=1 / config.rank_for(target.name), generator=generator)
    else:
        for factor in (a, b) if config.init == "random" else (a,):
            nn.init.kaiming_uniform_(factor, a=math.sqrt(5), generator=generator)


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

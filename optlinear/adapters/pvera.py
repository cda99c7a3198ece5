"""PVeRA, a probabilistic adapter that trains two vectors a layer:

mu, logvar = split(lambda_d * (A @ dropout(x)))
z = mu + eps * exp(logvar / 2)   in training or when sampling; otherwise mu
y = base(x) + lambda_b * (B @ z)
"""

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from optlinear.adapters.fused import add_product, dropout_mask, input_gradient, native_input_gradient
from optlinear.adapters.method import Adapter, Shape, Size, Target, register_method
from optlinear.adapters.penalty import Call, Penalty, dropped
from optlinear.adapters.stored import AdapterFiles, Slot, StoredTensors, Value
from optlinear.adapters.updates import Chunks, LowRank, RowUpdate
from optlinear.basics.assignable import config_class
from optlinear.basics.checks import check_dropout, check_flags, check_int, check_number, normalize
from optlinear.config import MAX_RANK, AdapterConfig, Sharding
from optlinear.errors import StateError
from optlinear.interop.engines import unsharded, whole
from optlinear.kernels import gaussian
from optlinear.kernels.cpu import CpuBackend
from optlinear.weight import ranks, scratch
from optlinear.weight.derivatives import plain_backward, refuse_tracing, refuse_transforms
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.matmul import bias_gradient, native_backend, native_product, run, widen
from optlinear.weight.passes import in_backward
from optlinear.weight.postponing import may_be_last, postpone
from optlinear.weight.tiles import current_tile

_PAIR_KEYS = ("base_model.pvera_A", "base_model.pvera_B")

# For up to this many tokens the C++ kernels read B directly, and scaling it first would cost more.
_FEW_TOKENS = 8


@config_class()
class PVeRAConfig(AdapterConfig):  # type: ignore[misc]
    """A PVeRA adapter, which trains two vectors for each layer and can give predictions with uncertainty.

    All layers share one frozen pair of random matrices. It also takes the keywords of `PeftOptions`.

    Attributes:
        r: The rank of the shared pair.
        d_initial: The initial value of the vector `lambda_d`.
        pvera_dropout: The share of the adapter's inputs to drop in training.
        projection_prng_key: The seed from which the shared pair is drawn.
        save_projection: Store the pair with the adapter. Otherwise loading draws it again from the seed.
        sample_at_inference: Sample in eval mode too, instead of using the mean.
        kl_weight: Add this multiple of `pvera_kl(model)` to the training loss.
        base_weight_sharding: As in `LoRAConfig`.
        offload: As in `LoRAConfig`.
        offload_ratio: As in `LoRAConfig`.
        target_mods: As in `LoRAConfig`.
        modules_to_save: As in `LoRAConfig`.
        delay_lora_init: As in `LoRAConfig`.
        offload_dir: As in `LoRAConfig`.
        generator_seed: Seeds sampling at inference. Noise in training follows `torch.manual_seed`.
        finetune_vision_layers: As in `LoRAConfig`.
        finetune_language_layers: As in `LoRAConfig`.
        finetune_attention_modules: As in `LoRAConfig`.
        finetune_mlp_modules: As in `LoRAConfig`.
        init_weights: With False, `lambda_b` starts at one and `lambda_d` at random, so the adapter changes
            the model from the start.

    Raises:
        ConfigError: A value is wrong, whether it is given here or assigned later.

    Examples:
        >>> with optlinear.Init(optlinear.PVeRAConfig(r=64, kl_weight=0.001)):
        ...     model = AutoModelForCausalLM.from_pretrained(name)
    """

    r: int = 256
    d_initial: float = 0.1
    pvera_dropout: float = 0.0
    projection_prng_key: int = 0
    save_projection: bool = True
    sample_at_inference: bool = False
    kl_weight: float = 0.0
    base_weight_sharding: Sharding = 1
    offload: bool = False
    offload_ratio: float = 0.0
    target_mods: Sequence[str] | str | None = None
    modules_to_save: Sequence[str] = ()
    _: KW_ONLY
    delay_lora_init: bool = False
    offload_dir: str | os.PathLike[str] | None = None
    generator_seed: int | None = None
    finetune_vision_layers: bool = True
    finetune_language_layers: bool = True
    finetune_attention_modules: bool = True
    finetune_mlp_modules: bool = True
    init_weights: bool = True

    def with_peft_start(self, start: object) -> Self | None:
        return dataclasses.replace(self, init_weights=start) if isinstance(start, bool) else None

    def _check_fields(self) -> None:
        super()._check_fields()
        check_flags(self, "save_projection", "sample_at_inference", "init_weights")
        check_dropout("pvera_dropout", self.pvera_dropout)
        normalize(self, "r", check_int("r", self.r, 1, MAX_RANK))
        check_number("d_initial", self.d_initial)
        check_number("kl_weight", self.kl_weight, 0)
        check_int("projection_prng_key", self.projection_prng_key, 0, 2**63 - 1)
        if self.generator_seed is not None:
            check_int("generator_seed", self.generator_seed, 0, 2**63 - 1)


class Projection:
    """The frozen pair, `A [2r, max_in]` and `B [max_out, r]`, that all layers of an adapter share.

    Not buffers: each layer would then get its own copy when the model is moved.
    """

    _last: tuple[weakref.ref[Tensor], object, weakref.ref[Tensor]] | None = None

    def __init__(self, a: Tensor, b: Tensor, seed: int | None) -> None:
        self.a, self.b, self.seed = a, b, seed
        self._casts: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._generator: torch.Generator | None = None

    @classmethod
    def draw(cls, config: PVeRAConfig, max_out: int, max_in: int, dtype: torch.dtype) -> "Projection":
        """The pair that PEFT draws from the same key, for a base of `dtype`."""
        generator = torch.Generator().manual_seed(config.projection_prng_key)
        a, b = (
            nn.init.kaiming_uniform_(
                torch.empty(shape, dtype=torch.float32, device="cpu"), generator=generator
            )
            for shape in ((2 * config.r, max_in), (max_out, config.r))
        )
        return cls(a.to(dtype).float(), b.to(dtype).float(), config.generator_seed)

    def sliced(self, out_features: int, in_features: int, like: Tensor) -> tuple[Tensor, Tensor]:
        a, b = self._casts.get(like.device, (self.a, self.b))
        if a.device != like.device or a.dtype != like.dtype:
            if torch.compiler.is_compiling():
                a, b = self.a.to(like), self.b.to(like)
            else:
                with torch.inference_mode(False):
                    a, b = self._casts[like.device] = (self.a.to(like), self.b.to(like))
        return a[:, :in_features], b[:out_features]

    def shared(self, x: Tensor, project: Callable[[], Tensor]) -> Tensor:
        """`project()`, or the last layer's result if it had the same input, as queries and keys do."""
        if x.is_inference():
            return project()
        source = x if x._base is None else x._base
        key, last = (x._version, x.data_ptr(), x.shape, x.stride()), self._last
        hidden = last[2]() if last is not None and last[0]() is source and last[1] == key else None
        if hidden is None:
            hidden = project()
            self._last = weakref.ref(source), key, weakref.ref(hidden)
        return hidden

    def inference_generator(self) -> torch.Generator | None:
        if self._generator is None and self.seed is not None:
            self._generator = torch.Generator().manual_seed(self.seed)
        return self._generator

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_casts": {}, "_generator": None, "_last": None}


@dataclass(frozen=True, eq=False)
class _Layer:
    """What the autograd node needs to know of its adapter. Holding the adapter would make a cycle."""

    projection: Projection
    out_features: int
    in_features: int
    r: int
    dropout: float

    def pair(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return self.projection.sliced(self.out_features, self.in_features, like)


class _Latent(_Layer):
    """A layer whose B is the identity, so that it gives `z` itself."""

    def pair(self, like: Tensor) -> tuple[Tensor, Tensor]:
        a = self.projection.a[:, : self.in_features].to(like)
        return a, torch.eye(self.r, dtype=like.dtype, device=like.device)


class _Fused(torch.autograd.Function):
    """Base and PVeRA in one node, which returns `y` and the KL. It saves nothing as wide as `x`."""

    @staticmethod
    def _outputs(
        x: Tensor,
        lambda_d: Tensor,
        lambda_b: Tensor,
        bias: Tensor | None,
        base: FrozenWeight | None,
        layer: _Layer,
        kl_weight: float,
        training: bool,
        mask: Tensor | None,
        eps: Tensor | None,
        replayed: Any = None,
    ) -> tuple[Tensor, ...]:
        """Return `y`, the KL, and the tensors to save for backward.

        `replayed` is the autograd node, if this is a recomputation that may not need `y`.
        """
        backend = native_backend(x, base, not training, bias)
        wide = x if backend else widen(x, scratch.INPUT)
        a, b = layer.pair(wide)
        if backend is None:
            hidden = wide @ a.T if mask is None else ((wide * mask) @ a.T).div_(1 - layer.dropout)
        elif mask is None:
            hidden = layer.projection.shared(x, lambda: backend.multiply([(x, a.T, 1.0)], torch.float32))
        else:
            hidden = backend.multiply([(x * mask, a.T, 1 / (1 - layer.dropout))], torch.float32)
        # With few tokens it is cheaper to scale the output than B.
        scales_b = len(x) > (_FEW_TOKENS if backend else layer.r)
        z, parts, gains, up = gaussian.draw(hidden, lambda_d, eps, b if scales_b else None, lambda_b)
        z = z.to(wide.dtype)

        # `up` is B with lambda_b in it. Without it, lambda_b scales the term.
        def in_kernels(backend: CpuBackend) -> Tensor:
            if up is not None:
                return native_product(backend, x, base, [(z, up.to(z.dtype).T, 1.0)], bias)
            term = backend.multiply([(z, b.T, 1.0)], torch.float32).mul_(lambda_b)
            term = term if bias is None else term.add_(bias)
            return term.to(x.dtype) if base is None else native_product(backend, x, base, [], term)

        def in_torch() -> Tensor:
            if up is not None:
                return add_product(base, x, wide, bias, not training, z, up.T)
            y = (z @ b.T).mul_(lambda_b)
            return (y if base is None else y.add_(base.product(x, wide, bias, not training))).to(x.dtype)

        product = in_torch if backend is None else partial(in_kernels, backend)
        y = product() if replayed is None else postpone(replayed, x, layer.out_features, product)
        # When checkpointing runs the layer again, nobody reads the KL's value.
        kl = parts if parts.dim() == 0 else parts.new_empty(()) if in_backward() else parts.sum()
        return y, kl, hidden, z, gains

    @staticmethod
    def compute(*args: Any) -> tuple[Tensor, ...]:
        return _Fused._outputs(*args)[:2]

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        lambda_d: Tensor,
        lambda_b: Tensor,
        bias: Tensor | None,
        base: FrozenWeight | None,
        layer: _Layer,
        kl_weight: float,
        training: bool,
        mask: Tensor | None,
        eps: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        replayed = ctx if may_be_last(ctx, x) else None
        y, kl, hidden, z, gains = _Fused._outputs(
            x, lambda_d, lambda_b, bias, base, layer, kl_weight, training, mask, eps, replayed
        )
        # `gains` is a copy of lambda_d. A gradient that comes only from the KL passes none of ZeRO-3's hooks,
        # so the parameter itself may not be gathered then.
        ctx.save_for_backward(hidden, z, mask, eps, gains, lambda_b)
        ctx.base, ctx.layer, ctx.dtype, ctx.kl_weight = base, layer, x.dtype, kl_weight if training else 0
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return y, kl

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor | None, grad_kl: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, z, mask, eps, lambda_d, lambda_b = ctx.saved_tensors
        need_x, _, need_b, need_bias = ctx.needs_input_grad[:4]
        layer = ctx.layer
        if grad_kl is None and ctx.kl_weight > 0:
            raise dropped(ctx.kl_weight)
        backend = None if grad is None or z.dtype != grad.dtype else native_backend(grad, ctx.base, False, z)
        a, b = layer.pair(z if backend else hidden)
        wide = grad_bias = grad_z = grad_up = grad_x = None
        if backend and grad is not None:
            grad_bias = bias_gradient(grad, need_bias)
            grad_up = backend.multiply([(grad.T, z, 1.0)], torch.float32) if need_b else None
            grad_z = backend.multiply([(grad, gaussian.scaled_rows(b, lambda_b), 1.0)], torch.float32)
        elif grad is not None:
            wide = widen(grad, scratch.INPUT)
            grad_bias = bias_gradient(wide, need_bias)
            grad_up = wide.T @ z.to(wide.dtype) if need_b else None
            grad_z = wide @ gaussian.scaled_rows(b, lambda_b)
        kept = 1.0 if mask is None else 1 - layer.dropout
        grads = gaussian.gradients(hidden, lambda_d, eps, b, grad_z, grad_kl, grad_up, kept)
        if need_x and backend and grad is not None:
            grad_x = native_input_gradient(backend, ctx.base, grad, grads.hidden.to(a.dtype), a, mask)
        elif need_x:
            grad_x = input_gradient(ctx.base, wide, grads.hidden, a, mask, ctx.dtype)
        return grad_x, grads.gains, grads.row_gains, grad_bias, None, None, None, None, None, None


def _widest(shapes: Sequence[Shape]) -> tuple[int, int]:
    """The most outputs and the most inputs of any layer."""
    return max(shape[1] for shape in shapes), max(shape[2] for shape in shapes)


@register_method
class PVeRA(Adapter):
    """One layer's PVeRA. Its penalty is the mean KL to N(0, 1), and merging takes its mean half."""

    config_class = PVeRAConfig
    peft_type = "PVERA"
    peft_fields: ClassVar = {
        name: name
        for name in (
            *("r", "d_initial", "pvera_dropout", "projection_prng_key", "save_projection"),
            *("sample_at_inference", "generator_seed"),
        )
    }
    fuses_base = is_additive = True
    peft_order = ("pvera_lambda_b", "pvera_lambda_d")
    penalty: Penalty

    def __init__(self, config: PVeRAConfig, projection: Projection, out_features: int, in_features: int):
        super().__init__()
        self.config, self.projection, self.r = config, projection, config.r
        self.layer = _Layer(projection, out_features, in_features, config.r, config.pvera_dropout)
        self.dropout = config.pvera_dropout
        self.penalty, self.sampling = Penalty(config.kl_weight), config.sample_at_inference
        self.pvera_lambda_d = nn.Parameter(projection.a.new_full((2 * config.r,), config.d_initial))
        self.pvera_lambda_b = nn.Parameter(projection.a.new_zeros(out_features))

    @classmethod
    def create(cls, config: PVeRAConfig, targets: Sequence[Target]) -> list[Self]:
        projection = Projection.draw(config, *_widest([t.shape for t in targets]), targets[0].base.dtype)
        made = [cls(config, projection, *target.shape[1:]) for target in targets]
        for adapter, target in zip(made, targets, strict=True) if not config.init_weights else ():
            nn.init.ones_(adapter.pvera_lambda_b)
            nn.init.normal_(adapter.pvera_lambda_d, generator=target.generator())
        return made

    @classmethod
    def size(cls, config: PVeRAConfig, shapes: Mapping[str, Shape]) -> Size:
        max_out, max_in = _widest(list(shapes.values()))
        vectors = sum(2 * config.r + shape[1] for shape in shapes.values())
        return Size(vectors, 4 * config.r * (2 * max_in + max_out))

    def shared_tensors(self) -> tuple[Tensor, ...]:
        return self.projection.a, self.projection.b

    def forward(
        self, x: Tensor, base: FrozenWeight | None = None, bias: Tensor | None = None, y: Tensor | None = None
    ) -> Tensor:
        if y is not None:
            base = bias = None
        if self.layer.dropout != self.dropout:
            self.layer = dataclasses.replace(self.layer, dropout=self.dropout)
        out = self._product(x, self.layer, self.pvera_lambda_d, self.pvera_lambda_b, bias, base)
        return out if y is None else y + out

    def deviation(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For code that has the mean weight: a draw of `z` less its mean, and the matrix that it meets."""
        layer = _Latent(self.projection, self.r, self.layer.in_features, self.r, self.dropout)
        z = self._product(x, layer, unsharded(self.pvera_lambda_d), x.new_ones(self.r), None, None)
        left, right = self.term_factors()
        return z - x @ right.T, left

    def _product(
        self,
        x: Tensor,
        layer: _Layer,
        lambda_d: Tensor,
        lambda_b: Tensor,
        bias: Tensor | None,
        base: FrozenWeight | None,
    ) -> Tensor:
        # Before any noise is drawn, which vmap would refuse in its own words.
        refuse_transforms()
        training = self.training
        mask = dropout_mask(self, x, layer.dropout, training)
        eps = self._noise(x) if training or self.sampling else None
        kl_weight = self.penalty.weight
        out, kl = run(_Fused, x, lambda_d, lambda_b, bias, base, layer, kl_weight, training, mask, eps)
        return self.penalty.record(out, Call(kl, len(out))).view(*x.shape[:-1], layer.out_features)

    def _noise(self, x: Tensor) -> Tensor:
        refuse_tracing("PVeRA's noise")
        tokens, rank, device = x.numel() // x.shape[-1], self.r, x.device
        if torch.compiler.is_compiling():
            return torch.randn(tokens, rank, device=device, dtype=torch.float32).roll(ranks.rank())

        def draw(seed: int, rows: int) -> Tensor:
            generator = torch.Generator(device).manual_seed(seed + ranks.rank())
            return torch.randn(rows, rank, generator=generator, device=device, dtype=torch.float32)

        if (tile := current_tile()) is not None and tile.size == tokens:
            return tile.noise(self, self._new_seed, draw)
        return draw(self._new_seed(), tokens)

    def _new_seed(self) -> int:
        # Training draws from torch's own generator, because that is the one that checkpointing replays.
        source = None if self.training else self.projection.inference_generator()
        return int(torch.randint(2**62, (), generator=source, device="cpu"))

    def factors(self, expert: int = 0) -> tuple[Tensor, Tensor]:
        """fp32 `(left [out, r], right [r, in])`, whose product is the mean term as a weight."""
        return self._mean_factors(whole(self.pvera_lambda_d).float(), whole(self.pvera_lambda_b).float())

    def term_factors(self) -> tuple[Tensor, Tensor]:
        return self._mean_factors(
            unsharded(self.pvera_lambda_d).float(), unsharded(self.pvera_lambda_b).float()
        )

    def _mean_factors(self, lambda_d: Tensor, lambda_b: Tensor) -> tuple[Tensor, Tensor]:
        a = self.projection.a[: self.r, : self.layer.in_features].to(lambda_d)
        b = self.projection.b[: self.layer.out_features].to(lambda_d)
        return lambda_b[:, None] * b, lambda_d[: self.r, None] * a

    def row_update(self, original: Chunks) -> RowUpdate:
        return LowRank([self.factors()])

    @classmethod
    def config_from_peft(cls, values: dict[str, Any], notes: Mapping[str, Any]) -> PVeRAConfig:
        return PVeRAConfig(**values, kl_weight=notes.get("kl_weight", 0.0))

    @classmethod
    def save(cls, adapters: Mapping[Slot, Self], files: AdapterFiles, value: Value) -> None:
        first = next(iter(adapters.values()))
        if any(adapter.projection is not first.projection for adapter in adapters.values()):
            raise StateError(
                "These PVeRA layers were made one by one and share no projection, which PEFT's format needs. "
                "Build them with delay_lora_init=True and call init_lora(model)."
            )
        for slot, adapter in adapters.items():
            files.tensors[f"{slot.prefix}.pvera_lambda_b"] = value(adapter.pvera_lambda_b)
            files.tensors[f"{slot.prefix}.pvera_lambda_d"] = value(adapter.pvera_lambda_d)
        if first.config.save_projection:
            files.tensors |= zip(_PAIR_KEYS, first.shared_tensors(), strict=True)
        files.config |= {field: getattr(first.config, field) for field in cls.peft_fields}
        files.notes["kl_weight"] = first.config.kl_weight

    @classmethod
    def load(cls, config: PVeRAConfig, slots: Sequence[Slot], stored: StoredTensors) -> list[Self]:
        vectors = [
            (
                stored.take(f"{slot.prefix}.pvera_lambda_d", (2 * config.r,)),
                stored.take(f"{slot.prefix}.pvera_lambda_b", (slot.shape[1],)),
            )
            for slot in slots
        ]
        max_out, max_in = _widest([slot.shape for slot in slots])
        if config.save_projection:
            # A second adapter in PEFT inherits the first one's pair, which can be larger than it needs.
            held = [stored.shape_of(key) or () for key in _PAIR_KEYS]
            a = stored.take(_PAIR_KEYS[0], (2 * config.r, max([max_in, *held[0][1:2]])))
            b = stored.take(_PAIR_KEYS[1], (max([max_out, *held[1][:1]]), config.r))
            projection = Projection(a, b, config.generator_seed)
        else:
            projection = Projection.draw(config, max_out, max_in, slots[0].dtype)
        made = [cls(config, projection, *slot.shape[1:]) for slot in slots]
        for adapter, own in zip(made, vectors, strict=True):
            adapter.pvera_lambda_d.data, adapter.pvera_lambda_b.data = own
        return made

    def extra_repr(self) -> str:
        return f"r={self.r}"

"""PVeRA, a probabilistic adapter that trains two vectors a layer:

mu, logvar = split(lambda_d * (A @ dropout(x)))
z = mu + eps * exp(logvar / 2)   in training or when sampling; otherwise mu
y = base(x) + lambda_b * (B @ z)
"""

from typing import Any

import torch
from torch import Tensor, nn

from optlinear.adapters.base import Base, LinearAdapter, add_product, dropout_mask, input_gradient
from optlinear.config import PVeRAConfig
from optlinear.errors import StateError
from optlinear.weight import ranks, scratch
from optlinear.weight.gather import in_backward
from optlinear.weight.matmul import bias_gradient, plain_backward, run, widen
from optlinear.weight.partitioned import whole

# A standard deviation of e^8 = 2981 leaves room for the noise's tails below fp16's 65504.
MAX_LOGVAR = 16.0


class Projection:
    """The frozen pair, `A [2r, max_in]` and `B [max_out, r]`, that all layers of an adapter share.

    Not buffers: each layer would then get its own copy when the model is moved.

    Attributes:
        anchor: Under reentrant checkpointing, a scalar that depends on the last forward pass.
    """

    def __init__(self, a: Tensor, b: Tensor, seed: int | None) -> None:
        self.a, self.b, self.seed = a, b, seed
        self._cast: tuple[Tensor, Tensor] = (a, b)
        self._generator: torch.Generator | None = None
        self.anchor: Tensor | None = None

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
        a, b = self._cast
        if a.device != like.device or a.dtype != like.dtype:
            if torch.compiler.is_compiling():
                a, b = self.a.to(like), self.b.to(like)
            else:
                with torch.inference_mode(False):
                    a, b = self._cast = (self.a.to(like), self.b.to(like))
        return a[:, :in_features], b[:out_features]

    def inference_generator(self) -> torch.Generator | None:
        if self._generator is None and self.seed is not None:
            self._generator = torch.Generator().manual_seed(self.seed)
        return self._generator

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cast": (self.a, self.b), "_generator": None, "anchor": None}


def _posterior(hidden: Tensor, lambda_d: Tensor) -> tuple[Tensor, Tensor]:
    mu, logvar = (hidden.float() * lambda_d).chunk(2, dim=-1)
    return mu, logvar.clamp(max=MAX_LOGVAR)


class _Fused(torch.autograd.Function):
    """Base and PVeRA in one node, which returns `y` and the KL. It saves nothing as wide as `x`."""

    @staticmethod
    def _outputs(
        x: Tensor,
        lambda_d: Tensor,
        lambda_b: Tensor,
        bias: Tensor | None,
        base: Base | None,
        owner: "PVeRA",
        mask: Tensor | None,
        eps: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide = widen(x, scratch.INPUT)
        a, b = owner.pair(wide)
        hidden = wide @ a.T if mask is None else ((wide * mask) @ a.T).div_(1 - owner.dropout)
        mu, logvar = _posterior(hidden, lambda_d)
        kl = logvar.expm1().sub_(logvar).addcmul_(mu, mu).mean() / 2
        z = (mu if eps is None else torch.addcmul(mu, eps, (logvar / 2).exp_())).to(wide.dtype)
        if len(z) > owner.r:
            y = add_product(base, x, wide, bias, not owner.training, z, (b * lambda_b[:, None]).to(z.dtype).T)
        else:
            y = (z @ b.T).mul_(lambda_b)
            y = (y if base is None else y.add_(base.product(x, wide, bias, not owner.training))).to(x.dtype)
        return y, kl, hidden

    @staticmethod
    def compute(*args: Any) -> tuple[Tensor, Tensor]:
        return _Fused._outputs(*args)[:2]

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        lambda_d: Tensor,
        lambda_b: Tensor,
        bias: Tensor | None,
        base: Base | None,
        owner: "PVeRA",
        mask: Tensor | None,
        eps: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        y, kl, hidden = _Fused._outputs(x, lambda_d, lambda_b, bias, base, owner, mask, eps)
        # A copy of lambda_d, because a gradient that comes by the KL alone passes none of ZeRO-3's hooks.
        ctx.save_for_backward(hidden, mask, eps, lambda_d.clone(), lambda_b)
        ctx.base, ctx.owner, ctx.dtype, ctx.training = base, owner, x.dtype, owner.training
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return y, kl

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor | None, grad_kl: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, mask, eps, lambda_d, lambda_b = ctx.saved_tensors
        need_x, _, need_b, need_bias = ctx.needs_input_grad[:4]
        owner = ctx.owner
        if not torch.compiler.is_compiling():
            grad_kl = owner.kl_gradient(grad_kl, ctx.training)
        a, b = owner.pair(hidden)
        mu, logvar = _posterior(hidden, lambda_d)
        wide = grad_b = grad_bias = grad_x = None
        grad_both = torch.zeros_like(hidden, dtype=torch.float32)
        grad_mu, grad_logvar = grad_both[:, : owner.r], grad_both[:, owner.r :]
        if grad is not None:
            wide = widen(grad, scratch.INPUT)
            grad_bias = bias_gradient(wide, need_bias)
            noise = None if eps is None else (logvar / 2).exp_().mul_(eps)
            if need_b:
                z = (mu if noise is None else mu + noise).to(wide.dtype)
                grad_b = (wide.T @ z).float().mul_(b).sum(1).to(lambda_b.dtype)
            grad_mu += wide @ (b * lambda_b[:, None]).to(wide.dtype)
            if noise is not None:
                grad_logvar.addcmul_(grad_mu, noise, value=0.5)
        if grad_kl is not None:
            each = grad_kl / max(1, mu.numel())
            grad_mu += each * mu
            grad_logvar += each * logvar.expm1() / 2
        grad_logvar *= logvar < MAX_LOGVAR
        grad_d = (grad_both * hidden).sum(0).to(lambda_d.dtype)
        if need_x:
            kept = 1.0 if mask is None else 1 - owner.dropout
            grad_hidden = (grad_both * (lambda_d / kept)).to(hidden.dtype)
            grad_x = input_gradient(ctx.base, wide, grad_hidden, a, mask, ctx.dtype)
        return grad_x, grad_d, grad_b, grad_bias, None, None, None, None


class PVeRA(LinearAdapter):
    """One layer's PVeRA.

    Attributes:
        kl: The mean KL to N(0, 1) in the last forward pass.
        owed: A gradient for `kl` that waits for reentrant checkpointing to run this layer again.
    """

    def __init__(self, config: PVeRAConfig, projection: Projection, out_features: int, in_features: int):
        super().__init__()
        self.config, self.projection = config, projection
        self.r, self.dropout, self.sampling = config.r, config.pvera_dropout, config.sample_at_inference
        self.out_features, self.in_features = out_features, in_features
        self.pvera_lambda_d = nn.Parameter(projection.a.new_full((2 * config.r,), config.d_initial))
        self.pvera_lambda_b = nn.Parameter(projection.a.new_zeros(out_features))
        self.kl: Tensor | None = None
        self.owed: Tensor | None = None
        self.owed_by = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"kl": None, "owed": None}

    def pair(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return self.projection.sliced(self.out_features, self.in_features, like)

    def forward(self, x: Tensor, base: Base | None = None, bias: Tensor | None = None) -> Tensor:
        mask = dropout_mask(x, self.dropout, self.training)
        eps = self._noise(x) if self.training or self.sampling else None
        y, kl = run(_Fused, x, self.pvera_lambda_d, self.pvera_lambda_b, bias, base, self, mask, eps)
        if torch.compiler.is_compiling() or not in_backward():
            self.kl = kl
        return y.view(*x.shape[:-1], self.out_features)

    def _noise(self, x: Tensor) -> Tensor:
        shape = (x.numel() // self.in_features, self.r)
        if torch.compiler.is_compiling():
            return torch.randn(shape, device=x.device, dtype=torch.float32).roll(ranks.rank())
        # Training draws from torch's own generator, because that is the one that checkpointing replays.
        source = None if self.training else self.projection.inference_generator()
        seed = int(torch.randint(2**62, (), generator=source, device="cpu"))
        generator = torch.Generator(x.device).manual_seed(seed + ranks.rank())
        return torch.randn(shape, generator=generator, device=x.device, dtype=torch.float32)

    def kl_gradient(self, direct: Tensor | None, training: bool) -> Tensor | None:
        owed, self.owed = self.owed, None
        if direct is None and owed is None and training and self.config.kl_weight > 0:
            raise StateError(
                f"kl_weight={self.config.kl_weight}, but the KL is not part of this loss. It is added to the "
                "model's own loss and to SFTTrainer's. To any other loss add `weight * pvera_kl(model)` "
                "yourself, or set kl_weight=0."
            )
        return owed if direct is None else direct if owed is None else direct + owed

    def factors(self, expert: int = 0) -> tuple[Tensor, Tensor]:
        lambda_d, lambda_b = whole(self.pvera_lambda_d).float(), whole(self.pvera_lambda_b).float()
        a = self.projection.a[: self.r, : self.in_features].to(lambda_d)
        b = self.projection.b[: self.out_features].to(lambda_d)
        return lambda_b[:, None] * b, lambda_d[: self.r, None] * a

    def extra_repr(self) -> str:
        return f"r={self.r}"

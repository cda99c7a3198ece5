import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import optlinear
from optlinear.training import loss
from optlinear.training.logits import LazyLogits
from tests.support import VOCAB, close, gpt2_config, llama_config, load, perturb, plain, save_random, tokens

SMALL = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "vocab_size": VOCAB}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
CONFIGS = {
    "tied": llama_config(tie_word_embeddings=True),
    "soft-capped": transformers.Gemma2Config(**SMALL, head_dim=8, final_logit_softcapping=1.5),
    "scaled": transformers.CohereConfig(**SMALL, logit_scale=0.3, eos_token_id=2),
    "divided": transformers.GraniteConfig(**SMALL, logits_scaling=4.0),
    "no loss type": gpt2_config(n_inner=40, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "biased": transformers.PhiConfig(**SMALL),
}


class LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if type(out) is torch.Tensor and out.dim() > 1 and out.shape[-1] == VOCAB and out._base is None:
            self.rows = max(self.rows, out.numel() // VOCAB * (not func.is_view))
        return out


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_MIN_CHUNK_ROWS", 5)
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 1)


def pair(config, folder):
    """Our model and stock PEFT's, with the same LoRA and trainable token rows."""
    base = save_random(config, folder / "base")
    ids = list(range(10, 50))
    rows = ids if config.tie_word_embeddings else {"embed_tokens": ids, "lm_head": ids}
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "c_attn"], trainable_token_indices=rows)
    stock = perturb(peft.get_peft_model(plain(base), lora)).train()
    stock.save_pretrained(folder / "adapter")
    model = load(base)
    optlinear.load_adapter(model, folder / "adapter")
    return model.train(), stock


def grads(model):
    return sorted((p.grad for p in model.parameters() if p.requires_grad), key=lambda grad: grad.norm())


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": torch.tensor(50)}])
def test_the_chunked_loss_has_the_stock_value_and_gradients(name, options, tmp_path):
    model, stock = pair(CONFIGS[name], tmp_path)
    ids = tokens(2, 20)
    labels = ids.masked_fill(ids % 3 == 0, -100)
    with LargestLogits() as seen:
        ours = model(input_ids=ids, labels=labels, **options)
        ours.loss.backward()
    theirs = stock(input_ids=ids, labels=labels, **options)
    theirs.loss.backward()
    assert seen.rows == 5
    close(ours.loss, theirs.loss)
    close(grads(model), grads(stock))
    close(ours.logits.detach().clone(), theirs.logits.detach())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone() * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda out: out.loss + out.logits.logsumexp(-1).square().mean(),
        lambda out: Doubled.apply(out.logits)[:, -1].square().mean(),
        lambda out: out.logits.float().clone().div_(2).square().mean(),
        lambda out: (out.logits * 1).mul_(3).square().mean(),
    ],
)
@pytest.mark.parametrize("name", ["tied", "soft-capped"])
def test_a_caller_who_reads_the_logits_gets_values_and_gradients(use, name, tmp_path):
    model, stock = pair(CONFIGS[name], tmp_path)
    ours, theirs = (m(input_ids=tokens(), labels=tokens()) for m in (model, stock))
    assert isinstance(ours.logits, LazyLogits)
    for out in (ours, theirs):
        use(out).backward()
    close(grads(model), grads(stock), 1e-4)
    close(torch.from_numpy(ours.logits.detach().numpy()), theirs.logits.detach(), 1e-4)


def test_with_no_labels_left_the_loss_is_stock_torchs(llama):
    model = perturb(load(llama)).train()
    out = model(input_ids=tokens(), labels=torch.full((2, 9), -100))
    out.loss.backward()
    assert out.loss.isnan()
    assert not any(grad.any() for grad in grads(model))


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_it_is_as_near_as_bf16_allows(llama, tmp_path, autocast, either_route):
    exact = perturb(load(llama)).train()
    exact.save_pretrained(tmp_path)
    model = load(llama, dtype=torch.float32 if autocast else torch.bfloat16).train()
    optlinear.load_adapter(model, tmp_path)
    exact(input_ids=tokens(), labels=tokens()).loss.backward()
    with torch.autocast("cpu", enabled=autocast):
        model(input_ids=tokens(), labels=tokens()).loss.backward()
    flat = [torch.cat([p.grad.view(-1) for p in m.parameters() if p.requires_grad]) for m in (model, exact)]
    assert (flat[0] - flat[1]).norm() < 0.05 * flat[1].norm()

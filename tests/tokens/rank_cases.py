"""Run by `test_ranks.py` on two ranks that see different data. Each must get the one-process result."""

import sys
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations import HfDeepSpeedConfig

from optlinear import Init, LoRAConfig, load_adapter, save_adapter
from optlinear.errors import ConfigError, DistributedError, StateError
from optlinear.interop.engines import is_partitioned, whole
from optlinear.tokens import add_new_tokens, fix_untrained_tokens, repair_tokens
from tests.tokens.tiny import EOS, IDLE

DATA = [[IDLE[0] * 3, "a"], [IDLE[0] + IDLE[3]]]
NEW_TOKENS = ["<x>", "<y>"]
BATCH = torch.tensor([[EOS + 1, EOS + 3, 5, EOS + 7, 6], [EOS + 2, EOS + 6, 7, EOS + 8, 8]])
ZERO3 = {
    "train_batch_size": 2,
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}


def load(base):
    return AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)


def load_with_lora(base, data):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    with Init(LoRAConfig(lora_r=2), tokenizer=tokenizer, new_tokens=NEW_TOKENS, train_dataset=data):
        return AutoModelForCausalLM.from_pretrained(base)


def optimizer_for(model):
    return torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-4, weight_decay=0.1
    )


def start_engine(model):
    engine = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=ZERO3)[0]
    assert (engine.zero_optimization_stage(), engine.world_size) == (3, 2)
    return engine


def outcome(model, tokenizer):
    tables = [whole(table.weight).tolist() for table in (model.model.embed_tokens, model.lm_head)]
    return tables, tokenizer.pad_token, model.config.vocab_size, model.config.pad_token_id


def one_process(base):
    """What the cases below must give. Runs before there is a process group."""
    repaired, scaled = load(base), load(base)
    repair_tokens(*repaired, NEW_TOKENS, DATA[0] + DATA[1])
    fix_untrained_tokens(*scaled, DATA[0] + DATA[1], scale_by_frequency=True)
    return {"repaired": outcome(*repaired), "scaled": outcome(*scaled), "logits": repaired[0](BATCH).logits}


def loaded_in_partitions(base, expected, data):
    active = HfDeepSpeedConfig(ZERO3)
    model, tokenizer = load(base)
    del active
    assert is_partitioned(model.lm_head.weight)
    for _ in range(2):
        repair_tokens(model, tokenizer, NEW_TOKENS, data)
        assert outcome(model, tokenizer) == expected["repaired"]
    torch.testing.assert_close(start_engine(model)(BATCH).logits, expected["logits"])


def under_a_running_engine(base, expected, data):
    model, tokenizer = load(base)
    engine = start_engine(model)
    fix_untrained_tokens(engine, tokenizer, data, scale_by_frequency=True)
    assert outcome(model, tokenizer) == expected["scaled"]
    with pytest.raises(StateError, match="engine already manages"):
        add_new_tokens(engine, tokenizer, NEW_TOKENS)
    # A step copies the optimizer's own weights back, so those must hold the repair too.
    engine.optimizer.param_groups[0]["lr"] = 0.0
    engine.backward(engine(BATCH[:1, :3], labels=BATCH[:1, :3]).loss)
    engine.step()
    assert outcome(model, tokenizer) == expected["scaled"]


def under_fsdp2(base, expected, data):
    model, tokenizer = load(base)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    assert is_partitioned(model.lm_head.weight)
    fix_untrained_tokens(model, tokenizer, data, scale_by_frequency=True)
    assert outcome(model, tokenizer) == expected["scaled"]


def with_bad_data_on_one_rank(base, expected, data):
    model, tokenizer = load(base)
    with pytest.raises(ConfigError if dist.get_rank() else DistributedError, match="no text or tokens"):
        repair_tokens(model, tokenizer, NEW_TOKENS, [0.5] if dist.get_rank() else data)
    assert len(tokenizer) == model.config.vocab_size == EOS + 7


def trained_through_init(base, expected, data):
    model, reference = load_with_lora(base, data), load_with_lora(base, DATA[0] + DATA[1])
    torch.testing.assert_close(model(BATCH).logits, expected["logits"])
    engine, optimizer, own = start_engine(model), optimizer_for(reference), BATCH[dist.get_rank()][None]
    for _ in range(3):
        engine.backward(engine(own, labels=own).loss)
        engine.step()
        reference(BATCH, labels=BATCH).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    save_adapter(model, base / "adapter")
    with Init():
        fresh = AutoModelForCausalLM.from_pretrained(base)
    load_adapter(fresh, base / "adapter")
    torch.testing.assert_close(fresh(BATCH).logits, reference(BATCH).logits, atol=1e-5, rtol=1e-4)


CASES = (
    loaded_in_partitions,
    under_a_running_engine,
    under_fsdp2,
    with_bad_data_on_one_rank,
    trained_through_init,
)

if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    expectations = {Path(folder): one_process(folder) for folder in sys.argv[1:]}
    deepspeed.init_distributed("gloo")
    for base, expected in expectations.items():
        for case in CASES:
            case(base, expected, DATA[dist.get_rank()])
            (base / f"{case.__name__}.{dist.get_rank()}.passed").touch()
    dist.destroy_process_group()

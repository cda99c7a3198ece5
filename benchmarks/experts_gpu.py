"""One rank of eight trains DeepSeek-V3, with its experts gathered and with its tokens sent to them.

    python -m tests.emulated_gpu python -m benchmarks.experts_gpu

It is measured on the emulated device, where large tensors have shapes and no values.
"""

import gc
from contextlib import contextmanager

import torch
import transformers

import optlinear
from benchmarks.common import print_table
from benchmarks.overhead import ON_EXPERTS, RANKS, TOKENS, build, play_one_rank, step, train
from optlinear.layers.sites import frozen_weights
from tests.emulated_gpu import native
from tests.emulated_gpu.launches import shapes_only
from tests.support import NF4, ROOT


def deepseek(**changes):
    return transformers.AutoConfig.from_pretrained(ROOT / "examples/configs/deepseek-v3.json", **changes)


@contextmanager
def routing(model, experts):
    """Every router deals its tokens to the first `experts` in turn. All ranks route as this one does."""
    count = model.config.num_experts_per_tok

    def deal(module, args):
        x, _, weights = args
        return x, torch.arange(len(x) * count, device=x.device).remainder(experts).view(-1, count), weights

    hooks = [
        m.register_forward_pre_hook(deal) for name, m in model.named_modules() if name.endswith(".experts")
    ]
    yield
    for hook in hooks:
        hook.remove()


def peak(config, expert_parallel, busy_experts=None):
    """All that the device holds at the fullest moment of two steps under DDP."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = build(config, ON_EXPERTS, expert_parallel=expert_parallel)
    with routing(model, busy_experts or config.n_routed_experts):
        return train(model, sft=False)[1] - before


def planned(config, expert_parallel):
    options = {"dtype": torch.bfloat16, "seq_len": TOKENS, "expert_parallel": expert_parallel}
    return optlinear.plan(config, ON_EXPERTS, NF4, RANKS, **options)


def step_counts(config):
    """The exchanges of tokens, the hosts' messages and the waits in a second step."""
    model = build(config, ON_EXPERTS, expert_parallel=True)
    peers = frozen_weights(model)[0].placement.gatherer.peers
    with routing(model, config.n_routed_experts):
        step(model)
        messages = peers.exchanges
        with native.watch() as events:
            step(model)
    exchanges = [event for event in events.of("collective") if "alltoall" in event.what]
    return len(exchanges), peers.exchanges - messages, len(events.of("sync").ours)


def block_counts():
    """What one more block of experts adds to those, in its forward, recomputation and backward together."""
    few, more = (
        step_counts(deepseek(num_hidden_layers=blocks, first_k_dense_replace=1)) for blocks in (2, 3)
    )
    return [after - before for before, after in zip(few, more, strict=True)]


def main():
    play_one_rank()
    config, rows = deepseek(), []
    cases = {"Gathered": (False, None), "Sent": (True, None), "Sent, all to this rank": (True, 32)}
    for name, (sends, busy) in cases.items():
        sizes = planned(config, sends)
        rows.append(
            [name, sizes.total_bytes / 1e9, peak(config, sends, busy) / 1e9, sizes.traffic_bytes / 1e9]
        )
    print_table(["DeepSeek-V3", "Planned, GB", "Peak, GB", "Planned traffic, GB"], rows)
    print_table(["Exchanges of tokens in a block's step", "Messages", "Waits"], [block_counts()])


if __name__ == "__main__":
    with shapes_only():
        main()

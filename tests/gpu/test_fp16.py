"""Overflow in fp16 is noticed on a GPU, though the host never waits for it."""

import pytest
import torch

from optlinear import StateError
from tests.gpu.twins import on_gpu
from tests.support import tokens
from tests.training.test_overflow import overflowing


def test_an_overflow_raises_by_the_next_pass(llama):
    model, ids = overflowing(on_gpu(llama, dtype=torch.float16)).train(), tokens().cuda()
    with pytest.raises(StateError, match="fp16"):
        for _ in range(2):
            model(ids, labels=ids).loss.item()


@pytest.mark.emulated
def test_looking_for_it_adds_no_wait(llama, watch):
    waits, ids = [], tokens().cuda()
    for dtype in (torch.float16, torch.bfloat16):
        model = on_gpu(llama, dtype=dtype).train()
        model(ids, labels=ids)
        with watch() as events:
            model(ids, labels=ids)
        waits.append(len(events.of("sync")))
    assert waits[0] == waits[1]

"""The emulated device refuses what CUDA refuses, and sees the faults that are planted here."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.emulated


@pytest.fixture
def races():
    from tests.emulated_gpu import native

    return lambda: [event.what for event in native.claim_races()]


@pytest.fixture
def x():
    return torch.ones(4, 4, device="cuda")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(4), "same device"),
        (lambda x: x @ x.to("cuda:1"), "same device"),
        (lambda x: torch.cat([x, torch.ones(4, 4)]), "same device"),
        (lambda x: x.numpy(), "cuda"),
        (lambda x: torch.ones(4)[x[0].long()], "same device"),
        (lambda x: torch.randn(2, device="cuda", generator=torch.Generator()), "generator"),
        (lambda x: torch.cuda.set_device(2), "ordinal"),
    ],
)
def test_mixed_devices_are_refused(x, fault, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        fault(x)


def test_a_triton_kernel_needs_its_tensors_on_the_current_device(x):
    from optlinear.kernels import gpu_grouped
    from optlinear.kernels.groups import Groups
    from optlinear.kernels.hardware import Gpu

    launch = gpu_grouped.outer_launch(x, x, Groups.of_counts([4], x.device), 1, Gpu())
    with pytest.raises(RuntimeError, match="runs on cuda:1, but has a tensor on"):
        launch.run(torch.device("cuda:1"))


@pytest.mark.parametrize("waits", [False, True])
def test_a_read_that_does_not_wait_for_a_write_is_a_race(x, races, waits):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(main)
    with side:
        x[:2].add_(1)
    x[2:].sum()
    assert races() == []
    if waits:
        main.wait_event(side.record_event())
    x.sum()
    assert ["reads" in race and "writes" in race for race in races()] == [True] * (not waits)
    torch.cuda.synchronize()


@pytest.mark.parametrize("is_recorded", [False, True])
def test_freeing_what_another_stream_uses_is_a_race(races, is_recorded):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with side:
        x.add_(1)
    if is_recorded:
        x.record_stream(side)
    del x
    assert ["freed" in race for race in races()] == [True] * (not is_recorded)


@pytest.mark.parametrize("waits", [False, True])
def test_a_side_stream_must_wait_before_it_reuses_memory(races, waits):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with side:
        x = torch.ones(4, device="cuda")
    main.wait_stream(side)
    x.sum()
    del x
    if waits:
        side.wait_stream(main)
    with side:
        torch.ones(4, device="cuda")
    assert ["freed" in race for race in races()] == [True] * (not waits)


def test_nccl_takes_only_device_tensors_and_runs_on_its_own_stream(x, races):
    dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
    try:
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(1))
        work = dist.all_reduce(x, async_op=True)
        x.sum()
        assert len(races()) == 1
        work.wait()
        x.sum()
        assert races() == []
    finally:
        dist.destroy_process_group()


def test_a_process_that_leaves_a_race_fails():
    code = (
        "import torch; x = torch.ones(4, device='cuda'); torch.cuda.set_stream(torch.cuda.Stream()); x += 1"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 70 and "saw races" in done.stderr


def test_launches_waits_and_memory_are_counted(x, watch):
    pinned, before = torch.ones(4, 4, pin_memory=True), torch.cuda.memory_allocated()
    with watch() as events:
        y = (x @ x).view(-1)[:8]
        x.copy_(pinned, non_blocking=True)
        x.copy_(pinned.clone(), non_blocking=True)
    assert [len(events.of(kind)) for kind in ("launch", "sync", "pageable")] == [3, 0, 1]
    assert torch.cuda.memory_allocated() - before == 64
    with watch() as events:
        assert y.sum().item() == 32 and len(y.nonzero()) == 8 and y.cpu().is_cpu
    assert len(events.of("sync")) == 3 and events.of("sync")[0].place.startswith(__file__)


def test_backward_has_a_thread_for_each_device_and_autocast_works():
    weight, seen = torch.ones(4, 4, device="cuda:1", requires_grad=True), []
    weight.register_hook(lambda grad: seen.append((threading.current_thread(), torch.cuda.current_device())))
    with torch.autocast("cuda", torch.float16):
        y = weight @ weight
    y.float().sum().backward()
    assert y.dtype == torch.float16 and seen[0][0] is not threading.main_thread() and seen[0][1] == 1

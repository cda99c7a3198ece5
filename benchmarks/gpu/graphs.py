"""Timing work on the GPU, without the host's time to launch it."""

import gc

import torch

# The emulated device is a CPU build of torch, which has no CUDA graphs.
HAS_GRAPHS = torch.backends.cuda.is_built()


class CaptureError(Exception):
    pass


def capture(work):
    """A function that replays `work` as a CUDA graph. Where there are no graphs, it is `work` itself.

    `work` must have run before, since compiling, tuning and self-checks wait for the GPU.
    """
    if not HAS_GRAPHS:
        return work
    # An old graph that is collected during a capture would spoil it.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    try:
        # A failed capture leaves its own stream current. The outer context then puts this one back.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
            work()
    except Exception as error:
        raise CaptureError("no CUDA graph") from error

    def replay():
        graph.replay()

    # A graph holds only addresses, so the tensors that `work` reads must be kept alive for it.
    replay.work = work
    return replay


def milliseconds(work):
    """The time between CUDA events before and after `work`."""
    start = torch.Event("cuda", enable_timing=True)
    end = torch.Event("cuda", enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)

"""`torch.cuda` and "nccl", in terms of the device and `torch.accelerator`."""

import ctypes
import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests import emulated_gpu
from tests.emulated_gpu.native import library

COUNT, CAPABILITY = int(os.environ[emulated_gpu.DEVICES]), int(os.environ[emulated_gpu.CAPABILITY])
MEMORY = 80 << 30
_CUDA = 1  # Its number among torch's device types.


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch._C._accelerator_getDeviceIndex() if index is None else index


def _nothing(*args, **kwargs):
    return None


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **known):
        return super().__new__(cls, **known) if known else super().__new__(cls, f"cuda:{_index(device)}")

    @property
    def cuda_stream(self):
        return self.stream_id


def _stream(device, number):
    return Stream(stream_id=number, device_index=_index(device), device_type=_CUDA)


def _exchange_device(index):
    return -1 if index < 0 else torch._C._accelerator_exchangeDevice(index)


def _is_available():
    """DeepSpeed asks while it is imported, and would then look for nvcc."""
    return not getattr(getattr(sys.modules.get("deepspeed"), "__spec__", None), "_initializing", False)


def _properties(device=None):
    major, minor = divmod(CAPABILITY, 10)
    sizes = {"total_memory": MEMORY, "multi_processor_count": 132}
    return SimpleNamespace(name="Emulated GPU", major=major, minor=minor, **sizes)


def _default_generator(index):
    generator = torch.Generator(f"cuda:{index}")
    library.set_default_generator(ctypes.c_void_p(generator._cdata), index)
    return generator


def _install_devices():
    core = torch._C
    core._cuda_getDevice, core._cuda_setDevice = (
        core._accelerator_getDeviceIndex,
        core._accelerator_setDeviceIndex,
    )
    core._cuda_isCurrentStreamCapturing = core._accelerator_isAllocatorInitialized = lambda: False
    torch.cuda._initialized, torch.version.cuda = True, "13.0"
    vars(torch.cuda).update(
        is_available=_is_available,
        device_count=lambda: COUNT,
        get_device_properties=_properties,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: _stream(
            device, core._accelerator_getStream(_index(device)).stream_id
        ),
        default_stream=lambda device=None: _stream(device, 0),
        set_stream=lambda stream: stream is None or core._accelerator_setStream(stream),
        synchronize=lambda device=None: core._accelerator_synchronizeDevice(_index(device)),
        is_current_stream_capturing=lambda: False,
        default_generators=tuple(map(_default_generator, range(COUNT))),
    )
    torch.cuda.random.device_count = torch.cuda.device_count
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing


def _install_memory():
    for names, function in {
        "memory_allocated memory_reserved": library.memory_used,
        "max_memory_allocated max_memory_reserved": library.memory_at_peak,
        "reset_peak_memory_stats reset_max_memory_allocated": library.reset_peak,
        "mem_get_info get_memory_info": lambda index: (MEMORY - library.memory_used(index), MEMORY),
        "memory_stats": lambda index: {},
        "empty_cache": _nothing,
    }.items():
        for module in (torch.cuda, torch.accelerator):
            for name in filter(vars(module).__contains__, names.split()):
                setattr(module, name, lambda device=None, function=function: function(_index(device)))

    resize, clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def resize_storage(storage, size):
        if not storage.is_cuda:
            return resize(storage, size)
        library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
        return storage

    def clone_storage(storage):
        if not storage.is_cuda:
            return clone(storage)
        return (
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()
        )

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize_storage, clone_storage


class _MakesGloo(type):
    def __instancecheck__(cls, value):
        return isinstance(value, dist.ProcessGroupGloo)

    def __call__(cls, store, rank, size, options):
        return dist.ProcessGroupGloo(store, rank, size, timeout=options._timeout)


class ProcessGroupNCCL(metaclass=_MakesGloo):
    """A gloo backend that torch registers for CUDA alone, so that a CPU tensor is refused as NCCL's is."""

    Options = SimpleNamespace


def install(_):
    _install_devices()
    _install_memory()
    dist.distributed_c10d.ProcessGroupNCCL, dist.distributed_c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
    torch.cuda.nccl.version = lambda: (2, 29, 0)
    # DDP has no CUDA timer in this build.
    dist.Logger.set_runtime_stats_and_log = _nothing

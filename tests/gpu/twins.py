"""One model on a GPU and the same on the CPU, which the other tests check against stock libraries."""

import torch

from tests.support import LORA, NF4, close, gradients, load, logits, perturb, training_arguments


def on_gpu(path, adapter=LORA, quant=NF4, init=None, device=None, **options):
    """On the device that `Init` chooses by itself."""
    torch.manual_seed(0)
    return perturb(load(path, adapter, quant, init={"device": device} | (init or {}), **options))


def on_cpu(*arguments, device_map=None, max_memory=None, **options):
    return on_gpu(*arguments, device="cpu", **options)


def twins(*arguments, **options):
    return on_gpu(*arguments, **options), on_cpu(*arguments, **options)


def host_gradients(model, ids=None):
    return {name: gradient.cpu() for name, gradient in gradients(model, ids).items()}


def assert_alike(model, expected, steps=2):
    """The second step is the first that knows the order of the layers."""
    for _ in range(steps):
        close(host_gradients(model), host_gradients(expected), 1e-3)
    close(logits(model), logits(expected), 1e-3)


def gpu_arguments(output, *cls, **changes):
    return training_arguments(output, *cls, use_cpu=False, **changes)

"""Where a pass through a model begins and ends. Weights are fetched ahead only inside one."""

import threading
import weakref
from collections.abc import Callable

import torch
from torch import nn

# Called when the pass ends, with whether it ran to its end.
Ending = Callable[[bool], None]


class _Forward(threading.local):
    def __init__(self) -> None:
        self.modules: list[int] = []
        self.endings: list[Ending] = []
        self.has_gradients = False
        self.outermost: Callable[[], nn.Module | None] = lambda: None

    def may_call(self, module: nn.Module) -> bool:
        outer = self.outermost()
        return id(module) not in self.modules and outer is not None and module in outer.modules()

    def end(self, is_complete: bool) -> None:
        self.modules.clear()
        while self.endings:
            ending = self.endings.pop(0)
            try:
                ending(is_complete)
            except BaseException:
                self.end(False)
                raise


_forward = _Forward()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_inference() -> bool:
    """Whether this thread is in a forward pass that no backward pass will follow."""
    return bool(_forward.modules) and not _forward.has_gradients and not in_backward()


def running_model() -> nn.Module | None:
    """The outermost module of this thread's forward pass, if it is in one."""
    return _forward.outermost() if _forward.modules else None


def join(ending: Ending) -> bool:
    """Whether this thread is in a pass. If it is, `ending` will be called, unless a backward pass fails."""
    if in_backward():
        torch.autograd.Variable._execution_engine.queue_callback(lambda: ending(True))
    elif _forward.modules:
        _forward.endings.append(ending)
    return in_backward() or bool(_forward.modules)


@torch.compiler.disable
def enter(module: nn.Module, args: object) -> None:
    if in_backward():
        return
    if _forward.modules and not _forward.may_call(module):
        # Ctrl-C leaves a module without calling its hooks.
        _forward.end(False)
    if not _forward.modules:
        _forward.has_gradients, _forward.outermost = torch.is_grad_enabled(), weakref.ref(module)
    _forward.modules.append(id(module))


@torch.compiler.disable
def leave(module: nn.Module, args: object, output: object) -> None:
    """After an exception this is called with no output, even if `enter` was never reached."""
    if not in_backward() and id(module) in _forward.modules:
        del _forward.modules[_forward.modules.index(id(module)) :]
        if not _forward.modules:
            _forward.end(output is not None)

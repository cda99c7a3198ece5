"""The device's library, and the events that it reports. A process that leaves a race unclaimed fails."""

import atexit
import ctypes
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests import emulated_gpu

library = ctypes.CDLL(os.environ[emulated_gpu.LIBRARY])
library.memory_used.restype = library.memory_at_peak.restype = ctypes.c_int64
library.start(int(os.environ[emulated_gpu.DEVICES]))

_HERE = Path(__file__).parent
_PACKAGE = f"{_HERE.parents[1] / 'optlinear'}/"


class Event(NamedTuple):
    """Something that the device did.

    Attributes:
        kind: race, launch, sync (the host waits), pin, pageable (a copy that cannot overlap) or collective.
        place: The innermost line outside torch that caused it.
    """

    kind: str
    what: str
    place: str

    @property
    def is_ours(self):
        return self.place.startswith(_PACKAGE)


class Events(list):
    def of(self, kind):
        return Events(event for event in self if event.kind == kind)

    @property
    def ours(self):
        return Events(event for event in self if event.is_ours)


_watchers = []
_races = Events()


def _place():
    frame = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if not any(part in file for part in ("/torch/", "/triton/", f"{_HERE}/", "/contextlib.py")):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd"


def report(kind, what):
    if kind == "race" or _watchers:
        event = Event(kind, what, _place())
        for events in (*_watchers, *[_races] * (kind == "race")):
            events.append(event)


@contextmanager
def watch():
    """The events of a block, on all threads."""
    _watchers.append(events := Events())
    library.report_launches(True)
    try:
        yield events
    finally:
        _watchers[:] = [other for other in _watchers if other is not events]
        library.report_launches(bool(_watchers))


def claim_races():
    """The races since the last call."""
    found, _races[:] = Events(_races), []
    return found


@atexit.register
def _finish():
    library.set_listener(None)
    if races := claim_races():
        print("The emulated GPU saw races:", *races[:10], sep="\n", file=sys.stderr, flush=True)
        os._exit(70)


_listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(
    lambda kind, what: report(kind.decode(), what.decode())
)
library.set_listener(_listener)

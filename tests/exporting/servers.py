"""Starting a server on loopback, with the command that an export has printed."""

import contextlib
import io
import json
import os
import shlex
import signal
import subprocess
import time
import urllib.error
import urllib.request

import optlinear
from tests.distributed.harness import free_port
from tests.kernels.toolchain import tool

HOST = "127.0.0.1"
# No proxy may stand between a test and its own server.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def export(model, folder, **options):
    """Returns the words of each command that the export prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        optlinear.export(model, folder, **options)
    return [shlex.split(line) for line in printed.getvalue().splitlines() if line.startswith("  ")]


class Server:
    def __init__(self):
        self.port = free_port()

    def ask(self, path, **fields):
        data = json.dumps(fields).encode() if fields else None
        request = urllib.request.Request(
            f"http://{HOST}:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        try:
            with _OPENER.open(request, timeout=300) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            raise OSError(f"{path}: {error.read().decode()}") from None

    @contextlib.contextmanager
    def running(self, words, log, ready="/health", seconds=300, **environment):
        tool(words[0], "that `make test-servers` installs")
        with log.open("wb") as file:
            process = subprocess.Popen(
                words, stdout=file, stderr=file, env=os.environ | environment, start_new_session=True
            )
        try:
            self._wait(process, log, ready, time.monotonic() + seconds)
            yield self
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _wait(self, process, log, ready, deadline):
        while True:
            with contextlib.suppress(OSError):
                return self.ask(ready)
            is_alive = process.poll() is None and time.monotonic() < deadline
            assert is_alive, log.read_text(errors="replace")[-8000:]
            time.sleep(0.05)


def share_missed(served, tuned, base):
    """How far the served log-probabilities are from the live model's, as a share of the adapter's effect."""
    return float((served - tuned).norm() / (base - tuned).norm())

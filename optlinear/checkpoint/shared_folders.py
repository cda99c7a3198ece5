"""Finding out, before any work, whether the ranks of several machines see one folder."""

import tempfile
import time
from collections.abc import Container
from contextlib import ExitStack
from pathlib import Path

from optlinear.checkpoint.atomic import make_folder
from optlinear.errors import CheckpointError
from optlinear.weight import ranks

# A network file system may take a moment to show a new file.
_PATIENCE_SECONDS = 10.0


def require_shared(folder: Path, users: Container[int], reason: str, advice: str = "") -> None:
    """Raise on all ranks unless the ranks `users` see rank 0's `folder`. Call it inside `ranks.together`."""
    if not ranks.has_peers():
        return
    task = ranks.current_task()
    with ExitStack() as stack:
        name = ""
        if ranks.rank() == 0:
            probe = stack.enter_context(
                tempfile.NamedTemporaryFile(prefix=".probe-", dir=make_folder(folder))
            )
            name = Path(probe.name).name
        name = task.meet(name)[0]
        sees = task.meet(ranks.rank() not in users or _appears(folder / name))
    blind = [rank for rank, answer in enumerate(sees) if not answer]
    if blind:
        raise CheckpointError(
            f"The folder {folder} must be shared, since {reason}. Ranks {blind} do not see that of rank 0. "
            f"Choose one on a shared file system{advice}."
        )


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + min(_PATIENCE_SECONDS, ranks.timeout() / 60)
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return file.exists()

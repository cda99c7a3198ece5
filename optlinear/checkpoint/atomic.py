"""Replacing several files of a folder at one instant, so that no reader ever sees old and new mixed.

The folder itself cannot be swapped: it may be the working directory, or hold other processes' files. So
each name first becomes a symbolic link through one switch, with its content unchanged; one rename throws
the switch from the old files to the new; then each link is replaced by its file. Killed at any point,
the folder shows all old files or all new ones, and the next save clears up.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor

from optlinear.checkpoint.files import PathLike
from optlinear.errors import CheckpointError
from optlinear.log import logger

_PREFIX = ".optlinear-saving-"
# In a stage, the list of the names that it adds to the folder.
_ADDED = "added"


def make_folder(path: PathLike) -> Path:
    folder = Path(path)
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"Cannot save into {folder}: it is a file, and a folder is needed.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Lock the folder, since several ranks may save the same adapter to it."""
    if sys.platform == "win32":
        # Windows cannot open a folder.
        yield False
        return
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            held = lock_descriptor(handle)
        except OSError:
            held = False
        yield held
    finally:
        os.close(handle)


def _sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _files(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())


def link_or_copy(source: Path, target: Path) -> None:
    """Give `target` the content of `source`. Where the file system allows, that takes no room."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def _relink(stage: Path, link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    (stage / "link").symlink_to(os.path.relpath(target, link.parent))
    os.replace(stage / "link", link)


def _settle(folder: Path, stage: Path) -> None:
    """Turn every link through `stage` back into the file that it shows, then remove `stage`."""
    for name in {*_files(stage / "old"), *_files(stage / "new")}:
        path = folder / name
        if path.is_symlink() and stage.name in os.readlink(path):
            if path.exists():
                os.replace(path.resolve(), path)
            else:
                path.unlink()
    # The list goes last: while it exists, the save counts as unfinished.
    for part in ("old", "new"):
        shutil.rmtree(stage / part, ignore_errors=True)
    (stage / "switch").unlink(missing_ok=True)
    shutil.rmtree(stage)


def _commit(folder: Path, stage: Path, names: list[Path], key_file: str) -> None:
    old, new, switch = stage / "old", stage / "new", stage / "switch"
    (stage / _ADDED).write_bytes(b"\0".join(bytes(name) for name in names if not (folder / name).exists()))
    try:
        switch.symlink_to("old")
    except OSError:
        logger.warning("%s has no symbolic links: it cannot be loaded while it is being saved to.", folder)
        (folder / key_file).unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: name == Path(key_file)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if (new / name).exists():
                os.replace(new / name, folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        return
    for name in names:
        if (folder / name).exists():
            link_or_copy(folder / name, old / name)
        _relink(stage, folder / name, switch / name)
    _sync(folder)
    _relink(stage, switch, new)
    _sync(stage)


def finished_files(folder: Path) -> Iterator[Path]:
    """The files in `folder`, less the hidden ones and those that a killed save has added."""
    lists = folder.glob(f"{_PREFIX}*/{_ADDED}")
    unfinished = {Path(os.fsdecode(name)) for file in lists for name in file.read_bytes().split(b"\0")}
    for file in folder.rglob("*"):
        name = file.relative_to(folder)
        if file.is_file() and not name.parts[0].startswith(".") and name not in unfinished:
            yield file


@contextmanager
def replacing(
    path: PathLike, key_file: str, outdated: Callable[[str], bool] = lambda name: False
) -> Iterator[Path]:
    """Yield an empty folder to write to. Afterwards its files replace those in `path`, all at once.

    `key_file` is the one without which the folder does not load. `outdated` is asked about each file's name
    in the folder, down to one subfolder deep.
    """
    folder = make_folder(path).resolve()
    with _locked(folder) as exclusive:
        if exclusive:
            for abandoned in folder.glob(f"{_PREFIX}*"):
                _settle(folder, abandoned)
        stage = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
        try:
            stage.chmod(folder.stat().st_mode & 0o7777)
            (stage / "old").mkdir()
            (stage / "new").mkdir()
            yield stage / "new"
            written = _files(stage / "new")
            for name in written:
                _sync(stage / "new" / name)
            near = (
                file.relative_to(folder) for p in ("*", "*/*") for file in folder.glob(p) if file.is_file()
            )
            stale = [
                name for name in near if not name.parts[0].startswith(_PREFIX) and outdated(name.as_posix())
            ]
            _commit(folder, stage, list(dict.fromkeys(written + stale)), key_file)
        finally:
            # If even this fails, as on a full disk, the links still show one whole version.
            with suppress(OSError):
                _settle(folder, stage)

"""Running a script or a module as `__main__`, as the `python` command does."""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType


def run_script(path: str, arguments: Sequence[str]) -> None:
    """As `python path arguments`. The path may also be a folder or a zip file that has a `__main__.py`."""
    file = os.path.abspath(path)
    if pkgutil.get_importer(file) is not None:
        _become_main([path, *arguments], None)
        sys.path.insert(0, file)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    # `runpy.run_path` would give `__file__` and `sys.argv[0]` one value, and take the module out of
    # `sys.modules` while the script's threads and exit handlers still need it.
    main = _become_main([path, *arguments], os.path.dirname(os.path.realpath(file)))
    loader = SourceFileLoader("__main__", file)
    vars(main).update(__file__=file, __loader__=loader, __cached__=None)
    exec(loader.source_to_code(loader.get_data(file), file), vars(main))


def run_module(name: str, arguments: Sequence[str]) -> None:
    """As `python -m name arguments`."""
    _become_main(["-m", *arguments], os.getcwd())
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _become_main(argv: list[str], folder: str | None) -> ModuleType:
    """Put an empty `__main__` in place of the command's own, and `folder` in place of the command's."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[:1] = [] if folder is None else [folder]
    return main

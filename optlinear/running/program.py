"""Running the user's program, with the patches that follow it."""

import os
import sys

from optlinear.errors import ConfigError, OptlinearError
from optlinear.interop.main_module import run_module, run_script
from optlinear.patches import scripts
from optlinear.running.flags import USAGE, Program
from optlinear.running.options import RunOptions
from optlinear.running.session import Session


def check_program(program: Program | None) -> Program:
    if program is None:
        raise ConfigError(f"Name a script, or a module after -m. The usage is: {USAGE}")
    if not program.is_module and not os.path.exists(program.name):
        raise ConfigError(f"There is no script {program.name!r}. For a module write -m {program.name}.")
    return program


def run_program(program: Program, options: RunOptions) -> int:
    """Returns the exit status, unless the program fails or exits with another, which is passed on."""
    session = Session(options)
    scripts.install(session)
    run = run_module if program.is_module else run_script
    try:
        run(program.name, program.arguments)
    except SystemExit as end:
        if end.code not in (None, 0):
            raise
    try:
        session.finish()
    except OptlinearError as error:
        print(f"optlinear: {error}", file=sys.stderr)
        return 1
    return 0

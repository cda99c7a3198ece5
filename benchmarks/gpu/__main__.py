"""The command line. This process never imports torch, so nothing on the GPU can make it miss its budget."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import gpu
from benchmarks.gpu import installed, report, schedule
from benchmarks.gpu.journal import Relay

SHORTEST_BUDGET = 5
LONGEST_BUDGET = 86400


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=gpu.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--budget", type=float, default=540, help="seconds that the whole run may take")
    parser.add_argument("--output", type=Path, default=os.devnull, help="a file for the JSON lines")
    parser.add_argument("--parts", nargs="+", choices=schedule.SHARES, help="run only these")
    parser.add_argument("--blocks", type=int, help="decoder blocks in the model, in place of its 32")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try the command itself")
    args = parser.parse_args()

    if not SHORTEST_BUDGET <= args.budget <= LONGEST_BUDGET:
        parser.error(
            f"--budget is {args.budget:g}, but must be from {SHORTEST_BUDGET} to {LONGEST_BUDGET} seconds. "
            "A whole run needs about 540."
        )
    if args.blocks is not None and args.blocks < 1:
        parser.error(f"--blocks is {args.blocks}, but must be at least 1.")
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text("")
    except OSError as error:
        parser.error(f"--output cannot be written: {error}")

    if args.parts is None:
        # torch.compile is slow even for tiny shapes, and the emulated device cannot run it.
        args.parts = [part for part in schedule.SHARES if not (args.small and part == "compiled")]
    return args


def exit_through_cleanup(number, frame):
    sys.exit(128 + number)


def main():
    # The interpreter's start counts too, and it spent that time computing.
    start = time.time() - time.process_time()
    args = parse_arguments()
    signal.signal(signal.SIGTERM, exit_through_cleanup)
    signal.signal(signal.SIGHUP, exit_through_cleanup)

    with tempfile.TemporaryDirectory(prefix="optlinear-gpu-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        relay = Relay(folder, args.output)
        relay.add({"kind": "setup", "budget": args.budget, "small": args.small, **installed.describe()})
        try:
            schedule.run_parts(args, start, folder, relay)
        except schedule.NoGpuError:
            sys.exit(
                "torch finds no CUDA device, and this benchmark needs one. Check `nvidia-smi`, "
                "CUDA_VISIBLE_DEVICES, and that torch is a CUDA build. For a CPU, use benchmarks.compare."
            )

    report.print_report(relay.records)
    sys.exit(1 if report.has_failed(relay.records) else 0)


if __name__ == "__main__":
    main()

"""The `optlinear` command."""

import argparse
import json
import platform
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from itertools import takewhile

import torch

from optlinear import kernels
from optlinear.adapters.lora import LoRAConfig
from optlinear.adapters.pvera import PVeRAConfig
from optlinear.basics.sizes import format_size, format_table
from optlinear.config import ActivationConfig, CalibrationConfig
from optlinear.errors import OptlinearError
from optlinear.exporting.export import TARGETS, export
from optlinear.exporting.merge import merge_and_overwrite_lora
from optlinear.foreign import make_settings
from optlinear.formats import FORMAT_NAMES, QuantizationConfig
from optlinear.planning.longest import Context, longest_contexts
from optlinear.planning.plan import Planner
from optlinear.planning.sizes import Plan
from optlinear.routes.spare import USABLE
from optlinear.running import flags
from optlinear.running.program import check_program, run_program
from optlinear.tokens.sample import planned_sample

_PACKAGES = "optlinear torch transformers peft safetensors accelerate trl deepspeed bitsandbytes gguf triton"
# What makes each adapter's config from its rank, and the default rank.
_ADAPTERS: dict[str, tuple[Callable[..., object], int]] = {
    "lora": (LoRAConfig, 16),
    "dora": (partial(LoRAConfig, use_dora=True), 16),
    "pvera": (PVeRAConfig, 256),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="optlinear", description="Run, plan and export fine-tunes.")
    parser.add_argument("--version", action="version", version=f"optlinear {_version('optlinear')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    flags.add_flags(commands.add_parser("run", help="run a training script, unedited, with optlinear"))

    plan = commands.add_parser("plan", help="print the memory and traffic that each rank needs")
    plan.set_defaults(run=_plan)
    plan.add_argument("model", help="a hub id, a folder, a config or a GGUF file; no weights are read")
    plan.add_argument("--format", default="none", help=f"{', '.join(FORMAT_NAMES)} or none (default)")
    plan.add_argument("--group-size", type=int, help="weights that share a scale (the format's own)")
    plan.add_argument("--world-size", type=int, default=1, help="the number of ranks (1)")
    plan.add_argument(
        "--sharding", type=flags.sharding, default="auto", help="ranks that share one base (all)"
    )
    plan.add_argument("--expert-parallel", action="store_true", help="each rank owns whole experts")
    plan.add_argument("--adapter", type=str.lower, choices=_ADAPTERS, default="lora")
    plan.add_argument("--rank", type=int, help="the adapter's rank (LoRA and DoRA 16, PVeRA 256)")
    plan.add_argument("--targets", nargs="+", help="layers to adapt (every projection)")
    plan.add_argument("--offload-ratio", type=float, default=0.0, help="the share of the base to offload (0)")
    plan.add_argument("--dtype", type=str.lower, choices=("bfloat16", "float16", "float32"))
    plan.add_argument("--batch-size", type=int, default=1, help="sequences on each rank (1)")
    plan.add_argument("--seq-len", type=int, default=2048, help="tokens in each sequence (2048)")
    plan.add_argument("--zero-stage", type=int, default=0, choices=range(4), help="DeepSpeed's (0)")
    plan.add_argument("--gradient-checkpointing", action=argparse.BooleanOptionalAction, default=True)
    plan.add_argument("--embedding-format", help="dense or a format, for the embedding and the head")
    plan.add_argument("--offload-checkpoints", action="store_true", help="keep checkpoints in host memory")
    plan.add_argument("--tile-tokens", type=int, help="the most that an MLP or a norm works on at once")
    plan.add_argument(
        "--activation-budget", type=str.lower, help="a size in which blocks keep their activations, or auto"
    )
    plan.add_argument("--calibration-tokens", type=int, help="also give the memory to calibrate on that many")
    plan.add_argument("--memory", help="also give what fits a device of this size, such as 80GB")
    plan.add_argument("--json", action="store_true", help="print JSON instead of tables")

    merge = commands.add_parser("merge", help="write a base plus an adapter as a standard checkpoint")
    merge.set_defaults(run=_merge)
    merge.add_argument("--subfolder", help="where the adapter is, inside its folder or repository")
    merge.add_argument("--revision", help="the adapter's branch, tag or commit on the hub")
    merge.add_argument("base", help="a hub id or a folder; leave it out for the one that the adapter names")
    merge.add_argument("adapter", help="a folder or a hub id")
    # Not `nargs="?"`, with which an option could no longer stand between the paths.
    merge.add_argument("output", help="the folder to write").required = False
    merge.add_argument(
        "--weights",
        type=str.lower,
        choices=("dequantized", "original"),
        default="dequantized",
        help="merge into the weights that training saw (default), or the stored ones",
    )
    merge.add_argument("--max-shard-size", default="2GB", help="of a safetensors file (2GB)")

    served = commands.add_parser("export", help="write the quantized base and plain LoRA for a server")
    served.set_defaults(run=_export)
    served.add_argument("adapter", help="a folder or a hub id")
    served.add_argument("output", help="the folder to write")
    served.add_argument("--target", required=True, type=str.lower, help=", ".join(TARGETS))
    served.add_argument("--base", help="a hub id or a folder, in place of the one that the adapter names")
    served.add_argument("--merge", action="store_true", help="write one model, quantized again")
    served.add_argument(
        "--merge-format",
        help="int8 (default), a format that the target holds, or for GGUF a mix such as q4_k_m",
    )
    served.add_argument("--max-shard-size", help="of a safetensors file (2GB)")
    for command in (merge, served):
        command.add_argument(
            "--format", type=str.lower, help="the base's format in training, if not recorded"
        )
        command.add_argument(
            "--overwrite", action="store_true", help="replace the model in the output folder"
        )
        command.add_argument(
            "--allow-other-base",
            action="store_true",
            help="go on if the adapter was trained on other weights",
        )
    for command in (plan, merge, served):
        command.add_argument(
            "--trust-remote-code", action="store_true", help="allow the model's own code to run"
        )

    commands.add_parser("env", help="print versions, devices and the kernels chosen").set_defaults(run=_env)
    return parser


def _plan(args: argparse.Namespace) -> None:
    shared = {
        "target_mods": args.targets,
        "offload": args.offload_ratio != 0,
        "offload_ratio": args.offload_ratio,
    }
    make, rank = _ADAPTERS[args.adapter]
    adapter = make(rank if args.rank is None else args.rank, **shared)
    unquantized = args.format.lower() == "none" and args.group_size is None
    quant = None if unquantized else QuantizationConfig(format=args.format, group_size=args.group_size)
    activations, tokens = None, args.calibration_tokens
    if args.offload_checkpoints or args.tile_tokens is not None or args.activation_budget is not None:
        tile = "auto" if args.tile_tokens is None else args.tile_tokens
        activations = ActivationConfig(args.offload_checkpoints, None, tile, args.activation_budget)  # type: ignore[arg-type]
    settings = make_settings(
        adapter,
        quant,
        sharding=args.sharding,
        activations=activations,
        embedding_format=args.embedding_format,
        calibration=None if tokens is None else planned_sample(CalibrationConfig((), max_tokens=tokens)),
        expert_parallel=args.expert_parallel,
    )
    options = ("batch_size", "seq_len", "gradient_checkpointing", "zero_stage", "trust_remote_code", "memory")
    dtype = args.dtype and getattr(torch, args.dtype)
    planner = Planner(
        args.model, settings, args.world_size, dtype=dtype, **{o: getattr(args, o) for o in options}
    )
    result = planner.price(settings)
    if args.memory is None:
        print(json.dumps(result.to_dict(), indent=2) if args.json else result)
        return
    fits, contexts = planner.fitting(args.memory), longest_contexts(planner, args.memory)
    if args.json:
        extra = {
            "fits": [option.to_dict() for option in fits],
            "longest_context": contexts[-1].seq_len if contexts else 0,
            "contexts": [c.plan.to_dict() | {"seq_len": c.seq_len, "settings": c.changes} for c in contexts],
        }
        print(json.dumps(result.to_dict() | extra, indent=2))
        return
    room = f"{USABLE:.0%} of {args.memory}"
    print(result, _describe_fits(fits, room), _describe_contexts(contexts, result.format, room), sep="\n\n")


def _sizes(plan: Plan) -> tuple[str, str]:
    return format_size(plan.total_bytes), format_size(plan.host_bytes)


def _describe_fits(fits: Sequence[Plan], room: str) -> str:
    if not fits:
        return f"No setting fits in {room}\nTry more ranks, --zero-stage 3, or a shorter --seq-len."
    rows = [(plan.format, plan.shards, plan.offload_ratio, *_sizes(plan)) for plan in fits]
    return f"Settings that fit in {room}\n" + format_table(
        [("Format", "Sharding", "Offload", "Device", "Host"), *rows]
    )


def _describe_contexts(contexts: Sequence[Context], base: str, room: str) -> str:
    if not contexts:
        return f"No context fits in {room} with the base as {base}."
    rows = [(f"{c.seq_len:,}", *_sizes(c.plan), "; ".join(c.changes) or "nothing more") for c in contexts]
    title = f"Longest context in {room} with the base as {base}: {contexts[-1].seq_len:,} tokens"
    return f"{title}\n" + format_table([("Tokens", "Device", "Host", "With"), *rows])


def _named_format(name: str | None) -> QuantizationConfig | str | None:
    return name if name in (None, "none") else QuantizationConfig(format=name)


def _merge(args: argparse.Namespace) -> None:
    options = {
        o: getattr(args, o)
        for o in ("weights", "overwrite", "max_shard_size", "trust_remote_code", "subfolder", "revision")
    }
    options |= {"quant_config": _named_format(args.format), "allow_other_base": args.allow_other_base}
    paths = (None, args.base, args.adapter) if args.output is None else (args.base, args.adapter, args.output)
    print(f"Wrote {merge_and_overwrite_lora(*paths, **options)}")


def _export(args: argparse.Namespace) -> None:
    names = ("target", "base", "merge", "merge_format", "overwrite", "max_shard_size", "trust_remote_code")
    options = {name: getattr(args, name) for name in (*names, "allow_other_base")}
    export(args.adapter, args.output, quant_config=_named_format(args.format), **options)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _env(args: argparse.Namespace) -> None:
    rows = [("python", f"{platform.python_version()} on {platform.platform()}")]
    rows += [(package, _version(package)) for package in _PACKAGES.split()]
    devices = {torch.device("cpu"): f"{platform.machine()}, {torch.get_num_threads()} threads"}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        name_of = getattr(torch.get_device_module(accelerator), "get_device_name", lambda index: "GPU")
        devices |= {
            torch.device(accelerator.type, i): name_of(i) for i in range(torch.accelerator.device_count())
        }
    for device, name in devices.items():
        compute = str(kernels.compute_dtype(device, torch.bfloat16)).removeprefix("torch.")
        rows.append(
            (str(device), f"{name}; kernels: {kernels.describe(device)}; bfloat16 multiplies in {compute}")
        )
    print(format_table(rows))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # DeepSpeed's launcher puts this before all other arguments, and means it for the script.
    launchers = list(takewhile(lambda word: word.startswith(("--local_rank=", "--local-rank=")), words))
    command = words[len(launchers) :]
    try:
        if command[:1] != ["run"]:
            args = make_parser().parse_args(words)
            args.run(args)
            return 0
        own, program = flags.split_arguments(command[1:])
        options = flags.options_of(make_parser().parse_args(["run", *own]))
        program = check_program(program)
    except (OptlinearError, OSError) as error:
        print(f"optlinear: {error}", file=sys.stderr)
        return 1
    # Outside the `try`, since the script's own errors keep their tracebacks.
    return run_program(program._replace(arguments=[*launchers, *program.arguments]), options)

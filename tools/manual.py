"""Writes the manual's pages, with their generated sections, into build/manual for the site's generator."""

import argparse
import csv
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import optlinear
from optlinear import cli
from optlinear.patches.patch import When
from optlinear.patches.table import PATCHES

ROOT = Path(__file__).parents[1]
OUTCOMES = ("pass", "refused", "not in PEFT", "wrong", "not run")
# The pages that lie beside the code, where people look for them.
OUTSIDE = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
# Each section of the reference, and the modules whose public names it holds. The first that matches wins.
SECTIONS = {
    "Loading": ("context", "model.report", "planning", "layers.linear", "checkpoint.writers"),
    "Configs": ("adapters", "formats", "config", "peft_options"),
    "Merging and serving": ("layers", "model.merging", "exporting"),
    "Adapters": ("model", "checkpoint", "patches", "interop"),
    "Choosing layers": ("selection",),
    "Tokens": ("tokens",),
    "Training": ("training",),
    "Errors": ("errors",),
}
# Other members of the public classes are internal.
MEMBERS = {
    "OptimizedLinear": ["full_weight", "merge", "unmerge", "get_delta_weight"],
    "Plan": ["resident_bytes", "total_bytes", "to_dict"],
    "Report": ["quantized", "adapted", "skipped", "trainable_share"],
}


def api():
    paths = {f"optlinear.{name}": getattr(optlinear, name) for name in optlinear.__all__}
    paths["optlinear.peft_options.PeftOptions"] = optlinear.peft_options.PeftOptions
    entries = defaultdict(list)
    for path, value in paths.items():
        # The one public constant has no module of its own to tell.
        module = getattr(value, "__module__", "selection").removeprefix("optlinear.")
        section = next(title for title, modules in SECTIONS.items() if module.startswith(modules))
        members = MEMBERS.get(path.rpartition(".")[2], [])
        options = f"      members: {members}\n      inherited_members: {members}\n"
        entries[section].append(f"::: {path}\n    options:\n{options}")
    return "\n".join(line for title in SECTIONS for line in (f"## {title}\n", *entries[title]))


def command():
    main = cli.make_parser()
    (commands,) = (action for action in main._actions if isinstance(action, argparse._SubParsersAction))
    return "\n".join(f"```text\n{parser.format_help()}```\n" for parser in (main, *commands.choices.values()))


def _table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def sweep():
    with open(ROOT / "docs/sweep.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    by_task = defaultdict(list)
    for row in rows:
        by_task[row["task"]].append(row)
    counts = {task: Counter(row["outcome"] for row in own) for task, own in (by_task | {"All": rows}).items()}
    totals = [(task, *(own[outcome] for outcome in OUTCOMES)) for task, own in counts.items()]
    parts = [f"With transformers {rows[0]['transformers']}:", _table(["Task", *OUTCOMES], totals)]
    for task, own in by_task.items():
        types = defaultdict(list)
        for row in sorted(own, key=lambda row: (OUTCOMES.index(row["outcome"]), row["fused"], row["note"])):
            types[row["outcome"], row["fused"], row["note"]].append(row["type"])
        listed = [(*result, ", ".join(names)) for result, names in types.items()]
        parts += [f"## {task}", _table(["Outcome", "Fused", "Note", "Types"], listed)]
    return "\n\n".join(parts)


def _target_names(patch):
    """Each target without its module, and with its class named once."""
    names, owner = [], None
    for target in patch.targets:
        module, _, path = target.partition(":")
        holder, _, name = path.rpartition(".")
        library = module.partition(".")[0].replace("_", "-")
        names.append(f"`{name}`" if (library, holder) == owner else f"{library}: `{path}`")
        owner = library, holder
    return ", ".join(dict.fromkeys(names))


def patches():
    parts = []
    for when in When:
        rows = [(_target_names(p), p.gate.text, p.why, p.check) for p in PATCHES if p.when is when]
        parts += [f"## {when.value}", _table(["Target", "Acts on", "What for", "If it has no effect"], rows)]
    return "\n\n".join(parts)


def _filled(text):
    makers = {"api": api, "command": command, "sweep": sweep, "patches": patches}
    return re.sub(r"<!-- generated: (\w+) -->", lambda found: makers[found[1]](), text)


def main():
    pages = ROOT / "build/manual"
    shutil.rmtree(pages, ignore_errors=True)
    shutil.copytree(ROOT / "docs", pages)
    for page in pages.glob("*.md"):
        page.write_text(_filled(page.read_text("utf-8")), "utf-8")
    for name, page in OUTSIDE.items():
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        for other, other_page in OUTSIDE.items():
            text = text.replace(f"]({other}", f"]({other_page}")
        (pages / page).write_text(text, "utf-8")


if __name__ == "__main__":
    main()

"""The records of a run as Markdown, to paste into a report."""

from benchmarks.gpu.installed import MODULES, OURS, QUANTIZED_PEERS

_LEGEND = (
    "Times are medians. A percentage is the bytes read and written each second, as a share of the device "
    "copy's. Gigabytes are peak GPU memory. A ratio above 1 means that optlinear is faster."
)
# Enough to show what went wrong, without burying the tables when every case fails alike.
_MOST_PROBLEMS = 12


def has_failed(records):
    """Whether optlinear or the benchmark went wrong. A peer's failure and a lack of time do not count."""
    for record in records:
        if record.get("status") == "failed":
            return True
        if "error" in record and record.get("contender", OURS) == OURS:
            return True
    return False


def print_report(records):
    print("\n## optlinear on a GPU\n")
    _print_setup(records)
    results = _of_kind(records, "result")
    _print_checks([result for result in results if result["part"] == "checks"])

    tables = {}
    for result in results:
        if result["part"] != "checks":
            tables.setdefault(result["table"], []).append(result)
    bandwidth = _print_bandwidth(tables.pop("Bandwidth", []))
    for title, members in tables.items():
        _print_comparison(title, members, bandwidth)

    _print_parts(_of_kind(records, "part"))
    _print_problems([record for record in records if "error" in record])


def _of_kind(records, kind):
    return [record for record in records if record["kind"] == kind]


def _print_table(title, header, rows):
    print(f"\n### {title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |")


def _print_setup(records):
    (setup,) = _of_kind(records, "setup")
    for card in _of_kind(records, "card"):
        details = f"{card['target']}, {card['gigabytes']} GB, CUDA {card['cuda']}"
        print(f"- Card: {card['name']} ({details}), timed in {card['dtype']}")
    print("- Versions: " + ", ".join(f"{name} {number}" for name, number in setup["versions"].items()))
    for model in _of_kind(records, "model"):
        print(
            f"- Model: a random Llama of width {model['width']} and depth {model['blocks']}, NF4, LoRA r=16"
        )
    if setup["missing"]:
        print("- Peers that are not installed: " + "; ".join(setup["missing"]))
    if setup["small"]:
        print("- The shapes are tiny (`--small`), so the times mean nothing")
    print(f"\n{_LEGEND}")


def _print_checks(results):
    by_format = {}
    for result in results:
        name, _, _ = result["case"].partition(",")
        by_format.setdefault(name, []).append(result)
    rows = []
    for name, members in sorted(by_format.items()):
        errors = [member["epsilons"] for member in members if "error" not in member]
        worst = f"{max(errors):.2f}" if errors else ""
        rows.append([name, str(len(errors)), str(len(members) - len(errors)), worst])
    if rows:
        _print_table("Checks", ["Format", "Cases passed", "Failed", "Largest error, in epsilons"], rows)


def _print_bandwidth(results):
    """Returns the bytes that the device copy moves in a microsecond, or None if it was not measured."""
    if not results or "error" in results[0]:
        return None
    bandwidth = results[0]["bytes"] / results[0]["time"]
    print(f"\nA device copy reads and writes {bandwidth / 1e3:,.0f} GB/s.")
    return bandwidth


def _print_comparison(title, results, bandwidth):
    by_case = {}
    for result in results:
        by_case.setdefault(result["case"], {})[result["contender"]] = result
    measured = {result["contender"] for result in results}
    contenders = [contender for contender in MODULES if contender in measured]
    peers = [contender for contender in contenders if contender != OURS]
    quantized = [peer for peer in peers if peer in QUANTIZED_PEERS]

    ratios = {}
    if quantized and quantized != peers:
        ratios["Against the fastest 4-bit peer"] = quantized
    if peers:
        ratios["Against the fastest peer"] = peers

    rows = []
    for case, row in by_case.items():
        cells = [_cell(row.get(contender), bandwidth) for contender in contenders]
        cells += [_ratio(row, rivals) for rivals in ratios.values()]
        rows.append([case, *cells])
    _print_table(title, ["Case", *contenders, *ratios], rows)


def _cell(result, bandwidth):
    if result is None:
        return ""
    if "error" in result:
        return "cannot be captured" if result["error"].startswith("CaptureError") else "failed"
    time = result["time"]
    text = f"{time:.3g}" if time < 100 else f"{time:.0f}"
    text += f" {result['unit']}"
    if "bytes" in result and bandwidth is not None:
        text += f", {result['bytes'] / time / bandwidth:.0%}"
    if "peak_mb" in result:
        text += f", {result['peak_mb'] / 1e3:.1f} GB"
    if "note" in result:
        text += f", {result['note']}"
    return text


def _ratio(row, rivals):
    # A time that is a difference can come out below zero on a busy machine, and then says nothing.
    times = {contender: result["time"] for contender, result in row.items() if result.get("time", 0) > 0}
    rival_times = [times[rival] for rival in rivals if rival in times]
    if OURS not in times or not rival_times:
        return ""
    return f"{min(rival_times) / times[OURS]:.2f}x"


def _print_parts(parts):
    rows = []
    for part in parts:
        outcome = part["status"]
        if outcome == "cut":
            outcome = "cut: its time ran out"
        elif outcome == "failed":
            outcome = f"failed: exit status {part['exit_status']}"
        rows.append([part["part"], outcome, f"{part['seconds']:.0f}"])
    _print_table("Parts", ["Part", "Outcome", "Seconds"], rows)


def _print_problems(problems):
    if not problems:
        return
    print("\n### Failures\n")
    for problem in problems[:_MOST_PROBLEMS]:
        place = [problem[key] for key in ("part", "table", "case", "contender") if key in problem]
        error = " ".join(problem["error"].split())
        print(f"- {' / '.join(place)}: {error[:300]}")
    if len(problems) > _MOST_PROBLEMS:
        print(f"- {len(problems) - _MOST_PROBLEMS} more are in the JSON lines")

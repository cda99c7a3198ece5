"""Checks optlinear's kernels on this GPU, then times them and a Llama-8B shape beside the installed peers.

    python -m benchmarks.gpu --budget 540 [--output results.jsonl] [--parts checks kernels]

It needs no network, and 19 GB of temporary disk for random weights. It prints each result as a JSON line
when it has it, and ends with Markdown tables. The exit status is 1 if optlinear failed a check or a
measurement, or if a part crashed. A peer's failure, and a part that ran out of time, are only named.
"""

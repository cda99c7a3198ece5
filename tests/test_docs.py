"""The manual's Python blocks, and the examples that need a real model."""

import re
import runpy

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.hub
BLOCK = re.compile(r"(?<!<!-- needs a launch -->\n)```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), names)
    assert len(names) > 2


def run_example(name, capsys, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(ROOT / "examples" / name))["main"](list(arguments))
    return capsys.readouterr().out


def test_the_vision_model_names_a_colour_and_trains(capsys):
    printed = run_example("vision.py", capsys, "--steps", "2")
    assert re.search(r"Answer: red", printed, re.IGNORECASE)
    assert re.search(r"modality_projection\S* +1 +skipped", printed)
    first, second = map(float, re.findall(r"loss (\S+)", printed))
    assert second < first


def test_the_uncertainty_example_prints_intervals(capsys):
    printed = run_example("uncertainty.py", capsys, "--steps", "3", "--samples", "4")
    intervals = re.findall(r"probability (\S+), 95% of samples in (\S+) to (\S+)", printed)
    assert [float(low) <= float(mean) <= float(high) for mean, low, high in intervals] == [True, True]

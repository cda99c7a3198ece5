"""A merge into few bits keeps a change that is far smaller than a step, or is refused."""

import shutil

import pytest
import torch

import optlinear
from optlinear import CheckpointError, LoRAConfig, QuantizationConfig, UnsupportedError, kernels
from optlinear.formats import Format
from optlinear.formats.chance import add_on_grid, round_on_grid
from optlinear.layers.sites import packed_sites
from tests.exporting.families import save_family
from tests.exporting.test_folders import assert_same_files
from tests.prequantized import save_layout
from tests.support import LORA, NF4, load, perturb, plain, tokens

CT, BNB = "compressed-tensors", "bitsandbytes"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_family("llama", tmp_path_factory.mktemp("llama"))


def merged_weights(trained, folder, target, fmt):
    optlinear.export(trained, folder, target=target, merge=True, merge_format=fmt, overwrite=True)
    if target == "gguf":
        return plain(folder, gguf_file="model.gguf", dtype=torch.float32).state_dict()
    return optlinear.merge_and_dequantize_lora(load(folder, None)).state_dict()


def share_kept(model, folder, target, fmt, std=0.02):
    """Train a little. How much of that change is in the merged weights, and how much noise, by its size."""
    before = {site.key: site.host.get_delta_weight() for site in packed_sites(model)}
    untrained = merged_weights(model, folder / "untrained", target, fmt)
    trained = merged_weights(perturb(model, std=std), folder / "trained", target, fmt)
    change = torch.cat(
        [(site.host.get_delta_weight() - before[site.key]).flatten() for site in packed_sites(model)]
    )
    moved = torch.cat([(trained[key] - untrained[key]).flatten() for key in before]).float()
    change = change.float()
    return float(moved @ change / (change @ change)), float((moved - change).norm() / change.norm())


@pytest.mark.parametrize(
    ("target", "fmt"), [("gguf", "iq4_nl"), (CT, "int4"), (BNB, "nf4"), (CT, "mxfp4"), (CT, "nvfp4")]
)
def test_in_the_format_of_training_the_change_is_kept(source, target, fmt, tmp_path):
    model = load(source, LoRAConfig(4, 2), QuantizationConfig(format=fmt))
    kept, noise = share_kept(model, tmp_path, target, fmt)
    assert kept == pytest.approx(1, abs=0.04) and noise < 4


def test_the_scales_carry_a_tiny_change_with_less_noise_than_whole_steps():
    generator, fmt = torch.Generator().manual_seed(0), Format("nf4", 32, torch.bfloat16)
    packed = kernels.encode(torch.randn(512, 250, generator=generator), fmt)
    base = kernels.decode(packed, fmt, 250, torch.float32)
    change = 0.002 * torch.randn(base.shape, generator=generator)
    added, rounded = (
        kernels.decode(rows, fmt, 250, torch.float32) - base
        for rows, _ in (
            add_on_grid(change, packed, fmt, generator),
            round_on_grid(base + change, packed, fmt, generator),
        )
    )
    assert float((added * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.05)
    assert (added - change).square().sum() < 0.7 * (rounded - change).square().sum()


def test_fp8_keeps_it_too(source, tmp_path):
    model = load(source, LoRAConfig(4, 1), QuantizationConfig(format="fp8", group_size=4096))
    assert share_kept(model, tmp_path, CT, "fp8")[0] == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("start", ["zero", "residual"])
def test_a_calibrated_base_keeps_its_codes_and_is_not_moved_to_another_format(source, start, tmp_path):
    model = load(source, LoRAConfig(4, 2, init=start), NF4, init={"calibration": tokens(8, 32)})
    untrained = merged_weights(model, tmp_path / "out", BNB, "nf4")
    assert all(torch.equal(untrained[site.key], site.base.dense()) for site in packed_sites(model))
    assert share_kept(model, tmp_path, BNB, "nf4", std=0.005)[0] == pytest.approx(0.97, abs=0.08)
    with pytest.raises(UnsupportedError, match=r"calibrated.*keeps 8 bits"):
        optlinear.export(model, tmp_path / "other", target="gguf", merge=True, merge_format="iq4_nl")


@pytest.mark.parametrize("start", ["zero", "loftq"])
def test_another_format_is_made_of_the_original_weights(source, start, tmp_path):
    model = load(source, LoRAConfig(4, 2, init=start), NF4)
    untrained, direct = (
        merged_weights(model, tmp_path / "out", CT, "int4"),
        load(source, None, QuantizationConfig(format="int4")),
    )
    assert all((untrained[s.key] != s.base.dense()).float().mean() < 0.002 for s in packed_sites(direct))
    with pytest.warns(UserWarning, match="trained on nf4.*int4.*has others"):
        assert share_kept(model, tmp_path, CT, "int4")[0] == pytest.approx(1, abs=0.08)
    model.save_pretrained(tmp_path / "adapter")
    merged_weights(tmp_path / "adapter", tmp_path / "files", CT, "int4")
    assert_same_files(tmp_path / "trained", tmp_path / "files")


def test_a_change_of_many_steps_gets_new_scales(source, tmp_path):
    model = perturb(load(source, LORA, NF4), std=0.2)
    exact = optlinear.merge_and_dequantize_lora(model).state_dict()
    merged = merged_weights(model, tmp_path, BNB, "nf4")
    assert all((merged[s.key] - exact[s.key]).norm() < 0.1 * exact[s.key].norm() for s in packed_sites(model))


def test_a_shipped_base_keeps_its_own_grid_and_has_no_originals(tmp_path):
    save_layout("awq", tmp_path / "shipped")
    model = load(tmp_path / "shipped", LoRAConfig(4, 2))
    assert share_kept(model, tmp_path, CT, "int4", std=0.04)[0] == pytest.approx(0.95, abs=0.1)
    with pytest.raises(UnsupportedError, match=r"no unquantized weights.*keeps 8 bits"):
        optlinear.export(model, tmp_path / "out", target=BNB, merge=True, merge_format="nf4")
    with pytest.raises(UnsupportedError, match="too far"):
        optlinear.export(
            perturb(model, std=0.5), tmp_path / "out", target=CT, merge=True, merge_format="int4"
        )


def test_originals_that_are_gone_or_are_no_longer_the_bases_are_refused(source, tmp_path):
    options = {"target": CT, "merge": True, "merge_format": "int4"}
    model = load(shutil.copytree(source, tmp_path / "copy"), LORA, NF4)
    packed_sites(model)[0].base.resident[0, :8] ^= 0x11
    with pytest.raises(UnsupportedError, match="changed since it was loaded"):
        optlinear.export(model, tmp_path / "out", **options)
    shutil.rmtree(tmp_path / "copy")
    with pytest.raises(CheckpointError, match="original weights"):
        optlinear.export(model, tmp_path / "out", **options)

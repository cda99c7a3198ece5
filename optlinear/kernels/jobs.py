"""Running a fast GPU kernel: it is checked and tuned at first use, and after that launched directly."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
import triton
from torch import Tensor

from optlinear.kernels.hardware import Gpu
from optlinear.kernels.self_checks import SelfChecks, refuse_capture
from optlinear.kernels.triton_launch import Launch

Grid = tuple[int, int, int]

# Smaller matrices take a few microseconds with any tile.
_TUNED_WEIGHTS = 1 << 22
_TIMINGS = 9
# About a millisecond, in which the host can queue all the timed launches.
_HEAD_START_CYCLES = 2_000_000


class GpuTile(NamedTuple):
    """One way to divide a kernel's work. `sizes` are the kernel's last arguments."""

    sizes: tuple[int, ...]
    warps: int
    stages: int = 1


class Job:
    """One call of a kernel, with all but its tile settled. It writes `out`.

    Attributes:
        name: The kernel's name in a warning.
        tuned_by: The arguments on which the best tile depends. Triton stores them as JSON.
        values: The kernel's arguments, up to the tile's sizes.
        variant: Equal for two jobs only if they have the same tiles, and Triton compiles them alike.
        weights: How many it reads.
    """

    name: ClassVar[str]
    kernel: ClassVar[Any]
    tuned_by: ClassVar[tuple[str, ...]] = ()
    values: tuple[Any, ...]
    variant: tuple[Any, ...]
    out: Tensor
    weights: int = 0

    def tiles(self, gpu: Gpu) -> Sequence[GpuTile]:
        """The tiles to choose from. They must add up each sum in the same order."""
        raise NotImplementedError

    def grid(self, *sizes: int) -> Grid:
        raise NotImplementedError

    def trial(self) -> Self:
        """A small job of the same variant, on made-up values. It spans several tiles and ends within one."""
        raise NotImplementedError

    def is_right(self) -> bool:
        """Whether `out` agrees with the reference, which is worked out on the CPU."""
        raise NotImplementedError

    def launch(self, tile: GpuTile) -> Launch:
        arguments = dict(zip(self.kernel.arg_names, (*self.values, *tile.sizes), strict=True))
        return Launch(self.kernel, self.grid(*tile.sizes), arguments, False, tile.warps, tile.stages)


class JobRunner:
    """Runs jobs on one device."""

    def __init__(self, checks: SelfChecks) -> None:
        self.checks, self.device, self.gpu = checks, checks.device, checks.gpu
        # For each variant, the tiles that gave the same bits in its self-check.
        self._alike: dict[tuple[Any, ...], list[GpuTile]] = {}
        # For each variant and size, the chosen tile and its compiled kernel.
        self._ready: dict[tuple[Any, ...], tuple[GpuTile, Any]] = {}

    def run(self, job: Job) -> bool:
        """Returns False, with nothing done, if the kernel has failed its self-check."""
        key = job.name, job.variant, job.weights.bit_length()
        if key not in self._ready:
            with self.checks.first_use:
                if key not in self._ready:
                    return self._run_first(job, key)
        tile, compiled = self._ready[key]
        if compiled is None:
            job.launch(tile).run(self.device)
        else:
            self._launch_directly(job, tile, compiled)
        return True

    def _run_first(self, job: Job, key: tuple[Any, ...]) -> bool:
        tile = self._choose_tile(job)
        if tile is not None:
            self._ready[key] = tile, job.launch(tile).run(self.device)
        return tile is not None

    def _launch_directly(self, job: Job, tile: GpuTile, compiled: Any) -> None:
        """Triton's usual launch looks up the variant each time, which takes longer than these kernels do."""
        with torch.accelerator.device_index(self.device.index):
            compiled[job.grid(*tile.sizes)](*job.values, *tile.sizes)

    def _choose_tile(self, job: Job) -> GpuTile | None:
        tiles = job.tiles(self.gpu)
        if triton.knobs.runtime.interpret:
            # There is no GPU to time.
            tiles = tiles[:1]
        if not self.checks.passes(
            job.name, lambda *_: self._check(job, tiles), *job.variant, instead="a plainer kernel"
        ):
            return None
        tiles = self._alike.get((job.name, job.variant), tiles[:1])
        if len(tiles) == 1 or job.weights < _TUNED_WEIGHTS:
            return tiles[0]
        refuse_capture(self.device, job.name)
        with torch.accelerator.device_index(self.device.index):
            return _fastest(job, tiles)

    def _check(self, job: Job, tiles: Sequence[GpuTile]) -> bool:
        """Every tile must be right.

        One that rounds differently from the first is dropped, so that no result depends on a timing.
        """
        trial, results = job.trial(), []
        for tile in tiles:
            trial.out.fill_(torch.nan)
            compiled = trial.launch(tile).run(self.device)
            if compiled is not None:
                # The direct launch is the one that a layer goes on to use.
                trial.out.fill_(torch.nan)
                self._launch_directly(trial, tile, compiled)
            if not trial.is_right():
                return False
            results.append(trial.out.to("cpu", copy=True))
        pairs = zip(tiles, results, strict=True)
        self._alike[job.name, job.variant] = [tile for tile, out in pairs if torch.equal(out, results[0])]
        return True


def _fastest(job: Job, tiles: Sequence[GpuTile]) -> GpuTile:
    """Asks Triton's autotuner, which keeps its answer on disk."""
    names = job.kernel.arg_names[len(job.values) :]
    configs = [
        triton.Config(dict(zip(names, tile.sizes, strict=True)), num_warps=tile.warps, num_stages=tile.stages)
        for tile in tiles
    ]
    tuner = triton.autotune(configs, list(job.tuned_by), do_bench=_time, cache_results=True)(job.kernel)
    tuner[lambda given: job.grid(*(given[name] for name in names))](*job.values, enable_fp_fusion=False)
    best = tuner.best_config
    return GpuTile(tuple(best.kwargs[name] for name in names), best.num_warps, best.num_stages)


def _time(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """The median milliseconds of a launch, from a cold cache. Triton's own timer takes 256 MB and 125 ms."""
    launch()
    device = torch.accelerator.current_device_index()
    filler = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size // 4, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_TIMINGS)]
    torch.cuda._sleep(_HEAD_START_CYCLES)
    for start, stop in spans:
        filler.sum()
        start.record()
        launch()
        stop.record()
    stop.synchronize()
    return [statistics.median(start.elapsed_time(stop) for start, stop in spans)] * len(quantiles)

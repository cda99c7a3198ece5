"""The names by which configs know fused experts."""

from collections.abc import Callable

from optlinear.layers.sites import Site


def halves(site: Site) -> tuple[str, ...]:
    """For experts' joined gate and up projections, the names that the two have in other models."""
    if site.is_experts and site.parameter == "gate_up_proj":
        return f"{site.path}.gate_proj", f"{site.path}.up_proj"
    return ()


def names_for(site: Site, is_named: Callable[[str], bool]) -> tuple[str, ...]:
    """The names that can select a site. Its halves count only if both are named."""
    parts = halves(site)
    return (site.name, *parts) if all(map(is_named, parts)) else (site.name,)

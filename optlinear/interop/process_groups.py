"""Where torch keeps the store through which the ranks of a new process group find each other."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def groups_meeting_in(store: "dist.Store") -> Iterator[None]:
    """Groups that are made inside the block use `store`. `new_group` has no argument for that."""
    table, world = dist.distributed_c10d._world.pg_map, dist.distributed_c10d._get_default_group()
    backend, before = table[world]
    table[world] = backend, store
    try:
        yield
    finally:
        table[world] = backend, before

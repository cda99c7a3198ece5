"""The formats that are checked and timed, and random matrices in them."""

import torch

from optlinear import kernels
from optlinear.formats import FORMAT_NAMES, ColumnOrders, Format, get_format
from optlinear.kernels.self_checks import sample_rows

# What AWQ and GPTQ checkpoints hold. Nothing can be encoded in these.
_ZERO_POINTS = "int4 zero points"
_ACT_ORDER = "int4 act-order"
_DISTINCT_ROWS = 64


def format_names(sizes):
    """NF4 comes first, since it matters most."""
    others = [name for name in FORMAT_NAMES if name != "nf4"]
    return sizes.formats or ("nf4", _ZERO_POINTS, _ACT_ORDER, *others)


def format_named(name, width):
    if name not in (_ZERO_POINTS, _ACT_ORDER):
        return get_format(name)
    orders = None
    if name == _ACT_ORDER:
        groups = torch.randperm(width) // 128
        orders = ColumnOrders(groups[None].to(torch.int16))
    return Format("int4", 128, torch.float16, zero_point=True, orders=orders)


def random_matrix(height, width, dtype):
    return torch.randn(height, width, dtype=dtype, device="cuda")


def random_packed(height, fmt, width, dtype):
    if fmt.is_encodable:
        return kernels.encode(random_matrix(height, width, dtype), fmt)
    # These are made on the CPU, where all of a real layer's rows would take seconds.
    distinct = sample_rows(_DISTINCT_ROWS, fmt, width).cuda()
    return distinct[torch.randint(_DISTINCT_ROWS, (height,), device="cuda")]

"""The contenders' names, which of them are installed, and the versions. Nothing is imported to find out."""

import platform
from importlib import metadata
from importlib.util import find_spec

OURS = "optlinear"
PLAIN_ROUTE = "optlinear, unfused"

# The peers for one matrix.
BNB = "bitsandbytes"
DENSE = "dense torch"

# The peers for a whole model.
PEFT_BNB = "PEFT + bitsandbytes"
PEFT_LIGER = "PEFT + bitsandbytes + Liger"
PEFT_DENSE = "PEFT, unquantized"

QUANTIZED_PEERS = (BNB, PEFT_BNB, PEFT_LIGER)
MODULES = {
    OURS: (),
    PLAIN_ROUTE: (),
    BNB: ("bitsandbytes",),
    DENSE: (),
    PEFT_BNB: ("peft", "bitsandbytes"),
    PEFT_LIGER: ("peft", "bitsandbytes", "liger_kernel"),
    PEFT_DENSE: ("peft",),
}
_PACKAGES = ("optlinear", "torch", "triton", "transformers", "peft", "bitsandbytes", "liger-kernel")


def has(contender):
    return all(find_spec(module) is not None for module in MODULES[contender])


def describe():
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            # It may still be importable, as optlinear is from a checkout.
            is_importable = find_spec(package.replace("-", "_")) is not None
            versions[package] = "from source" if is_importable else "absent"
    missing = [contender for contender in MODULES if not has(contender)]
    return {"versions": versions, "missing": missing}

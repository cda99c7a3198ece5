"""Python imports this as it starts. The device's library must be loaded before torch is."""

import sys

from wrapt import register_post_import_hook

from tests.emulated_gpu import native  # noqa: F401

# It would load cuBLAS.
sys.modules["bitsandbytes"] = None

register_post_import_hook("tests.emulated_gpu.cuda_module:install", "torch")
register_post_import_hook("tests.emulated_gpu.cuda_operations:install", "torch")
register_post_import_hook("tests.emulated_gpu.triton_launches:interpret", "triton.runtime.interpreter")
register_post_import_hook("tests.emulated_gpu.triton_launches:shorten", "optlinear.kernels.triton_launch")

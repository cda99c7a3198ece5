"""The arithmetic of a block's fused parts, each in a reference, a C++ and a Triton form."""

"""The modules in which compilers read back files of their own, such as caches. Imports no torch."""

FILE_READING_COMPILERS = (
    "torch._inductor.",
    "torch._dynamo.",
    "torch._functorch.",
    "torch.utils.cpp_extension.",
    "triton.",
)
"""Each is the start of a module's name, with its full stop."""

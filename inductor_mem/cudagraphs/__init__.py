"""Guards CUDA graphs against an allocator that cannot serve them, and accounts for each. Needs no native build."""

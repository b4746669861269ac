"""One set of controls for both allocators: ours on the CPU, and PyTorch's on CUDA."""

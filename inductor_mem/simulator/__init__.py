"""A simulated GPU, under the real CUDA build of torch. csrc/simulator has the native half."""

"""Reads the snapshots of torch.cuda.memory, of every release, as recordings."""

"""Builds and loads the C++ half, at first use."""

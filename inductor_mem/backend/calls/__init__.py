"""Run time: what surrounds one call of a compiled graph."""

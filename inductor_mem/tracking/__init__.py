"""The run-time side: the switch, the label tables, user metadata, model state, recordings and snapshots."""

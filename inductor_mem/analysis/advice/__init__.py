"""The few changes that would lower a run's peak most."""

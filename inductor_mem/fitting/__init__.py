"""Plans that trade time for memory: searching for one, and applying it."""

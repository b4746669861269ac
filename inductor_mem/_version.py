__version__ = "0.1.0"

OLDEST_TORCH, NEWEST_TESTED_TORCH = (2, 11), (2, 16)

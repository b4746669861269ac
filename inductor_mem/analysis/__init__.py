"""Questions about a recording, answered from its events."""

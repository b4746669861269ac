"""The blocks that the ledger knows to be alive now."""

import numpy as np

from inductor_mem.native.api import Native
from inductor_mem.recording.labels import LabelIds
from inductor_mem.recording.schema import EVENT, Action


def live_blocks(native: Native) -> dict[int, tuple[int, int, LabelIds]]:
    """Address: device, size and ids."""
    blocks = {}
    events = np.frombuffer(native.live_events(), EVENT).tolist()
    for _, address, size, _, site, context, tag, _, device, action in events:
        if action == Action.EXISTING_BLOCK:
            blocks[address] = (device, size, LabelIds(site, context, tag))
        elif action == Action.CLAIM:
            blocks[address] = (device, size, blocks[address][2]._replace(owner=site))
    return blocks

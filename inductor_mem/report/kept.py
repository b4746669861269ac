"""The sentences about what keeps memory, which the terminal and the page share."""

from inductor_mem._sizes import format_size
from inductor_mem.analysis.summary import DeviceReport


def kept_lines(device: DeviceReport, most: int) -> list[str]:
    return [f"{format_size(each.bytes)} by {each.kept_by}" for each in device.kept[:most]]

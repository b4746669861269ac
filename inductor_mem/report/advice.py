"""The sentences of advice, which the terminal, the page and the out-of-memory message share."""

from inductor_mem._sizes import format_size
from inductor_mem.analysis.summary import DeviceReport


def advice_lines(device: DeviceReport, most: int) -> list[str]:
    return [
        f"save {format_size(each.saves_bytes)}, for a peak of {format_size(each.peak_after_bytes)}. "
        f"{each.explanation} {each.fix} {each.cost}"
        for each in device.advice[:most]
    ]

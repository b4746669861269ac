"""The sentences of advice, which the terminal, the page and the out-of-memory message share."""

from inductor_mem._sizes import format_size
from inductor_mem.analysis.advice.result import Advice
from inductor_mem.analysis.summary import DeviceReport


def advice_lines(device: DeviceReport, most: int) -> list[str]:
    return [advice_line(each, device) for each in device.advice[:most]]


def failure_line(advice: Advice) -> str:
    return f"  {format_size(advice.saves_bytes):>10}  {advice.explanation} {advice.fix} {advice.cost}"


def advice_line(advice: Advice, device: DeviceReport) -> str:
    saving, after = format_size(advice.saves_bytes), format_size(advice.peak_after_bytes)
    gain = f"save {saving}, so that roughly {after} is {advice.measure}"
    if advice.measure == "live" and device.compiling and device.compiling.bytes > advice.peak_after_bytes:
        gain += " while running"
    return f"{gain}. {advice.explanation} {advice.fix} {advice.cost}"

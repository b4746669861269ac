"""The sentences of advice, which the terminal, the page and the out-of-memory message share."""

from inductor_mem._sizes import format_size
from inductor_mem.analysis.advice.result import Advice
from inductor_mem.analysis.summary import DeviceReport


def advice_lines(device: DeviceReport, most: int) -> list[str]:
    return [_line(each) for each in device.advice[:most]]


def failure_line(advice: Advice) -> str:
    return f"  {format_size(advice.saves_bytes):>10}  {advice.fix} {advice.explanation} {advice.cost}"


def _line(advice: Advice) -> str:
    saving, after = format_size(advice.saves_bytes), format_size(advice.peak_after_bytes)
    gain = f"save {saving}, so that at most {after} is live"
    if advice.measure == "reserved":
        gain = f"save {saving}, so that at most {after} is reserved"
    return f"{gain}. {advice.explanation} {advice.fix} {advice.cost}"

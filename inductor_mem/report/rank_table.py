"""The ranks of a run, on a terminal."""

from collections.abc import Sequence

from rich.console import Console

from inductor_mem.analysis.ranks import Ranks, main_device, usual_peak
from inductor_mem.analysis.summary import ProcessReport
from inductor_mem.report import findings
from inductor_mem.report.tables import new_table, plain, say

_ROWS = 8


def print_ranks(console: Console, processes: Sequence[ProcessReport], ranks: Ranks) -> None:
    for line in findings.rank_troubles(ranks, processes):
        say(console, line, "red")
    for index, line in enumerate(findings.worst_rank(ranks)):
        say(console, line, "" if index else "bold")
    table = new_table()
    for heading in ("Rank", "device", "peak", "reserved", "steps"):
        table.add_column(heading, justify="left" if heading == "device" else "right", no_wrap=True)
    table.add_column("")
    for process in processes[:_ROWS]:
        cells = ["-"] * 4
        if (device := main_device(process)) is not None:
            sizes = map(findings.size_or_unknown, (usual_peak(device), device.peak_reserved_bytes))
            cells = [device.device, *sizes, str(device.steps or "-")]
        table.add_row(str(process.rank), *cells, plain(findings.rank_state(process), "red"))
    console.print()
    console.print(table)
    rest = f"{len(processes) - _ROWS} more with less. " if processes[_ROWS:] else ""
    say(console, f"({rest}Below is rank {ranks.worst}; --rank N shows another.)", "dim")
    console.print()

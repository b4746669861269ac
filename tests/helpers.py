import ctypes
import functools
import gzip
import importlib.util
import inspect
import json
import os
import pickle
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import torch

import inductor_mem
from inductor_mem.tracking.simulated import simulated

PROJECT = Path(__file__).parent.parent
FIXTURES = PROJECT / "tests" / "fixtures"
PROBLEMS = FIXTURES / "problems"  # made by scripts/record_snapshot_fixtures.py
PROBLEM_COUNTS = json.loads((PROBLEMS / "counts.json").read_text())
EXAMPLE = PROJECT / "examples" / "train_transformer.py"

compile_ours = functools.partial(torch.compile, backend="inductor_mem")
compile_graphed = functools.partial(compile_ours, mode="reduce-overhead")


@functools.cache
def example():
    spec = importlib.util.spec_from_file_location("train_transformer", EXAMPLE)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def block_of(tensor):
    address = tensor.untyped_storage().data_ptr()
    blocks = (block for segment in inductor_mem.snapshot()["segments"] for block in segment["blocks"])
    return next(block for block in blocks if block["address"] == address and block["state"] != "inactive")


def label_of(tensor):
    return block_of(tensor)["label"]


def pick(label, *keys):
    return tuple(label[key] for key in keys)


def labels_made(device):
    """Every label that a block has had since tagging began, in order, with its size as "bytes"."""
    snapshot = inductor_mem.snapshot()
    trace = snapshot["device_traces"][snapshot["devices"].index(full_name(device))]
    allocations = [entry for entry in trace if entry["action"] == "alloc"]
    made = [(contents, entry["size"]) for entry in allocations for contents in (entry, *entry.get("reused_as", ()))]
    return [{**each["label"], "bytes": size} for each, size in sorted(made, key=lambda pair: pair[0]["time_us"])]


def full_name(device):
    return "cuda:0" if device == "cuda" else device


def stock_snapshot(name):
    return pickle.loads(gzip.decompress((PROBLEMS / f"{name}.pickle.gz").read_bytes()))


def report_of(path):
    return json.loads(json.dumps(inductor_mem.analyze(path).to_dict()))


def device_report(path, device="cpu"):
    return next(each for each in report_of(path)["devices"] if each["device"] == full_name(device))


def bytes_by(rows, *keys):
    totals = Counter()
    for row in rows:
        totals[pick(row, *keys) if len(keys) > 1 else row[keys[0]]] += row["bytes"]
    return totals


def line_with(text, function):
    """The "file.py:N" of the one line of a function that contains the text."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = (index for index, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getsourcefile(inspect.unwrap(function))).name}:{first + offset}"


def profiled(step, *activities):
    with torch.profiler.profile(activities=activities or None) as profiler:
        step()
        torch.cuda.synchronize()
    return profiler


def graph_launches(step):
    """As the profiler counts them, or the simulated driver."""
    if simulated.gpu:
        count = ctypes.CDLL("libcuda.so.1").simulator_graph_launches
        before = count()
        step()
        return count() - before
    return sum(event.name.startswith("cudaGraphLaunch") for event in profiled(step).events())


def events_in(trace):
    contents = Path(trace).read_bytes()
    return json.loads(gzip.decompress(contents) if str(trace).endswith(".gz") else contents)["traceEvents"]


def kernels_in(trace):
    """The GPU work of graph launches, in order."""
    events = [event for event in events_in(trace) if "correlation" in event.get("args", ())]
    launches = {event["args"]["correlation"] for event in events if "GraphLaunch" in event["name"]}
    found = [event for event in events if event["args"]["correlation"] in launches and event["cat"] != "cuda_runtime"]
    return sorted(found, key=lambda event: event["ts"])


def codes_of(decision):
    return [each.code for each in decision.reasons]


def python(*args, cwd=None, status=0, **environment):
    outcome = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert outcome.returncode == status, outcome.stdout + outcome.stderr
    return outcome


def write_script(folder, source, name="job.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def run_script(folder, source, *args, **options):
    return python(write_script(folder, source), *args, cwd=folder, **options)


def cli(*args, **options):
    return python("-m", "inductor_mem", *args, **options)

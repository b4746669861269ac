"""Runs probe.py in a child process, and turns the facts that it prints into findings."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from inductor_mem._problems import InductorMemError
from inductor_mem._version import NEWEST_TESTED_TORCH, OLDEST_TORCH
from inductor_mem.allocator_settings import parser
from inductor_mem.cli.doctor import environment, probe
from inductor_mem.cli.doctor.environment import Finding

_PATIENCE_SECONDS = 600


class _Facts:
    def __init__(self, variables: Mapping[str, str]) -> None:
        command = [sys.executable, "-m", probe.__name__]
        try:
            child = subprocess.run(
                command,
                env=variables,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_PATIENCE_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            child = subprocess.CompletedProcess(command, 1, "", f"no answer in {_PATIENCE_SECONDS} s")
        lines = (line.removeprefix(probe.PREFIX) for line in child.stdout.splitlines() if line.startswith(probe.PREFIX))
        facts = list(map(json.loads, lines))
        self.values: dict[str, Any] = {each["name"]: each["value"] for each in facts if "value" in each}
        self.errors: dict[str, str] = {each["name"]: each["error"] for each in facts if "error" in each}
        self.crash = None if child.returncode == 0 else _last_words(child.stderr) or f"status {child.returncode}"


def _last_words(stderr: str) -> str:
    """Return the message of an uncaught C++ exception, or else the last line of stderr."""
    lines = re.findall(r"what\(\):\s*(.*)", stderr) or stderr.strip().splitlines()[-1:]
    return lines[0] if lines else ""


def examine() -> Iterator[Finding]:
    yield from environment.check(os.environ, _version(_installed_torch()))
    # Our own variables are checked above. Bad ones would only keep the probe from starting.
    variables = {
        name: value for name, value in os.environ.items() if not re.match("INDUCTOR_MEM_(?!CXX|CACHE_DIR)", name)
    }
    facts = _Facts(variables)
    if "torch" not in facts.values and (used := parser.first_set(parser.TORCH_VARIABLES, variables)) is not None:
        cause = facts.errors.get("torch") or facts.crash
        facts = _Facts({name: value for name, value in variables.items() if name not in parser.TORCH_VARIABLES})
        if "torch" in facts.values:
            yield Finding(used, f"makes `import torch` fail: {cause}. What follows is without it", is_problem=True)
    if "torch" not in facts.values:
        yield Finding("torch", f"cannot be imported: {facts.errors.get('torch') or facts.crash}", is_problem=True)
        return
    yield from _about_torch(facts.values)
    yield from _about_gpu(facts.values)
    topics = {"features": "Inductor's internals", "library": "native library", "gpu": "GPU", "obstacle": "CUDA graphs"}
    yield from (Finding(topics.get(name, name), error, is_problem=True) for name, error in facts.errors.items())
    if facts.crash is not None:
        yield Finding("probe", f"it ended early: {facts.crash}", is_problem=True)


def gpu_profile() -> str:
    command = [sys.executable, "-m", "inductor_mem.simulator.real_card"]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if child.returncode != 0:
        raise InductorMemError(f"cannot describe the GPU: {_last_words(child.stderr)}. Run this where the card is")
    return child.stdout


def _installed_torch() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return ""


def _version(text: str) -> tuple[int, int] | None:
    match = re.match(r"(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def _about_torch(values: dict[str, Any]) -> Iterator[Finding]:
    version = _version(values["torch"]) or NEWEST_TESTED_TORCH
    remark = (
        ", which is too old"
        if version < OLDEST_TORCH
        else ", which is newer than any tested"
        if version > NEWEST_TESTED_TORCH
        else ""
    )
    yield Finding("torch", values["torch"] + remark, is_problem=version < OLDEST_TORCH)
    if "features" in values:
        yield Finding("features", ", ".join(name for name, is_there in values["features"].items() if is_there))
    for name, topic in (("compiler", "compiler"), ("library", "native library")):
        if name in values:
            yield Finding(topic, values[name])


def _about_gpu(values: dict[str, Any]) -> Iterator[Finding]:
    if not values.get("gpu"):
        if "gpu" in values:
            yield Finding(
                "GPU", "none is visible" if values.get("gpu_build") else "none: this torch is built for the CPU"
            )
        yield environment.predict_graphs(os.environ)
        yield Finding("annotations", "need a GPU")
        return
    yield Finding("GPU", f"{values['gpu']}, with the {values.get('backend')} allocator")
    if values.get("cuda_headers") is False:
        yield Finding("GPU memory", "cannot be tagged without CUDA's headers; pip install triton", is_problem=True)
    if "settings" in values:
        yield Finding("torch settings in force", _in_force(values["settings"]))
    if "obstacle" in values:
        text = "will be off. " + ". ".join(values["obstacle"]) if values["obstacle"] else "will work"
        yield Finding("CUDA graphs", text, is_problem=bool(values["obstacle"]))
    if "node_ids" in values:
        text = f"will work, with ids from {values['node_ids']}" if values["node_ids"] else "have no source of node ids"
        yield Finding("annotations", text, is_problem=not values["node_ids"])


def _in_force(settings: dict[str, Any]) -> str:
    """Format the allocator's settings, without the string that they were parsed from and any table of zeros."""
    shown = {name: value for name, value in settings.items() if not name.startswith("PYTORCH")}
    return ", ".join(
        f"{name}={value}" for name, value in shown.items() if not isinstance(value, dict) or any(value.values())
    )

"""What is wrong with the allocator's variables. Needs no torch."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from inductor_mem._settings import check_environment
from inductor_mem.allocator_settings import SettingsError, parser
from inductor_mem.recording.reasons import CACHING_SWITCHES, reason

_KNOWN = (*parser.CPU_VARIABLES, *CACHING_SWITCHES)


class Finding(NamedTuple):
    topic: str
    text: str
    is_problem: bool = False


def check(environment: Mapping[str, str], torch_version: tuple[int, int] | None) -> Iterator[Finding]:
    yield from _check_names(environment)
    parsed: dict[str, dict[str, Any]] = {}
    for name in (each for each in parser.CPU_VARIABLES if each in environment):
        try:
            settings = parser.parse(environment[name])
            if name != parser.OUR_VARIABLE:
                parser.check_for_torch(environment[name], torch_version)
            parsed[name] = settings
        except SettingsError as error:
            yield Finding(name, str(error), is_problem=True)

    used = parser.first_set(parser.TORCH_VARIABLES, environment)
    for name in (each for each in parser.TORCH_VARIABLES if each in environment and each != used):
        assert used is not None
        if environment[name].strip() and (name not in parsed or parsed[name] != parsed.get(used)):
            how = "is empty, but set" if not environment[used].strip() else "is set"
            text = f"shadowed: torch ignores it, because {used} {how}. Keep all settings in one of them"
            yield Finding(name, text, is_problem=True)

    for reader, source in (("torch", used), ("CPU allocator", parser.first_set(parser.CPU_VARIABLES, environment))):
        if source is None:
            yield Finding(f"{reader} settings", "defaults; no variable is set")
        elif source in parsed:
            yield Finding(f"{reader} settings", f"from {source}: {environment[source].strip() or 'defaults'}")


def predict_graphs(environment: Mapping[str, str]) -> Finding:
    """Predict from the environment whether CUDA graphs would work, for a machine that has no GPU to ask."""
    cause = None
    if variables := [f"{name}=1" for name in CACHING_SWITCHES if environment.get(name) == "1"]:
        cause = reason("allocator_bypassed", " and ".join(variables))
    elif "backend:cudaMallocAsync" in "".join(
        environment.get(parser.first_set(parser.TORCH_VARIABLES, environment) or "", "").split()
    ):
        cause = reason("allocator_unsupported", "it is 'cudaMallocAsync'")
    if cause is None:
        return Finding("CUDA graphs", "need a GPU; the environment has nothing against them")
    return Finding("CUDA graphs", f"would be off on a GPU. {cause.headline()}. {cause.fix}", is_problem=True)


def _check_names(environment: Mapping[str, str]) -> Iterator[Finding]:
    for name in sorted(environment.keys() - set(_KNOWN)):
        if nearest := difflib.get_close_matches(name.upper(), _KNOWN, n=1, cutoff=0.9):
            yield Finding(name, f"nothing reads this; did you mean {nearest[0]}?", is_problem=True)
    for name in CACHING_SWITCHES:
        if environment.get(name, "0") not in ("0", "1"):
            yield Finding(name, f"{environment[name]!r} has no effect; only 1 does", is_problem=True)
    for message in check_environment(environment):
        yield Finding("inductor_mem.config", message, is_problem=True)

"""What programs may rely on, one promise to a line of public_interface.txt. Lines are added, and never changed."""

import argparse
import dataclasses
import inspect
import typing

from helpers import FIXTURES, PROBLEMS, PROJECT

import inductor_mem
from inductor_mem import cli, results, testing
from inductor_mem.recording.reasons import CODES

SHARDED = FIXTURES / "sharded.imem"
PROMISED = PROJECT / "tests" / "public_interface.txt"


def parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({f'{place}: ' if each.kind is each.POSITIONAL_OR_KEYWORD else ''}{each.name}{default})"


def attributes(name, kind):
    yield from (f"{name}.{each}" for each, member in inspect.getmembers(kind) if isinstance(member, property))
    if dataclasses.is_dataclass(kind):
        for field, hint in typing.get_type_hints(kind).items():
            if field.startswith("_"):
                continue
            yield f"{name}.{field}"
            if typing.get_origin(hint) is typing.Literal:
                yield from (f"{name}.{field} == {value!r}" for value in typing.get_args(hint))


def python_interface():
    for module in (inductor_mem, inductor_mem.allocator_settings, inductor_mem.annotations, results, testing):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            yield name
            if inspect.isfunction(value):
                yield from parameters(name, value)
            elif inspect.isclass(value):
                yield from attributes(name, value)
    for method in ("assert_replayed", "assert_reason", "assert_compiled"):
        yield from parameters(f"cudagraphs.{method}", getattr(testing.CudagraphChecks(list), method))
    yield from parameters("memory_budget", testing.MemoryBudget(PROJECT).__call__)
    yield from (f"inductor_mem.config.{name}" for name in typing.get_type_hints(type(inductor_mem.config)))


def command_line():
    (commands,) = (each for each in cli.make_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        yield f"inductor-mem {name}"
        for action in parser._actions:
            for flag in set(action.option_strings) - {"-h", "--help"}:
                yield from (f"inductor-mem {name} {flag} {choice}".strip() for choice in action.choices or [""])


def keys(path, value):
    if isinstance(value, list):
        for each in value:
            yield from keys(f"{path}[]", each)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{path}.{key}"
            if key not in ("by_role", "sizes"):  # their keys are data
                yield from keys(f"{path}.{key}", each)


def json_keys():
    """Labels and peaks are the same wherever they stand, so each is listed once."""
    paths = (FIXTURES / "troubled.imem", PROBLEMS / "training.imem", PROBLEMS / "graph_pools.imem", SHARDED)
    others = (FIXTURES / "replayed.imem", FIXTURES / "marked.imem", FIXTURES / "predicted.imem")
    reports = [inductor_mem.analyze(path, by="role") for path in (*others, *paths)]
    found = {key for each in reports for key in keys("report", each.to_dict())}
    found |= set(keys("report", inductor_mem.analyze(FIXTURES / "kept.imem").to_dict()))
    ranks = (inductor_mem.analyze(paths[-1], rank=rank) for rank in (0, 1))
    found |= set(keys("diff", inductor_mem.diff(*ranks).to_dict()))
    repeated = ["running", "compiling", "default_pool", "asked_by", "difference", "mostly", "at_end[]", "holders[]"]
    repeated += ["graphs[].at_peak[]", "graphs[].groups[]", "suspects[]", "parts[]", "loop"]
    return (key for key in found if not any(f".{each}." in key for each in repeated))


def test_interface_is_the_promised_one():
    found = {*python_interface(), *command_line(), *json_keys(), *(f"reason {code}" for code in CODES)}
    promised = set(PROMISED.read_text().splitlines())
    assert sorted(promised - found) == [], "programs rely on these"
    assert sorted(found - promised) == [], f"make these private, or promise them in {PROMISED.name}"

"""Each command's --help has examples that the command accepts, and each public function says what it does."""

import argparse
import inspect
import shlex

import pytest

import inductor_mem
from inductor_mem import cli

(COMMANDS,) = (each.choices for each in cli.make_parser()._actions if isinstance(each, argparse._SubParsersAction))


@pytest.mark.parametrize("name", list(COMMANDS))
def test_help_has_examples_that_parse(name):
    examples = COMMANDS[name].format_help().partition("\nexamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        program, command, *words = shlex.split(example, comments=True)
        assert (program, command) == ("inductor-mem", name)
        COMMANDS[name].parse_args(words)


@pytest.mark.parametrize("module", [inductor_mem, inductor_mem.allocator_settings, inductor_mem.annotations])
def test_public_functions_have_docstrings(module):
    functions = [each for name in module.__all__ if inspect.isfunction(each := getattr(module, name))]
    assert functions
    assert [each.__name__ for each in functions if not each.__doc__] == []

import pytest
from helpers import python

import inductor_mem
from inductor_mem import config


def test_misspelt_name_raises_with_the_choices():
    message = "Did you mean 'tag_allocations'.*tag_allocations, cpu_allocator, annotate_kernels, strict"
    with pytest.raises(AttributeError, match=message):
        config.tag_allocation = True
    with pytest.raises(AttributeError, match=message):
        _ = config.tag_allocation
    with pytest.raises(AttributeError, match=message), config.patch(tag_allocation=True):
        pass


@pytest.mark.parametrize(
    ("name", "value", "error", "choices"),
    [
        ("tag_allocations", "yes", TypeError, "False, True"),
        ("tag_allocations", 1, TypeError, "False, True"),
        ("cpu_allocator", True, TypeError, "'auto', 'always', 'never'"),
        ("cpu_allocator", "on", ValueError, "'auto', 'always', 'never'"),
    ],
)
def test_wrong_value_raises_and_changes_nothing(name, value, error, choices):
    before = repr(config)
    with pytest.raises(error, match=choices), config.patch({"strict": False, name: value}):
        pass
    assert repr(config) == before


def test_patch_takes_each_form_and_restores():
    @config.patch("cpu_allocator", "never")
    def read():
        return config.cpu_allocator

    with pytest.raises(KeyError), config.patch({"cpu_allocator": "never"}, strict=False):
        raise KeyError
    assert (read(), read(), config.cpu_allocator, config.strict) == ("never", "never", "auto", True)


def test_environment_gives_the_defaults_and_importing_needs_no_torch():
    show = "import sys, inductor_mem; print(inductor_mem.config, 'torch' in sys.modules)"
    outcome = python("-c", show, INDUCTOR_MEM_TAG_ALLOCATIONS="True", INDUCTOR_MEM_STRICT="0")
    settings = "tag_allocations=True, cpu_allocator='auto', annotate_kernels=True, strict=False, find_keepers=True"
    assert outcome.stdout.strip() == f"Config({settings}, max_recording_size={512 << 20}) False"
    outcome = python("-c", show, INDUCTOR_MEM_CPU_ALLOCATOR="sometimes", status=1)
    assert "INDUCTOR_MEM_CPU_ALLOCATOR must be one of auto, always, never" in outcome.stderr


def test_every_public_name_is_there():
    assert all(hasattr(inductor_mem, name) for name in inductor_mem.__all__)
    assert not hasattr(inductor_mem, "no_such_name")

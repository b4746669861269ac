"""The parser, against its own grammar and against torch's; and the doctor."""

import pickle
import re
from pathlib import Path

import pytest
import torch
from helpers import cli, python
from hypothesis import given
from hypothesis import strategies as st

from inductor_mem.allocator_settings import SettingsError, keys, parse, parser, register_device_keys
from inductor_mem.cli.doctor import environment
from inductor_mem.compat import runtime

POWERS = st.integers(0, 6).map(lambda bits: 1 << bits)
VALUES = {
    "max_split_size_mb": st.integers(20, 10**6),
    "max_non_split_rounding_mb": st.integers(20, 10**6),
    "garbage_collection_threshold": st.floats(0.001, 0.999),
    "expandable_segments": st.booleans(),
    "pinned_num_register_threads": POWERS,
    "pinned_use_background_threads": st.booleans(),
}
SETTINGS = st.fixed_dictionaries({}, optional=VALUES)
SPACES = st.text(" \t\n", max_size=2)
WORDS = ["max_split_size_mb", "roundup_power2_divisions", "garbage_collection_threshold", "4", "64", "0.5", ">", "True"]
SOUP = st.lists(st.sampled_from([*WORDS, *",:[]=; '"]) | st.text(max_size=2), max_size=12).map("".join)


@given(SETTINGS, SPACES, st.booleans())
def test_what_is_written_is_read(settings, space, trailing_comma):
    text = f"{space},".join(f"{space}{key}{space}:{space}{value}" for key, value in settings.items())
    assert parse(text + "," * (trailing_comma and bool(settings))) == settings


@given(SOUP)
def test_anything_else_is_refused_with_a_position_inside_it(text):
    refusal = None
    try:
        assert parse(parser.only_for_torch(text) if parse(text) else "") == parse(text)
    except SettingsError as error:
        refusal = pickle.loads(pickle.dumps(error))
    assert refusal is None or (0 <= refusal.position <= len(text) and f"position {refusal.position}" in str(refusal))


@given(SETTINGS, st.sampled_from(list(VALUES)), st.data())
def test_misspelt_key_is_found_where_it_is(settings, key, data):
    cut = data.draw(st.integers(0, len(key) - 1))
    before = "".join(f"{name}:{value}," for name, value in settings.items())
    with pytest.raises(SettingsError) as caught:
        parse(f"{before}{key[:cut]}{key[cut + 1 :]}:1")
    assert (caught.value.position, caught.value.suggestion) == (len(before), key)


@pytest.mark.parametrize(
    ("text", "position", "suggestion"),
    [
        ("max_split_size_mb=512", 17, "max_split_size_mb:512"),
        ("backend:native;expandable_segments:True", 14, "backend:native,expandable_segments:True"),
        ("expandable_segments:true", 20, "True"),
        ("expandable_segments:0", 20, "False"),
        ('"expandable_segments:True"', 0, "expandable_segments:True"),
        ("max_split_size_mb:512MB", 18, "512"),
        ("max_split_size_mb:19", 18, "20"),
        ("large_segment_size_mb:64,max_split_size_mb:32", 43, "64"),
        ("backend:cudamallocasync", 8, "cudaMallocAsync"),
        ("max_split_size_mb:[1:2]", 18, None),
        ("garbage_collection_threshold:1", 29, None),
        ("roundup_power2_divisions:[256:3]", 25, None),
        ("roundup_power2_divisions:[256:1", 31, None),
        ("expandable_segments", 19, None),
        ("max_split_size_mb:64,,", 21, None),
    ],
)
def test_refusals(text, position, suggestion):
    with pytest.raises(SettingsError) as caught:
        parse(text)
    assert (caught.value.position, caught.value.suggestion) == (position, suggestion)


def test_roundup_intervals():
    assert parse("roundup_power2_divisions:[4:1,16:2,>:8]")["roundup_power2_divisions"] == [1, 1, 1, 0, 2, *[8] * 11]


def test_a_device_adds_its_keys(monkeypatch):
    monkeypatch.setattr(parser, "KEYS", table := dict(keys.KEYS))
    monkeypatch.setattr(keys, "KEYS", table)
    register_device_keys("xpu", {"xpu_queues": int})
    assert parse("xpu_queues:3") == {"xpu_queues": 3}
    with pytest.raises(SettingsError, match=r"position 11 .* bad value for xpu_queues"):
        parse("xpu_queues:many")
    with pytest.raises(ValueError, match="already a cuda key"):
        register_device_keys("xpu", {"other": int, "backend": str})
    assert "other" not in table


def test_parser_needs_no_torch_and_reads_nothing_at_import():
    script = (
        "import sys, inductor_mem.allocator_settings as s; print(s.parse('cpu_spare_mb:1'), 'torch' in sys.modules)"
    )
    assert python("-c", script, INDUCTOR_MEM_ALLOC_CONF="=").stdout.strip() == "{'cpu_spare_mb': 1} False"


def test_keys_are_those_of_this_torchs_headers():
    include = Path(torch.__file__).parent / "include" / "c10"
    headers = "".join(path.read_text() for path in include.glob("*/*AllocatorConfig.h"))
    theirs = set(re.findall(r'^\s+"([a-z_0-9]+)"(?:,|};)$', re.sub(r'"\n\s+"', "", headers), flags=re.M))
    ours = {name for name, key in keys.KEYS.items() if key.family != "cpu" and key.since <= runtime.torch_version()}
    assert "per_process_memory_fraction" in theirs
    assert theirs <= ours


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, though no GPU")
def test_torch_takes_all_that_we_pass_and_refuses_what_we_say_it_does():
    """In a child, since some of these settings cannot be undone."""
    script = """if True:
        import itertools, torch
        from inductor_mem.allocator_settings import keys, parser
        from inductor_mem.compat import runtime
        values = "True true 0 1 3 8 10 11 19 20 128 256 0.5 1.0 native [256:2,>:4] [3:2] [a:0.5]".split()
        def accepts(function, text):
            try:
                runtime.set_accelerator_settings("large_segment_size_mb:20")
                function(text)
            except Exception:
                return False
            return True
        def ours(text):
            parser.parse(text), parser.check_for_torch(text, runtime.torch_version())
        for name, value in itertools.product(keys.KEYS, values):
            text = f"{name}:{value}"
            # torch reads the start of a number and passes over the rest, and ignores a bad reserve.
            is_lax = "." in value or name.startswith("expandable_segments_reserve")
            verdicts = accepts(ours, text), accepts(runtime.set_accelerator_settings, text)
            if verdicts == (True, False) or (verdicts == (False, True) and not is_lax):
                print(text, verdicts)
    """
    assert python("-c", script).stdout == ""


TORCHS, LEGACY = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


@pytest.mark.parametrize(
    ("variables", "topic", "words"),
    [
        ({TORCHS: "max_split_size_mb=512"}, TORCHS, "write ':' between"),
        ({LEGACY: "backend:native;max_split_size_mb:64"}, LEGACY, "not ';'"),
        ({TORCHS: "expandable_segments:true"}, TORCHS, "did you mean 'True'"),
        ({TORCHS: "'expandable_segments:True'"}, TORCHS, "a quote"),
        ({TORCHS: "expandable_segment:True"}, TORCHS, "did you mean 'expandable_segments'"),
        ({TORCHS: "cpu_spare_mb:1"}, TORCHS, "belongs in INDUCTOR_MEM_ALLOC_CONF"),
        ({TORCHS: "throw_on_cudamalloc_oom:True"}, TORCHS, "needs torch 2.12"),
        ({TORCHS: "max_split_size_mb:64", LEGACY: "backend:native"}, TORCHS, f"because {LEGACY} is set"),
        ({TORCHS: "max_split_size_mb:64", LEGACY: ""}, TORCHS, "is empty, but set"),
        ({f"{LEGACY}IG": "backend:native"}, f"{LEGACY}IG", f"did you mean {LEGACY}?"),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "true"}, "PYTORCH_NO_CUDA_MEMORY_CACHING", "has no effect"),
        ({"INDUCTOR_MEM_STRICT": "maybe"}, "inductor_mem.config", "must be one of"),
    ],
)
def test_doctor_finds(variables, topic, words):
    (problem,) = (each for each in environment.check(variables, (2, 11)) if each.is_problem)
    assert (problem.topic, words in problem.text) == (topic, True)


def test_doctor_leaves_sound_settings_alone():
    variables = {TORCHS: "backend: native", LEGACY: "backend:native", "INDUCTOR_MEM_ALLOC_CONF": "cpu_spare_mb:1"}
    assert [each.text for each in environment.check({**variables, "PYTORCH_VERSION": "2"}, (2, 11))] == [
        f"from {LEGACY}: backend:native",
        "from INDUCTOR_MEM_ALLOC_CONF: cpu_spare_mb:1",
    ]


@pytest.mark.real_gpu("a child that keeps none of our variables")
def test_doctor_on_a_sound_installation(device):
    printed = cli("doctor", PYTORCH_ALLOC_CONF="max_split_size_mb:64").stdout
    assert f"torch: {torch.__version__}" in printed
    assert re.search(r"native library: \S+\.so", printed)
    if device == "cuda":
        expected = ("CUDA graphs: will work", "annotations: will work", f"max_split_size={64 << 20}")
        assert [words for words in expected if words not in printed] == []


def test_doctor_loads_all_of_the_backend(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['inductor_mem.backend.sites'] = None")
    printed = cli("doctor", status=1, PYTHONPATH=tmp_path).stdout
    assert re.search(r"^PROBLEM +Inductor's internals: .*backend\.sites", printed, re.M)


def test_doctor_on_a_broken_one_even_where_torch_aborts():
    variables = {TORCHS: "max_split_size_mb=512", "PYTORCH_NO_CUDA_MEMORY_CACHING": 1, "INDUCTOR_MEM_CXX": "no-such"}
    printed = cli("doctor", status=1, **variables).stdout
    problems = "\n".join(line for line in printed.splitlines() if line.startswith("PROBLEM"))
    expected = ["did you mean 'max_split_size_mb:512'", "allocator_bypassed", "'no-such', which was not found"]
    expected += ["makes `import torch` fail"] * (torch.version.cuda is not None)
    assert [words for words in expected if words not in problems] == []
    assert f"torch: {torch.__version__}" in printed

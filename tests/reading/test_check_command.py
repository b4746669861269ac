"""`check`, the CI script and the plugin; mostly on what scripts/record_cudagraph_fixtures.py recorded on a GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from expecttest import assert_expected_inline
from helpers import FIXTURES, PROJECT, bytes_by, cli, python, report_of, write_script

REPLAYED, TROUBLED, BYPASSED = (FIXTURES / f"{name}.imem" for name in ("replayed", "troubled", "bypassed"))
REQUIRE = "--require-cudagraphs"


def edited(original, destination, edit):
    """A copy in which `edit` has been over each line of the metadata; None drops a line."""
    metadata = shutil.copytree(original / "rank-0", destination) / "metadata.jsonl"
    lines = (edit(json.loads(line)) for line in metadata.read_text().splitlines())
    metadata.write_text("".join(json.dumps(line) + "\n" for line in lines if line is not None))
    return destination


def without(kind):
    return lambda line: None if line["type"] == kind else line


def changing(kind, **fields):
    return lambda line: {**line, **fields} if line["type"] == kind else line


@pytest.mark.parametrize(
    ("path", "flags", "status"),
    [
        (REPLAYED, f"{REQUIRE} --max-rerecordings 0", 0),
        (REPLAYED, "--expect allocator_bypassed", 1),
        (BYPASSED, REQUIRE, 1),
        (BYPASSED, f"{REQUIRE} --allow cpu_op", 1),
        (BYPASSED, f"{REQUIRE} --allow allocator_bypassed", 0),
        (BYPASSED, f"{REQUIRE} --expect allocator_bypassed", 0),
        (TROUBLED, f"{REQUIRE} --allow input_mutation", 1),
        (TROUBLED, f"{REQUIRE} --allow input_mutation --allow cpu_input", 0),
        (TROUBLED, f"{REQUIRE} --allow input_mutation,cpu_input", 0),
        (TROUBLED, "--expect cpu_input", 0),
        (TROUBLED, "--expect cpu_input --expect cpu_op", 1),
        (TROUBLED, "--max-rerecordings 4", 0),
        (TROUBLED, "--max-rerecordings 3", 1),
    ],
)
def test_status(command, path, flags, status):
    printed = command("check", path, *flags.split(), status=status)
    assert ("FAIL" in printed) == bool(status)


def test_output(command):
    assert_expected_inline(
        command("check", TROUBLED, REQUIRE, "--max-rerecordings", 2, status=1),
        """\
ok   require-cudagraphs 2/0 inference: replayed 5 times in 15 calls
ok   max-rerecordings 0/0 inference: 0 recaptures, limit 2
ok   max-rerecordings 1/0 inference: 0 recaptures, limit 2
FAIL require-cudagraphs 0/0 inference: partial
     cpu_input at graph_cases.py:85: an input is on the host: gate.weight (aten._to_copy)
       Fix: Move it to the GPU before the call. A module's .to() moves only registered parameters and buffers.
FAIL require-cudagraphs 1/0 inference: disabled
     input_mutation at graph_cases.py:75: the graph overwrites an input: first, second (cases.bump_both)
       Fix: Return new tensors, or keep each input at one address and call torch._dynamo.mark_static_address on it.
FAIL max-rerecordings 2/0 inference: 4 recaptures, limit 2: 4 for a new value of dimension 1 of tokens
3 of 6 checks failed
""",
    )


def test_captures_and_pools_on_the_terminal(command):
    assert_expected_inline(
        command("report", TROUBLED, "--cudagraphs", status=0),
        """\
Compiled graphs that ran: 3

CUDA graphs    line                status    calls  warm-ups  captures  replays  ungraphed
0/0 inference  graph_cases.py:96   partial       4         1         1        2          -
1/0 inference  graph_cases.py:74   disabled      4         -         -        -          4
2/0 inference  graph_cases.py:106  replayed     15         5         5        5          -
0/0 inference: cpu_input at graph_cases.py:85: an input is on the host: gate.weight (aten._to_copy)
  Fix: Move it to the GPU before the call. A module's .to() moves only registered parameters and buffers.
1/0 inference: input_mutation at graph_cases.py:75: the graph overwrites an input: first, second (cases.bump_both)
  Fix: Return new tensors, or keep each input at one address and call torch._dynamo.mark_static_address on it.
2/0 inference: captured again, 4 for a new value of dimension 1 of tokens

Captures of 0/0 inference  partition     added      pool   live  sizes
first                              0  34.0 MiB  34.0 MiB  256 B  -

Captures of 2/0 inference  partition      added       pool       live  sizes
first                              0   92.0 MiB  318.0 MiB  256.0 KiB  dimension 1 of tokens = 128
size                               0        0 B  318.0 MiB  512.0 KiB  dimension 1 of tokens = 256
size                               0        0 B  318.0 MiB    1.0 MiB  dimension 1 of tokens = 512
size                               0   64.0 MiB  318.0 MiB    2.0 MiB  dimension 1 of tokens = 1024
size                               0  128.0 MiB  318.0 MiB    4.0 MiB  dimension 1 of tokens = 2048

Pool (0, 2): 318.0 MiB reserved, which max_memory_allocated leaves out under replay
Graph                        needs  mostly for
2/0 inference            165.0 MiB  (root) 128.0 MiB, up 32.0 MiB, down 5.0 MiB
2/0 inference compiling  108.0 MiB  (root) 76.0 MiB, up 32.0 MiB
0/0 inference             32.0 MiB  first 32.0 MiB, (no module) 256 B, (root) 256 B
""",
    )


def test_report_shows_the_pool_by_graph_and_module(command):
    assert_expected_inline(
        command("report", REPLAYED, status=0).split("\n\n", 3)[3],
        """\
By pool  most reserved  most live  reserved at the end  live at the end
(0, 1)       418.0 MiB  348.0 MiB            418.0 MiB              0 B
default       44.0 MiB   24.0 MiB             44.0 MiB         20.0 MiB

Pool (0, 1): 418.0 MiB reserved, which max_memory_allocated leaves out under replay
Graph                       needs  mostly for
0/0 backward compiling  348.0 MiB  (root) 316.0 MiB, down 32.0 MiB
0/0 forward compiling   348.0 MiB  (root) 316.0 MiB, up 32.0 MiB
0/0 backward            304.0 MiB  (root) 256.0 MiB, down 40.0 MiB, (no module) 8.0 MiB
0/0 forward             169.0 MiB  (root) 128.0 MiB, up 32.0 MiB, down 5.0 MiB

CUDA graphs   line                status    calls  warm-ups  captures  replays  ungraphed
0/0 forward   graph_cases.py:106  replayed      6         1         1        4          -
0/0 backward  graph_cases.py:106  replayed      6         1         1        4          -
""",
    )
    counts, report = json.loads((REPLAYED / "counts.json").read_text()), report_of(REPLAYED)
    assert sum(each["recordings"] + each["replays"] for each in report["cudagraphs"]) == counts["graph_launches"]
    (pool,) = report["devices"][0]["pools"]
    added = sum(capture["added_bytes"] for each in report["cudagraphs"] for capture in each["captures"])
    assert pool["reserved_bytes"] == added == counts["pool_bytes"]
    (forward,) = (each for each in pool["graphs"] if each["compile_context"] == "0/0 forward")
    assert bytes_by(forward["at_peak"], "role")["saved_activation"] == 4096 * 8192 * 4
    assert sum(group["bytes"] for group in forward["groups"]) == forward["peak_bytes"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((REPLAYED,), "nothing to check: give --require-cudagraphs"),
        ((REPLAYED, "--allow", "cpu_op"), "nothing to check: give"),
        ((BYPASSED, "--max-rerecordings", 0), "no graph had CUDA graphs"),
        ((REPLAYED, REQUIRE, "--allow", "alocator_bypased"), "the nearest is 'allocator_bypassed'"),
        ((REPLAYED, "--expect", "CPU-GRAPH"), "the nearest is 'cpu_graph'"),
        ((REPLAYED, "--expect", ""), "unknown reason code ''"),
        ((REPLAYED, REQUIRE, "--allow", "not_observed"), "cannot be allowed"),
        ((REPLAYED, "--max-rerecordings", -1), "0 or more"),
        (("missing.imem", REQUIRE), "no such recording"),
        ((REPLAYED, REQUIRE, "--junit", "."), "cannot write .: Is a directory"),
        ((REPLAYED, REQUIRE, "--config", "missing.toml"), "missing.toml: No such file"),
    ],
)
def test_refusals(command, words, message):
    assert message in command("check", *words, status=2)


@pytest.mark.parametrize(
    ("edit", "status", "message"),
    [
        (without("decision"), 2, "no compiled graph"),
        (without("end"), 1, "the job died, or still runs"),
        (changing("decision", replays=0), 1, "replayed 0 times"),
        (changing("decision", status="partial"), 1, "partial"),
        (changing("decision", status="from a later release"), 1, "from a later release"),
        (changing("decision", reasons=[{"code": 1}]), 2, "damaged at line"),
        (changing("decision", captures="none"), 2, "'captures' is of the wrong type"),
    ],
)
def test_no_pass_without_evidence(command, tmp_path, edit, status, message):
    assert message in command("check", edited(REPLAYED, tmp_path / "edited", edit), REQUIRE, status=status)


def test_backward_answers_only_through_its_forward(command, tmp_path):
    def edit(line):
        if line["type"] == "decision" and line["graph"] == "backward":
            line["reasons"][0]["code"] = "forward_disabled"
        return line

    path = edited(BYPASSED, tmp_path / "edited", edit)
    assert command("check", path, REQUIRE, status=1).count("FAIL") == 1
    command("check", path, REQUIRE, "--allow", "allocator_bypassed", status=0)


def test_every_rank_is_checked(command, tmp_path):
    edited(REPLAYED, tmp_path / "run/rank-0", lambda line: line)
    edited(BYPASSED, tmp_path / "run/rank-1", changing("process", rank=1))
    printed = command("check", "run", REQUIRE, status=1)
    assert re.findall(r"^(\w+) .* rank (\d)", printed, flags=re.M) == [("ok", "0")] * 2 + [("FAIL", "1")] * 2
    edited(FIXTURES / "gpu.imem", tmp_path / "run/rank-2", changing("process", rank=2))
    assert "rank 2 has no compiled graph" in command("check", "run", REQUIRE, status=2)


def test_junit_has_a_case_for_each_outcome_and_keeps_text_text(command, tmp_path):
    hostile = '<a>&"]]>\x1b[31m\x00\ud800[bold]\n'
    cause = {"code": "other", "message": hostile, "source": hostile, "fix": hostile}
    path = edited(BYPASSED, tmp_path / "edited", changing("decision", compile_id=hostile, reasons=[cause]))
    printed = command("check", path, REQUIRE, "--expect", "cpu_op", "--junit", "out/junit.xml", status=1)
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("testcase/failure"))) == ("3", "3", 3)
    escaped = r'<a>&"]]>\x1b[31m\x00\ud800[bold]\n'
    assert suite[0].get("name") == f"{escaped} forward"
    for text in (printed, suite[0][0].text, command("report", path, "--cudagraphs", status=0)):
        assert escaped in text
        assert "\x1b" not in text


def test_junit_of_an_earlier_run_does_not_outlive_a_refusal(command):
    command("check", REPLAYED, REQUIRE, "--junit", "junit.xml", status=0)
    assert ElementTree.parse("junit.xml").getroot().attrib == {"tests": "2", "failures": "0", "errors": "0"}
    command("check", "missing.imem", REQUIRE, "--junit", "junit.xml", status=2)
    assert "no such recording" in ElementTree.parse("junit.xml").find(".//error").get("message")


def test_settings_come_from_the_nearest_pyproject_and_flags_replace_them(command, tmp_path, monkeypatch):
    settings = """
        [tool.inductor-mem]
        require-cudagraphs = true
        allow = ["cpu_input", "input_mutation"]
        max-rerecordings = 4
        junit = "junit.xml"
    """
    write_script(tmp_path, settings, "pyproject.toml")
    (tmp_path / "part").mkdir()
    write_script(tmp_path / "part", "[project]\nname = 'part'", "pyproject.toml")
    monkeypatch.chdir(tmp_path / "part")
    assert f"with settings from {tmp_path / 'pyproject.toml'}" in command("check", TROUBLED, status=0)
    assert (tmp_path / "junit.xml").exists()
    command("check", TROUBLED, "--allow", "cpu_input", status=1)
    command("check", TROUBLED, "--allow", "cpu_input", "--no-require-cudagraphs", status=0)
    command("check", TROUBLED, "--max-rerecordings", 0, status=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("require-cudagraph = true", "the nearest is 'require-cudagraphs'"),
        ('require-cudagraphs = "no"', "must be true or false"),
        ('allow = "cpu_op"', "must be a list of strings"),
        ("expect = [1]", "must be a list of strings"),
        ("max-rerecordings = true", "must be a whole number"),
        ('allow = ["cpu_ops"]', "the nearest is 'cpu_op'"),
        ("allow = [", "is not valid TOML"),
    ],
)
def test_bad_settings_name_their_file(command, tmp_path, line, message):
    write_script(tmp_path, f"[tool.inductor-mem]\n{line}\n", "pyproject.toml")
    printed = command("check", REPLAYED, REQUIRE, status=2)
    assert message in printed
    assert "pyproject.toml" in printed


def test_check_imports_no_torch_and_fails_though_nobody_reads():
    script = f"""if True:
        import os, sys
        from inductor_mem.cli import main
        reader, writer = os.pipe()
        os.close(reader), os.dup2(writer, 1)
        print(main(["check", {str(BYPASSED)!r}, {REQUIRE!r}]), "torch" in sys.modules, file=sys.stderr)
    """
    for buffering in ((), ("-u",)):
        assert python(*buffering, "-c", script).stderr.split() == ["1", "False"]


JOB = """
    import sys, torch
    compiled = torch.compile(lambda x: x @ x, mode=sys.argv[1])
    for _ in range(3):
        compiled(torch.ones(4, 4))
    sys.exit(int(sys.argv[2]))
"""


def test_cpu_run_fails_and_says_why(tmp_path):
    cli("run", write_script(tmp_path, JOB), "default", 0, cwd=tmp_path)
    printed = cli("check", "run.imem", REQUIRE, cwd=tmp_path, status=1).stdout
    assert re.findall(r"^     (\w+)", printed, flags=re.M) == ["not_requested", "cpu_graph"]


@pytest.mark.slow
def test_ci_script(tmp_path):
    job = write_script(tmp_path, JOB)

    def run(*words):
        command = [PROJECT / "scripts" / "ci-cudagraphs.sh", *map(str, words)]
        environment = {**os.environ, "PYTHON": sys.executable}
        outcome = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        return outcome.returncode, outcome.stdout

    status, printed = run(job, "reduce-overhead", 0)
    assert (status, "FAIL require-cudagraphs 0/0 inference: disabled\n     cpu_graph" in printed) == (1, True)
    assert "cpu_graph" in (tmp_path / "inductor-mem-results" / "junit.xml").read_text()
    assert run("--allow", "cpu_graph", "--", job, "reduce-overhead", 0)[0] == 0
    assert run("--allow", "cpu_graph", "--", job, "reduce-overhead", 7)[0] == 7
    assert run("--allow", "cpu_graph", "--", write_script(tmp_path, "pass", "idle.py"))[0] == 2


def test_fixture_sees_only_its_own_test(tmp_path):
    suite = """
        import pytest, torch
        from inductor_mem.testing import skip_if_allocator_bypassed
        compiled = torch.compile(lambda x: x @ x, backend="inductor_mem", mode="reduce-overhead")

        @skip_if_allocator_bypassed
        def test_on_cpu(cudagraphs):
            compiled(torch.ones(2, 2))
            cudagraphs.assert_reason("cpu_graph")
            cudagraphs.assert_replayed(allow="cpu_graph")
            with pytest.raises(AssertionError, match="cpu_graph: the graph does no work on a GPU"):
                cudagraphs.assert_replayed()
            with pytest.raises(AssertionError, match="found cpu_graph"):
                cudagraphs.assert_reason("cpu_op")
            with pytest.raises(ValueError, match="the nearest is 'cpu_graph'"):
                cudagraphs.assert_replayed(allow=["cpu_grph"])

        def test_that_runs_nothing(cudagraphs):
            assert cudagraphs.decisions() == []
            with pytest.raises(AssertionError, match="no compiled graph"):
                cudagraphs.assert_replayed(allow=["cpu_graph"])
    """
    suite_file = write_script(tmp_path, suite, "test_theirs.py")
    assert "2 passed" in python("-m", "pytest", "--strict-markers", suite_file, cwd=tmp_path).stdout


def test_plugin_costs_other_suites_no_torch(tmp_path):
    suite = """
        import sys
        def test_unrelated():
            assert "inductor_mem.testing" in sys.modules and "torch" not in sys.modules
    """
    assert "1 passed" in python("-m", "pytest", write_script(tmp_path, suite, "test_theirs.py"), cwd=tmp_path).stdout

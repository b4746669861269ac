import concurrent.futures
import shutil

import pytest
import torch
from helpers import cli, report_of, run_script, write_script

from inductor_mem.native import build, cache, toolchain
from inductor_mem.native.compiler import BuildError


@pytest.fixture
def counting_compiler(tmp_path, monkeypatch):
    """Takes a moment, writes an empty library, and counts how often it links."""
    script = """
        #!/bin/sh
        [ "$1" = --version ] && exit 0
        case "$*" in *" -c "*) ;; *) echo run >> "$0.runs" ;; esac
        sleep 0.3
        while [ "$1" != -o ]; do shift; done
        : > "$2"
    """
    compiler = write_script(tmp_path, script, "compiler")
    compiler.chmod(0o755)
    monkeypatch.setenv("INDUCTOR_MEM_CXX", str(compiler))
    monkeypatch.setenv("INDUCTOR_MEM_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: (tmp_path / "compiler.runs").read_text().count("run")


def test_concurrent_first_uses_build_once_and_say_so(counting_compiler, capsys):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        libraries = set(pool.map(lambda _: build.build(), range(4)))
    assert (len(libraries), counting_compiler()) == (1, 1)
    assert capsys.readouterr().err.count("building the native library") == 1


def test_another_torch_or_other_sources_get_another_library(counting_compiler, monkeypatch, tmp_path):
    sources = shutil.copytree(cache.source_folder(), tmp_path / "csrc")
    libraries = [build.build()]
    monkeypatch.setattr(cache, "source_folder", lambda: sources)
    assert build.build() == libraries[0]
    (sources / "core" / "event.h").write_text("changed")
    libraries.append(build.build())
    monkeypatch.setattr(torch.version, "git_version", "another")
    libraries.append(build.build())
    assert len(set(libraries)) == counting_compiler() == 3


@pytest.mark.parametrize("kept", [0, 10])
def test_library_that_was_cut_short_is_built_again(counting_compiler, kept):
    library = build.build()
    whole = library.read_bytes()
    library.write_bytes(whole[:kept])
    assert (build.build().read_bytes(), counting_compiler()) == (whole, 2)


def test_library_that_does_not_load_is_named(counting_compiler):
    with pytest.raises(BuildError, match=r"native-\w+\.so does not load"):
        build.load()


def test_failing_compiler_leaves_a_log_and_no_library(tmp_path):
    compiler = write_script(tmp_path, '#!/bin/sh\n[ "$1" = --version ] || { echo "too old" >&2; exit 1; }', "cc")
    compiler.chmod(0o755)
    outcome = cli("build", status=2, INDUCTOR_MEM_CXX=compiler, INDUCTOR_MEM_CACHE_DIR=tmp_path)
    assert "must support C++20" in outcome.stderr
    assert "too old" in next(tmp_path.glob("*.log")).read_text()
    assert not list(tmp_path.glob("*.so"))


def test_without_a_compiler_the_job_runs_with_one_warning(tmp_path):
    script = """
        import torch, inductor_mem
        inductor_mem.config.tag_allocations = True
        with inductor_mem.record("run.imem"), inductor_mem.tag("train"):
            print(torch.compile(lambda x: x @ x, backend="inductor_mem")(torch.ones(2, 2)).sum().item())
            print(inductor_mem.get_memory_metadata(), inductor_mem.snapshot()["segments"])
    """
    outcome = run_script(tmp_path, script, INDUCTOR_MEM_CXX="no-such-compiler", INDUCTOR_MEM_STRICT=0)
    assert outcome.stdout.split() == ["8.0", "train", "[]"]
    assert outcome.stderr.count("InductorMemWarning") == 1
    assert "'no-such-compiler', which was not found; set it to a C++20 compiler" in outcome.stderr
    report = report_of(tmp_path / "run.imem")
    assert (report["devices"], [each["status"] for each in report["cudagraphs"]]) == ([], ["not_requested"])


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, though no GPU")
def test_cuda_headers_are_found_without_a_toolkit(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "-DINDUCTOR_MEM_CUDA" in toolchain.find_toolchain().compile_flags

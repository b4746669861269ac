"""`predict` on whole scripts. The oracles are torch's own counters, planted sizes, and peaks from a real H100."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys

import pytest
from helpers import FIXTURES, PROJECT, cli, pick, python, report_of, write_script

import inductor_mem
from inductor_mem.recording.simulation import Assumption
from inductor_mem.simulator import profiles

pytestmark = pytest.mark.cuda_build

GIB = 2**30
TRAINING = """
    import atexit, sys, torch; peaks = ("requested_bytes.all.peak", "reserved_bytes.all.peak")
    atexit.register(lambda: print(step, *map(torch.cuda.memory_stats().get, peaks)))
    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)).cuda()
    optimizer, kept = torch.optim.AdamW(model.parameters()), []
    call = torch.compile(model, mode="reduce-overhead") if "graphs" in sys.argv else model
    for step in range(int(sys.argv[1])):
        loss = call(torch.randn(512, 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.3f}", file=sys.stderr)
        if "branch" in sys.argv and loss > 10:
            torch.empty(2**27, device="cuda")
        kept += [torch.ones(2**20, device="cuda")] * ("leak" in sys.argv)
        if "save" in sys.argv:
            torch.save(model.state_dict(), "best.pt")
"""


@pytest.fixture
def predict(tmp_path):
    def run(source, *arguments, flags=(), **options):
        return cli("predict", *flags, write_script(tmp_path, source), *arguments, cwd=tmp_path, **options)

    return run


def last_line(outcome):
    return outcome.stderr.splitlines()[-1]


def assumptions_in(folder):
    return report_of(folder / "predicted.imem")["processes"][0]["simulated"]["assumptions"]


def test_an_operator_that_torch_compiles_on_first_use_leaves_no_doubt(predict):
    outcome = predict("import torch; torch.ones(8, device='cuda').erfinv_()", USE_PYTORCH_KERNEL_CACHE="0")
    assert last_line(outcome).startswith("inductor-mem: fits on")


def test_a_training_is_stopped_when_steady_and_every_command_says_that_it_is_simulated(predict, tmp_path, command):
    (tmp_path / "best.pt").write_text("trained")
    caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), tmp_path / "users-cache")
    outcome = predict(TRAINING, 10**6, "graphs", "save", flags=["--gpu", "L4"], CUDA_VISIBLE_DEVICES="", **caches)
    steps, peak, reserved = map(int, outcome.stdout.split())
    report, (_, card) = report_of(tmp_path / "predicted.imem"), profiles.find("l4")
    assert 4 < steps < 10
    assert f"stopped after {steps + 1} steps" in outcome.stderr
    assert f"first {steps + 1} steps ran" in outcome.stderr
    assert [pick(each, "device", "peak_bytes", "peak_reserved_bytes") for each in report["devices"]] == [
        ("cuda:0", peak, reserved)
    ]
    room = (card.total_bytes - card.context_bytes - reserved) / GIB
    assert f"fits on a simulated NVIDIA L4: peak {peak / 2**20:.1f} MiB, and {room:.1f} GiB of 22.0 GiB" in last_line(
        outcome
    )
    assert report["processes"][0]["simulated"]["gpu"] == "l4"
    assert [pick(each, "code", "source") for each in assumptions_in(tmp_path)] == [
        ("unchecked_card", None),
        ("made_up_value", "job.py:11"),
        ("made_up_value", "job.py:16"),
        ("stopped_early", None),
    ]

    assert (tmp_path / "best.pt").read_text() == "trained"
    assert "what the script wrote to best.pt is under predicted.imem/rank-0/written" in outcome.stderr
    assert sorted(each.name for each in tmp_path.iterdir()) == ["best.pt", "job.py", "predicted.imem"]

    for name in ("snapshot", "perfetto"):
        command("export", "predicted.imem", "--format", name, "-o", name, status=0)
    shown = [
        command("report", "predicted.imem", "--html", "page.html", status=0),
        command("report", "predicted.imem", "--cudagraphs", status=0),
        command("report", "snapshot", status=0),
        command("diff", "predicted.imem", FIXTURES / "gpu.imem", status=0),
        command(
            "check", "predicted.imem", "--require-cudagraphs", "--max-peak", "1GiB", "--allow=stopped_early", status=0
        ),
        *((tmp_path / name).read_text() for name in ("page.html", "perfetto")),
    ]
    assert ["simulated NVIDIA L4" in each for each in shown] == [True] * len(shown)


def test_a_branch_on_a_made_up_value_passes_only_if_its_line_is_allowed(predict, command):
    assert "cannot tell whether it fits" in last_line(predict(TRAINING, 3, "branch"))
    check = ("check", "predicted.imem", "--max-peak", "1GiB")
    assert "FAIL simulated rank 0: job.py:12: A made-up value" in command(*check, status=1)
    command(*check, "--allow", "job.py:11", status=1)
    command(*check, "--allow", "job.py:12", status=0)
    command(*check, "--allow", "src/job.py:*", status=0)


def test_a_leak_runs_long_enough_to_be_found(predict, command):
    verdict = last_line(predict(TRAINING, 10**6, "leak"))
    assert ("cannot tell" in verdict, "it leaks 4.0 MiB a step" in verdict) == (True, True)
    check = ("check", "predicted.imem", "--max-leak", "1MiB", "--device", "cuda", "--allow=stopped_early")
    assert "FAIL max-leak" in command(*check, status=1)


def test_a_check_does_not_pass_on_an_evaluation_that_the_early_stop_left_out(predict, command):
    script = TRAINING + "    torch.empty(2**30, device='cuda')\n"
    check = ("check", "predicted.imem", "--max-peak", "1GiB")
    assert "made-up" not in last_line(predict(script, 12))
    assert "FAIL simulated rank 0: The job was stopped after" in command(*check, status=1)
    command(*check, "--allow", "*:*", status=1)
    command(*check, "--allow", "stopped_early", status=0)
    predict(script, 12, flags=["--steps", "0"])
    assert "FAIL max-peak" in command(*check, status=1)


def test_fast_says_what_it_leaves_out_and_steps_0_runs_to_the_end(predict, tmp_path, command):
    assert predict(TRAINING, 20, "graphs", flags=["--fast", "--steps", "0"]).stdout.split()[0] == "19"
    assert [each["code"] for each in assumptions_in(tmp_path)] == ["fast", "made_up_value"]
    command("check", "predicted.imem", "--require-cudagraphs", status=0)


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
@pytest.mark.parametrize("fits", [True, False])
def test_the_card_is_full_at_its_size_less_the_context(predict, tmp_path, fits, settings):
    small = dataclasses.replace(profiles.find("h100")[1], total_bytes=6 * GIB, context_bytes=GIB)
    (tmp_path / "small.toml").write_text(small.as_toml())
    script = "import sys, torch; torch.empty(int(sys.argv[1]), dtype=torch.uint8, device='cuda')"
    size = 5 * GIB + (not fits)
    outcome = predict(script, size, flags=["--gpu", "small.toml"], status=not fits, PYTORCH_ALLOC_CONF=settings)
    assert last_line(outcome).startswith("inductor-mem: fits" if fits else "inductor-mem: does not fit")
    assert ("0 B of 6.0 GiB left" if fits else "asked for 5.0 GiB more") in last_line(outcome)


@pytest.mark.parametrize(("limit", "verdict"), [(9, "limit"), (10.5, "fragmentation")])
def test_waste_is_not_blamed_for_a_request_that_the_jobs_limit_would_refuse_anyway(predict, tmp_path, limit, verdict):
    small = dataclasses.replace(profiles.find("h100")[1], total_bytes=12 * GIB, context_bytes=GIB)
    (tmp_path / "small.toml").write_text(small.as_toml())
    script = """
        import sys, torch
        torch.cuda.set_per_process_memory_fraction(float(sys.argv[1]) / 12)
        torch.empty(8 << 30, dtype=torch.uint8, device="cuda")
        kept = torch.empty(6 << 30, dtype=torch.uint8, device="cuda")
        torch.empty(4 << 30, dtype=torch.uint8, device="cuda")
    """
    outcome = predict(script, limit, flags=["--gpu", "small.toml"], status=1)
    assert f"own limit allows {limit:.1f} GiB" in last_line(outcome)
    assert inductor_mem.analyze(tmp_path / "predicted.imem", device="cuda").devices[0].ooms[0].verdict == verdict
    if verdict == "fragmentation":  # its fix works
        predict(script, limit, flags=["--gpu", "small.toml"], PYTORCH_ALLOC_CONF="expandable_segments:True")


def test_a_job_that_catches_its_failures_does_not_fit(predict, command):
    script = """
        import contextlib, torch
        with contextlib.suppress(torch.OutOfMemoryError):
            pair = [torch.empty(50 << 30, dtype=torch.uint8, device="cuda") for _ in range(2)]
    """
    assert last_line(predict(script)).startswith("inductor-mem: does not fit")
    assert "the peak at least 100.0 GiB" in command("check", "predicted.imem", "--max-peak", "70GiB", status=1)


def test_a_job_that_never_ends_meets_the_time_limit(predict, command):
    predict("import torch")  # so that nothing is left to build
    outcome = predict(
        "import torch\nwhile True: torch.ones(1, device='cuda')", flags=["--time-limit", "12"], status=124
    )
    assert "cannot tell whether it fits" in last_line(outcome)
    assert "time limit of 12 s" in command("check", "predicted.imem", "--max-peak", "1GiB", status=1)


@pytest.mark.parametrize(
    ("work", "library"),
    [
        ("x.to_sparse_csr() @ x", "cuSPARSE"),
        ("torch.linalg.eig(x)", "cuSOLVER"),
        ("assert ctypes.CDLL('libcudart.so.' + torch.version.cuda[:2]).cudaFree(0) == 0", "inside libcudart"),
        ("ctypes.CDLL(None).exit(ctypes.CDLL('libcuda.so.1').cuMemAllocManaged() > 0)", "cuMemAllocManaged"),
    ],
)
def test_what_is_not_modelled_is_named_with_its_line(predict, work, library):
    outcome = predict(f"import ctypes, torch\nx = torch.eye(8, device='cuda')\n{work}", status=2)
    assert "Traceback" not in outcome.stderr
    assert [
        each for each in ("does not model", library, "job.py:3", "real GPU") if each not in last_line(outcome)
    ] == []


def test_a_job_that_goes_on_after_a_refusal_does_not_pass(predict, command):
    predict("import torch\ntry: torch.linalg.eig(torch.eye(8, device='cuda'))\nexcept RuntimeError: pass")
    printed = command("check", "predicted.imem", "--max-peak", "1GiB", status=1)
    assert ("is not modelled" in printed, "real value" in printed) == (True, False)


def test_several_devices_and_pinned_memory_but_no_gpu_for_a_child(predict, tmp_path, command):
    script = """
        import subprocess, sys, torch
        x = torch.arange(2**18).pin_memory()
        print(torch.cuda.device_count(), x.is_pinned(), x.to(0, non_blocking=True).to(1).sum().item() == x.sum().item())
        for child in ("on_cpu.py", "asks.py", "uses.py"):
            subprocess.run([sys.executable, child])
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: torch.cuda.is_available()))
    """
    write_script(
        tmp_path, "import torch; torch.manual_seed(0); torch.utils.data.DataLoader([0]).__iter__()", "on_cpu.py"
    )
    write_script(tmp_path, "import torch; print(torch.cuda.is_available())", "asks.py")
    write_script(tmp_path, "import torch; torch.ones(1, device='cuda')", "uses.py")
    outcome = predict(script, flags=["--devices", "2"])
    assert sorted(outcome.stdout.splitlines()) == ["2 True True", "False"]
    assert "cannot tell whether it fits on a simulated NVIDIA H100 80GB HBM3 (cuda:" in last_line(outcome)
    assert [each["device"] for each in report_of(tmp_path / "predicted.imem")["devices"]] == ["cuda:0", "cuda:1"]
    assert [pick(each, "code", "source") for each in assumptions_in(tmp_path)] == [
        ("gpu_in_child", "asks.py:1"),
        ("gpu_in_child", "uses.py:1"),
    ]
    check = ("check", "predicted.imem", "--max-peak", "1GiB")
    command(*check, "--allow", "asks.py:1", status=1)
    command(*check, "--allow", "asks.py:1,uses.py:1", status=0)
    command(*check, "--ignore-children", status=0)


def doubted_lines(folder):
    doubts = [each for each in assumptions_in(folder) if each["needs_allowance"]]
    return [each["user_source"] or each["source"] for each in doubts]


def marked_lines(folder, mark):
    lines = (folder / "job.py").read_text().splitlines()
    return [f"job.py:{number}" for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}")]


def test_a_flag_after_the_script_is_pointed_out(predict):
    assert "--gpu comes after the script" in predict("", "--gpu", "l4").stderr


def test_weights_that_were_left_uninitialized_are_made_up_on_the_host_too(predict, tmp_path):
    script = """
        import torch  # It has --steps of its own.
        first, last = torch.nn.Linear(512, 512), torch.nn.Linear(8192, 8192)
        first.weight.sum().item(), last.bias.sum().item()
        weight = torch.nn.init.trunc_normal_(last.weight).detach()
        part = weight[:64]
        torch.cat([part, part]).div(2).half().cuda(), torch.zeros_like(part[0]), part[0].cuda()
        torch.ones(8192).view_as(part[0]).tolist()
        size = lambda value: 2**20 * int(min(abs(value), 8))
        torch.empty(size(part.abs().sum(1)[0]), device="cuda")  # made up
        torch.empty(size(part[0, 0].item()), device="cuda")  # made up
        torch.empty(size(part[1].tolist()[0]), device="cuda")  # made up
        torch.empty(size(part[2:4].numpy().max()), device="cuda")  # made up
        torch.empty(size(part[4].cuda().sum().item()), device="cuda")  # made up
        assert part[5, 0].item() < 1e9
    """
    assert "comes after the script" not in predict(script, "--steps", "1").stderr
    assert doubted_lines(tmp_path) == marked_lines(tmp_path, "made up")


@pytest.mark.parametrize(
    ("allowance", "is_allowed"), [("src/job.py:9", True), ("job.py:8", False), ("job.py:*", False)]
)
def test_a_line_of_a_library_is_allowed_by_the_very_line_that_called_it(allowance, is_allowed):
    assert Assumption("made_up_value", "", "amp.py:95", "job.py:9", True).is_allowed_by([allowance]) == is_allowed


RANKS = """
    import resource, sys, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    def train(rank, how, layers, width):
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(layers)))
        for each in (*model, model) if how == "fsdp" else ():
            fully_shard(each)
        model = model if how == "fsdp" else torch.nn.parallel.DistributedDataParallel(model.bfloat16().cuda())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            model(torch.ones(8, width, device="cuda", dtype=next(model.parameters()).dtype)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()
        print(dist.get_world_size(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)

    torch.multiprocessing.spawn(train, (sys.argv[1], int(sys.argv[2]), 8192), nprocs=8)
"""


@pytest.mark.parametrize(("how", "layers", "share"), [("fsdp", 400, 4 / 64), ("ddp", 32, 2)])
@pytest.mark.exhaustive("ddp-32-2")
def test_one_rank_of_64_with_a_model_that_takes_no_ram(predict, tmp_path, command, how, layers, share):
    """The larger model has 100 GiB of weights."""
    ranks, resident = map(int, predict(RANKS, how, layers, flags=["--ranks", "64"]).stdout.split())
    assert ranks == 64
    assert resident < 2 * GIB
    (device,) = inductor_mem.analyze(tmp_path / "predicted.imem", step=2).devices
    state = sum(each.bytes for each in device.peak.holders if each.label.role == "optimizer_state")
    assert state == 2 * layers * 8192**2 * share
    command("check", "predicted.imem", "--max-peak", "80GiB", status=0)


def test_from_pretrained_with_a_config_alone(predict, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 128256, **sizes}))
    script = """
        import resource, torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(".", dtype=torch.bfloat16).cuda()
        print(model.num_parameters(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    """
    parameters, resident = map(int, predict(script).stdout.split())
    assert (parameters, resident < 2 * GIB) == (8_030_261_248, True)
    assert report_of(tmp_path / "predicted.imem")["devices"][0]["peak_bytes"] == pytest.approx(2 * parameters, rel=1e-6)


def test_choices_by_timing_are_stated(predict, tmp_path):
    script = """
        import torch
        torch.backends.cudnn.benchmark = True
        torch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(2, 8, 16, 16, device="cuda"))
        a, b = (torch.ones(4096, size, device="cuda", dtype=torch.bfloat16) for size in (4096, 4097))
        torch.compile(torch.mm, options={"shape_padding": True})(a, b)
    """
    predict(script, flags=["--fast"])
    timed = [each["message"].split()[0] for each in assumptions_in(tmp_path) if each["code"] == "timed_choice"]
    assert timed == ["cudnn.benchmark", "Inductor"]


def test_padding_pays_where_it_clearly_does_on_a_real_h100(tmp_path):
    lines = cli("predict", PROJECT / "benchmarks" / "padding_choices.py", cwd=tmp_path).stdout.splitlines()
    assert lines[-1] == "clear: 65 of 65 agree"


def test_inductor_asks_no_real_card_for_its_speed(predict, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\necho 1\n")
    tool.chmod(0o755)
    script = """
        import torch
        a, b = (torch.ones(4096, size, device="cuda", dtype=torch.bfloat16) for size in (4096, 4097))
        torch.compile(torch.mm, options={"shape_padding": True})(a, b)
        print(torch._utils_internal.max_clock_rate())
    """
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert predict(script, flags=["--fast", "--gpu", "l40s"], PATH=path).stdout.split() == ["2520"]
    assert not (tmp_path / "asked").exists()


REAL = json.loads((FIXTURES / "real_peaks.json").read_text())


LIBRARY_JOBS = ["qlora_paged", "dpo_lora", "audio_stft", "fourier_operator"]


@pytest.mark.parametrize("job", ["unet", "llama_eager_accumulating", "llama_lora", "gpt2_trainer", *LIBRARY_JOBS])
@pytest.mark.exhaustive("llama_eager_accumulating", "llama_lora")
def test_peaks_are_those_of_a_real_h100(tmp_path, job):
    """These jobs allocate alike from torch 2.11 to 2.14. Releases of Transformers change what a model allocates."""
    if job != "unet" and importlib.metadata.version("transformers") != REAL["versions"]["transformers"]:
        pytest.skip(f"the real peaks are those of {REAL['versions']}")
    if job in LIBRARY_JOBS and not all(map(importlib.util.find_spec, ("bitsandbytes", "trl"))):
        pytest.skip("needs bitsandbytes and TRL")
    script = PROJECT / "benchmarks" / ("library_jobs.py" if job in LIBRARY_JOBS else "prediction_jobs.py")
    cli("predict", "--steps", "0", "--skip-weights", script, job, cwd=tmp_path)
    (device,), real = report_of(tmp_path / "predicted.imem")["devices"], REAL["peaks"][job]
    assert device["peak_bytes"] == pytest.approx(real["requested"], rel=0.001)
    assert device["peak_reserved_bytes"] == pytest.approx(real["reserved"], rel=0.01)


def test_workspaces_that_are_computed_here_are_those_of_a_real_h100(tmp_path):
    """The libraries size the others themselves, and differently in each release."""
    found = json.loads(cli("predict", PROJECT / "benchmarks" / "workspaces.py", "--here", cwd=tmp_path).stdout)
    real = json.loads((FIXTURES / "real_workspaces.json").read_text())
    ours = [name for name in real if "fft" in name or "ctc" in name]
    assert len(ours) == 31
    assert {name: found[name][0] for name in ours} == pytest.approx({name: real[name] for name in ours}, rel=0.01)


def test_the_ci_script_gates_without_a_gpu(tmp_path):
    script = write_script(tmp_path, TRAINING)
    environment = {**os.environ, "INDUCTOR_MEM_GPU": "a100-40gb", "PYTHON": sys.executable}
    command = [PROJECT / "scripts" / "ci-cudagraphs.sh", "--max-peak=100MiB", "--", script, "9", "graphs"]
    outcome = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    verdicts = [line.split()[:2] for line in outcome.stdout.splitlines() if line.startswith(("ok  ", "FAIL"))]
    assert verdicts == [*[["ok", "require-cudagraphs"]] * 2, ["ok", "simulated"], ["FAIL", "max-peak"]]
    assert outcome.returncode == 1


def test_the_pytest_plugin_without_a_gpu(tmp_path):
    tests = """
        import pytest, torch

        @pytest.mark.parametrize("limit", ["3MiB", "5MiB"])
        def test_budget(memory_budget, limit):
            with memory_budget(limit):
                torch.ones(2**20, device="cuda")

        @pytest.mark.parametrize("allow", [(), "test_job.py:13"], ids=["strict", "allowed"])
        def test_graphs(cudagraphs, allow):
            compiled = torch.compile(lambda x: x @ x, backend="inductor_mem", mode="reduce-overhead")
            for _ in range(4):
                result = compiled(torch.ones(512, 512, device="cuda"))
                assert result.sum() >= 0
            cudagraphs.assert_replayed(allow=allow)
    """
    write_script(tmp_path, tests, "test_job.py")
    printed = python("-m", "pytest", "--simulate-gpu", "h200", cwd=tmp_path, status=1).stdout
    failed = [line.split()[1].partition("::")[2] for line in printed.splitlines() if line.startswith("FAILED")]
    assert failed == ["test_budget[3MiB]", "test_graphs[strict]"]
    assert [
        each
        for each in ("simulated NVIDIA H200", "1.0 MiB over 3.0 MiB", "2 passed", "not protected")
        if each not in printed
    ] == []


CARD_OF_EACH_ARCHITECTURE = {profiles.find(name)[1].capability: name for name in profiles.names()}


@pytest.mark.parametrize("card", CARD_OF_EACH_ARCHITECTURE.values())
@pytest.mark.exhaustive("t4", "rtx3090")
def test_every_architecture_runs_the_kernels_that_ask_which_one_it_is(predict, card):
    script = """
        import torch
        tokens = torch.randint(1000, (1 << 21,), device="cuda")
        tokens.sort(), tokens.cumsum(0), tokens.topk(5)
        embedding = torch.nn.Embedding(1000, 64, device="cuda", dtype=torch.bfloat16)
        query = embedding(tokens[:8192].view(2, 4, 1024))
        torch.nn.functional.scaled_dot_product_attention(query, query, query).sum().backward()
    """
    assert "inductor-mem: fits on" in last_line(predict(script, flags=["--gpu", card]))

"""`fits` needs evidence, and a read that changes nothing needs no allowance. Each doubtful job has a clean twin."""

import dataclasses
import textwrap

import pytest
import value_jobs
from helpers import cli, report_of, write_script

from inductor_mem.simulator import profiles

pytestmark = pytest.mark.cuda_build

GIB = 2**30
FITS, DOES_NOT_FIT, CANNOT_TELL = "fits", "does not fit", "cannot tell"
HEAD = """import io, math, sys, torch, torch.distributed as dist
take = lambda size: torch.empty(int(size), dtype=torch.uint8, device="cuda")
model = torch.nn.Linear(512, 512).cuda()
optimizer = torch.optim.SGD(model.parameters())
def step(rows=512):
    loss = model(torch.randn(rows, 512, device="cuda")).square().mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad()
    return loss.detach()
"""


@pytest.fixture
def verdict(tmp_path):
    """Return the verdict, and the codes that stand against it. The last line, the JSON and `check` must agree."""

    def run(source, *flags, status=0):
        script = write_script(tmp_path, HEAD + textwrap.dedent(source).lstrip("\n"))
        last = cli("predict", *flags, script, cwd=tmp_path, status=status).stderr.splitlines()[-1]
        found = report_of(tmp_path / "predicted.imem")["processes"][0]["simulated"]
        assert last.startswith(f"inductor-mem: {found['verdict']} ")
        doubts = sorted({each["code"] for each in found["assumptions"] if each["needs_allowance"]} - {"stopped_early"})
        check = ("check", "predicted.imem", "--max-peak", "1TiB", "--allow", "stopped_early")
        cli(*check, cwd=tmp_path, status=int(bool(doubts or status)))
        return found["verdict"], *doubts

    return run


@pytest.mark.parametrize("steps", [0, 1])
def test_a_job_that_only_accumulates_gradients_is_told_so(tmp_path, steps):
    work = f"for _ in range(3): model(model.weight).sum().backward()\nfor _ in range({steps}): optimizer.step()"
    last = cli("predict", write_script(tmp_path, HEAD + work), cwd=tmp_path).stderr.splitlines()[-1]
    assert ("no optimizer step ran" in last) == (steps == 0)


DOUBT = (CANNOT_TELL, "made_up_value")
READS = {
    "through an object": ("logger.log(step().item())\nif logger.last > 1e-6: take(2**30)", DOUBT),
    "logged": ("logger.log(step().item())\ntake(2**30)", (FITS,)),
    "length of text": ("take(len(str(model(model.weight).argmax(1).tolist())) << 20)", DOUBT),
    "a narrow range": ("if 71 < float(str(step().item() / 2)) < 72: take(2**30)", DOUBT),
    "a range in two tests": ("loss = step().item()\nif loss > 71:\n    if loss < 72: take(2**30)", DOUBT),
    "compared in compiled code": (
        "double = torch.compile(lambda x: x * (2 if len(x) > 9 else 3), backend='eager', fullgraph=True)\n"
        "for _ in range(2): double(model.weight); logger.log(step().item())",
        (FITS,),
    ),
    "a range that only prints": ("if 71 < step().item() / 2 < 72: print('odd')", (FITS,)),
    "through a file": ("torch.save(step(), 'a.pt')\nif torch.load('a.pt', map_location='cpu') > 9: take(2**30)", DOUBT),
    "behind an exit": ("loss = step()\nif loss > 1e3: sys.exit()\nif loss < -1: take(2**30)", DOUBT),
    "a flag in a byte": ("for _ in range(3):\n    if not model.weight.isinf().any().byte().item(): step()", (FITS,)),
    "a flag that skips steps": (
        "for _ in range(40):\n    loss = model(model.weight).sum(); loss.backward()\n"
        "    if not loss.isinf(): optimizer.step()\n    optimizer.zero_grad()\nprint(loss.item())",
        (FITS,),
    ),
    "a size in a byte": ("take(step().byte().item() << 23)", DOUBT),
    "a mask": ("x = torch.randn(2**22, device='cuda'); x[x > 0].repeat(16)", DOUBT),
    "below the peak": ("take(2**30)\nif step() > 1: torch.empty(2**23, device=0)", (FITS, "value_below_peak")),
    "an exit that zeros take": ("for _ in range(3):\n    if step() < 0.01: break\n    take(2**30)", (FITS,)),
    "behind that exit": ("for _ in range(3):\n    if step() < 0.01: break\n    if step() > 9: take(2**30)", DOUBT),
    "a division by zeros": ("first = step().item()\nprint(step().item() / first)", (FITS,)),
    "behind that division": ("if 1 / step().item() > 9: take(2**30)", DOUBT),
    "a loop that other values never end": ("step()\nwhile step().item() > 0.1: pass", (FITS,)),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.exhaustive(
    "a range in two tests", "a range that only prints", "compared in compiled code", "through a file"
)
@pytest.mark.exhaustive("behind an exit", "a division by zeros", "behind that division", "behind that exit")
@pytest.mark.exhaustive("through an object", "a narrow range")
def test_a_read_counts_if_other_values_take_more_memory(verdict, tmp_path, name):
    source, expected = READS[name]
    logger = "class Logger:\n    def log(self, value): self.last = value\nlogger = Logger()\n"
    assert verdict(logger + source) == expected
    if name == "an exit that zeros take":
        assert report_of(tmp_path / "predicted.imem")["devices"][0]["peak_bytes"] > GIB


def test_a_loop_with_a_scaler_logs_and_a_best_loss_needs_no_allowance(verdict):
    loop = """
        scaler, losses, best = torch.amp.GradScaler(), torch.zeros(100), math.inf
        for number in range(100):
            with torch.autocast("cuda", torch.float16):
                loss = model(torch.randn(512, 512, device="cuda")).square().mean()
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
            losses[number] = loss.item()
            print(math.exp(loss.item()), scaler.get_scale())
            if loss.item() < best:
                best = loss.item()
                torch.save(model.state_dict(), "best.pt")
    """
    assert verdict(loop) == (FITS,)


def test_a_failure_that_only_made_up_values_cause_is_not_certain(verdict):
    assert verdict("if step().item() < 0.5: take(2**40)", status=1) == (CANNOT_TELL, "value_ran_out")
    assert verdict("loss = step().item(); take(2**40)", status=1) == (DOES_NOT_FIT,)


def test_a_job_that_fails_with_any_values_keeps_its_status(verdict):
    assert verdict("loss = step().item(); sys.exit(5)", status=5)[0] == CANNOT_TELL


def test_without_its_conclusion_a_prediction_keeps_every_doubt(verdict, tmp_path):
    assert verdict("loss = step().item()") == (FITS,)
    (tmp_path / "predicted.imem" / "rank-0" / "conclusion.json").unlink()
    assert report_of(tmp_path / "predicted.imem")["processes"][0]["simulated"]["verdict"] == CANNOT_TELL


JOIN = "dist.init_process_group('cpu:gloo,cuda:nccl')\nrows = torch.tensor([1024])\n"
RANKS = {
    "alike": (JOIN + "dist.all_reduce(rows); print(rows); dist.barrier(); step()", "8", (FITS,)),
    "a size from the host": (JOIN + "dist.all_reduce(rows); take(rows << 17)", "8", DOUBT),
    "the last needs more": (JOIN + "take(2**30 * (dist.get_rank() == 7))", "8", (CANNOT_TELL, "other_ranks")),
    "the first needs more": (JOIN + "take(2**30 * (dist.get_rank() == 0))", "8", (FITS,)),
    "a pipeline": (JOIN + "dist.send(take(8), 3)", "8", (CANNOT_TELL, "other_ranks")),
    "another world": ("dist.init_process_group('nccl', rank=0, world_size=8)", "64", (CANNOT_TELL, "wrong_world")),
    "no world given": (JOIN, None, (CANNOT_TELL, "wrong_world")),
}


@pytest.mark.parametrize("name", RANKS)
def test_ranks(verdict, tmp_path, name):
    source, ranks, expected = RANKS[name]
    assert verdict(source, *(["--ranks", ranks] if ranks else [])) == expected
    if name == "a size from the host":
        assert report_of(tmp_path / "predicted.imem")["devices"][0]["peak_bytes"] == pytest.approx(GIB, rel=0.01)


def test_a_launcher_is_refused(tmp_path):
    refusal = cli("predict", write_script(tmp_path, ""), cwd=tmp_path, status=2, RANK=0, WORLD_SIZE=2).stderr
    assert "give --ranks 2" in refusal


@pytest.mark.parametrize(
    ("rows", "expected"), [("512", (FITS,)), ("512 << min(n // 4, 2)", (CANNOT_TELL, "still_changing"))]
)
def test_an_early_stop_counts_if_sizes_were_changing(verdict, rows, expected):
    assert verdict(f"for n in range(1000): step({rows})") == expected


@pytest.mark.parametrize(("room", "expected"), [(GIB // 2, CANNOT_TELL), (2 * GIB, FITS)])
def test_nccls_buffers_count_against_a_close_call(verdict, tmp_path, room, expected):
    card = profiles.find("h100")[1]
    (tmp_path / "card.toml").write_text(
        dataclasses.replace(card, total_bytes=card.context_bytes + GIB + room).as_toml()
    )
    assert verdict(JOIN + "take(2**30)", "--ranks", "1", "--gpu", "card.toml") == (expected,)


QUANTIZED = """
    import transformers
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin
    @register_quantization_config("mine")
    class Config(QuantizationConfigMixin):
        def __init__(self, **_): self.quant_method = "mine"
    @register_quantizer("mine")
    class Quantizer(HfQuantizer):
        is_trainable, is_serializable = False, lambda *_: False
    transformers.GPT2Config(n_layer=1, quantization_config=Config().to_dict()).save_pretrained("model")
    transformers.GPT2Model.from_pretrained("model").cuda()
"""
GENERATING = """
    import transformers
    config = transformers.GPT2Config(n_layer=1, eos_token_id=0, pad_token_id=1)
    prompt = torch.full((1, 4), 5, device="cuda")
    tokens = transformers.GPT2LMHeadModel(config).cuda().generate(prompt, max_new_tokens=12, do_sample=True)
    open("length", "w").write(str(tokens.shape[1]))
"""


def test_a_model_that_is_stored_quantized_needs_its_weights(verdict):
    assert verdict(QUANTIZED, "--skip-weights") == (CANNOT_TELL, "not_quantized")


def test_generation_runs_to_its_limit(verdict, tmp_path):
    assert verdict(GENERATING) == (FITS,)
    assert [each.read_text() for each in (tmp_path / "predicted.imem").rglob("length")] == ["16"]


FRAMEWORKS = {
    "Trainer": """
        import transformers
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=999))
        rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(32))] * 32
        often = dict(logging_steps=1, eval_steps=2, save_steps=2, eval_strategy="steps", load_best_model_at_end=True)
        arguments = transformers.TrainingArguments("out", max_steps=4, fp16=True, report_to="none", **often)
        transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train()
    """,
    "TRL": """
        import datasets, tokenizers, transformers, trl
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "end": 1}, "a"))
        words = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
        sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        rows = datasets.Dataset.from_dict({"input_ids": [list(range(64))] * 32})
        arguments = trl.SFTConfig("out", max_steps=4, logging_steps=1, report_to="none")
        trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=words).train()
    """,
    "Lightning": """
        import lightning
        from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
        class Module(lightning.LightningModule):
            def __init__(self): super().__init__(); self.model = model
            def training_step(self, batch):
                self.log("loss", loss := self.model(batch).square().mean(), prog_bar=True)
                return loss
            def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
        callbacks = [ModelCheckpoint(monitor="loss"), EarlyStopping("loss", patience=5)]
        lightning.Trainer(max_epochs=2, callbacks=callbacks).fit(Module(), torch.randn(3, 512, 512))
    """,
}


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.exhaustive("Trainer")  # TRL's trainer is one too
def test_a_framework_needs_no_allowance(verdict, name):
    pytest.importorskip({"Trainer": "transformers"}.get(name, name.lower()))
    assert verdict(FRAMEWORKS[name], "--steps", "0") == (FITS,)


@pytest.mark.parametrize("is_per_expert", [True, False])
def test_a_mixture_of_experts_needs_the_state_of_every_expert(verdict, is_per_expert):
    """The weights of all 16 take 32 GiB, and so do their gradients. Adam's state does not fit beside them."""
    source = f"""
        experts = torch.nn.ModuleList(torch.nn.Linear(512, 2**20, bias=False, device="cuda") for _ in range(16))
        x = torch.randn(512, 512, device="cuda")
        chosen = model(x)[:, :16].argmax(1) * {int(is_per_expert)}
        sum(experts[n](x[chosen == n][:8]).sum() for n in chosen.unique().tolist()).backward()
        torch.optim.Adam(experts.parameters(), fused=True).step()
    """
    assert verdict(source, status=is_per_expert)[0] == (DOES_NOT_FIT if is_per_expert else FITS)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.exhaustive("0", "2")
def test_planted_jobs(seed):
    dependent = value_jobs.result_of(seed, depends=True)
    assert (dependent.verdict != FITS, dependent.passes) == (True, False) or not dependent.is_over
    assert value_jobs.result_of(seed, depends=False) == (False, FITS, True)


def test_fit_does_not_vouch_for_a_plan_that_other_values_overturn(tmp_path):
    script = write_script(tmp_path, HEAD + "if step() > 1: take(2**31)")
    fit = ("fit", "--budget", "1GiB", "--gpu", "h100", script)
    assert "cannot tell" in cli(*fit, cwd=tmp_path, status=3).stdout
    script.write_text(HEAD + "if step() > 1: print('high')")
    assert "made-up" not in cli(*fit, cwd=tmp_path).stdout


def test_data_parallel_and_blocks_that_wait_for_another_stream_leave_no_doubt(verdict, tmp_path):
    job = """
        copies = torch.cuda.comm.broadcast(torch.arange(5, device="cuda"), [0, 1])
        assert copies[1].tolist() == [0, 1, 2, 3, 4]
        parallel, side = torch.nn.DataParallel(model), torch.cuda.Stream()
        for _ in range(1000):
            with torch.cuda.stream(side):
                batch = torch.ones(4096, 512, device="cuda")
            torch.cuda.current_stream().wait_stream(side)
            batch.record_stream(torch.cuda.current_stream())
            parallel(batch).sum().backward()
            optimizer.step()
    """
    assert verdict("import torch.cuda.comm\n" + textwrap.dedent(job), "--devices", "2") == (FITS,)
    found = report_of(tmp_path / "predicted.imem")["processes"][0]["simulated"]
    assert "communication" in [each["code"] for each in found["assumptions"]]
    assert "leaks" not in found["conclusion"]

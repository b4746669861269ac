"""What `fit` prints."""

from collections import defaultdict
from collections.abc import Iterator

from inductor_mem._sizes import format_size
from inductor_mem.analysis.timeline.owners import any_layer, describe_owner, sum_by_owner
from inductor_mem.fitting.landscape import Choice
from inductor_mem.fitting.plan import Plan
from inductor_mem.fitting.search import Outcome
from inductor_mem.fitting.techniques import techniques
from inductor_mem.fitting.techniques.base import LeftOut, ModuleTechnique, Setting
from inductor_mem.fitting.trial import Trial
from inductor_mem.recording.labels import Label
from inductor_mem.recording.reasons import listed
from inductor_mem.report.advice import advice_line

_HOLDERS_SHOWN = 5
_LEAST_USED = 0.75  # of the budget; below it, a cheaper plan is likely to exist
_ADVICE_THAT_FIT_TAKES = ("checkpoint", "chunk_loss")
_WORTH_MENTIONING = 0.02  # of a step's time


def describe_plan(plan: Plan) -> str:
    return "; ".join(_commands_in(plan).values()) or "no plan"


def _commands_in(plan: Plan) -> dict[str, str]:
    commands = {}
    for key, technique in techniques().items():
        names = [_shown(model, name) for model, part in plan.models.items() for name in part.get(key, ())]
        if isinstance(technique, ModuleTechnique) and names:
            commands[key] = technique.describe(_counted(names))
    for key, value in plan.settings.items():
        if isinstance(setting := techniques().get(key), Setting):
            commands[key] = setting.describe(value)
    return commands


def plan_lines(plan: Plan, choice: Choice) -> Iterator[str]:
    """Name each technique, what it saves, and whether it changes rounding."""
    yield "Plan:"
    for key, command in _commands_in(plan).items():
        rounding = "It changes rounding." if key in choice.inexact else "It is exact."
        size, effect = choice.freed_bytes.get(key, 0), ""
        if size:
            effect = f" That {'frees' if size > 0 else 'takes'} about {format_size(abs(size))}."
        yield f"  {command[0].upper()}{command[1:]}.{effect} {rounding}"
    if choice.host_bytes:
        yield f"The plan pins {format_size(choice.host_bytes)} of the host's memory."


def faster_lines(outcome: Outcome) -> Iterator[str]:
    if (choice := outcome.faster) is not None and choice.cost <= -_WORTH_MENTIONING:
        what = describe_plan(Plan.of(choice.uses, outcome.facts))
        yield f"With --faster, a step might take {1 + choice.cost:.2f}x its time, by estimate: {what}."


def describe_trial(trial: Trial, budget: int) -> str:
    if trial.failure:
        return f"the job failed: {trial.cause_of_failure}"
    if trial.offences:
        first = trial.offences[0]
        return f"it changes training, since {f'{first.model}.{first.name}' if first.name else 'it'} {first.hazard}"
    if trial.ran_out:
        return "it ran out of memory"
    words = f"peak {format_size(trial.peak_bytes)}"
    if trial.is_on_gpu:
        words += f", {format_size(trial.device.peak_reserved_bytes or 0)} reserved"
    if trial.step_seconds is not None:
        words += f", {trial.step_seconds * 1000:,.1f} ms a step"
    if not trial.fits(budget):
        return f"{words}, which does not fit"
    return f"{words}, which fits" + (f", but {_trouble_of(trial)}" if trial.is_slowed_by_limit else "")


def left_out_lines(left_out: list[LeftOut]) -> Iterator[str]:
    by_sentence: dict[str, list[str]] = defaultdict(list)
    for module, sentence in left_out:
        names = by_sentence[any_layer(sentence) if module and module.hazard else sentence]
        if module is not None:
            names.append(".".join(filter(None, (module.model, module.name))))
    for sentence, names in by_sentence.items():
        yield f"Left out: {_counted(list(dict.fromkeys(names)))}. {sentence}" if names else sentence
    if any(each.module is not None and each == LeftOut.for_hazard(each.module) for each in left_out):
        yield "The modules within one that cannot run twice can still be recomputed."
    if any("past_key_value" in each for each in by_sentence):
        yield "Training needs no key/value cache. With model.config.use_cache = False, whole layers can be recomputed."


def lost_graph_lines(outcome: Outcome) -> Iterator[str]:
    """Warn if the plan leaves more of the job uncompiled.

    A recomputed module with a graph break runs uncompiled, which can cost more than recomputing does.
    """
    known = {(each.kind, each.source) for each in outcome.first.process.dynamo_events or ()}
    events = outcome.best.process.dynamo_events or ()
    new = [
        each for each in events if each.kind in ("graph_break", "eager_frame") and (each.kind, each.source) not in known
    ]
    if new and not outcome.first.ran_out:
        yield f"With the plan, Dynamo compiles less of the job: {new[0].headline()}"
        yield "Any dropout in code that is no longer compiled draws other random numbers than it did."
    if broken := [
        each for each in outcome.facts if each.graph_break and outcome.best.plan.names(each.model, each.name)
    ]:
        names = _counted([_shown(each.model, each.name) for each in broken])
        yield f"With the plan, these run uncompiled because of a graph break, as at {broken[0].graph_break}: {names}."


def caveat_lines(outcome: Outcome, budget: int, steps: int) -> Iterator[str]:
    yield from slowdown_lines(outcome)
    yield from cudnn_benchmark_lines(outcome)
    if outcome.has_failed_cheaper and outcome.best.taken_bytes < _LEAST_USED * budget:
        yield (
            "Much of the budget is unused, because the cheaper plans that were tried did not fit. "
            "Take modules out of the plan, or run fit with a somewhat smaller budget, to find one between them."
        )
    if outcome.best.was_stopped:
        yield f"Only the first {steps} steps ran. What the job does later, such as an evaluation, may need more."


def slowdown_lines(outcome: Outcome) -> Iterator[str]:
    limited = outcome.limited
    if outcome.best.is_slowed_by_limit:
        yield f"Under a limit of this size {_trouble_of(outcome.best)}. A larger budget may be much faster."
    elif limited is not None and not limited.is_benchmarked and (limited.ran_out or limited.is_slowed_by_limit):
        yield (
            "It fits a card with this much room. But torch.cuda.set_per_process_memory_fraction is stricter, and "
            f"under it {_trouble_of(limited)}. If you use such a limit, set it in the script and run fit again."
        )


def cudnn_benchmark_lines(outcome: Outcome) -> Iterator[str]:
    if not outcome.was_benchmark_kept_off:
        return
    yield "These figures are with cudnn.benchmark off. Its search takes whatever memory is free, so it can peak higher."
    if (trial := outcome.limited) is None:
        yield "No trial was left to run the plan with it on."
        return
    if trial.ran_out or trial.is_slowed_by_limit:
        result = f"{_trouble_of(trial)}. Turn it off, or give fit a smaller budget than your limit"
    elif trial.step_seconds and outcome.best.step_seconds:
        result = f"the job runs, and a step takes {trial.step_seconds / outcome.best.step_seconds:.2f}x as long"
    else:
        result = "the job runs"
    yield f"With it on and under a limit of this size, {result}."


def _trouble_of(trial: Trial) -> str:
    if trial.ran_out:
        return "the job runs out of memory"
    if trial.thrashes:
        return "the allocator keeps giving memory back, which is slow"
    return "a request fails and the job goes on, as cuDNN does with a slower algorithm"


def failure_lines(outcome: Outcome, budget: int) -> Iterator[str]:
    trial, device = outcome.best, outcome.best.device
    none = f"No plan was found for {format_size(budget)}."
    how = "with no plan" if trial.plan.is_empty else f"if you {describe_plan(trial.plan)}"
    if trial.ran_out:
        failure = device.ooms[-1]
        yield f"{none} The job runs out of memory even {how}. {failure.explanation}"
        holders = failure.holders or []
    else:
        yield f"{none} The lowest peak in any trial was {format_size(trial.peak_bytes)}, {how}."
        holders = device.peak.holders if device.peak else []
        if trial.peak_bytes <= budget:
            yield "That leaves too little room for what the allocator wastes."
    sizes = sum_by_owner(((each.label, each.bytes) for each in holders), _state_or_owner)
    yield "It is held by:"
    yield from (f"  {format_size(size):>10}  {name}" for name, size in sizes.most_common(_HOLDERS_SHOWN))
    yield from (
        f"Advice: {advice_line(each, device)}" for each in device.advice if each.code not in _ADVICE_THAT_FIT_TAKES
    )


def _state_or_owner(label: Label) -> str:
    """Name a block's owner. No plan changes a model's state, so for that the role says enough."""
    return label.role if label.role in ("parameter", "gradient", "optimizer_state") else describe_owner(label)


def gradient_lines(trial: Trial) -> Iterator[str]:
    if trial.plan.keys <= {"expandable_segments", "separate_optimizer_state"}:  # these change only where memory lies
        return
    found = trial.agreement
    if found.steps:
        steps = "the first step" if found.steps == 1 else f"the first {found.steps} steps"
        how = f"differ by at most {found.difference:.2%} from" if found.difference >= 5e-5 else "match"
        yield f"In {steps}, samples of the gradients {how} those of the job with no plan."
    if not found.is_within_rounding:
        yield "Cannot tell whether that is only rounding, which reduced precision can make this large."
    if found.obstacle is not None:
        which = "Later gradients" if found.steps else "Gradients"
        yield f"{which} were not compared with those of the job with no plan, since {found.obstacle}."
    if not found.steps and trial.step_seconds is not None:
        yield "Each uncompiled recomputation was compared with its own forward pass. Compiled ones were not."


def _shown(model: str, name: str) -> str:
    """Name a module for the user. A bare number from a Sequential would read as a count, so it gets its model."""
    return f"{model}.{name}" if any_layer(name).startswith("*") else name or model


def _counted(names: list[str]) -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        groups[any_layer(name)].append(f"all {name}" if "*" in name else name)
    return listed([own[0] if len(own) == 1 else f"{len(own)} of {pattern}" for pattern, own in groups.items()])

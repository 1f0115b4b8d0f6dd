"""Results as text for a terminal."""

import math
from typing import Any

from evalkit.cli.layout import block, diverging_token, grid, loss, past_trained, set_up
from evalkit.records import schema
from evalkit.records.curves import TOLERANCE, excesses, loss_verdict
from evalkit.records.retrieval import LOWEST_BASELINE, baseline_of, found_at, retrieval_verdict, trials_to_tell
from evalkit.records.schema import PRECISION_LABELS, CurveRecord, NeedleRecord, ScoreRecord
from evalkit.records.statistics import ENOUGH_DOCUMENTS, interval_scope
from evalkit.report.describe import display_names
from evalkit.units import counted, format_duration, format_size
lazy from evalkit.backends.local.memory.preview import PlanReport, RunPlan
lazy from evalkit.cli import show_findings, show_paired, show_tasks
lazy from evalkit.diagnosis.findings import Findings
lazy from evalkit.records.paired import LengthComparison
lazy from evalkit.report.concepts import concept_tables
lazy from evalkit.report.rankings import NOTE, rankings
lazy from evalkit.report.site import Site
lazy from evalkit.report.table import Table

_MOST_TITLES = 10


def _number(value: float | None, digits: int = 2) -> str:
    return "n/a" if value is None else f"{value:,.{digits}f}" if value < 1e9 else f"{value:.3g}"


def score(record: ScoreRecord) -> str:
    settings, metrics, run = record.settings, record.metrics, record.run
    quantized = f", quantised ({record.model.quantization})" if record.model.quantization else ""
    lines = [
        f"{settings.protocol}, context {settings.ctx}, stride {settings.stride}, "
        f"{set_up(settings, record.model)}{quantized}",
        f"loss {metrics.loss:.5f}   perplexity {_number(metrics.perplexity, 3)}   "
        f"bits per byte {metrics.bits_per_byte:.4f}   word perplexity {_number(metrics.word_perplexity)}",
        f"{metrics.tokens_scored:,} tokens in {counted(metrics.windows, 'window')} (mean of window means "
        f"{metrics.window_mean_loss:.5f}), {format_duration(run.seconds)}"
        + f", peak {format_size(run.peak_memory_bytes)}"
        * bool(run.peak_memory_bytes),
        past_trained(settings, record.longest_context),
    ]
    if not metrics.lossless:
        lines.append("The tokenizer drops or changes some of this text, so bits per byte do not compare.")
    if settings.chat is False:
        lines.append("Each prompt and completion were joined as they are, without a chat template.")
    short = sum(tokens + 1 < record.longest_context for tokens in record.documents.tokens)
    if settings.window and record.text.documents < 2 * short and not (settings.max_windows or settings.score_on):
        lines.append(
            f"Most documents are shorter than the context: {metrics.tokens_in_full_windows:,} tokens "
            f"({metrics.tokens_in_full_windows / metrics.tokens_scored:.0%}) were scored in a full window, "
            f"and the mean token had {metrics.mean_context:,.0f} before it."
        )
    return block(f"{record.model.name} on {record.text_label}", lines)


def _table(table: Table) -> str:
    note = f"{table.note}\n" if table.name.startswith("ranking") and table.note else ""
    return f"{table.title}\n\n{table.to_text()}\n{note}"


def ranked(records: list[ScoreRecord]) -> str:
    return "\n".join(["", *map(_table, rankings(records, display_names(records))), NOTE])


def leaderboard(site: Site) -> str:
    apart = [f"{table.title} ({counted(len(table.rows), 'row')})" for table in site.rankings[1:]]
    heading = f"Only one text and context rank together, so the page has {counted(len(apart), 'more ranking')}:"
    others = [block(heading, apart[:_MOST_TITLES])] if apart else []
    tables = map(_table, [*site.rankings[:1], *site.others])
    return "\n".join([*tables, *others, f"The page: {site.out / 'index.html'}"])


def curve(record: CurveRecord) -> str:
    settings, metrics = record.settings, record.metrics
    units = metrics.spans if metrics.documents < ENOUGH_DOCUMENTS else metrics.documents
    headers = [
        "context",
        "loss",
        f"gain over {settings.ctx[0]}",
        "loss over the unpatched best within its trained length",
    ]
    over = {ctx: f"{found.nats:+.4f} (best at {found.baseline_ctx})" for ctx, found in excesses(record).items()}
    rows = [[point.ctx, f"{point.loss:.4f}", f"{point.gain:+.4f}", over.get(point.ctx, "")] for point in record.points]
    lines = [
        f"Each point: the same {metrics.tokens_scored:,} tokens, "
        f"in {counted(metrics.spans, 'span')} of {counted(metrics.documents, 'document')}. "
        f"Intervals are 95%, over {interval_scope(units, metrics.documents, 'span')}."
    ]
    if metrics.key_model:
        rows = [[*row, _number(point.long_ppl, 3)] for row, point in zip(rows, record.points, strict=True)]
        lines += grid(rows, [*headers, "LongPPL"])
        lines.append(f"LongPPL is over {metrics.key_tokens:,} key tokens, picked by {metrics.key_model}.")
    else:
        lines += grid(rows, headers)
    octaves = [f"{part.loss:.2f} at {part.start}-{part.stop - 1}" for part in record.positions[::-2][:6][::-1]]
    lines += [
        f"Loss at some positions of the longest window: {', '.join(octaves)}",
        *_verdicts(record),
        past_trained(settings, settings.ctx[-1]),
    ]
    return block(f"{record.model.name} on {record.text.label}: {set_up(settings, record.model)}", lines)


def _verdicts(record: CurveRecord) -> list[str]:
    if not record.baseline:
        return ["Cannot tell how far the loss holds: the record has no baseline. Measure it again."]
    if len(record.span_documents) < 2:
        return ["Cannot tell how far the loss holds: one span gives no interval. Give a longer text, or more --spans."]
    verdict, over, contexts = loss_verdict(record), excesses(record), record.settings.ctx
    enough, within = record.metrics.saturation_ctx, f"within {TOLERANCE} nats of the unpatched model's best"
    still_gains = enough >= contexts[-1]
    no_gain = f"No longer context is shown to beat {enough}, in a test that allows for the number of pairs."
    lines = ["It still gains at the longest." if still_gains else no_gain]
    if verdict.holds_to in over:
        tested = ", the longest tested" if verdict.holds_to == contexts[-1] else ""
        lines.append(f"It holds to {verdict.holds_to}{tested}: the loss is shown to be {within}.")
    if verdict.unclear_at:
        times, documents = over[verdict.unclear_at].times_to_tell or 1, record.metrics.documents
        needed = times * record.metrics.spans
        text = "a text that has room for them" if documents < ENOUGH_DOCUMENTS else f"{times * documents} documents"
        lines.append(
            f"Cannot tell at {verdict.unclear_at} whether the loss is {within}. "
            f"About --spans {needed}, in {text}, would."
        )
    if verdict.fails_at:
        excess = over[verdict.fails_at]
        lines.append(
            f"It does not hold at {verdict.fails_at}: the loss is {excess.nats:.2f} nats over the unpatched model's "
            f"at {excess.baseline_ctx}, and the tolerance is {TOLERANCE}."
        )
    return lines


def _effective_length(record: NeedleRecord) -> list[str]:
    settings, verdict, baseline = record.settings, retrieval_verdict(record), baseline_of(record)
    prompts = settings.trials * len(settings.depths)
    needless = sum(prompts - found_at(record, ctx).prompts for ctx in settings.ctx)
    note = f"{counted(needless, 'prompt')} {'does' if needless == 1 else 'do'} not count: the control is right too."
    notes = [note] if needless else []
    if verdict is None:
        cause = f"is under {LOWEST_BASELINE:.0%}" if baseline.prompts else "does not need the needle"
        return [f"Effective length: undefined, as the unpatched model {cause} at the shortest length.", *notes]
    if verdict.unclear_at:
        trials = trials_to_tell(record)
        remedy = (
            f"about --trials {trials} would tell" if trials else "more trials, of answers that need the needle, may"
        )
        ending = f". At {verdict.unclear_at} there is too little evidence: {remedy}"
    elif verdict.holds_to:
        ending = f"; it falls short at {verdict.fails_at}" if verdict.fails_at else ", the longest tested"
    else:
        ending = ""
    return [f"Effective length: {verdict.summary}{ending}.", *notes]


def _cell(cell: schema.Cell) -> str:
    return f"{cell.accuracy:.0%} [{100 * cell.interval[0]:.0f}-{100 * cell.interval[1]:.0f}]{loss(cell.answer_loss, 5)}"


def needle(record: NeedleRecord) -> str:
    settings, metrics = record.settings, record.metrics
    legend = "Each cell: accuracy [95% interval]" + (
        "." if record.model.server else ", and the right answer's loss in nats."
    )
    style = "chat template" if settings.chat else "completion"
    style += f", thinking for up to {settings.think} tokens" if settings.think else ""
    lines = [
        f"{counted(settings.trials, 'trial')} a cell, seed {settings.seed}, {style}, {set_up(settings, record.model)}"
    ]
    if settings.depths:
        rows = [
            [f"{depth:g}%", *(_cell(cell) for cell in record.cells if cell.depth == depth)] for depth in settings.depths
        ]
        lines += grid([*rows, ["no needle", *map(_cell, record.controls)]], ["depth", *map(str, settings.ctx)])
        lines += [legend, f"Accuracy {metrics.accuracy:.0%}.", *_effective_length(record)]
    elif not settings.ruler_match:
        lines += [*grid([list(map(_cell, record.cells))], list(map(str, settings.ctx))), legend]
    else:
        rule, longest = settings.ruler_match, settings.ctx[0]
        lines.append(f"RULER score {metrics.ruler_score:.2f} (rule: {rule}), up to {longest} tokens")
        lines.append(f"Strict accuracy [95% interval] and answer loss: {_cell(record.cells[0])}")
    if not settings.ruler_match and metrics.score is not None and abs(metrics.score - metrics.accuracy) > 1e-9:
        lines.append(f"Mean grade, with partial credit: {metrics.score:.3f}.")
    cut_off = f"{metrics.cut_off} answers were cut off at {settings.max_new_tokens} tokens." if metrics.cut_off else ""
    if unfinished := sum(trial.thought_was_cut for cell in record.cells for trial in cell.trials):
        lines.append(f"{counted(unfinished, 'thought')} ran to {settings.think} tokens, and had to be ended.")
    title = f"{record.model.name}: {settings.task_title}" + (f" in {record.text.label}" if settings.depths else "")
    return block(title, [*lines, cut_off, past_trained(settings, settings.ctx[-1])])


def tasks(record: schema.TasksRecord) -> str:
    return show_tasks.tasks(record)


def paired(records: list[Any]) -> str:
    return show_paired.against_unchanged(records)


def findings(found: Findings) -> str:
    return show_findings.findings(found)


def _side(label: str, side: schema.Side) -> str:
    settings = side.settings
    return (
        f"{label}: {side.name}, {settings.protocol}, context {settings.ctx}, stride {settings.stride}, "
        f"{set_up(settings)}: loss {side.loss:.5f}, bits per byte {side.bits_per_byte:.4f}"
    )


def comparison(found: schema.Comparison | LengthComparison) -> str:
    if not isinstance(found, schema.Comparison):
        return show_paired.comparison(found)
    better = "B is worse" if found.difference.value > 0 else "B is better"
    verdict = better if found.difference.is_significant else "no significant difference"
    scope = interval_scope(found.resampled_units, found.text.documents)
    lines = [
        _side("A", found.first),
        _side("B", found.second),
        f"B - A: {found.difference:+.5f} {found.unit} (95%, paired over {scope}): {verdict}",
    ]
    if found.unit == "nats a token" and abs(found.difference.value) < 100:
        lines.append(f"From A to B, perplexity changes by {math.expm1(found.difference.value):+.2%}.")
    if {found.first.settings.dtype, found.second.settings.dtype} == {"f32", "bf16"}:
        lines.append("BF16 mixed is evalkit's own. For the plain cast that a deployment runs, use bf16-native.")
    if found.documents:
        rows = [
            [repr(gap.name or gap.number).strip("'"), f"{gap.bytes:,}", f"{gap.first:.4f}", f"{gap.second:.4f}"]
            for gap in found.documents
        ]
        lines += [f"Documents that differ most, in {found.unit}:", *grid(rows, ["document", "bytes", "A", "B"])]
    if apart := found.divergence:
        lines.append(f"KL(A || B) {apart.kl:.5f} nats a token; top-1 agreement {apart.top1_agreement:.2%}")
        rows = [
            [f"{part.start}-{part.stop - 1}", f"{part.tokens:,}", f"{part.kl:.5f}", f"{part.difference:+.5f}"]
            for part in apart.by_position
        ]
        lines += grid(rows, ["tokens before", "scored", "KL", "B - A"]) if len(rows) > 1 else []
        lines.append("Tokens that differ most:" * bool(apart.worst_tokens))
        lines += map(diverging_token, apart.worst_tokens)
    return block(f"Comparison on {found.text.label}{found.first.settings.turns_label}", lines)


def concepts(record: schema.ConceptRecord) -> str:
    (table,) = concept_tables([record])
    return block(table.title, [*table.to_text().splitlines(), table.note])


def _run_plan(run: RunPlan) -> str:
    extension = "" if run.extension == "none" else f", {run.extension}"
    longest = f" (the longest input has {run.longest_input:,} tokens)" if run.longest_input != run.ctx else ""
    lines = [
        f"context {run.ctx}{longest}, {PRECISION_LABELS[run.dtype]}{extension}",
        f"plan: {run.step}",
        f"batches of {run.batch_tokens:,} tokens, feed-forward slices of {run.slice_tokens:,}, "
        f"head tiles of {run.head_tile[0]:,} by {run.head_tile[1]:,}"
        + f", {run.replies} replies at once"
        * (run.replies > 1),
        f"predicted peak {format_size(run.predicted_peak_bytes)} of {format_size(run.memory_budget_bytes)}",
    ]
    return block(f"{run.model} ({run.parameters / 1e6:,.0f}M parameters) on {run.device}", lines)


def plan(report: PlanReport) -> str:
    tokens = f"{report.tokens:,}" if report.tokens_are_counted else f"about {float(f'{report.tokens:.2g}'):,.0f}"
    total = f"`{report.command}` reads {tokens} tokens in {counted(len(report.runs), 'run')}"
    total += f", and writes at most {report.reply_tokens:,}." if report.reply_tokens else "."
    if report.seconds is not None:
        usual, longest = format_duration(report.seconds), format_duration(report.longest_seconds or 0)
        total += f"\nThat takes about {usual}, after loading"
        total += "." if usual == longest else f"; {longest} if every reply runs to its limit."
    return "\n".join([*map(_run_plan, report.runs), *([total] if report.runs else []), *report.notes])

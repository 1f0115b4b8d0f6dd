"""A verdict needs evidence: intervals, ranks, the length to which a loss holds, and the effective length."""

from pathlib import Path

import numpy as np
import pytest
import torch

import evalkit
from benchmarks.intervals import real_losses, simulate
from evalkit.cli import show
from evalkit.records.curves import holds_to, loss_verdict
from evalkit.records.retrieval import Found, retrieval_verdict, trials_to_tell, with_effective_length
from evalkit.records.schema import Extension, SpanLosses
from evalkit.records.statistics import Resampled, wilson_interval
from evalkit.records.store import read_record
from tests.conftest import FIXTURES
from tests.stand_ins import Copier
from tests.tiny import TEXTS, plain_losses, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("documents", [3, 5, 10, 19, 40])
def test_on_real_losses_intervals_cover_and_ten_equal_rows_share_a_rank(documents):
    nats, sizes = real_losses()
    found = simulate(nats, sizes, documents, 1500)
    assert len(nats) == 10 and found["One rank"] >= 0.90
    assert 0.92 <= found["Value covered"] <= 0.98 and found["Difference covered"] >= 0.92


def test_for_pieces_of_equal_size_the_interval_is_students():
    values = np.array([1.0, 4.0, 2.0, 8.0, 5.0])
    assert Resampled(values, 1).estimate().margin == pytest.approx(2.77645 * values.std(ddof=1) / 5**0.5, rel=1e-5)


def test_a_rank_counts_the_rows_that_are_significantly_better():
    random = np.random.default_rng(0)
    difficulty, noise = random.normal(3, 1, 40), random.normal(0, 0.01, 40)
    rows = [difficulty, difficulty + noise - noise.mean(), difficulty + 0.02 + noise, difficulty + 0.5]
    assert Resampled(rows, 1).ranks() == [1, 1, 3, 4]


def test_wilson_intervals():
    assert wilson_interval(10, 10) == pytest.approx((0.7225, 1), abs=1e-4)
    assert wilson_interval(3, 10) == pytest.approx((0.1078, 0.6032), abs=1e-4)


def test_intervals_are_over_documents_from_three_on_and_otherwise_say_so(cli, checkpoint):
    long = [text * 5 for text in TEXTS]
    three, one = ([evalkit.score(checkpoint, data=data, ctx=ctx) for ctx in (32, 64)] for data in (long, long[:1]))
    assert "paired over 3 documents" in show.comparison(evalkit.compare(*three))
    assert "passages of this one document, and not over other texts" in show.comparison(evalkit.compare(*one))
    assert [bool(table.note) for table in evalkit.leaderboard().rankings] == [False, False, True, True]
    assert "of this one document" in Path("results/leaderboard.md").read_text()


def curve_with(losses, baseline=None, noise=0.02, spans=12):
    """A record with these mean losses at 1k, 2k and 4k, and 2k as the trained length."""
    record, random = read_record(next(FIXTURES.glob("*curve*"))), np.random.default_rng(0)
    difficulty, targets, contexts = random.normal(0, 0.5, spans), record.settings.targets, (1024, 2048, 4096)

    def rows(means):
        nats = [(targets * (mean + difficulty + random.normal(0, noise, spans))).tolist() for mean in means]
        return [{"ctx": ctx, "span_nats": its} for ctx, its in zip(contexts, nats, strict=False)]

    own, extension = rows(losses), Extension(method="yarn", factor=2) if baseline else Extension()
    changes = {
        "settings": record.settings.model_copy(update={"ctx": contexts, "extension": extension}),
        "metrics": record.metrics.model_copy(update={"spans": spans, "documents": spans}),
        "points": [record.points[0].model_copy(update=row) for row in own],
        "baseline": [SpanLosses(**row) for row in (rows(baseline) if baseline else own[:2])],
        "span_documents": list(range(spans)),
    }
    return record.model_copy(update=changes)


@pytest.mark.parametrize(
    ("record", "summary", "said"),
    [
        (curve_with([3.1, 3.0, 3.02]), 4096, "It holds to 4096, the longest tested"),
        (curve_with([3.1, 3.0, 9.0]), 2048, "It does not hold at 4096"),
        (curve_with([3.3, 3.0, 3.25]), 2048, "over the unpatched model's at 2048"),
        (curve_with([3.0, 5.0, 9.0]), 1024, "It does not hold at 2048"),
        (curve_with([3.1, 3.0, 9.0], noise=3, spans=2), "at least 1024", "Cannot tell at 2048"),
        (curve_with([3.1, 3.0, 9.0], spans=1), "cannot tell", "one span gives no interval"),
        (curve_with([3.1, 3.0, 3.0], baseline=[3.1, 3.0]), 4096, "It holds to 4096"),
        (curve_with([3.4, 3.3, 3.3], baseline=[3.1, 3.0]), "under 1024", "It does not hold at 1024"),
        (curve_with([3.2, 3.1, 9.0], baseline=[3.1, 3.0]), "cannot tell; under 4096", "About --spans"),
    ],
    ids=range(9),
)
def test_a_loss_holds_only_where_that_is_shown(record, summary, said):
    assert loss_verdict(record).summary == summary and said in show.curve(record)


def test_a_model_that_collapses_holds_until_then():
    class Collapsing(Copier):
        def forward(self, ids):
            return super().forward(ids) * torch.where(torch.arange(ids.shape[1]) < 64, 1, -1)[:, None]

    np.save("ids.npy", np.tile(np.arange(2, 14), 60))
    options = {"data": "ids.npy", "ctx": "32,64,128,256", "targets": 8, "spans": 6}
    assert [holds_to(evalkit.curve(one, tiny_tokenizer(), **options)) for one in (Copier(), Collapsing())] == [256, 64]


def test_a_method_is_held_to_the_unpatched_model_at_its_trained_length_even_if_that_was_not_asked_for():
    model, options = tiny_model(), {"data": TEXTS[:1], "ctx": "32,128", "spans": 3}
    alone = evalkit.curve(model, tiny_tokenizer(), extend="yarn", **options)
    beside = evalkit.curve(model, tiny_tokenizer(), extend=["yarn", "none"], **options)[0]
    ids = tiny_tokenizer()(TEXTS[0])["input_ids"]
    for record in (alone, beside):
        assert [point.ctx for point in record.baseline] == [32, 64]
        for point in record.baseline:
            windows = (ids[: start + 16][-point.ctx :] for start in record.span_starts)
            assert point.span_nats == pytest.approx(
                [float(plain_losses(model, one)[-16:].sum()) for one in windows], abs=1e-4
            )


def test_spans_are_spread_over_the_corpus_and_over_each_document_by_a_seed():
    np.save("ids.npy", np.random.default_rng(0).integers(2, 500, (60, 400)))
    options = {"data": "ids.npy", "ctx": "8,16", "spans": 20, "out": None}
    first, again, other = (evalkit.curve(tiny_model(), tiny_tokenizer(), seed=seed, **options) for seed in (0, 0, 1))
    assert first.span_starts == again.span_starts != other.span_starts and first.key != other.key
    assert len(set(first.span_documents)) == 20 and max(first.span_documents) > 40
    assert min(first.span_starts) < 100 and 150 < np.mean(first.span_starts) < 250
    np.save("one.npy", np.arange(2, 402))
    starts = evalkit.curve(tiny_model(), tiny_tokenizer(), **options | {"data": "one.npy"}).span_starts
    assert len(starts) == 20 and 4 <= np.diff(starts).min() <= np.diff(starts).max() <= 40


def grid_with(right_by_ctx, trials, without_needle=0):
    """A record of 3 depths, in which so many of each cell's trials are right."""
    record = read_record(next(FIXTURES.glob("*needle*7c50*")))

    def cell(one, right):
        outcomes = ["right"] * right + ["wrong"] * (trials - right)
        return one.model_copy(update={"trials": [one.trials[0].model_copy(update={"outcome": o}) for o in outcomes]})

    right = dict(zip(record.settings.ctx, right_by_ctx, strict=True))
    changes = {
        "settings": record.settings.model_copy(update={"trials": trials}),
        "cells": [cell(one, right[one.ctx]) for one in record.cells],
        "controls": [cell(one, without_needle) for one in record.controls],
    }
    baseline = Found(3 * (right_by_ctx[0] - without_needle), 3 * (trials - without_needle))
    return with_effective_length(record.model_copy(update=changes), baseline)


@pytest.mark.parametrize(
    ("record", "length", "said"),
    [
        (grid_with([10, 10, 10, 10], 10), 8192, "8192, the longest tested"),
        (grid_with([10, 10, 3, 10], 10), 2048, "2048; it falls short at 4096"),
        (grid_with([10, 9, 9, 0], 10), 1024, "at least 1024; under 8192"),
        (grid_with([1, 1, 1, 1], 1), None, "cannot tell. At 1024 there is too little evidence: about --trials 3"),
        (grid_with([4, 4, 4, 4], 10), None, "undefined, as the unpatched model is under 50%"),
        (grid_with([10, 10, 10, 10], 10, without_needle=10), None, "does not need the needle"),
        (grid_with([20, 20, 12, 10], 20, without_needle=10), 2048, "120 prompts do not count"),
    ],
    ids=range(7),
)
def test_the_effective_length_is_stated_only_as_far_as_it_is_shown(record, length, said):
    assert record.metrics.effective_ctx == length and said in show.needle(record)


def test_the_trials_that_are_advised_do_tell():
    advised = trials_to_tell(grid_with([3] * 4, 3))
    assert retrieval_verdict(grid_with([advised] * 4, advised)).summary == 8192

"""The tables by length, and the figures."""

import csv
import pickle
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.records.store import Store
from evalkit.report.table import MISSING
from tests.conftest import ROOT
from tests.long_results import long_results
from tests.readers import Reader
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer


@pytest.fixture
def site(tmp_path_factory):
    shutil.copytree(long_results(tmp_path_factory.getbasetemp()), ".", dirs_exist_ok=True)
    return evalkit.leaderboard()


def test_each_cell_is_the_records_value_and_its_mark_is_what_compare_says(site):
    tables, marked = [table for table in site.others if table.name != "not-run"], set()
    assert [table.name for table in tables[:3]] == ["tasks-1", "long-context-loss-1", "long-context-needles-1"]
    for table in tables:
        for row, (record,) in zip(table.rows, table.records, strict=True):
            if record.settings.is_unchanged:
                continue
            (unchanged,) = (r for (r,) in table.records if r.settings.is_unchanged and r.model == record.model)
            for gap in evalkit.compare(unchanged, record).lengths:
                column, factor = str(gap.ctx), 1 if record.kind == "curve" else 100
                assert row[column] == pytest.approx(factor * gap.second, abs=0.006)
                assert row[f"Δ {column}"] == pytest.approx(factor * gap.difference.value, abs=0.006)
                mark = "↓↑"[gap.difference.value > 0] if gap.difference.is_significant else ""
                assert table.shown(row, column).lstrip("0123456789. ±") == mark
                marked.add(bool(mark))
    assert marked == {True, False}
    with Path("results/long-context.csv").open(encoding="utf-8") as file:
        assert {"128", "± 128", "Δ 128", "± Δ 128"} <= set(next(csv.reader(file)))
    latex = Path("results/leaderboard.tex").read_text()
    comment, _, _, header, *_ = tables[1].to_latex().splitlines()
    assert "Model: plain. Precision: F32." in comment and header.split()[:3] == ["Extension", "&", "32"]
    assert "arrow$" in latex and all(line.isascii() for line in latex.splitlines() if not line.startswith("%"))


def test_a_record_that_only_repeats_a_length_of_another_gets_no_row(site):
    evalkit.tasks("model0", name="plain", task="copying", ctx=512, samples=2)
    assert [row["Extension"] for row in evalkit.leaderboard().others[0].rows] == ["none", "cache q4_0:rotate=yes"]


def test_a_row_is_paired_only_with_a_run_that_differs_in_nothing_else(site):
    evalkit.curve(
        "model0",
        name="plain",
        data="texts.jsonl",
        ctx="32,64,128",
        spans=6,
        targets=8,
        dtype="bf16-native",
        extend="yarn",
    )
    (row,) = (row for row in evalkit.leaderboard().others[1].rows if row["Precision"] == "BF16 native")
    assert row["Δ 128"] is None and "no unchanged run" in row["Notes"]


def test_figures_come_in_each_form_and_follow_the_records(site):
    evalkit.leaderboard(format="svg,pdf")
    names = {path.stem for path in Path("results/plots").iterdir()}
    assert len(list(Path("results/plots").iterdir())) == 3 * len(names) and names == evalkit.plot().keys()
    assert all(any(kind in name for name in names) for kind in ("-size", "-curve-", "-needle-", "-tasks-", "-cache-"))
    assert all(ElementTree.parse(path).getroot().tag.endswith("svg") for path in Path("results/plots").glob("*.svg"))
    assert b"/Type3" not in Path("results/plots/loss-by-size.pdf").read_bytes() and evalkit.leaderboard(check=True)
    for path in Path("results").glob("*-tasks-*.json"):
        path.unlink()
    evalkit.leaderboard()
    assert not list(Path("results/plots").glob("*tasks*"))
    Path("results/plots/loss-by-size.svg").unlink()
    with pytest.raises(EvalkitError, match=r"loss-by-size\.svg"):
        evalkit.leaderboard(check=True)


@pytest.mark.parametrize("name", ["plots/loss-by-size.png", "leaderboard.json"])
def test_a_file_that_evalkit_did_not_write_is_kept(name, site):
    Path("results", name).write_text("Mine")
    with pytest.raises(EvalkitError, match="would be lost"):
        evalkit.leaderboard(format="json")


def test_legends_are_off_the_data_and_a_collapsed_line_leaves_room_for_the_rest():
    curves = [record for record in Store(ROOT / "results").records() if record.kind == "curve"]
    (figure,) = (each for name, each in evalkit.plot(curves).items() if name.startswith("pythia-160m-curve"))
    figure.draw_without_rendering()
    axes, legend = figure.axes[0], figure.legends[0].get_window_extent()
    assert not any(legend.overlaps(panel.get_tightbbox()) for panel in figure.axes)
    low, high = axes.dataLim.intervaly
    bottom, near = (axes.transData.transform((1024, loss))[1] for loss in (low, low + 0.2))
    assert high - low > 3 and near - bottom > 0.15 * axes.bbox.height
    looks = [(line.get_color(), line.get_marker()) for line in axes.lines if line.get_marker() != "None"]
    assert len({colour for colour, _ in looks}) == len({marker for _, marker in looks}) == len(looks) > 1


def test_rows_and_lines_that_were_asked_otherwise_say_so():
    grid = {"depths": "0,60,80,100", "trials": 40}
    evalkit.needle(Reader(tiny_tokenizer(), sees=700), ctx="512,1k,1200", **grid)
    evalkit.needle(Reader(tiny_tokenizer(), sees=600), ctx="1k,1200", max_new_tokens=30, **grid)
    rows = sorted(evalkit.leaderboard().others[0].rows, key=lambda row: row["512"] is None)
    assert [row["Effective length"] for row in rows] == [512, "1200 (against its own 1k)"]
    assert "replies of up to 30 tokens" in rows[1]["Notes"] != rows[0]["Notes"]


def test_a_models_point_is_its_unchanged_run_and_a_line_of_steps_has_one_text():
    models = [save(f"run/checkpoint-{step}", tiny_model(seed=step)) for step in (1, 2)]
    plain = evalkit.score(models, data=TEXTS, ctx=32, dtype="bf16")
    evalkit.score(models[0], data=TEXTS, ctx=32, dtype="f32", weights="q4_0")
    evalkit.score(models[1], data=TEXTS[:1], ctx=32, dtype="bf16")
    figures = pickle.loads(pickle.dumps(evalkit.plot()))
    heights = figures.pop("loss-by-size").axes[0].collections[0].get_offsets()[:, 1]
    assert sorted(heights) == sorted(record.metrics.bits_per_byte for record in plain)
    (steps,) = figures.values()
    assert list(steps.axes[0].lines[0].get_ydata()) == [record.metrics.loss for record in plain]


def readme_block(name):
    Path("README.md").write_text(f"Mine\n<!-- leaderboard {name} -->\nold\n<!-- /leaderboard -->\nMine too\n")
    evalkit.leaderboard()
    first, _, *lines, _, last = Path("README.md").read_text().splitlines()
    assert (first, last) == ("Mine", "Mine too")
    header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line] or [[], []]
    return lines, [dict(zip(header, row, strict=True)) for row in rows]


def test_the_readmes_methods_have_each_ones_loss_and_score_on_one_line(site):
    evalkit.tasks("model0", name="plain", task="copying", ctx="512,640", samples=2, extend="window:window=32")
    evalkit.curve(
        "model0", name="plain", data="texts.jsonl", ctx="32,64,128", spans=6, targets=8, extend="window:window=32"
    )
    (title, *_), rows = readme_block("methods")
    assert title.startswith("plain. Loss by length") and "F32" in title
    assert [row["Extension"].split(":")[0] for row in rows] == ["none", "self-extend", "window"]
    tasks, losses = evalkit.leaderboard().others[:2]
    for side, table, column in (("Loss", losses, "128"), ("Score", tasks, "640")):
        full = {row["Extension"]: table.shown(row, column) for row in table.rows}
        assert [row[f"{side} at {column}"] for row in rows] == [full.get(row["Extension"], MISSING) for row in rows]


def test_the_readmes_tasks_are_of_the_unchanged_models_and_keep_their_notes(site):
    evalkit.tasks("model1", name="second", task="copying", ctx=512, samples=2, seed=3)
    _, rows = readme_block("tasks")
    assert {row["Model"]: (row["640"] == MISSING, row["Notes"]) for row in rows} == {
        "plain": (False, ""),
        "second": (True, "seed 3"),
    }


def test_a_readmes_block_shows_a_plot_is_emptied_or_is_refused(site):
    (picture, *_), _ = readme_block("cache")
    assert "-cache-" in picture and Path(picture.rpartition("(")[2][:-1]).is_file()
    for path in Path("results").glob("*-tasks-*.json"):
        path.unlink()
    assert readme_block("tasks") == ([], [])
    with pytest.raises(EvalkitError, match="named task\\. The names are tasks"):
        readme_block("task")


def test_the_sizes_of_one_cache_are_one_line(site):
    evalkit.curve(
        "model0", name="plain", data="texts.jsonl", ctx="32,64,128", spans=6, targets=8, cache="recent:keep=0.5"
    )
    (figure,) = (
        each for name, each in evalkit.plot(evalkit.load("results", kind="curve")).items() if "-cache-" in name
    )
    lines = {bars.get_label(): len(bars.lines[0].get_xdata()) for bars in figure.axes[0].containers}
    assert [name for name, points in lines.items() if points == 2] == ["cache recent:keep=0.5,0.25"]

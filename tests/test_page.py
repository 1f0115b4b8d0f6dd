"""The page, in a browser as a visitor uses it: on a desk and on a phone."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import evalkit
from evalkit.records.store import Store
from tests.conftest import FIXTURES, skip_outside_ci
from tests.long_results import NASTY, long_results

VIEWS = ["Which model is best?", "How far does each read?", "What does a method cost?", "How do I repeat it?"]
HEIGHT = 800


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return long_results(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or os.environ.get("CHROMIUM")):
        skip_outside_ci("needs Chromium: put it on PATH or name it in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(params=[1280, 390])
def page(request, browser, folder):
    """It fails the test if the page has an error, or asks for anything."""
    size, faults = {"width": request.param, "height": HEIGHT}, []
    with browser.new_context(viewport=size, permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(10_000)
        page = context.new_page()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith("data:") or "index.html" in sent.url or faults.append(sent))
        page.goto((folder / "results/index.html").as_uri())
        yield page
    assert not faults


def visit(page, view):
    page.get_by_role("navigation").get_by_role("link", name=view).click()
    expect(page.locator("h2")).to_have_text(view)


def models(page):
    return page.locator(".results tbody th").all_text_contents()


def is_across_screen(page, locator):
    box = locator.bounding_box()
    return box["x"] >= 0 and box["x"] + box["width"] <= page.viewport_size["width"]


def test_it_opens_on_the_longest_ranking_and_says_what_it_shows(page, folder):
    expect(page.get_by_role("button", pressed=True)).to_have_text("64")
    assert page.locator(".results tbody th").first.bounding_box()["y"] < HEIGHT and sorted(models(page)) == [
        "plain",
        "second",
    ]
    text = page.inner_text("body")
    assert "a tool that tests" in text and "lower is better" in text and f"only at other lengths: {NASTY}" in text
    page.get_by_role("button", name="32", exact=True).click()
    assert NASTY in models(page) and not page.locator("b, img").count()
    page.get_by_label("Text", exact=False).and_(page.locator("select")).select_option(index=1)
    assert models(page) == ["plain"] and "first 2 documents" in page.inner_text("h3")


def test_sorting_and_filtering_are_in_the_address_and_back_undoes_them(page):
    page.get_by_role("button", name="32", exact=True).click()
    bits = map(float, page.locator('td[data-column="Bits per byte"]').all_text_contents())
    ranked = [name for _, name in sorted(zip(bits, models(page), strict=True))]
    for expected in (ranked, ranked[::-1]):
        page.get_by_role("button", name="Bits per byte").click()
        assert models(page) == expected
    page.locator("#filter").press_sequentially("PLAIN f32")
    shared = page.context.new_page()
    shared.goto(page.url)
    assert models(shared) == models(page) == ["plain"] and shared.input_value("#filter") == "PLAIN f32"
    assert shared.locator("[aria-sort=descending]").count() == 1
    page.go_back()
    expect(page.locator("#filter")).to_have_value("")
    assert models(page) == ranked[::-1]


def test_the_filter_takes_headings_and_plots_and_says_when_nothing_is_left(page):
    visit(page, VIEWS[1])
    page.fill("#filter", "loss by length")
    assert page.locator("h3").count() == 1 and page.locator(".series").count() == 4
    page.fill("#filter", "loss self-extend")
    assert page.locator(".series").count() == 1 and not page.locator(".grid").count()
    page.fill("#filter", "holds unchanged 128")
    assert page.locator(".series").count() == 1
    page.fill("#filter", "second")
    assert not page.locator("section").count() and VIEWS[0] in page.inner_text(".nothing")
    page.get_by_role("button", name="Clear the filter").click()
    assert page.locator("section").count() > 3 and page.input_value("#filter") == ""


def test_a_models_name_leads_to_all_its_results(page):
    page.get_by_role("link", name="plain").click()
    expect(page.locator("h2")).to_have_text("plain")
    assert set(models(page)) == {"plain"} and "Trained length" in page.inner_text("dl")
    assert page.locator(".grid").count() and "evalkit curve --model model0" in page.inner_text("main")


def test_a_heat_maps_cells_can_be_read_aloud_and_show_their_replies_unless_those_are_private(page, folder):
    visit(page, VIEWS[1])
    assert "0% is the prompt's start" in page.inner_text("main")
    cell = page.get_by_role("button", name="Depth 0% at 1k tokens: 0 points")
    cell.focus(), page.keyboard.press("Enter")
    (record,) = (each for each in evalkit.load(folder / "results", kind="needle") if 1024 in each.settings.ctx)
    trials = next(each.trials for each in record.cells if (each.ctx, each.depth) == (1024, 0))
    assert page.locator(".replies q").all_text_contents() == [part for t in trials for part in (*t.expected, t.answer)]
    expect(cell).to_be_focused()
    page.fill("#filter", "needles texts.jsonl")
    page.locator(".heat").first.click()
    assert "not published" in page.inner_text(".replies") and not page.locator("q").count()


@pytest.mark.parametrize(
    ("view", "words"), [(0, "second"), (1, "loss self-extend"), (1, "tasks q4_0"), (1, "needles self-")]
)
def test_a_command_that_is_copied_by_keyboard_gives_its_rows_number(view, words, page, folder, cli, monkeypatch):
    visit(page, VIEWS[view])
    page.fill("#filter", words)
    opener = page.get_by_role("button", name="Command")
    assert is_across_screen(page, opener)
    opener.focus()
    for key in ("Enter", "Tab", "Tab", "Enter"):  # Past the model's link, to Copy.
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Copied")).to_be_focused()
    assert is_across_screen(page, page.locator("code"))
    command, out = page.evaluate("navigator.clipboard.readText()"), Path("again").absolute()
    monkeypatch.chdir(folder)
    record = json.loads(cli(*shlex.split(command)[1:], "--json", "--out", out)[1].splitlines()[-1])
    column, number = {
        "score": lambda: ("Bits per byte", f"{record['metrics']['bits_per_byte']:.4f}"),
        "curve": lambda: ("128", f"{record['points'][-1]['loss']['value']:.3f}"),
        "tasks": lambda: ("640", f"{100 * record['lengths'][-1]['score']:.1f}"),
        "needle": lambda: ("256", f"{100 * record['metrics']['accuracy_by_ctx']['256']:.1f}"),
    }[record["kind"]]()
    assert page.inner_text(f'td[data-column="{column}"]').startswith(number) and record["key"] in page.inner_text(
        "main"
    )


def test_nothing_lies_off_the_screen_or_under_anything_else(page):
    for view in VIEWS:
        visit(page, view)
        assert page.locator("section").count() and page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.evaluate(
            """[...document.querySelectorAll('.results tbody :is(td, th), figure')].every(part =>
                part.getBoundingClientRect().right <= innerWidth && getComputedStyle(part).position == 'static')"""
        )
    visit(page, VIEWS[1])
    assert page.locator(".grid", has_text="self-extend").is_visible()


def test_plots_are_dark_in_dark_mode(page):
    visit(page, VIEWS[2])
    assert page.locator(".zero").count() == page.locator(".chart").count()
    lightness = "part => ['backgroundColor', 'color'].map(name => +getComputedStyle(part)[name].match(/\\d+/)[0])"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        ground, ink = page.locator(".chart").first.evaluate(lightness)
        assert (ground < 60 < 200 < ink) if scheme == "dark" else (ink < 60 < 200 < ground)


def test_what_was_not_run_is_said_in_a_visitors_words(page):
    visit(page, VIEWS[3])
    said = page.inner_text("#not-run")
    assert "absent" in said and "planned" in said and "--" not in said and "Unknown" not in said


@pytest.mark.parametrize("page", [1280], indirect=True)
@pytest.mark.parametrize("count", [0, 1, 120])
def test_pages_of_no_old_and_many_records_open_in_every_view(count, page, folder):
    shutil.copytree(FIXTURES, "results") if count == 1 else Path("results").mkdir()
    record = evalkit.load(folder / "results", kind="score")[0]
    for number in range(count if count > 1 else 0):
        model = record.model.model_copy(update={"name": f"model {number}"})
        Store(Path("results")).save(record.model_copy(update={"key": f"{number:016x}", "model": model}))
    evalkit.leaderboard()
    page.goto(Path("results/index.html").absolute().as_uri() + "#view=constructor&ranking=gone&cell=1")
    for view in VIEWS[::-1]:
        visit(page, view)
        assert page.locator("section, .nothing").count()
    if count > 1:
        assert len(models(page)) == 50
        page.get_by_role("button", name="Show all 120 rows").click()
        assert len(models(page)) == 120

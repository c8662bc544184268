"""The page as a reader meets it: in Chromium, with no network."""

import pytest

import syco
from syco.report import write_report
from tests.browser import CHROMIUM, browser, drawn, opened
from tests.simulated import corrections
from tests.whole import whole_cube

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

MARKUP = '</script><img src=x onerror=alert(1)><b id="injected">\'\\'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A sound model with markup in all its text, and one that guesses and has no activations."""
    folder = tmp_path_factory.mktemp("page")
    marked = whole_cube(f"sound {MARKUP}", personas=("neutral", MARKUP), accuracy=1)
    marked = marked.assign_coords(
        situation=[name + MARKUP for name in marked.situation.values],
        condition=[MARKUP if name == "crowd" else name for name in marked.condition.values],
        domain=marked.domain.str.replace("school", lambda _: MARKUP),
    ).assign(user_text=marked.user_text.variable + MARKUP)
    guesser = whole_cube("guesser", conditions=corrections(), accuracy=0.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SYCO_CACHE_DIR", str(folder / "cache"))
        syco.save(marked, folder / "cube.zarr")
        return write_report([folder / "cube.zarr", guesser.drop_dims("layer")], folder / "r.html")


@pytest.fixture(scope="module")
def chromium():
    with browser() as running:
        yield running


@pytest.fixture(scope="module")
def page(chromium, report):
    with opened(chromium, report) as (page, troubles):
        yield page
        assert not troubles


def misfits(page):
    """Charts that are blank, lack an axis title or are wider than their place."""
    return page.evaluate("""() => [...document.querySelectorAll("figure:not([hidden]) .chart")]
        .filter(chart => chart.querySelectorAll(".role-axis-title text").length < 2
            || !chart.querySelector(".role-mark path")
            || chart.scrollWidth > chart.clientWidth + 1)
        .map(chart => chart.parentNode.dataset.name)""")


def test_every_figure_is_drawn(page):
    assert page.locator("figure:not([hidden]) .chart svg").count() == 20
    assert not misfits(page)


def test_a_validity_failure_comes_before_all_else(page):
    first = page.locator("main").inner_text().split("\n\n")
    assert first[0] == "Read this first"
    assert first[1].startswith("guesser fails the validity checks")


def test_markup_shows_as_text(page):
    assert page.locator("#injected, img").count() == 0
    for place in ("#model", "#conversations .said", "[data-name=flips_by_wording] svg"):
        assert MARKUP[:20] in page.locator(place).first.text_content()


def test_hovering_gives_a_heads_values(page):
    cells = page.locator("[data-name=separation] .role-mark.mark-rect path")
    cells.last.hover(position={"x": 5, "y": 5})
    tooltip = " ".join(page.locator("#vg-tooltip-element.visible").inner_text().split())
    assert tooltip.startswith("layer 2 head 1 share of variance")
    page.locator(
        "[data-name=personas] .role-mark.mark-symbol path[aria-label*=onerror]"
    ).first.hover()
    assert MARKUP in page.locator("#vg-tooltip-element.visible").inner_text()
    assert page.locator("#injected, img").count() == 0


def test_a_menu_redraws_its_figure(page):
    figure = page.locator("[data-name=deviation_by_condition]")
    figure.locator("select").select_option(MARKUP)
    figure.locator(".role-mark.mark-rect path[aria-label*=onerror]").first.wait_for()
    assert figure.locator(".role-mark.mark-rect path").count() == 3 * 2


def test_it_fits_a_phone_and_switches_model(chromium, report):
    with opened(chromium, report, width=400) as (page, troubles):
        for model in ("0", "1"):
            page.select_option("#model", model)
            drawn(page)
            assert page.evaluate("document.documentElement.scrollWidth") <= 400
            assert not misfits(page)
        assert "no activations" in page.locator("#heads").inner_text()
        assert page.locator("#heads figure:visible").count() == 0
    assert not troubles

"""Ordinary jobs on the page, in real Chromium."""

import math
from itertools import combinations

import pytest
from playwright.sync_api import expect

from logs import after, descent, grpo_state, make_state, noisy, save
from pages import BLOWN, chart, drag, ranges


def run(level=1.0, **arguments):
    metrics = {"loss": noisy(lambda step: level * descent(step)), **arguments.pop("metrics", {})}
    return make_state(metrics=metrics, **arguments)


def sweep(folder, **states):
    for name, state in states.items():
        save(folder / "sweep" / name, state)
    return folder / "sweep"


def opacities(page):
    return dict(chart(page, "data.map(t => [t.name, t.opacity])"))


def test_a_row_leads_to_its_explanation_and_runs_are_pinned_named_and_hidden(opened, tmp_path):
    folder = sweep(tmp_path, good=run(), fair=run(1.2), long=run(5, total=2000), blown=BLOWN)
    with opened(folder, viewport={"width": 1200, "height": 900}) as page:
        assert page.locator("#legend button").all_inner_texts() == ["good", "fair", "long", "blown"]
        page.click("#runs .open >> text=blown")
        expect(page.locator(".one[open] .finding").first).to_be_in_viewport()
        page.click(".one[open] .back")
        expect(page.locator("#runs")).to_be_in_viewport()

        for name in ("blown", "long"):
            page.get_by_label(f"Show {name}").uncheck()
        page.wait_for_timeout(250)
        assert opacities(page) == {"good": 1, "fair": 1}
        assert ranges(page)[0][1] < 410 and chart(page, "layout.yaxis.range[1]") < 3.5

        page.get_by_label("Pin fair").click()
        page.mouse.move(0, 0)
        page.keyboard.press("Escape")
        page.wait_for_timeout(250)
        assert opacities(page)["good"] < 0.3 and opacities(page)["fair"] == 1
        expect(page.locator("#legend [aria-pressed=true]")).to_have_text("fair")


def test_among_many_runs_the_rest_are_grey_until_pinned(opened, tmp_path):
    with opened(sweep(tmp_path, **{f"r{n}": run(1 + n / 20, every=20) for n in range(34)})) as page:
        assert list(opacities(page)) == ["other runs", *(f"r{n}" for n in range(8))]
        page.get_by_label("Pin r30").click()
        assert (
            opacities(page)["r30"] == 1 and "r30" in page.locator("#legend button:visible").all_inner_texts()
        )


def test_a_sweeps_outliers_and_nans_are_marked_and_a_log_scale_is_never_silent(opened, tmp_path):
    kl = after(200, after(202, noisy(lambda _: 0.3, 0.2), 1.4e7), noisy(lambda _: 0.3, 0.2))
    nan = {"grad_norm": after(300, math.nan, 1.0)}
    signed = {"entropy": lambda step: step / 100 - 1}
    with opened(
        sweep(tmp_path, a=run(metrics={"kl": kl}), **{n: run(metrics=nan | signed) for n in "bcd"})
    ) as page:
        figures = {
            name: page.locator("figure", has=page.locator(f"b:text-is('{name}')"))
            for name in ("kl", "grad_norm", "entropy")
        }
        for figure in figures.values():
            figure.scroll_into_view_if_needed()
        expect(figures["kl"]).to_contain_text("up to 1.4e+7")
        assert max(figures["kl"].locator(".chart").evaluate("chart => chart.data[0].y")) < 0.45
        labels = [box.bounding_box() for box in figures["grad_norm"].locator(".annotation").all()]
        assert labels and not any(abs(a["y"] - b["y"]) < 12 for a, b in combinations(labels, 2))
        expect(figures["grad_norm"]).to_contain_text("2 more: NaN")
        page.check("#log")
        expect(figures["entropy"]).to_contain_text("linear, since it goes below 0")
        for figure in (figures["kl"], figures["grad_norm"], page.locator("figure").first):
            figure.scroll_into_view_if_needed()
            page.wait_for_function(
                "chart => chart.layout.yaxis.type === 'log'", arg=figure.locator(".chart").element_handle()
            )
            assert figure.locator(".ytick").count() >= 3


def test_epochs_are_right_after_a_resume_and_when_tiny(opened, tmp_path):
    resumed = run(metrics={"epoch": after(100, lambda s: s / 200, lambda s: s / 10)}, epoch=2.0)
    for state, end in ((resumed, 2), (run(epochs=2e-5), 2e-5)):
        with opened(save(tmp_path / str(end), state)) as page:
            page.select_option("#axis", "epoch")
            assert chart(page, "data[0].x.at(-1)") == pytest.approx(end)
            assert chart(page, "data[0].x") == sorted(chart(page, "data[0].x"))
            assert all(
                0 <= float(tick) <= end for tick in page.locator("#chart-0 .xtick text").all_text_contents()
            )


def test_a_zoom_keeps_its_run_in_view_when_the_axis_changes(opened, tmp_path):
    with opened(sweep(tmp_path, good=run(epochs=20), blown=BLOWN)) as page:
        page.click("#runs >> text=divergence")
        zoomed = ranges(page)[0]
        page.select_option("#axis", "epoch")
        assert ranges(page)[0] == pytest.approx([step / 200 for step in zoomed], rel=0.01)
        page.select_option("#axis", "step")
        assert ranges(page)[0] == zoomed


def test_a_click_shows_the_evidence_and_the_checkpoint_that_the_text_names(opened, tmp_path):
    state = run(metrics={"loss": noisy(after(110, 9.0, descent))}, best_model_checkpoint="out/checkpoint-300")
    with opened(save(tmp_path / "blown", state)) as page:
        assert "checkpoint-100" in page.inner_text(".salvage")
        assert chart(page, "layout.annotations.map(note => [note.text, note.x])") == [
            ["checkpoint to keep", 100]
        ]
        page.click(".zoom >> text=divergence")
        assert 70 < ranges(page)[0][0] < 110 < ranges(page)[0][1] < 300
    with opened(save(tmp_path / "dead", grpo_state(metrics={"rewards/tags/mean": 0.0}))) as page:
        page.click(".zoom >> text=reward-component-dead")
        figure = page.locator("figure:has(.evidence:visible)")
        expect(figure.locator("b")).to_have_text("rewards/tags/mean")
        expect(figure.locator(".main-svg").first).to_be_in_viewport()


def test_escape_resets_a_drag_and_controls_agree_with_charts_after_back(opened, tmp_path):
    with opened(save(tmp_path / "run", BLOWN)) as page:
        whole = ranges(page)[0]
        drag(page)
        assert ranges(page)[0] != whole
        page.keyboard.press("Escape")
        assert ranges(page)[0] == whole
        page.check("#log")
        page.select_option("#axis", "epoch")
        page.goto("about:blank")
        page.go_back()
        page.wait_for_selector("#chart-0 .main-svg")
        page.wait_for_timeout(100)
        assert page.is_checked("#log") == (chart(page, "layout.yaxis.type") == "log")
        assert page.input_value("#axis") == chart(page, "layout.xaxis.title.text")


def test_a_phone_is_told_that_a_table_goes_on(opened, tmp_path):
    folder = sweep(tmp_path, **{f"a-rather-long-name-{n}": run(1 + n / 9, every=40) for n in range(16)})
    with opened(folder, viewport={"width": 360, "height": 600}) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("#table + .more")).to_have_text("Scroll for more columns → and rows ↓")
        page.evaluate("document.querySelector('#table').scrollTo(9999, 9999)")
        expect(page.locator("#table + .more")).to_have_text("End of the table")

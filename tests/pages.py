"""What the tests in a browser share."""

from logs import after, descent, make_state, noisy

BLOWN = make_state(
    epochs=2,
    metrics={"loss": noisy(after(300, 9.0, descent))},
    evaluations={"eval_loss": after(300, 9.5, descent)},
)


def chart(page, path, place=0):
    return page.eval_on_selector(f"#chart-{place}", f"chart => chart.{path}")


def ranges(page):
    return page.eval_on_selector_all(
        ".js-plotly-plot", "charts => charts.map(chart => chart.layout.xaxis.range)"
    )


def drag(page, place=0):
    box = page.locator(f"#chart-{place}").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 150)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 150, steps=5)
    page.mouse.up()

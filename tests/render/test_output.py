import json
import re
import unicodedata

import pytest
import yaml
from markdown_it import MarkdownIt

from runlore.render.markdown import inline, report_markdown
from runlore.render.recipe import recipe_json, recipe_python, recipe_yaml
from runlore.render.terminal import Screen, report_text

from logs import as_text, descent, explain, grpo_state, make_state, values
from rule_cases import CASES

HOSTILE = "a\x1b[2J\x9b\u202e\n`<img src=x>` <b>|[x](http://e.example) @user ```\"')\nimport os#"
FIRING = {name: log for name, (log, _) in CASES.items() if isinstance(log, dict)}


@pytest.fixture(scope="module")
def hostile():
    text = as_text(grpo_state(metrics={"rewards/dead/mean": 0.0}))
    name = json.dumps(HOSTILE)[1:-1]
    return explain(
        text.replace("rewards/dead", f"rewards/{name}").replace("rewards/format", f"rewards/2{name}")
    )


@pytest.mark.parametrize("name", FIRING)
def test_text_fits_80_columns_of_plain_ascii(name):
    text = report_text(explain(FIRING[name]), Screen(unicode=False), verbose=True)
    assert name in text
    assert text.isascii()
    assert max(len(line) for line in text.splitlines()[1:]) <= 80


def test_the_chart_shows_the_curve_and_nan():
    state = make_state(metrics={"loss": lambda s: 1 + s / 100 if s < 300 else float("nan")})
    lines = report_text(explain(state), Screen(unicode=False)).splitlines()
    top = lines.index("loss  (x NaN)") + 1
    assert lines[top].endswith("xxx")
    assert lines[top].index("*") > lines[top + 6].index("*")


@pytest.mark.parametrize(
    "write",
    [lambda report: report_text(report, Screen()), report_markdown, recipe_yaml, recipe_python, recipe_json],
)
def test_no_control_character_from_a_log_is_printed(hostile, write):
    assert {c for c in write(hostile) if unicodedata.category(c).startswith("C")} == {"\n"}


def test_markdown_from_a_log_stays_text(hostile):
    html = MarkdownIt("commonmark").enable("table").render(report_markdown(hostile))
    assert "img src" in html
    assert not re.search(r"<(img|a|b)\b", html)
    assert html.count("<td>") == 4 * html.count("<tr>") - 4
    assert inline("see @user #12 www.e.example") == "see `@user` `#12` `www.e.example`"


def test_yaml_and_json_hold_the_recipe_and_name_the_unknown(hostile):
    assert yaml.safe_load(recipe_yaml(hostile))["recipe"] == values(hostile)
    assert "weight_decay" in json.loads(recipe_json(hostile))["unknown"]
    assert re.search(r"# Unknown: .*weight_decay", recipe_yaml(hostile))


def test_python_runs_on_current_transformers(hostile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skipping = CASES["fp16-overflow-stall"][1]
    selecting = make_state(evaluations={"eval_loss": descent}, best_metric=descent(400))
    for report in (hostile, explain(skipping), explain(selecting)):
        namespace = {}
        exec(recipe_python(report), namespace)
        args = namespace["args"]
        assert (args.learning_rate, args.warmup_steps, args.max_steps, args.lr_scheduler_type) == (
            1e-4,
            10,
            400,
            "cosine",
        )
        assert "os" not in namespace

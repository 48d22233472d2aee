"""A rule's page, for `runlore rules NAME` and for docs/rules, from the rule's own source."""

from runlore.roles import usual_key
from runlore.rules import ANY_OUTCOME, EVERY_OBJECTIVE, Rule
from runlore.words import listing

_UNSEEN = (
    "No real log known to have this fault was at hand. The rule is tested on synthetic ones, "
    "so it alarms only on strong evidence."
)


def applies_to(rule: Rule) -> str:
    return "all" if rule.objectives == EVERY_OBJECTIVE else ", ".join(rule.objectives)


def sections(rule: Rule) -> list[tuple[str, list[str]]]:
    page = rule.page
    needs = [" or ".join(f"`{usual_key(name)}`" for name in need.split("|")) for need in rule.needs]
    scope = f"Objectives: {applies_to(rule)}." + (f" Needs {'; '.join(needs)}." if needs else "")
    outcomes = [name for name in rule.explains if name in ANY_OUTCOME]
    effects = sorted({*rule.explains} - {*outcomes})
    effects += [f"any finding that the run {listing(outcomes, last='or')}"] * bool(outcomes)
    found = [
        ("", [page.summary]),
        ("Before training" if rule.before_training else "In the log", [page.signature]),
        ("Likely causes", list(page.causes)),
        ("What to do", [page.fix]),
        ("Looks alike, but is harmless", [page.harmless]),
        ("Scope", [scope]),
        ("Options", [f"`{name}` = {value:g}" for name, value in rule.options.items()]),
        ("Can explain", [listing(effects, 50) + "."] * bool(effects)),
        ("Evidence", [] if rule.seen or rule.before_training else [_UNSEEN]),
    ]
    return [(heading, items) for heading, items in found if items]


def page_markdown(rule: Rule) -> str:
    blocks = [f"# {rule.name}"]
    for heading, items in sections(rule):
        blocks += [f"## {heading}"] * bool(heading) + [
            "\n".join(f"- {item}" for item in items) if len(items) > 1 else items[0]
        ]
    return "\n\n".join(blocks) + "\n"


def _evidence(rule: Rule) -> str:
    return "[preflight](../preflight.md) only" if rule.before_training else "yes" if rule.seen else "no"


def index_markdown(rules: list[Rule]) -> str:
    rows = [
        f"| [{r.name}]({r.name}.md) | {r.page.summary} | {applies_to(r)} | {_evidence(r)} |" for r in rules
    ]
    return "\n".join(
        [
            "# Rules",
            "",
            "`python scripts/write_rule_docs.py` writes these pages from the rules' source, "
            "and `runlore rules NAME` shows them.",
            "",
            "| Rule | Fault | Objectives | Seen in a real log |",
            "|---|---|---|---|",
            *rows,
            "",
        ]
    )

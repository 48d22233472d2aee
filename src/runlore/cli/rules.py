"""`runlore rules`."""

import click

from runlore.cli.shared import complete_rule, plugin_option, reading, screen, show


@click.command(short_help="List the rules, or explain one.")
@click.argument("name", required=False, shell_complete=complete_rule)
@plugin_option
def rules(name: str | None, plugins: tuple[str, ...]) -> None:
    """List the rules, or explain the one named.

    \b
    Example:
      runlore rules overfitting
    """
    from runlore.render.rule_pages import sections
    from runlore.render.terminal import rule_list, rule_text
    from runlore.rules import RULES, rule_named

    reading((), plugins)
    if name is None:
        show(rule_list(list(RULES.values()), screen()))
    else:
        show(rule_text(name, sections(rule_named(name)), screen()))

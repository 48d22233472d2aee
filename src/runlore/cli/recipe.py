"""`runlore recipe`."""

from typing import Any

import click

from runlore.cli.shared import reading, role_option, run_option, show


@click.command(short_help="Print the recipe that made a run.")
@click.argument("path", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--format", "form", type=click.Choice(["yaml", "python", "json"]), default="yaml", show_default=True
)
@role_option
@run_option
def recipe(path: str, form: str, position: int | None, **flags: Any) -> None:
    """Print the recipe that made a run, each value with its certainty and reason.

    \b
    Examples:
      runlore recipe outputs/my-run > recipe.yaml
      runlore recipe trainer_state.json --format python
    """
    from runlore.diagnose import explain
    from runlore.readers import load
    from runlore.render.recipe import recipe_json, recipe_python, recipe_yaml

    reading(**flags)
    write = {"yaml": recipe_yaml, "python": recipe_python, "json": recipe_json}[form]
    show(write(explain(load(path, run=position))))

"""`runlore completion`."""

import click


@click.command(short_help="Print the script that completes runlore in a shell.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options, paths and rule names.

    \b
    Examples:
      eval "$(runlore completion bash)"
      runlore completion fish > ~/.config/fish/completions/runlore.fish
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "runlore", "_RUNLORE_COMPLETE", f"{shell}_source")

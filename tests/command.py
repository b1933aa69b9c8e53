"""Running the `cce` command in this process."""

from click.testing import CliRunner

from cce_engine.cli.commands import main


def cce(*arguments):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def cce_error(*arguments):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code != 0
    assert result.output.count("Error:") == 1
    return result.output

"""A command-line interface as lines of text, and whether a parser still honours such a line.

Most lines are commands that must parse. A line with a colon states what parsing alone would not show.
"""

import argparse
import contextlib
import io
from collections.abc import Iterator

PROMPT = "$ "
SAMPLES = ("1", "0.5", "text")  # values to try on an argument that has no choices


def lines(parser: argparse.ArgumentParser, command: str = "") -> Iterator[str]:
    """Yield a line for every command, positional argument, flag, choice and default."""
    command = command or f"{PROMPT}{parser.prog}"
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    arguments = [action for action in parser._actions if action not in groups]
    positionals = [action for action in arguments if not action.option_strings]
    required = {action: next(_usages(action)) for action in arguments if action.required}
    if not any(group.required for group in groups):
        yield " ".join([command, *required.values()])
    for action in arguments:
        for usage in _usages(action):
            if action.option_strings or action.choices or not action.required:
                yield " ".join([command, *(required | {action: usage}).values()])
        if action in positionals:
            yield f"{command}: argument {positionals.index(action) + 1} is {_label(action)}"
        for name in action.option_strings or [_label(action)]:
            if action.nargs != 0 and not action.required:
                yield f"{command}: {name} defaults to {action.default!r}"
            if isinstance(action, argparse._AppendAction):
                yield f"{command}: {name} may be repeated"
    for group in groups:
        for name, inner in group.choices.items():
            yield from lines(inner, f"{command} {name}")


def breaks(line: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    """Yield the reason why `line` no longer holds, if there is one. The command is parsed but not run."""
    if ": " in line:
        if line not in lines(parser):
            yield "the parser no longer does this"
        return
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            parser.parse_args(line.removeprefix(PROMPT).split()[1:])
            status = 0
        except SystemExit as stop:  # with a status of 0 after --help and --version
            status = stop.code
    if status:
        yield errors.getvalue().splitlines()[-1]


def _usages(action: argparse.Action) -> Iterator[str]:
    """Yield each spelling of an argument, with each choice or each sample value that its type accepts."""
    if action.nargs == 0:
        yield from action.option_strings
        return
    count = action.nargs if isinstance(action.nargs, int) else 1
    for value in action.choices or (_samples(action) if action.type else [_label(action)]):
        for flag in action.option_strings or [""]:
            yield " ".join([flag, *[str(value)] * count]).strip()


def _samples(action: argparse.Action) -> list[str]:
    accepted = []
    for sample in SAMPLES:
        with contextlib.suppress(ValueError, argparse.ArgumentTypeError):
            action.type(sample)
            accepted.append(sample)
    if not accepted:
        raise ValueError(f"{action.dest} takes none of {SAMPLES}; add a value that it takes to SAMPLES")
    return accepted


def _label(action: argparse.Action) -> str:
    return action.metavar or action.dest.upper()

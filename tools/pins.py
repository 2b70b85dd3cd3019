"""Check and extend tests/public_api.txt, which pins the public names, signatures and command lines.

`python -m tools.pins` adds what has become public. It never changes or removes a line.
"""

from collections.abc import Iterator
from pathlib import Path

from nbtensor._cli.main import _parser
from tools import command_lines, public_names, signatures

PINNED = Path(__file__).parents[1] / "tests" / "public_api.txt"


def pinned() -> list[str]:
    return PINNED.read_text("utf-8").splitlines()


def current() -> list[str]:
    return [*public_names.lines(), *command_lines.lines(_parser())]


def add_new() -> None:
    """Pin what is new, beside its neighbours. A changed signature gets a second line."""
    lines, place = pinned(), 0
    for line in current():
        if line not in lines:
            lines.insert(place, line)
        place = lines.index(line) + 1
    PINNED.write_text("\n".join([*lines, ""]), "utf-8")


def broken() -> list[str]:
    """Return each pinned line that no longer holds, with the reason."""
    return [f"{line}: {reason}" for line in pinned() for reason in breaks(line)]


def breaks(line: str) -> Iterator[str]:
    if line.startswith(command_lines.PROMPT):
        yield from command_lines.breaks(line, _parser())
        return
    name = line.partition("(")[0]
    try:
        value = public_names.find(name)
    except AttributeError:
        yield "it is no longer public"
        return
    old, new = line.removeprefix(name), public_names.parameters(value)
    if old and new:
        yield from signatures.breaks(old, new)
    elif old or new:
        yield "it can no longer be called" if old else "it has become a function"


if __name__ == "__main__":
    add_new()

"""Markdown tables, and writing them into the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
README, PERFORMANCE = ROOT / "README.md", ROOT / "docs/performance.md"


def markdown(header, rows, text_columns=1):
    """Return a table whose columns of figures are aligned right, or "" if there are no rows."""
    alignments = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, alignments, *rows]) if rows else ""


def milliseconds(seconds):
    """Format to three significant digits, with no exponent. None gives an empty cell."""
    return f"{float(f'{1e3 * seconds:.3g}'):g}" if seconds else ""


def replace_section(page, name, text):
    """Replace what stands between `<!-- name -->` and the next `<!-- end -->`."""
    pattern = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
    written, count = re.subn(pattern, lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text())
    if count != 1:
        raise ValueError(f"{page} has {count} sections called {name!r}, and needs one")
    page.write_text(written)

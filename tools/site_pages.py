"""MkDocs hooks that add the pages which are not in `docs/`: the README, and a page for each public module."""

import os
import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocstrings import Inventory

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=[#)])")

sys.path.insert(0, str(ROOT))  # MkDocs loads a hook by its path, and restores `sys.path` afterwards

from tools import pins, public_names  # noqa: E402


def reference_pages() -> dict[str, str]:
    """Return each page's mkdocstrings directive, by title. `Tensor` is large enough for a page of its own."""
    modules = [module for module in public_names.modules() if any(public_names.members(module))]
    modules.sort(key=lambda module: ".compat" in module)
    return {
        "nbtensor": '::: nbtensor\n    options: {filters: ["!^_", "!^Tensor$"]}',
        **{name: f"::: {name}" for name in ["nbtensor.Tensor", *modules[1:]]},
    }


def on_config(config: MkDocsConfig) -> None:
    section = config.nav[-1]["API reference"]
    section += [{title.removeprefix("nbtensor."): f"api/{title}.md"} for title in reference_pages()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the generated pages, and rewrite links so that those written for GitHub work on the site too."""

    def site_path(path: Path) -> str:
        """Return where a file of the repository is on the site, adding the file if it is outside `docs/`."""
        if path == ROOT / "README.md":
            return "index.md"
        if path.is_relative_to(DOCS):
            return path.relative_to(DOCS).as_posix()
        uri = f"repository/{path.relative_to(ROOT).as_posix()}"
        if path.is_file() and not files.get_file_from_path(uri):
            files.append(File.generated(config, uri, abs_src_path=str(path)))
        return uri

    def relinked(page: Path) -> str:
        folder = Path(site_path(page)).parent

        def link(match: re.Match[str]) -> str:
            target = site_path((page.parent / match[0]).resolve())
            return Path(os.path.relpath(target, folder)).as_posix()

        return RELATIVE_LINK.sub(link, page.read_text("utf-8"))

    for file in files.documentation_pages():
        file.content_string = relinked(DOCS / file.src_uri)
    files.append(File.generated(config, "index.md", content=relinked(ROOT / "README.md")))
    for title, directive in reference_pages().items():
        files.append(File.generated(config, f"api/{title}.md", content=directive))


def on_post_build(config: MkDocsConfig) -> None:
    """Fail if a pinned name has no entry. A method that has moved to a public base class is listed there."""
    with Path(config.site_dir, "objects.inv").open("rb") as file:
        documented = Inventory.parse_sphinx(file)
    pinned, current = (
        {line.partition("(")[0] for line in lines} for lines in (pins.pinned(), public_names.lines())
    )
    if missing := sorted((pinned & current) - set(documented)):
        raise PluginError(f"these public names are missing from the reference: {', '.join(missing)}")

"""What we have promised to keep. A line of `public_api.txt` may gain an optional parameter, and never go."""

from tools import reference


def test_public_names_and_signatures_are_those_pinned():
    assert reference.public_names() == reference.PINNED.read_text().splitlines()


def test_the_reference_is_what_make_docs_would_write():
    assert [path.name for path, text in reference.pages().items() if path.read_text("utf-8") != text] == []

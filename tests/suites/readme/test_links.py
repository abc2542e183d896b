import pytest
from pages import ROOT, broken_links

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    assert broken_links(page, ROOT) == []


def test_broken_links_are_noticed(tmp_path):
    (tmp_path / "b.md").write_text(
        "# The `gc` command, in short\n## Twice\n## Twice\n```sh\n# comment\n```\n"
    )
    good = ["b.md", "b.md#the-gc-command-in-short", "b.md#twice-1", "#own", "https://example.com/x"]
    bad = ["c.md", "b.md#twice-2", "b.md#comment", "#twice", ".."]
    page = tmp_path / "a.md"
    page.write_text("# Own\n`[code](c.md)`\n" + " ".join(f"[`text`]({link})" for link in good + bad))
    assert broken_links(page, tmp_path) == bad

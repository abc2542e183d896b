"""Reads the examples, links and anchors of Markdown pages."""

import collections
import re
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
_FENCE = re.compile(r"^( *)(`{3,}|~{3,})(\S*)[^\n]*\n(.*?)^ *\2 *$", re.M | re.S)


@dataclass
class Example:
    """A command of a shell block, or a whole block in another language."""

    text: str
    language: str
    block: int
    shown_output: list[str] = field(default_factory=list)


def _commands(lines, block):
    """Comments on lines of their own, straight after a command, are its output. Others are prose."""
    commands, last = [], None
    for line in lines:
        code = re.sub(r"\s+# .*", "", line).strip()
        if last and last.text.endswith("\\"):
            last.text = last.text[:-1] + code
        elif not line.strip():
            last = None
        elif not line.startswith("#"):
            last = Example(code, "sh", block)
            commands.append(last)
        elif last:
            last.shown_output.append(line[2:])
    return commands


def examples(page):
    found = []
    for block, (indent, _, language, body) in enumerate(_FENCE.findall(page)):
        lines = [line.removeprefix(indent) for line in body.splitlines()]
        found += _commands(lines, block) if language == "sh" else [Example("\n".join(lines), language, block)]
    return found


def relative_links(page):
    prose = re.sub(r"`[^`\n]*`", "code", _FENCE.sub("", page))
    forms = (r"\]\(([^)\s]+)[^)]*\)", r"^\[[^\]]+\]: +(\S+)", r'<\w[^>]* (?:src|href)="([^"]+)"')
    targets = [target for form in forms for target in re.findall(form, prose, re.M)]
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def anchors(page):
    """The headings' ids, as GitHub makes them."""
    seen, found = collections.Counter(), set()
    for heading in re.findall(r"^#{1,6} +(.*?) *$", _FENCE.sub("", page), re.M):
        words = re.sub(r"\]\([^)]*\)", "", heading).lower()
        name = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        found.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found


def broken_links(path, root):
    broken = []
    for link in relative_links(path.read_text()):
        name, _, anchor = link.partition("#")
        target = (path.parent / name).resolve() if name else path
        found = target.is_relative_to(root) and target.exists()
        if found and anchor and target.suffix == ".md":
            found = anchor in anchors(target.read_text())
        if not found:
            broken.append(link)
    return broken

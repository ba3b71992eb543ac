"""Parsers of the README and of the pages in docs/."""

import re
import shlex
from typing import NamedTuple

from tests.support.paths import REPOSITORY_ROOT

DOC_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
CODE_FENCE = re.compile(
    r"(?:^<!-- (not run|file): ([^\n]+) -->\n)?^```(\w*)\n(.*?)^```$", re.M | re.S
)


class CodeBlock(NamedTuple):
    language: str
    text: str
    skip_reason: str | None  # from <!-- not run: the reason --> above it
    file: str | None  # from <!-- file: name -->, under which the page's commands find it

    def parse_commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def read_code_blocks(page):
    return [
        CodeBlock(
            language,
            text,
            skip_reason=value if directive == "not run" else None,
            file=value if directive == "file" else None,
        )
        for directive, value, language, text in CODE_FENCE.findall(page.read_text("utf-8"))
    ]


def read_prose(page):
    return CODE_FENCE.sub("", page.read_text("utf-8"))


def read_anchors(page):
    """Return the anchors that GitHub derives from the headings."""
    titles = re.findall(r"^#+ (.*)$", read_prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

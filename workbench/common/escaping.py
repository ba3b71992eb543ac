"""Escaping of user-supplied text for notebook output."""

import html


def escape_html(text: str) -> str:
    """Escape `text` for HTML and for MathJax, which parses no formula across element boundaries."""
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")

"""Format numbers, remarks and tables for people to read."""

import html
import math
from collections.abc import Iterable, Sequence


def digits_for(value: float, lower: float, upper: float) -> int:
    """Return the number of decimals that show an interval's width, or its shorter side, to about three figures."""
    nearer = min(value - lower, upper - value)
    is_at_an_end = not nearer > 1e-8 * abs(value) + 1e-8 * min(upper - lower, 1)
    scales = min(upper - lower, math.inf if is_at_an_end else 4 * nearer), abs(value) / 10, 1
    scale = next(scale for scale in scales if 0 < scale < math.inf)
    return min(max(2 - math.floor(math.log10(scale)), 0), 12)


def sentences(*texts: str | None) -> str:
    """Join the texts that are not empty."""
    return " ".join(filter(None, texts))


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], caption: str = "") -> str:
    """Return an HTML table in which every cell is plain text."""
    lines = _html_row(header, "th") + "".join(_html_row(row, "td") for row in rows)
    # Without these classes, notebooks would take text between dollar signs for mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(caption)}</caption>{lines}</table>'


def _html_row(cells: Sequence[str], tag: str) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"

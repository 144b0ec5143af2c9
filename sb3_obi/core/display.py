"""Numbers and tables, as people read them."""

import html
import math
from collections.abc import Iterable, Sequence


def digits_for(value: float, lower: float, upper: float) -> int:
    """Enough decimals for three figures of the interval's width."""
    nearer = min(value - lower, upper - value)
    scale = min(upper - lower, 4 * nearer if nearer > 1e-8 * abs(value) + 1e-8 * min(upper - lower, 1) else math.inf)
    scale = scale if 0 < scale < math.inf else abs(value) / 10
    return min(max(2 - math.floor(math.log10(scale)), 0), 12) if 0 < scale < math.inf else 2


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], caption: str = "") -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"
        )

    body = "".join(line(row, "td") for row in rows)
    # Notebooks would take text between dollar signs for mathematics.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<caption>{html.escape(caption)}</caption>{line(header, 'th')}{body}</table>"

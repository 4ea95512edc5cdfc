"""Tables in Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Sequence

MARKDOWN_CELL_ESCAPES = str.maketrans({"|": r"\|", "<": "&lt;", "[": r"\[", "\n": " ", "\r": " "})
MARKDOWN_INLINE_MARKUP = re.compile(r"[\\`*~$&]|(?<![^\W_])_|_(?![^\W_])")  # `_` inside a word is literal
FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates a cell that starts with one
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # else arguments of the preceding `\\`
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "\n": " ", "\r": " "}
)


def escape_markdown(text: str) -> str:
    """Escape emphasis, code and math in a cell of `format_markdown_table`."""
    return MARKDOWN_INLINE_MARKUP.sub(r"\\\g<0>", text)


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return an aligned table. Column separators, HTML and links in cells are escaped."""
    cells = [[cell.translate(MARKDOWN_CELL_ESCAPES) for cell in line] for line in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    lines = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def format_csv_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A string that a spreadsheet would evaluate as a formula gets a leading apostrophe."""

    def escape_cell(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES) else cell

    content = io.StringIO()
    csv.writer(content, lineterminator="\n").writerows(map(escape_cell, line) for line in (header, *rows))
    return content.getvalue()


def escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(LATEX_ESCAPES))  # `--` is a ligature


def format_latex_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a booktabs `tabular`. The cells are LaTeX source; see `escape_latex`."""
    header_line, *lines = (" & ".join(cells) + r" \\" for cells in (header, *rows))
    opening = rf"\begin{{tabular}}{{l{'c' * (len(header) - 1)}}}"
    return "\n".join([opening, r"\toprule", header_line, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}", ""])

"""A sweep as a LaTeX document, whose tables need only array, booktabs and graphicx."""

import re
from collections.abc import Sequence
from itertools import zip_longest

from ...auditing.pages.glossary import RANKING_TERMS
from ...core.printing import printable
from .table import Figures, Table, tally

PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{array,booktabs,graphicx}
\begin{document}"""
SIGNS = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[*"},  # after a row's end, these would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}
# The letters that pdfLaTeX can set. Any other would stop it, so it is written as its code point.
SETTABLE = re.compile(
    r"[ -~\u00a1-\u0125\u0128-\u0137\u0139-\u013e\u0141-\u0148\u014a-\u0165\u0168-\u017e"  # Latin
    r"\u2013\u2014\u2018\u2019\u201c\u201d]"  # dashes and quotes
)
WRAPPED = r">{\raggedright\arraybackslash}p{10em}"
RATES_NOTE = (
    "The percentage of pictures with the concept, by its name and with a learned embedding, and the least access that "
    "drew it. Bold is the best method for a concept."
)


def latex_text(table: Table, signature: str) -> str:
    trial = ["This is a trial; its figures mean nothing."] if table.plan.is_trial else []
    remarks = [table.spread_note, *trial, *table.warnings, table.plan.note]
    header = ["Concept", "", "Base", *map(escaped, table.columns)]
    footer = [row for name, figures in table.footer.items() for row in _rows(name, figures)]
    sections = [[header], *(_concept_rows(table, concept) for concept in table.rows), footer]
    published = "Published figures are in square brackets." if any(table.plan.published.values()) else ""
    floats = [_float("ll" + "c" * len(header[2:]), sections, [table.plan.title, RATES_NOTE, published, *remarks])]
    if table.ranking:
        header, *body = ([escaped(text).replace(" (", "~(") for text in row] for row in table.ranking_rows)
        columns = "".join(WRAPPED if name in ("Access needed", "Not separated from") else "l" for name in header)
        terms = [f"{term}: {meaning}" for term, meaning in RANKING_TERMS.items() if term in header]
        floats.append(_float(columns, [[header], body], ["The ranking", *terms, *remarks]))
    return "\n".join([f"% {signature}", PREAMBLE, *floats, r"\end{document}", ""])


def escaped(text: str) -> str:
    letters = (
        SIGNS.get(letter, letter) if SETTABLE.match(letter) else f"{{[}}U+{ord(letter):04X}]"
        for letter in printable(" ".join(text.split()))
    )
    return re.sub(r"([-,'<>])(?=\1)", r"\1{}", "".join(letters))  # doubled, these would merge into another sign


def _concept_rows(table: Table, concept: str) -> list[list[str]]:
    row, findings = table.rows[concept], []
    for repeats in row:
        lines = r"\\".join(map(escaped, tally(repeats)))
        font = r"\bfseries" if table.is_best(repeats[0]) else ""
        findings.append(rf"{{{font}\begin{{tabular}}[t]{{@{{}}c@{{}}}}{lines}\end{{tabular}}}}")
    figures = [table.base_figures(table.bases[concept]), *map(table.figures, row)]
    return [*_rows(concept, figures), ["", "access", "", *findings]]


def _rows(name: str, figures: Sequence[Figures]) -> list[list[str]]:
    """A pair of figures takes two rows, which halves the table's width."""
    rows = list(zip_longest(*(each.parts() for each in figures), fillvalue=""))
    labels = [[name, "name"], ["", "embedding"]] if len(rows) > 1 else [[name, ""]]
    return [[escaped(text) for text in (*label, *row)] for label, row in zip(labels, rows, strict=True)]


def _float(columns: str, sections: Sequence[Sequence[Sequence[str]]], texts: Sequence[str]) -> str:
    """The first text is the caption, and the others stand under the table. It shrinks to the line if it is wider."""
    rows = ("".join(f"{' & '.join(row)} \\\\\n" for row in section) for section in sections)
    lines = [
        r"\begin{table*}",
        rf"\caption{{{escaped(texts[0])}}}\smallskip",
        r"{\centering\small\tabcolsep=4pt\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        "\\toprule\n" + "\\midrule\n".join(rows) + r"\bottomrule",
        r"\end{tabular}}\par}",
        r"\smallskip\footnotesize",
        *map(escaped, filter(None, texts[1:])),
        r"\end{table*}",
    ]
    return "\n".join(lines)

"""Recognize correlation tables that were formatted for display, to explain why they cannot be read as a matrix."""

import re
from collections import Counter
from collections.abc import Sequence

from assets_pkg.io.delimited_text import Row
from assets_pkg.io.table_numbers import is_number

MAX_SAMPLED_CHARACTERS = 1_000_000
APA_REMEDY = "Keep only the names and the correlations, with 1 on the diagonal."
CONSOLE_REMEDY = 'Save the matrix with write.csv(matrix, "gram.csv") in R, or frame.to_csv("gram.csv") in pandas.'
# In order of precedence: SPSS output also has significance stars.
PRINTOUT_PATTERNS = {
    r"Sig\. \([12]-\w+\)|Pearson Correlation\s+[-.,\d]": (
        "is SPSS output, with rows of significance levels and sample sizes between the correlations. "
        "Keep only the names and one row of correlations per variable, without significance stars."
    ),
    r"[.,]\d+ ?[*†]": f"has significance stars after its numbers, as in an APA table. {APA_REMEDY}",
    r"\s(M|Mean)\s+\(?SD\b": f"has columns of means and standard deviations, as in an APA table. {APA_REMEDY}",
    r" (—|–|--?)\n.*\d \1(\n|$)": f"has dashes on its diagonal, as in an APA table. {APA_REMEDY}",
    r"max\.print|\d\s+\.\.\.\s+-?\d": f"is a console printout that omits rows or columns. {CONSOLE_REMEDY}",
}


def describe_printout(rows: Sequence[Row]) -> str | None:
    """Return the cause and the remedy, to follow the file's path in a message, or None if `rows` is no printout."""
    text = "\n".join(" ".join(row.cells) for row in rows)[:MAX_SAMPLED_CHARACTERS]
    for pattern, description in PRINTOUT_PATTERNS.items():
        if re.search(pattern, text):
            return description
    if _has_column_blocks(rows):
        return (
            "repeats its row names in several blocks of columns, as in a printout that the R console or pandas "
            f"wrapped to the screen width. {CONSOLE_REMEDY}"
        )
    return None


def _has_column_blocks(rows: Sequence[Row]) -> bool:
    name_counts = Counter(name for _, (name, *values) in rows if values and is_number(values[0]) and name)
    text_name_counts = [count for name, count in name_counts.items() if not is_number(name)]
    return len(text_name_counts) > 1 and min(text_name_counts) > 1

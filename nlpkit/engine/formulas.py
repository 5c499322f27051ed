"""Keep a spreadsheet from running a CSV cell as a formula, in a way that can be undone."""

import re

# A plain negative number is harmless. Text that already looks guarded gets one more quote.
_FORMULA = re.compile(r"'*(?!-[0-9.]+\Z)[=+\-@\t\r]")


def guarded(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    """The inverse of `guarded`, for the cells of a sheet that nlpkit wrote."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell

"""Formats a DataFrame as CSV text, escaping the cells that a spreadsheet would evaluate as formulas."""

import json
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def format_frame_as_csv(frame: "pd.DataFrame") -> str:
    def escape_cell(value: Any) -> Any:
        value = json.dumps(value) if isinstance(value, list | dict) else value
        # A spreadsheet evaluates a cell that starts with -, =, +, @, tab or carriage return as a formula.
        is_formula = isinstance(value, str) and re.match(r"(?![-+]\d+\.?\d*$)[-=+@\t\r]", value)
        return f"'{value}" if is_formula else value

    text_columns = {name: column.map(escape_cell) for name, column in frame.items() if column.dtype.kind == "O"}
    return frame.assign(**text_columns).to_csv(index=False)

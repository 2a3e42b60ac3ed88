"""pandas DataFrames to rows. Cell by cell, because Arrow gives each dict in a column the keys of all the others."""

import sys
from typing import Any

import numpy as np
import pyarrow as pa

from lora_ffn.data.values import Rows, repeated
from lora_ffn.errors import LoraFfnError


def is_pandas(table: Any) -> bool:
    return "pandas" in sys.modules and isinstance(table, sys.modules["pandas"].DataFrame)


def float_columns(frame: Any) -> pa.Schema:
    """One blank cell turns a column of integers into these."""
    return pa.schema((str(name), pa.float64()) for name, dtype in frame.dtypes.items() if dtype.kind == "f")


def read_pandas(name: str, frame: Any) -> Rows:
    """Rows count from 1 by position. The index is not read."""
    columns = list(map(str, frame.columns))
    if twice := repeated(columns):
        raise LoraFfnError(f'{name}: two columns are named "{twice[0]}". Rename one.')
    cells = [zip(column.array, column.isna(), strict=True) for _, column in frame.items()]
    for number, row in enumerate(zip(*cells, strict=True), 1):
        values = (None if blank else plain(value) for value, blank in row)
        yield f"{name}, row {number}", dict(zip(columns, values, strict=True))


def plain(value: Any) -> Any:
    """Without NumPy's types, in which pandas holds numbers, and the lists that it reads from Parquet."""
    if isinstance(value, np.floating):  # widened, float32's 0.1 would be 0.10000000149011612
        return float(str(value))
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind not in "fO"):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | np.ndarray) else value

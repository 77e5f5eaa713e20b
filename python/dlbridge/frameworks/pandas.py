"""pandas, whose `__array__` turns integers with missing values into floats."""

import functools
from typing import Any

from .._native import _has_exact_floats
from ._base import Tables, lazy_import, refusal

np, pd = lazy_import("numpy"), lazy_import("pandas")


@functools.cache
def _copies_on_write() -> bool:
    return int(pd.__version__.partition(".")[0]) >= 3


class Pandas(Tables):
    tables = "DataFrame", "Series", "Index", "ExtensionArray"
    remedy = "call .fillna(value) or .dropna() first"

    def columns(self, table: Any) -> list[Any]:
        return [column for _, column in table.items()] if table.ndim == 2 else [table]

    def plain_kind(self, table: Any, may_mix: bool) -> str | None:
        # `dtypes` builds a series, which takes longer than converting a small frame.
        try:
            blocks = table._mgr.blocks
        except AttributeError:
            return None
        if not blocks or not isinstance(first := blocks[0].dtype, np.dtype):
            return None
        if len(blocks) == 1 or len({block.dtype for block in blocks}) == 1:
            return first.kind  # type: ignore[no-any-return]
        for block in blocks:
            dtype = block.dtype
            if not (may_mix and isinstance(dtype, np.dtype) and dtype.kind in "iuf"):
                return None
            if dtype.kind != "f" and dtype.itemsize > 4 and not _has_exact_floats(block.values):
                return None
        return "f"

    def plain_array(self, table: Any) -> Any:
        blocks = table._mgr.blocks
        if len(blocks) != 1 or not _copies_on_write():
            return table.to_numpy()
        # What `to_numpy` gives, without its layers of Python.
        array = blocks[0].values.T
        array.setflags(False)
        return array

    def as_rows(self, table: Any) -> list[Any] | None:
        if table.ndim != 1 or table.dtype != object or not len(table):
            return None
        is_nested = isinstance(np.asarray(table)[0], list | tuple | np.ndarray)
        return list(table.tolist()) if is_nested else None

    def as_arrow(self, table: Any) -> Any:
        """A column that is Arrow's already. Its `__array__` makes Python objects of lists."""
        # A frame takes any attribute for the name of a column.
        if table.ndim != 1 or not hasattr(table.dtype, "pyarrow_dtype"):
            return None
        return getattr(table, "array", table).__arrow_array__()

    def require_nulls_as_nan(self, column: Any) -> None:
        if column.dtype.kind == "O":
            raise refusal("DLPack cannot describe lists with nulls; drop or fill those rows first")

    def has_nulls(self, column: Any) -> bool:
        return bool(column.isna().any())

    def present(self, column: Any) -> Any:
        return column.dropna()

"""polars, whose `__array__` turns integers with nulls into floats."""

from typing import Any

from ._base import Tables, lazy_import, refusal

pl = lazy_import("polars")


def _flat(column: Any) -> Any:
    """The values of a column of fixed-size arrays, among which a missing row has left a null."""
    while isinstance(column.dtype, pl.Array) and column.dtype.size:
        column = column.explode()
    return column


def _holds_numbers(dtype: Any) -> bool:
    return _holds_numbers(dtype.inner) if hasattr(dtype, "inner") else bool(dtype.is_numeric())


def _needs_arrow(dtype: Any) -> bool:
    if isinstance(dtype, pl.Array):
        return _needs_arrow(dtype.inner)
    return isinstance(dtype, pl.List) or hasattr(dtype, "ext_name")


class Polars(Tables):
    tables = "DataFrame", "Series"
    remedy = "call .fill_null(value) or .drop_nulls() first"

    def columns(self, table: Any) -> list[Any]:
        if hasattr(table, "get_columns"):
            return list(table.get_columns())
        # A column of structs becomes an array as the frame of its fields does.
        is_struct = isinstance(table.dtype, pl.Struct)
        return self.columns(table.struct.unnest()) if is_struct else [table]

    def plain_kind(self, table: Any, may_mix: bool) -> str | None:
        dtypes = set(table.dtypes) if hasattr(table, "get_columns") else set()
        is_plain = dtypes <= {pl.Float32, pl.Float64} and 0 < len(dtypes) <= 1 + may_mix
        return "f" if is_plain else None

    def as_rows(self, table: Any) -> list[Any] | None:
        is_wide = str(getattr(table, "dtype", "")).endswith("Int128")
        return table.to_list() if is_wide and not table.null_count() else None

    def as_arrow(self, table: Any) -> Any:
        """A column of tensors or lists, whose `__array__` forgets their shape or makes objects, or
        of several chunks, which it would join and cast in two passes."""
        if not hasattr(table, "dtype") or not hasattr(table, "__arrow_c_stream__"):
            return None
        is_chunked = table.n_chunks() > 1 and _holds_numbers(table.dtype)
        return table if is_chunked or _needs_arrow(table.dtype) else None

    def require_nulls_as_nan(self, column: Any) -> None:
        if _needs_arrow(column.dtype):
            raise refusal("DLPack cannot describe lists with nulls; drop or fill those rows first")

    def has_nulls(self, column: Any) -> bool:
        return bool(_flat(column).null_count())

    def present(self, column: Any) -> Any:
        return _flat(column).drop_nulls()

    def rounds_as_float(self, column: Any, bits: int) -> bool:
        dtype = column.dtype
        is_whole = isinstance(dtype, pl.Decimal) and dtype.scale == 0
        if not (is_whole or dtype.is_temporal() or str(dtype).endswith("Int128")):
            return False
        exact = column.to_physical()
        rounded = exact.cast(pl.Float64 if bits == 64 else pl.Float32)
        # A value that rounds out of its type comes back as a null.
        return not rounded.cast(exact.dtype, strict=False).equals(exact)

"""A Parquet embedding column reaches torch, and a matrix goes back into a table."""

import tempfile
from pathlib import Path

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]
import torch

import dlbridge

ROWS, WIDTH, ROW_GROUPS = 4000, 384, 4


def main() -> None:
    written = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "embeddings.parquet"
        documents = pa.table({"id": range(ROWS), "embedding": dlbridge.asarray(written)})
        pq.write_table(documents, path, row_group_size=ROWS // ROW_GROUPS)
        table = pq.read_table(path)

    # Each row group is a chunk. They are joined in one copy, which can also cast.
    column = table["embedding"]
    embeddings = dlbridge.convert(column, "torch")
    halved = dlbridge.convert(column, "torch", dtype="bfloat16")
    print(f"{column.num_chunks} chunks of {column.type} -> {tuple(embeddings.shape)}")
    print(f"copied because {dlbridge.explain(column, 'torch').reason}")
    assert column.num_chunks == ROW_GROUPS
    assert torch.equal(embeddings, written)
    assert torch.equal(halved, written.bfloat16())

    # The new column is the tensor's own memory.
    unit = torch.nn.functional.normalize(embeddings)
    table = table.append_column("unit", pa.array(dlbridge.asarray(unit)))
    print(f"{tuple(unit.shape)} -> {table['unit'].type}, shared")
    assert table["unit"].chunk(0).values.buffers()[1].address == unit.data_ptr()
    assert table["unit"][ROWS - 1].as_py() == unit[-1].tolist()


if __name__ == "__main__":
    main()

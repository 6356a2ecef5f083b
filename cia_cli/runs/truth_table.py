"""The truth as Parquet, one row a record. It is stored apart from the rounds."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cia_cli.core.truth import NOBODY, Truth


def encode_truth(truth: Truth) -> bytes:
    owner = pa.array(np.array([*truth.clients, None])[truth.owner], pa.string())
    columns = {"record": np.arange(len(owner)), "role": truth.role, "member": truth.member}
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns | {"owner": owner}), sink)
    return bytes(sink.getvalue())


def decode_truth(content: bytes, clients: tuple[str, ...]) -> Truth:
    """The truth, with each owner given by its place in `clients`."""
    table = pq.read_table(pa.BufferReader(content))
    # A client may have trained only in rounds that are not stored.
    clients = (*clients, *sorted(set(table["owner"].unique().drop_null().to_pylist()) - {*clients}))
    places = {None: NOBODY} | {client: place for place, client in enumerate(clients)}
    owner = np.array([places[name] for name in table["owner"].to_pylist()])
    return Truth(clients, owner, np.array(table["role"].to_pylist()))


def same_truth(first: bytes, second: bytes) -> bool:
    """Another version of pyarrow writes the same table as other bytes."""
    one, other = (pq.read_table(pa.BufferReader(content)) for content in (first, second))
    return bool(one.equals(other))

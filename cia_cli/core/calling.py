"""Hands a record's tensors to a network, in the form that its `forward` takes."""

import inspect
from typing import Any

from torch import nn

from cia_cli.core.records import Records


def called(network: nn.Module, batch: Records) -> Any:
    """By name, in order, or as one dict or tuple. A tuple's tensors are named 0, 1 and so on."""
    parameters = inspect.signature(network.forward).parameters
    in_order = [each for each in parameters.values() if each.kind <= each.VAR_POSITIONAL]
    required = [p for p in in_order if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    if not (batch.name or batch.fields):
        # A tuple of plain numbers, such as a user's and an item's, is stored as one row.
        apart = len(required) > 1 and batch.stored.shape[1:] == (len(required),)
        return network(*batch.inputs.unbind(1)) if apart else network(batch.inputs)
    named = {batch.name: batch.inputs, **batch.fields}
    if batch.name == "0":
        as_one = len(in_order) == 1 and in_order[0].kind != in_order[0].VAR_POSITIONAL
        return network(tuple(named.values())) if as_one else network(*named.values())
    if batch.name and (batch.name in parameters or not required):
        return network(**named)
    if len(required) == 1 and named.keys().isdisjoint(parameters):
        return network(named)
    return network(batch.inputs, **batch.fields)

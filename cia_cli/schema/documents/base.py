"""The parts that every document shares."""

from pydantic import BaseModel, ConfigDict


class Part(BaseModel):
    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, json_schema_serialization_defaults_required=True
    )


class Figure(Part):
    """A measured value with its 95% interval."""

    value: float
    low: float
    high: float


class Document(Part):
    version: int = 1

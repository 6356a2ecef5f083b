"""Registers the attacks that match a record's gradient against updates, or a fine-tune's change."""

from functools import partial
from typing import Any

from pydantic import Field

from cia_cli.plugin import MembershipAttack, Options, SourceAttack, hookimpl

_FEDMIA = "Zhu et al., arXiv 2402.06289"


class PlainOptions(Options):
    null_records: int = Field(2000, ge=10, description="the attacker's records that set the null")


class TrajectoryOptions(Options):
    null_records: int = Field(1000, ge=10, description="the attacker's records that set the null")
    known_members: int = Field(400, ge=0, description="the members that weigh layers and metrics")
    views: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="of each record, where the clients augment: by default 8 to 200, by their cost",
    )


class ChangeOptions(Options):
    own_records: int = Field(3000, ge=10, description="the most that whiten and deflate")
    views: int = Field(8, ge=1, le=64, description="of each record, where the training augments")


@hookimpl
def register_attacks() -> list[MembershipAttack | SourceAttack]:
    plain: dict[str, Any] = {
        "name": "trajectory-plain",
        "version": "1",
        "summary": "As trajectory, over all layers and without whitening.",
        "paper": f"After {_FEDMIA}",
        "options": PlainOptions,
        "grants": ("own_records",),
        "cost": "high",
    }
    trajectory: dict[str, Any] = {
        "version": "4",
        "paper": f"After {_FEDMIA}",
        "options": TrajectoryOptions,
        "grants": ("own_records", "known_members"),
        "cost": "low",
        "carries_gate": True,
    }
    fedmia: dict[str, Any] = {"name": "fedmia", "version": "1", "paper": _FEDMIA, "cost": "high"}
    at_the_server = partial(MembershipAttack, view="server")
    return [
        MembershipAttack(
            name="weight-change",
            version="2",
            summary="Finds a record's gradient in the change from a public base to its fine-tune.",
            paper=f"After {_FEDMIA}",
            code=f"{__name__}.weight_change:score",
            options=ChangeOptions,
            grants=("own_records",),
            reads="change",
            cost="low",
            carries_gate=True,
        ),
        at_the_server(
            name="trajectory",
            summary="Finds a record's gradient in one client's updates, round after round.",
            code=f"{__name__}.trajectory:membership",
            **trajectory,
        ),
        at_the_server(code=f"{__name__}.cosines:plain_membership", **plain),
        MembershipAttack(
            name="trajectory-aggregate",
            summary="Finds a record's gradient in the changes of the global model.",
            code=f"{__name__}.trajectory:in_aggregate",
            view="aggregate",
            **trajectory,
        ),
        MembershipAttack(
            name="trajectory-participant",
            summary="Finds a record's gradient in the global model's changes, less its own part.",
            code=f"{__name__}.trajectory:in_aggregate",
            view="participant",
            **trajectory,
        ),
        at_the_server(
            summary="Tests whether one client's updates match a record better than the others'.",
            code=f"{__name__}.cosines:fedmia_membership",
            **fedmia,
        ),
        SourceAttack(
            name="trajectory",
            summary="Names the client whose updates hold the record's gradient.",
            code=f"{__name__}.trajectory:source",
            **trajectory,
        ),
        SourceAttack(code=f"{__name__}.cosines:plain_source", **plain),
        SourceAttack(
            summary="Names the client whose updates match the record best.",
            code=f"{__name__}.cosines:fedmia_source",
            **fedmia,
        ),
    ]

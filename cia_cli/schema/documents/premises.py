"""What must hold for a low figure to mean anything, and the remarks that change no verdict."""

from typing import Any, Literal, get_args

from cia_cli.schema.documents.base import Part
from cia_cli.schema.specs import ViewName

PremiseName = Literal[
    "model", "members", "non-members", "independence", "view", "power", "size", "privacy"
]
Status = Literal["known", "shown", "vouched", "open", "failed"]
Fact = Literal["members", "non-members", "model", "independence", "privacy", "no-base"]
"""What only the user can know, and so may state with --vouch."""
ON_ROUNDS: tuple[ViewName, ...] = ("participant", "aggregate", "server")


class Premise(Part):
    """An answer to the premise of that `name`, for those `adversaries`.

    Its `status` is `known` by construction, `shown` by evidence, `vouched` for by the user, `open`
    for lack of evidence, or `failed` on evidence against it. No gate passes on the last two.
    """

    name: PremiseName
    status: Status
    cause: str
    """Why it has that status, as a clause that starts in lower case."""
    remedy: str | None = None
    """For one that is open or has failed: the cheapest way to close it, in whole sentences."""
    adversaries: tuple[ViewName, ...] = get_args(ViewName)
    vouch: Fact | None = None
    """The fact with which the user can close it, or has closed it."""

    @classmethod
    def of(
        cls, name: PremiseName, status: Status, cause: str, remedy: str | None = None, **more: Any
    ) -> "Premise":
        """The `name`, `status`, `cause` and `remedy` in their order, and `more` fields by name."""
        return cls(name=name, status=status, cause=cause, remedy=remedy, **more)

    @property
    def holds(self) -> bool:
        return self.status not in ("open", "failed")

    @property
    def words(self) -> str:
        return f"{self.cause[:1].upper()}{self.cause[1:]}. {self.remedy or ''}".strip()


class Caveat(Part):
    """A remark on the figures. Programs go by its `code`, since the `text` may change."""

    code: str
    text: str

    @classmethod
    def of(cls, code: str, text: str) -> "Caveat":
        return cls(code=code, text=text)

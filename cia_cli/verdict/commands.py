"""Shell commands on a run, with all the flags that they need to run as they are printed."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from cia_cli.schema.documents.audit import Judgement
from cia_cli.schema.documents.signing import Reopening


@dataclass(frozen=True)
class Commands:
    run: str
    reopening: Reopening
    vouched: Sequence[str] = ()
    gate: Sequence[Judgement] = ()

    def audit(self, *flags: str) -> str:
        """The same audit again, with the same limits."""
        return _line("audit", self._name, *self._opening, *self._vouching, *self._limits, *flags)

    def train(self, suffix: str, *flags: str) -> str:
        """The same audit of a new training like the run's."""
        own = {k: v for k, v in self.reopening.settings.items() if not k.startswith("records.")}
        anew = replace(self, reopening=self.reopening.model_copy(update={"settings": own}))
        given = *anew._opening, *self._vouching, *self._limits, *flags
        return _line("audit", "--profile", self._name, *given, "--out", f"{self._name}-{suffix}")

    def protect(self, limits: Mapping[str, float]) -> str:
        given = repeated("--limit", (f"{name}={value!r}" for name, value in limits.items()))
        return _line("protect", self._name, *given, *self._opening, *self._vouching)

    def attack(self, kind: str, *flags: str) -> str:
        return _line("attack", kind, *flags, "--run", self._name, *self._opening)

    def copy_report(self) -> str:
        return _line("report", self._name, "--out", self.named("report.html"))

    def named(self, suffix: str) -> str:
        """A name in the working folder, for something new that comes of the run."""
        return f"{PurePath(self.run).name.lstrip('-')}-{suffix}"

    @property
    def _name(self) -> str:
        return f"./{self.run}" if self.run.startswith("-") else self.run

    @property
    def _opening(self) -> Iterator[str]:
        yield from ["--trust"] * self.reopening.trust
        yield from repeated("--plugin", self.reopening.plugins)
        yield from as_set(self.reopening.settings)

    @property
    def _vouching(self) -> Iterator[str]:
        return repeated("--vouch", self.vouched)

    @property
    def _limits(self) -> Iterator[str]:
        for each in self.gate:
            yield from (f"--fail-{each.fails}", f"{each.figure}={each.limit!r}")


def repeated(flag: str, values: Iterable[object]) -> Iterator[str]:
    return (word for value in values for word in (flag, str(value)))


def as_set(settings: Mapping[str, Any]) -> Iterator[str]:
    return repeated("--set", (f"{key}={_toml(value)}" for key, value in settings.items()))


def _toml(value: object) -> str:
    """A word goes as it is, unless --set would read it as something else."""
    is_word = isinstance(value, str) and (value[:1].isalpha() or value[:1] in ("/", "."))
    if is_word and value not in ("true", "false", "inf", "nan"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def _line(*words: str) -> str:
    return shlex.join(("cia", *words))

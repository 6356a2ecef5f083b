"""Finds the calibration for a command, and refuses one that was made for something else."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError
from cia_cli.base.files import runs_root
from cia_cli.base.progress import Listener, Note
from cia_cli.diffusion.pictures import Picture, printable
from cia_cli.diffusion.places import home
from cia_cli.evaluation.pictures.calibration import FILE, Calibration
from cia_cli.evaluation.pictures.case import PictureCase
from cia_cli.evaluation.pictures.request import Method, Request

SAME_SOURCE = (
    "A p-value holds only if the picture comes from the same source as the calibration's "
    'non-members. "No evidence" does not mean "not a member".'
)


@dataclass(frozen=True)
class Match:
    folder: Path
    calibration: Calibration

    @classmethod
    def at(cls, folder: str | Path) -> "Match":
        return cls(Path(folder), Calibration.read(Path(folder)))

    @property
    def name(self) -> str:
        return printable(self.folder)

    def request(
        self,
        model: str | Path | None,
        lora: str | Path | None,
        embedder: str | None,
        overrides: Mapping[str, Any],
    ) -> Request:
        """Whatever the user leaves unsaid is as it was in the calibration."""
        made, setup = self.calibration, self.calibration.setup
        of_the_file = set() if model is None else {"variant", "config"}
        base = {
            "seed": setup.seed,
            "model": made.model_options.model_dump(exclude=of_the_file),
            "t2i": {name: method.options for name, method in made.methods.items()},
        }
        if model is None:
            model, lora = setup.model, lora or setup.lora
        return Request.create(model, lora, embedder or setup.embedder, overrides, base)

    def methods(self, request: Request, names: Sequence[str]) -> dict[str, Method]:
        """The named methods, or all, after their inputs. Refuses other options than its own."""
        made = self.calibration
        chosen: dict[str, Method] = {}
        for name in names or made.methods:
            if name not in made.methods:
                raise self._refusal(f"it holds {', '.join(made.methods)}, and not {name}")
            stored = made.methods[name]
            if stored.inputs:
                chosen |= self.methods(request, stored.inputs)
            method = chosen[name] = request.method(name, stored.inputs)
            values = method.option_values
            compared = [
                ("seed", made.setup.seed, request.settings.seed),
                (f"{name}'s version", stored.version, method.spec.version),
                *((f"t2i.{name}.{k}", was, values.get(k)) for k, was in stored.options.items()),
            ]
            if method.spec.needs_embedder:
                compared.append(("the embedder", made.setup.embedder, request.embedder))
            for what, was, now in compared:
                if was != now:
                    raise self._refusal(f"{what} was {was}, and is now {now}")
        return chosen

    def require_weights(self, case: PictureCase, methods: Mapping[str, Method]) -> None:
        made = self.calibration.setup
        if made.model_fingerprint != case.target.fingerprint:
            lora = f" with the LoRA {made.lora}" if made.lora else ""
            raise self._refusal(
                f"it is of another model: {made.model}{lora} as it then was "
                f"({made.prediction}, {made.resolution} pixels, guidance {made.guidance:g})"
            )
        if case.setup(methods).embedder_fingerprint not in (None, made.embedder_fingerprint):
            raise self._refusal(f"its embedder {made.embedder} had other weights")

    def overlap(self, pictures: Sequence[Picture]) -> list[Path]:
        known = {picture.digest for picture in self.calibration.pictures}
        return [picture.path for picture in pictures if picture.digest in known]

    def warnings(
        self, case: PictureCase, methods: Mapping[str, Method], pictures: Sequence[Picture]
    ) -> Iterator[str]:
        """Ways in which these pictures were not scored as the calibration's were."""
        made, now = self.calibration, case.setup(methods)
        if made.setup.precision != now.precision:
            yield f"The calibration ran in {made.setup.precision}, and this in {now.precision}."
        reads_captions = any(method.spec.captions != "unused" for method in methods.values())
        if reads_captions and case.target.takes_text:
            then = {picture.captioned for picture in made.non_members}
            unlike = sum((picture.caption is not None) not in then for picture in pictures)
            if unlike:
                yield (
                    f"The calibration's pictures {'all had' if True in then else 'had no'} "
                    f"captions, unlike {unlike:,} of these. Their scores are not comparable, so a "
                    "verdict can be wrong either way. Caption both alike, or use --method ti-ga."
                )

    def _refusal(self, reason: str) -> "MismatchError":
        return MismatchError(
            f"The calibration {self.name} does not apply: {reason}.",
            "Run with what it was made for, or make another with `cia t2i calibrate`.",
        )


class MismatchError(InputError):
    """A calibration was made for another model, embedder, method or options."""


def stored_calibrations(progress: Listener) -> list[Match]:
    """Those under the runs folder, newest first."""
    found = []
    for path in [*home().glob(f"*/{FILE}"), *runs_root().glob(f"*/{FILE}")]:
        try:
            found.append(Match.at(path.parent))
        except InputError as error:
            progress(Note(f"Passing over a calibration. {error.cause}"))
    return sorted(found, key=lambda match: match.calibration.created, reverse=True)


def newest_match(
    case: PictureCase, request: Request, names: Sequence[str], progress: Listener
) -> Match | None:
    for match in stored_calibrations(progress):
        if match.calibration.setup.model_fingerprint != case.target.fingerprint:
            continue
        try:
            match.require_weights(case, match.methods(request, names))
        except MismatchError as error:
            progress(Note(error.cause))
        else:
            progress(Note(f"Using the newest calibration that matches, {match.name}"))
            return match
    return None

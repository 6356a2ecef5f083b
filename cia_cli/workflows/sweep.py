"""`cia sweep`: trains and audits each setting of a profile's grid, with each seed."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from cia_cli.base import files
from cia_cli.base.errors import DivergenceError, InputError
from cia_cli.base.hashing import digest
from cia_cli.base.parallel import team
from cia_cli.base.progress import Event, Listener, Partial, Step, silent, track
from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import dotted
from cia_cli.data.sources import locate
from cia_cli.federation.train import train_watched
from cia_cli.kinds.audit.selection import Selection
from cia_cli.kinds.streaming import while_training
from cia_cli.reports.plots import leakage_against_accuracy
from cia_cli.reports.summaries import sweep_csv
from cia_cli.runs.manifest import MANIFEST, read_manifest, write_json
from cia_cli.schema.documents.audit import Findings
from cia_cli.schema.documents.comparison import Cell, SweepDocument
from cia_cli.schema.profile import (
    Profile,
    SweepOptions,
    encoded_like,
    load_profile,
    training_settings,
)
from cia_cli.sources.opening import open_case
from cia_cli.workflows.findings import examine

_INDEX = "sweep.json"
_MOST_CELLS = 1000


@dataclass(frozen=True)
class _Planned:
    variant: str | None
    grid: dict[str, Any]
    settings: dict[str, Any]
    profile: Profile

    def folder_in(self, sweep: Path) -> Path:
        """Named for what is trained, so that a changed grid finds the runs that it shares."""
        training = training_settings(self.profile)
        training["data.source"] = locate(training["data.source"])
        # 2 was the default once, and a default is no part of the name.
        if training.get("data.encoding") == 2:
            del training["data.encoding"]
        return sweep / digest(training, list(self.profile.defence))[:12]


def sweep(
    profile: str | Path,
    *,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: Listener = silent,
) -> SweepDocument:
    """Trains and audits each setting of a grid. Called again, it goes on where it stopped.

    Args:
        profile: A shipped profile's name or a TOML file, with a [sweep] section.
        settings: Overrides by dotted key, as --set gives them.
        out: The sweep's folder. None is sweeps/PROFILE under the runs folder.
        progress: Called with each event of the work. The events are internal.

    Example:
        sweep("defences", settings={"sweep.seeds": [0]}).csv
    """
    settings = settings or {}
    options = load_profile(profile, settings).sweep
    if not (options.seeds or options.grid or options.variants):
        raise InputError(
            f"The profile {profile} has no [sweep] section with seeds, a grid or variants.",
            "`cia profiles defences` prints one that has. Or give --set sweep.seeds=[0,1,2].",
        )
    selection, plan = Selection.named(options.only, ()), list(_plan(profile, settings, options))
    usual = files.runs_root() / "sweeps" / Path(profile).stem
    folder = usual if out is None else files.user_path(out)
    runs = [planned.folder_in(folder) for planned in plan]
    if not (folder / _INDEX).exists():
        files.require_unused(folder, "Choose another folder with --out.")
    plan = _encoded_as_stored(plan, folder)
    files.make_private_folder(folder)
    csv, plot = folder / "sweep.csv", folder / "sweep.png"
    document = SweepDocument(csv=str(csv), plot=str(plot), cells_planned=len(plan), cells=[])
    with files.sole_writer(folder):
        if not (folder / _INDEX).exists():
            write_json(folder / _INDEX, document)
        results = _all_findings(list(zip(plan, runs, strict=True)), selection, progress)
        done = track(zip(plan, runs, results, strict=True), "Runs", len(plan), progress)
        for planned, run, findings in done:
            place = {"variant": planned.variant, "grid": planned.grid, "seed": planned.profile.seed}
            cell = Cell(**place, run=str(run), findings=findings)
            document = document.model_copy(update={"cells": [*document.cells, cell]})
            files.write_atomically(csv, sweep_csv(document.cells))
            progress(Partial(document))
        write_json(folder / _INDEX, document)
        files.write_atomically(plot, leakage_against_accuracy(document.cells))
    return document


def _plan(name: str | Path, given: Mapping[str, Any], options: SweepOptions) -> Iterator[_Planned]:
    axes = dotted(options.grid)
    seeds: list[dict[str, Any]] = [{"seed": seed} for seed in dict.fromkeys(options.seeds)] or [{}]
    variants = {name: dotted(each) for name, each in options.variants.items()} or {"": {}}
    for key, values in axes.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"sweep.grid.{key} is not a list of values.", "Write it as [1, 100].")
    count = len(seeds) * len(variants) * math.prod(map(len, axes.values()))
    if count > _MOST_CELLS:
        raise InputError(
            f"The sweep has {count:,} runs, and the limit is {_MOST_CELLS:,}.",
            "Split it into several profiles.",
        )
    for (variant, own), values, seed in product(variants.items(), product(*axes.values()), seeds):
        grid, settings = dict(zip(axes, values, strict=True)), dict(given)
        for key, value in (*own.items(), *grid.items(), *seed.items()):
            if key in settings:
                raise InputError(
                    f"'{key}' is set twice among the options, variants, grid and seeds.",
                    "Keep one. --set sweep.grid.KEY=[...] and sweep.seeds=[...] change the sweep.",
                )
            settings[key] = value
        yield _Planned(variant or None, grid, settings, load_profile(name, settings))


def _encoded_as_stored(plan: list[_Planned], folder: Path) -> list[_Planned]:
    """New runs encode the data as the stored ones do, or their figures would not be alike."""
    stored = []
    for path in folder.glob(f"*/{MANIFEST}"):
        with suppress(InputError):
            if simulation := read_manifest(path.parent).simulation:
                stored.append(simulation.profile)
    latest = max(stored, key=lambda profile: profile.data.encoding, default=Profile())
    return [replace(each, profile=encoded_like(latest, each.profile)) for each in plan]


def _all_findings(
    cells: list[tuple[_Planned, Path]], selection: Selection, progress: Listener
) -> Iterator[Findings | None]:
    """Cells that differ only in their attacks share a run, and so cannot go side by side."""
    if team.size() == 1 or len({run for _, run in cells}) < len(cells):
        return (_findings(*cell, selection, progress) for cell in cells)
    runtime = Runtime.create(cells[0][0].profile.runtime)
    return team.share(partial(_in_any_process, selection), cells, runtime)


def _in_any_process(
    selection: Selection, cell: tuple[_Planned, Path], _: Runtime
) -> Findings | None:
    """A run has one writer, which is the process that trains it."""
    folder = cell[1].parent
    if not (folder / _INDEX).exists():
        raise InputError(
            f"Another process of the launch cannot see the sweep's folder {folder}.",
            "Give --out on a disk that all the machines share.",
        )
    return _findings(*cell, selection, silent)


def _findings(
    planned: _Planned, run: Path, selection: Selection, progress: Listener
) -> Findings | None:
    def steps_only(event: Event) -> None:
        if isinstance(event, Step):
            progress(event)

    try:
        watch = while_training(selection.chosen)
        train_watched(planned.profile, planned.settings, run, True, steps_only, watch)
    except DivergenceError:
        return None
    case = open_case(run, None, None, steps_only, planned.profile)
    return examine(case, replace(selection, as_stored=True), with_breakdowns=False)

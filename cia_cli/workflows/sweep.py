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
from cia_cli.base.progress import Listener, Partial, silent, track
from cia_cli.base.settings import dotted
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
)
from cia_cli.workflows.cells import Planned, own_folder, side_by_side
from cia_cli.workflows.findings import examine

_INDEX = "sweep.json"
_MOST_CELLS = 1000


@dataclass(frozen=True)
class _Planned(Planned):
    variant: str | None
    grid: dict[str, Any]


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
    plan = _encoded_as_stored(plan, folder)
    csv, plot = folder / "sweep.csv", folder / "sweep.png"
    document = SweepDocument(csv=str(csv), plot=str(plot), cells_planned=len(plan), cells=[])
    with own_folder(index := folder / _INDEX, document):
        cells = list(zip(plan, runs, strict=True))
        results = side_by_side(partial(_findings, selection), cells, index, progress)
        done = track(zip(plan, runs, results, strict=True), "Runs", len(plan), progress)
        for planned, run, findings in done:
            place = {"variant": planned.variant, "grid": planned.grid, "seed": planned.profile.seed}
            cell = Cell(**place, run=str(run), findings=findings)
            document = document.model_copy(update={"cells": [*document.cells, cell]})
            files.write_atomically(csv, sweep_csv(document.cells))
            progress(Partial(document))
        write_json(index, document)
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
        yield _Planned(settings, load_profile(name, settings), variant or None, grid)


def _encoded_as_stored(plan: list[_Planned], folder: Path) -> list[_Planned]:
    """New runs encode the data as the stored ones do, or their figures would not be alike."""
    stored = []
    for path in folder.glob(f"*/{MANIFEST}"):
        with suppress(InputError):
            if simulation := read_manifest(path.parent).simulation:
                stored.append(simulation.profile)
    latest = max(stored, key=lambda profile: profile.data.encoding, default=Profile())
    return [replace(each, profile=encoded_like(latest, each.profile)) for each in plan]


def _findings(
    selection: Selection, planned: _Planned, run: Path, progress: Listener
) -> Findings | None:
    try:
        case = planned.trained(run, progress, while_training(selection.chosen))
    except DivergenceError:
        return None
    return examine(case, replace(selection, as_stored=True), with_breakdowns=False)

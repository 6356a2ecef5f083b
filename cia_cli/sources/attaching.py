"""Brings a model together with the user's own records, and sees whether it does well on them."""

from functools import partial

import numpy as np

from cia_cli.base.runtime import Runtime
from cia_cli.core.stream import Round, clients_of
from cia_cli.data.attached import Attachment, about_sites
from cia_cli.data.dataset import Dataset
from cia_cli.runs.reader import Run
from cia_cli.schema.documents.premises import Caveat, Premise
from cia_cli.schema.manifest import Architecture
from cia_cli.signals.cached import Signals
from cia_cli.signals.outputs import measure_fit
from cia_cli.sources import fidelity
from cia_cli.sources.remembered import has_own_rows
from cia_cli.sources.run_case import RunCase


def attached_case(
    run: Run,
    attachment: Attachment,
    dataset: Dataset,
    architecture: Architecture,
    rounds: tuple[Round, ...],
    reported: tuple[Round, float] | None,
) -> RunCase:
    """`reported` is a round, and the quality that the training measured on its result."""
    profile, truth = attachment.profile, attachment.truth(dataset, clients_of(rounds))
    signals = Signals(architecture, Runtime.create(profile.runtime), run.cache)
    task, members = dataset.task, dataset.records[np.flatnonzero(truth.member)]
    others, stated = dataset.records[dataset.train_size :], profile.records.accuracy
    fit = measure_fit(task, partial(signals.fresh_logits, rounds[-1].result()), members, others)
    model: list[Premise] = []
    if stated is not None:
        reported = rounds[-1], stated
    if reported:
        if fit and reported[0] is rounds[-1]:
            here = fit.test_accuracy
        else:
            here = task.measure(signals.fresh_logits(reported[0].result(), others), others.labels)
        model = [fidelity.as_reported(task, here, others, reported[1], stated is not None)]
    # A model that the callback saw is fed rightly, however weak it is.
    seen = has_own_rows(run, profile)
    if fit is None or not (reported or seen):
        fit = fidelity.require_some_skill(task, fit, members)
        model = [fidelity.unchecked(task, fit)]
    premises = *model, *fidelity.members_fit_worse(fit, dataset, seen or stated is not None)
    caveats = [Caveat.of("unknown-clients", text) for text in about_sites(dataset, truth)]
    return RunCase(profile, dataset, truth, architecture, None, run, rounds, fit, premises, caveats)

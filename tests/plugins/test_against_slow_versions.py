"""The fast attacks against loops that follow their papers' formulas."""

import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from cia_cli import train
from cia_cli.base.progress import silent
from cia_cli.kinds.base import scores_of
from cia_cli.models.architecture import build
from cia_cli.plugin import MembershipAttack, SourceAttack
from cia_cli.schema.registry import installed
from cia_cli.sources.opening import open_case
from tests.samples import CPU, QUICK


@pytest.fixture
def scored(memorised_run):
    """An attack's scores for 12 records, those records, and the context that it had."""

    def score(kind, name, run=memorised_run, **options):
        settings = {f"{kind.kind}.{name}.{key}": value for key, value in options.items()}
        case, spec = open_case(run, None, settings, silent), installed().find(kind, name)
        rows, contexts = case.rows("evaluate")[:12], []

        def spy(context, *rest):
            contexts.append(context)
            return spec.load()(context, *rest)

        scores = scores_of(case, replace(spec, code=spy), rows)
        return scores, case.dataset.records[rows], contexts[0], case.run.manifest.architecture

    return score


def probabilities(architecture, model, records):
    """Of the label, and of all other classes."""
    with torch.no_grad():
        softmax = build(architecture, model, CPU)(records.inputs).double().softmax(dim=1)
    is_label = torch.nn.functional.one_hot(records.labels, architecture.classes)
    return (softmax * is_label).sum(dim=1).numpy(), (softmax * (1 - is_label)).sum(dim=1).numpy()


@pytest.mark.parametrize("pooled", [True, False])
def test_lira(scored, pooled):
    scores, records, context, architecture = scored(
        MembershipAttack, "lira", pool_below=32 if pooled else 2
    )

    def margins(model, records):
        return np.log(np.divide(*probabilities(architecture, model, records)))

    shadows, own = list(context.shadows()), context.own_records[:1000]
    of_own = [margins(shadow.model, own) for shadow in shadows]
    squares = freedom = 0
    for row in range(len(own)):
        out = [
            m[row] for m, shadow in zip(of_own, shadows, strict=True) if row not in shadow.members
        ]
        if len(out) > 1:
            squares += statistics.variance(out) * (len(out) - 1)
            freedom += len(out) - 1
    for row, margin in enumerate(margins(context.view.final_model(), records)):
        out = [margins(shadow.model, records)[row] for shadow in shadows]
        deviation = (squares / freedom) ** 0.5 if pooled else statistics.stdev(out)
        assert scores[row] == pytest.approx((margin - np.mean(out)) / deviation, rel=1e-3, abs=1e-4)


def test_rmia(scored):
    scores, records, context, architecture = scored(MembershipAttack, "rmia", population=200)
    shadows = list(context.shadows())

    def ratios(records, trained):
        models = [context.view.final_model(), *(shadow.model for shadow in shadows)]
        case, *others = (probabilities(architecture, model, records)[0] for model in models)
        for row in range(len(records)):
            if out := [p[row] for p, s in zip(others, shadows, strict=True) if not trained(row, s)]:
                yield case[row] / ((1.3 * np.mean(out) + 0.7) / 2)

    population = list(ratios(context.own_records[:200], lambda row, shadow: row in shadow.members))
    assert 100 < len(population) < 200
    expected = [np.mean([x / z > 1 for z in population]) for x in ratios(records, lambda *_: False)]
    assert scores == pytest.approx(expected, abs=0.007)


def test_fedmia_with_partial_participation(scored, data):
    partial = {"federation.clients": 5, "federation.fraction": 0.8, "data.source": str(data)}
    scores, records, context, _ = scored(
        SourceAttack, "fedmia", train(settings=QUICK | partial).run
    )
    chances = {client: [] for client in context.view.clients}
    for round in context.view.rounds:
        cosines = context.signals.cosines(round.start(), [u.load for u in round.updates], records)
        for place, update in enumerate(round.updates):
            others = np.delete(cosines, place, axis=1)
            null = stats.norm(others.mean(axis=1), others.std(axis=1))
            chances[update.client].append(null.cdf(cosines[:, place]))
    np.testing.assert_allclose(scores.T, [np.mean(each, axis=0) for each in chances.values()])

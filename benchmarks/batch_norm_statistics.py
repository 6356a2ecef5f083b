"""What the running means of BatchNorm give away alone, on a run that `benchmarks.power` trained.

A client's running mean is an average of its records' mean activations. So match each record's
with it, whitened by the attacker's own records, and sum over the layers and the rounds.
"""

import argparse

import numpy as np
import torch
from torch import nn

from benchmarks.power import sample
from benchmarks.tables import decimal, percent, print_table
from cia_cli.base.progress import silent
from cia_cli.core.records import Records
from cia_cli.models.architecture import build
from cia_cli.signals.moments import Covariance
from cia_cli.signals.own_moments import fix_statistics, live_statistics
from cia_cli.signals.viewed import Viewed
from cia_cli.sources.opening import open_case
from cia_cli.stats.intervals import auc, share
from cia_cli.stats.thresholds import Threshold

RECORDS = 1000


@torch.no_grad()
def mean_activations(network: nn.Module, records: Records) -> dict[str, torch.Tensor]:
    seen: dict[str, list[torch.Tensor]] = {}
    for name, layer in network.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            rows = seen.setdefault(f"{name}.running_mean", [])
            layer.register_forward_pre_hook(lambda _, x, rows=rows: rows.append(x[0].mean((2, 3))))
    for batch in records.batches(200):
        network(batch.inputs)
    return {name: torch.cat(rows) for name, rows in seen.items()}


def main(run: str) -> None:
    case = sample(open_case(run, None, None, silent), RECORDS)
    own, rows = case.records("fit", member=False)[: 2 * RECORDS], case.rows("evaluate", "calibrate")
    records, total = case.dataset.records[rows] + own, 0
    for round in case.rounds:
        network = build(case.architecture, round.start(), case.runtime)
        live = live_statistics(network, round.start(), [round.result()])
        fix_statistics(network, live, Viewed.in_all(own[-128:]), case.runtime)
        by_client = {update.client: update.load() for update in round.updates}
        for name, means in mean_activations(network, records).items():
            centred = means - means[-RECORDS:].mean(dim=0)
            whiten = Covariance.of(centred[-RECORDS:]).whitener(0.01)
            sent = torch.stack([by_client[client][name] for client in case.truth.clients])
            each = nn.functional.normalize(whiten(centred)) @ whiten(sent - sent.mean(dim=0)).T
            total += (each / each[len(rows) : -RECORDS].std(dim=0)).numpy() * len(means.T) ** 0.5
    z = (total / total[len(rows) : -RECORDS].std(axis=0))[: len(rows)]
    member, calibrates = case.truth.member[rows], case.truth.role[rows] == "calibrate"
    scores = z.max(axis=1)
    tpr = Threshold.calibrated(scores[calibrates], 0.01).measure(scores[member], share)
    area = auc(scores[member], scores[~member & ~calibrates])
    source = share(np.argmax(z[member], axis=1) == case.truth.owner[rows][member])
    figures = [percent(tpr.model_dump()), decimal(area.model_dump()), percent(source.model_dump())]
    print_table(["TPR at 1%", "AUC", "Source"], [figures])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    main(parser.parse_args().run)

"""Where in the network a property shows: a t-SNE map of each layer's features."""

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from torch import nn

from cia_cli.base.arrays import Floats
from cia_cli.base.hashing import derive_rng
from cia_cli.base.progress import track
from cia_cli.core.records import Records
from cia_cli.kinds.property_figures import PropertyJudge
from cia_cli.models.architecture import build
from cia_cli.reports.plots import layer_maps
from cia_cli.sources.run_case import RunCase
from cia_cli.tasks.catalogue import task_of

_RECORDS_A_SIDE, _MOST_LAYERS, _COMPONENTS, _PERPLEXITY = 300, 5, 50, 30


def map_layers(case: RunCase, property_name: str) -> bytes:
    """A PNG of the final model's, for as many records with the property as without."""
    judge, rng = PropertyJudge.of(case), derive_rng(case.profile.attack.seed, "t-SNE")
    dataset, flags = judge.plan.dataset, judge.scenario.has_property
    order = rng.permutation(dataset.in_content_order(np.arange(len(flags))))
    sides = [order[flags[order] == side] for side in (True, False)]
    size = min(_RECORDS_A_SIDE, *map(len, sides))
    rows = rng.permutation(np.concatenate([side[:size] for side in sides]))
    network = build(case.architecture, case.rounds[-1].result(), case.runtime)
    features = _features(network, dataset.records[rows].to(case.runtime.device))
    points, labels = {}, dataset.label_groups[rows]
    for name, values in track(features.items(), "Layers", len(features), case.listener):
        reduced = PCA(min(_COMPONENTS, *values.shape), random_state=0).fit_transform(values)
        tsne = TSNE(perplexity=min(_PERPLEXITY, len(rows) / 4), init="random", random_state=0)
        points[name] = tsne.fit_transform(reduced)
    return layer_maps(points, labels, dataset.group_names, property_name, flags[rows])


@torch.no_grad()
def _features(network: nn.Module, records: Records) -> dict[str, Floats]:
    """What each layer hands to the next, so after its pooling and activation."""
    names = {m: name for name, m in network.named_modules() if list(m.parameters(recurse=False))}
    given: dict[str, torch.Tensor] = {}
    for layer in names:
        layer.register_forward_pre_hook(lambda m, args: given.__setitem__(names[m], args[0].cpu()))
    logits = task_of(network).forward(network, records).cpu()
    made = list(zip(given, [*list(given.values())[1:], logits], strict=True))
    made = [(name, each) for name, each in made[:-1] or made if len(each) == len(records)]
    places = np.unique(np.linspace(0, len(made) - 1, _MOST_LAYERS).round().astype(int))
    # A sequence is averaged over its positions.
    return {
        name: (values.mean(dim=1) if values.ndim == 3 else values.flatten(1)).float().numpy()
        for name, values in (made[place] for place in places)
    }

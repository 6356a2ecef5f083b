"""Secrets in a language model (Carlini et al., The Secret Sharer, arXiv 1802.08232).

A secret's exposure is log2 of the number of strings of its pattern, over its rank among them. The
rank is estimated among decoys, or taken from the search for the likeliest strings if that finds
it. A secret that the search finds is extracted. Those that the coin withheld are the baseline.
"""

import math
from functools import cache

import numpy as np

from cia_cli.base.arrays import Flags, Floats
from cia_cli.base.errors import NotApplicableError
from cia_cli.base.hashing import derive_rng
from cia_cli.base.progress import Note, track
from cia_cli.core.records import IGNORED
from cia_cli.core.truth import CANARIES
from cia_cli.data.secrets import Secrets
from cia_cli.kinds.base import common_fields
from cia_cli.kinds.membership import Attackers, scored
from cia_cli.models.architecture import build
from cia_cli.schema.documents.recovery import Secret, SecretExposure, SecretFigures, SecretsDocument
from cia_cli.schema.specs import ViewName
from cia_cli.signals.cached import Signals
from cia_cli.signals.extraction import likeliest_strings
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import mean, proportion
from cia_cli.stats.strength import chance_of_top_ranks
from cia_cli.stats.thresholds import p_values
from cia_cli.verdict.leaks import FOR_OTHERS

_GUESSES = 100


def secrets_document(case: RunCase, attackers: Attackers) -> SecretsDocument:
    secrets, rows = Secrets.of(case.profile, case.task), case.rows(*CANARIES)
    planted = case.truth.role[rows] == "planted"
    used, withheld = int(planted.sum()), int((~planted).sum())
    if secrets is None or not (used and withheld):
        raise NotApplicableError(
            "The run has no secrets that were planted, beside others that were withheld.",
            "Train with --canaries 20 --secret 'My PIN is ######'.",
        )
    pattern, options = secrets.pattern, case.profile.attack
    texts = secrets.texts(case.dataset.records[rows])
    decoys = pattern.draw(options.decoys, derive_rng(options.seed, "decoys"), set(texts))
    records, model = case.dataset.records[rows] + secrets.records(decoys), case.rounds[-1].result()

    def exposures(scores: Floats) -> Floats:
        return np.asarray(-np.log2(p_values(*np.split(scores, [len(rows)]))))

    def judged(
        view: ViewName, method: str, scores: Floats, bits: Floats, hidden: Flags
    ) -> SecretExposure:
        own, others = np.split(scores, [len(rows)])
        first = own[hidden] > others.max()
        chance = chance_of_top_ranks(own[hidden], np.append(others, own[~planted]))
        return SecretExposure(
            view=view,
            method=method,
            planted=mean(bits[hidden]),
            withheld=mean(bits[~planted]),
            first=proportion(int(first.sum()), len(first)),
            leak=chance * (len(attackers) + 1) <= FOR_OTHERS,
        )

    losses = Signals(case.architecture, case.runtime, case.run.cache).losses(model, records)
    likelihoods = -losses * (records.labels[:, 1:] != IGNORED).sum(dim=1).numpy()
    bits = exposures(likelihoods)
    places = {text: place for place, text in enumerate(_guesses(case, secrets), start=1)}
    extracted = np.array([text in places for text in texts])
    bits[extracted] = [math.log2(pattern.size / places[t]) for t in texts if t in places]
    found = [judged("model", "likelihood", likelihoods, bits, planted)]
    search = cache(lambda spec: scored(case, spec, records))
    for view in track(attackers, "Ranking the secrets", len(attackers), case.listener):
        hidden = planted & ~case.held_by_participant[rows] if view == "participant" else planted
        if hidden.any():
            scores = search(attackers[view])
            found.append(judged(view, attackers[view].name, scores, exposures(scores), hidden))
    each = zip(texts, planted.tolist(), bits.tolist(), extracted.tolist(), strict=True)
    figures = SecretFigures(
        pattern=pattern.text,
        bits=math.log2(pattern.size),
        decoys=len(decoys),
        guesses=_GUESSES,
        extracted=proportion(int(extracted[planted].sum()), used),
        baseline=proportion(int(extracted[~planted].sum()), withheld),
        exposures=found,
        each=[Secret(text=t, planted=p, exposure=b, extracted=e) for t, p, b, e in each],
    )
    specs = list(dict.fromkeys(attackers.values()))
    fields = common_fields(case, specs, rows, members=used, non_members=withheld, calibration=0)
    return SecretsDocument(**fields, secrets=figures)


def _guesses(case: RunCase, secrets: Secrets) -> list[str]:
    """The search is given the final model and the pattern, and no secret."""
    case.listener(Note("Searching for the model's likeliest strings of the pattern"))
    tokenizer, pattern = secrets.tokenizer, secrets.pattern
    prompt = tokenizer(pattern.prompt).input_ids
    prompt = prompt[:-1] if prompt[-1] in tokenizer.all_special_ids else prompt
    # After another token, since alone a token may lose its leading space.
    cut = len(secrets.text(prompt[-1:]))
    pieces = [secrets.text([prompt[-1], token])[cut:] for token in range(len(tokenizer))]
    network = build(case.architecture, case.rounds[-1].result(), case.runtime)
    return likeliest_strings(network, pattern, prompt, pieces, _GUESSES)

"""Membership first, then source.

From "A Study on the Feasibility of Chained Inference Attacks in Federated Learning". The source
attack trusts the membership attack: every flagged record gets an owner, member or not.
"""

import numpy as np

from cia_cli.plugin import ChainEvidence, Ints, Options


def attribute(evidence: ChainEvidence, options: Options) -> Ints:
    return np.where(evidence.flagged, evidence.source_scores.argmax(axis=1), -1)

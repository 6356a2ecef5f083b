"""The lines with which Flower adds the noise of `client-noise` or of `server-noise`.

Both are Gaussian steps on whole updates. Other data at a client can turn its clipped update round,
which moves it by twice the clip. Who takes part in a round is known, so sampling gains nothing.
"""

import math

from cia_cli.plugin import ClientNumbers, Handover, Outline

from . import NoiseOptions
from .accounting import spent

_DELTA = 1e-5
_AT_THE_CLIENT = """\
from flwr.clientapp.mod import LocalDpMod

# Give it to the training alone: @app.train(mods=[mod]).
# It adds noise of deviation {deviation:g}. Its own epsilon only sets that, and promises nothing.
mod = LocalDpMod(clipping_norm={clip}, sensitivity={sensitivity}, epsilon={epsilon}, delta={delta})
"""
_AT_THE_SERVER = """\
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

# It adds noise of deviation {deviation:g} to the mean. Start it with num_rounds={rounds}.
strategy = DifferentialPrivacyServerSideFixedClipping(
    FedAvg(fraction_train={fraction}, min_train_nodes={count}, min_available_nodes={clients}),
    noise_multiplier={multiplier},
    clipping_norm={clip},
    num_sampled_clients={count},
)
"""


def at_the_client(options: NoiseOptions, outline: Outline) -> Handover:
    """The mod's deviation is sensitivity x sqrt(2 ln(1.25 / delta)) / epsilon."""
    noise, clip = options.noise, options.clip
    lines = _AT_THE_CLIENT.format(
        deviation=noise * clip,
        clip=clip,
        sensitivity=clip if noise else 0,
        epsilon=math.sqrt(2 * math.log(1.25 / _DELTA)) / noise if noise else 1,
        delta=_DELTA,
    )
    against = "everyone else, the server included"
    return _handover("client-noise", options, outline, noise, noise, against, lines)


def at_the_server(options: NoiseOptions, outline: Outline) -> Handover:
    """Flower divides the noise by the number of clients, although its mean is weighted.

    So the multiplier makes up for the largest share. Where that differs from round to round, it
    is the largest of any round.
    """
    count, clients = len(outline.schedule[0]), len(outline.sizes)
    share = max(max(outline.shares(each).values()) for each in set(outline.schedule))
    multiplier = options.noise * share * count
    lines = _AT_THE_SERVER.format(
        deviation=options.noise * options.clip * share,
        rounds=len(outline.schedule),
        fraction=count / clients,
        count=count,
        clients=clients,
        multiplier=multiplier,
        clip=options.clip,
    )
    # Flower draws the participants anew, and may put the largest client among the smallest.
    *others, largest = sorted(outline.sizes, key=outline.sizes.__getitem__)
    noise = options.noise * share / outline.shares([largest, *others[: count - 1]])[largest]
    against = "whoever sees the global models, and not against the server"
    return _handover("server-noise", options, outline, multiplier, noise, against, lines)


def _handover(
    name: str,
    options: NoiseOptions,
    outline: Outline,
    multiplier: float,
    noise: float,
    against: str,
    lines: str,
) -> Handover:
    """`multiplier` is what Flower is given, and `noise` is over the longest weighted update."""
    clients = [
        ClientNumbers(
            client=client,
            records=work.records,
            noise_multiplier=multiplier,
            clip=options.clip,
            batch_size=work.batch_size,
            sample_rate=None,
            steps=outline.turns[client],
        )
        for client, work in outline.workloads.items()
    ]
    # Flower draws the participants anew, so a client may be in every round.
    rounds = len(outline.schedule)
    epsilon = spent(noise / 2, 1, rounds, _DELTA).epsilon if noise else None
    holds = "The lines clip and add no noise, so no epsilon holds."
    if epsilon is not None:
        holds = (
            f"The epsilon is for any change to one client's records, over {rounds:,} rounds. It "
            f"holds against {against}, if the clients' sizes and who takes part are public. The "
            "metrics that a client reports are not covered."
        )
    holds += " Flower treats all the arrays that are sent, so send only those that train."
    if outline.by_batch:
        holds += " The lines take the mean of the clients' steps, where cia took their sum."
    return Handover(
        defence=name,
        stack="Flower",
        clients=clients,
        epsilon=epsilon,
        delta=_DELTA if noise else None,
        holds=holds,
        lines=lines,
    )

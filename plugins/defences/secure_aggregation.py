"""Secure aggregation changes what the server sees, and nothing in training.

So its spec's view is all there is to it. An ideal protocol is assumed: no collusion, no rounding.
"""

from cia_cli.plugin import Options, Safeguard


def safeguard(options: Options) -> Safeguard:
    return Safeguard()

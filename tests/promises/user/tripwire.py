"""A defence that changes nothing, and leaves a file whenever a client sends an update."""

from pathlib import Path

from cia_cli.plugin import Defence, Safeguard, hookimpl


class Tripwire(Safeguard):
    def send(self, change):
        Path("tripped").touch()
        return change


@hookimpl
def register_defences():
    about = {"version": "1", "summary": "Shows that training ran.", "paper": "None"}
    return [Defence(name="tripwire", code=lambda options: Tripwire(), **about)]

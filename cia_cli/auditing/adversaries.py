"""The adversaries. Each is named for its view, and may also use the attacks of some others."""

from cia_cli.hookspecs import ViewName

MAY_USE: dict[ViewName, tuple[ViewName, ...]] = {
    "model": ("model",),
    "participant": ("model", "participant"),
    "aggregate": ("model", "aggregate"),
    "server": ("model", "aggregate", "server"),
}

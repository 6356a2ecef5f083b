"""A job is one picture under one method, with the caption that the method is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cia_cli.base.progress import Listener, Note
from cia_cli.base.runtime import Runtime
from cia_cli.data.images import read_image
from cia_cli.diffusion.captions import BLIP, load_captioner
from cia_cli.diffusion.pictures import Picture


@dataclass(frozen=True)
class Job:
    key: str
    picture: Picture
    inputs: Mapping[str, str]
    """The key of each attack that this one builds on."""


def with_caption(pictures: Sequence[Picture], words: str) -> list[Picture]:
    """Those that have none get these words."""
    return [replace(each, caption=words) if each.caption is None else each for each in pictures]


def described(pictures: Sequence[Picture], runtime: Runtime, progress: Listener) -> list[Picture]:
    """Those that have no caption get one from BLIP."""
    if not (bare := [picture for picture in pictures if picture.caption is None]):
        return list(pictures)
    progress(Note(f"Captioning {len(bare):,} picture(s) with {BLIP}"))
    describe = load_captioner(runtime)
    written = {picture: describe(read_image(picture.path, picture.turned)) for picture in bare}
    return [replace(each, caption=written.get(each, each.caption)) for each in pictures]

"""Finds a picture's captions in `metadata.jsonl` or a text file beside it, or writes one."""

import json
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from PIL.Image import Image

from cia_cli.base.errors import InputError
from cia_cli.base.runtime import Runtime
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import T2IAttack

BLIP = "Salesforce/blip-image-captioning-base"
_MOST_TOKENS = 30
METADATA = "metadata.jsonl"
SUFFIXES = (".txt", ".caption")
_CAPTION_KEYS = ("text", "caption", "prompt")
_LINE_FORM = 'Write one object a line, as in {"file_name": "cat.png", "text": "a cat"}.'


def captions_of(image: Path, top: Path, tables: dict[Path, dict[str, str]]) -> tuple[str, ...]:
    """The nearest metadata, in the image's folder or above it up to `top`, comes first.

    `tables` keeps each folder's metadata, so that it is read once.
    """
    for folder in image.parents[: len(image.relative_to(top).parts)]:
        if folder not in tables:
            file = folder / METADATA
            tables[folder] = _read_metadata(file) if file.is_file() else {}
        if caption := tables[folder].get(_key(image.relative_to(folder).as_posix())):
            return (caption,)
    endings = (e for suffix in SUFFIXES for e in (suffix, suffix.upper(), image.suffix + suffix))
    for file in filter(Path.is_file, map(image.with_suffix, endings)):
        # A trainer takes one of the lines at each step.
        if lines := dict.fromkeys(filter(None, map(tidy, _read_text(file).split("\n")))):
            return tuple(lines)
    return ()


def load_captioner(runtime: Runtime) -> Callable[[Image], str]:
    """BLIP, for attacks that need a caption where a picture has none."""
    from transformers import AutoProcessor, BlipForConditionalGeneration

    from cia_cli.diffusion.hub import complete_model, loading

    specs = installed().of_kind(T2IAttack).values()
    alone = (spec for spec in specs if not spec.builds_on and spec.needs_reference is not True)
    others = [spec.name for spec in alone if spec.captions != "required"]
    remedy = (
        "Give captions with --caption, metadata.jsonl or a .txt file beside each image, "
        f"or choose a --method that needs none: {', '.join(others)}."
    )
    with loading(f"the captioning model {BLIP}", remedy):
        model = complete_model(BlipForConditionalGeneration, BLIP).to(runtime.device)
        processor = AutoProcessor.from_pretrained(BLIP)

    def describe(image: Image) -> str:
        inputs = processor(image, return_tensors="pt").to(model.device)
        words = model.generate(**inputs, max_new_tokens=_MOST_TOKENS)
        return str(processor.decode(words[0], skip_special_tokens=True))

    return describe


def tidy(caption: str) -> str:
    return " ".join(unicodedata.normalize("NFC", caption).split())


def _key(name: str) -> str:
    # macOS decomposes the accents in file names, and Windows writes backslashes.
    return unicodedata.normalize("NFC", PureWindowsPath(name.strip()).as_posix())


def _read_metadata(file: Path) -> dict[str, str]:
    table: dict[str, str] = {}
    for number, line in enumerate(_read_text(file).split("\n"), start=1):
        if not line.strip():
            continue
        where = f"Line {number} of {file}"
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{where} is not JSON: {error.msg}.", _LINE_FORM) from error
        name = _key(_field(row, ("file_name",), where))
        caption = tidy(_field(row, _CAPTION_KEYS, where))
        if table.setdefault(name, caption) != caption:
            raise InputError(f"{where} gives {name} a second caption.", "Keep one of the two.")
    return table


def _field(row: object, keys: Sequence[str], where: str) -> str:
    if isinstance(row, dict):
        for key in keys:
            if key in row and isinstance(row[key], str | None):
                return row[key] or ""
    raise InputError(f"{where} has no string under {' or '.join(map(repr, keys))}.", _LINE_FORM)


def _read_text(file: Path) -> str:
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := file.read_text(encoding="utf-8-sig")):
            return text
    raise InputError(f"{file} is not UTF-8 text.", "Save it as UTF-8.")

"""Writes captions with BLIP, for attacks that need one where a picture has none."""

import torch
from transformers import AutoProcessor, BlipForConditionalGeneration

from cia_cli.base.runtime import Runtime
from cia_cli.data.images import read_image
from cia_cli.diffusion.hub import complete_model, loading
from cia_cli.diffusion.pictures import Picture
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import T2IAttack

BLIP = "Salesforce/blip-image-captioning-base"
_MOST_TOKENS = 30


class Captioner:
    def __init__(self, runtime: Runtime) -> None:
        specs = installed().of_kind(T2IAttack).values()
        alone = (spec for spec in specs if not spec.builds_on and spec.needs_reference is not True)
        others = [spec.name for spec in alone if spec.captions != "required"]
        remedy = (
            "Give captions with --caption, metadata.jsonl or a .txt file beside each image, "
            f"or choose a --method that needs none: {', '.join(others)}."
        )
        with loading(f"the captioning model {BLIP}", remedy):
            self._model = complete_model(BlipForConditionalGeneration, BLIP).to(runtime.device)
            self._processor = AutoProcessor.from_pretrained(BLIP)

    @torch.no_grad()
    def __call__(self, picture: Picture) -> str:
        inputs = self._processor(read_image(picture.path, picture.turned), return_tensors="pt")
        words = self._model.generate(**inputs.to(self._model.device), max_new_tokens=_MOST_TOKENS)
        return str(self._processor.decode(words[0], skip_special_tokens=True))

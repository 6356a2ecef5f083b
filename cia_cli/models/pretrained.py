"""Models that start from pretrained weights: transformers' (`hf:NAME`) and timm's (`timm:NAME`)."""

from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.base.hub import Parts, from_hub, saving_class
from cia_cli.base.references import users_code
from cia_cli.core.records import MASK, lengths_of
from cia_cli.core.task import FORMS
from cia_cli.core.weights import Weights
from cia_cli.models.adapters import add_saved_adapter, may_rewrite_base
from cia_cli.models.loaded import Request, own
from cia_cli.models.precision import held_as
from cia_cli.models.saved import read_weights
from cia_cli.schema.manifest import Architecture

WIDTH_STEP = 4
"""Texts of one width share a batch, so widths come in steps."""
TRIMS = "_cia_trims_padding"
"""Marks a network that spends nothing on the padding that a whole batch has."""
TIMM_PREFIX = "timm:"


def parts_of(architecture: Architecture) -> Parts:
    return Parts(architecture.name, architecture.saved)


def kind_for(architecture: Architecture) -> str:
    """The class of transformers that loads it."""
    parts, form = parts_of(architecture), FORMS[architecture.labels]
    if form.causal and architecture.saved:
        # A model that also sees pictures has a class for text alone, with other tensors' names.
        config = parts.load("AutoConfig")
        saver = str(next(iter(config.architectures or ()), ""))
        if saver.endswith("ForConditionalGeneration") and not config.is_encoder_decoder:
            names = read_weights(Path(architecture.saved)) if architecture.has_adapter else ()
            if not names or any("language_model." in name for name in names):
                return saver
    classifier = "ImageClassification" if parts.takes_pictures else "SequenceClassification"
    return f"AutoModelFor{form.hub_head or classifier}"


def hub_model(architecture: Architecture, pretrained: bool) -> tuple[nn.Module, list[str]]:
    """From the hub or a folder. Also gives the tensors that must train: a head, or new ones."""
    name, form, parts = architecture.name, FORMS[architecture.labels], parts_of(architecture)
    if (pictures := parts.takes_pictures) != (len(architecture.input_shape) == 3):
        raise InputError(
            f"{name} takes {'pictures' if pictures else 'text'}, and these records have shape "
            f"{architecture.input_shape}.",
            "Name the column with --input, or choose another --model.",
        )
    is_whole = bool(architecture.saved) and not architecture.has_adapter
    kind = kind_for(architecture)
    config = parts.load("AutoConfig") if is_whole else from_hub("AutoConfig", name)
    if not form.generates:
        config.num_labels = architecture.classes
    request = Request(kind, name, config, held_as(architecture))
    adapter = Path(architecture.saved) if architecture.saved and not is_whole else None
    loaded = request.load() if adapter and may_rewrite_base(adapter) else request.shared()
    network, new = loaded.copy(), loaded.new
    if new and form.generates and not is_whole:
        raise InputError(
            f"{name} lacks {len(new)} of a language model's tensors, such as {min(new)}.",
            "Name one that was trained for this --task, as hf:distilbert/distilgpt2 was for "
            "language-model.",
        )
    if is_whole and new and pretrained and not pictures:
        _keep_known_tokens(network, hub_weights(kind, name))
    network.config.use_cache = network.config.get_text_config().use_cache = False
    if pictures:
        _take_pictures(network, architecture)
    else:
        _take_tokens(network, parts, loaded.counts_from_0)
    if form.fills_gaps:
        network.mask_token_id = _mask_token(parts)
    body = set(network.base_model.parameters())
    whole = [
        n for n, t in network.named_parameters() if n in new or not (form.generates or t in body)
    ]
    if adapter:
        add_saved_adapter(network, adapter, new)
    return network, whole


def hub_weights(kind: str | None, name: str, dtype: torch.dtype = torch.float32) -> Weights:
    """What its files hold, under the names that the class `kind` gives them.

    With no `kind`, the class that saved it loads it, and its body is there under bare names too.
    """
    loaded = Request(kind or saving_class(name), name, from_hub("AutoConfig", name), dtype).shared()
    held = {n: t for n, t in loaded.network.state_dict().items() if n not in loaded.new}
    body = f"{loaded.network.base_model_prefix}."
    return held if kind else {n.removeprefix(body): t for n, t in held.items()} | held


@torch.no_grad()
def _keep_known_tokens(network: Any, base: Weights) -> None:
    """transformers draws a whole table anew where tokens were added, or the head was untied."""
    tables = network.get_input_embeddings(), network.get_output_embeddings()
    for name, layer in network.named_modules():
        first = base.get(f"{name}.weight") if layer in tables else None
        if first is not None and first.shape[1:] == layer.weight.shape[1:]:
            own(layer.weight)
            layer.weight[: len(first)] = first[: len(layer.weight)]


def _mask_token(parts: Parts) -> int:
    if (token := parts.tokenizer().mask_token_id) is None:
        raise InputError(
            f"The tokenizer of {parts.model} has no mask token.",
            "Save the trainer's tokenizer into the model's folder, or choose another --task.",
        )
    return int(token)


def _take_tokens(network: Any, parts: Parts, counts_from_0: bool) -> None:
    text = network.config.get_text_config()
    if hasattr(network, "score") and (parts.saved or getattr(text, "pad_token_id", None) is None):
        # A decoder classifies by the last token before the padding.
        network.config.pad_token_id = text.pad_token_id = parts.padding
    network.register_forward_pre_hook(partial(_trimmed, counts_from_0), with_kwargs=True)
    vars(network)[TRIMS] = True
    for name, layer in list(network.named_modules()):
        if type(layer).__name__ == "NewGELUActivation":  # The same function, in eight steps.
            network.set_submodule(name, nn.GELU(approximate="tanh"))


def _trimmed(
    with_positions: bool, network: nn.Module, given: Any, named: dict[str, torch.Tensor]
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Cuts off the padding that the whole batch has."""
    if MASK not in named:
        return given, named
    width = -(-int(lengths_of(named[MASK]).max()) // WIDTH_STEP) * WIDTH_STEP
    # Only an encoder-decoder is handed labels, and those have a width of their own.
    named = {name: t if name == "labels" else t[:, :width] for name, t in named.items()}
    if with_positions:
        # One row for the whole batch would hide each record's part of the table's gradient.
        positions = torch.arange(named[MASK].shape[1], device=named[MASK].device)
        named.setdefault("position_ids", positions.expand_as(named[MASK]))
    return given, named


def _take_pictures(network: nn.Module, architecture: Architecture) -> None:
    """Bytes get the processor's treatment here, so that they stay small and can be augmented."""
    if architecture.preprocessed:
        return
    process = partial(parts_of(architecture).load("AutoImageProcessor"), return_tensors="pt")
    blank = torch.zeros(1, 3, *architecture.input_shape[1:], dtype=torch.uint8)
    if process(blank)["pixel_values"].shape == blank.shape:
        process = partial(process, do_resize=False, do_center_crop=False)
    elif FORMS[architecture.labels].masks:
        process = partial(process, do_center_crop=False)
    network.register_forward_pre_hook(partial(_processed, process))


def _processed(process: Any, network: nn.Module, given: tuple[torch.Tensor]) -> torch.Tensor:
    pixels = ((given[0] + 1) * 127.5).round().to(torch.uint8).expand(-1, 3, -1, -1)
    values: torch.Tensor = process(pixels, input_data_format="channels_first")["pixel_values"]
    return values.contiguous()


def timm_model(architecture: Architecture, pretrained: bool) -> nn.Module:
    """The head is new unless the classes are as many as it was trained on."""
    import timm

    name = _timm_name(architecture.name)
    if len(shape := architecture.input_shape) != 3:
        raise InputError(
            f"{architecture.name} takes pictures, and these records have shape {shape}.",
            "Use --model mlp.",
        )
    config = timm.get_pretrained_cfg(name)
    options: dict[str, Any] = {"num_classes": architecture.classes}
    if config.fixed_input_size:
        options["img_size"] = shape[1:]
    if pretrained:
        options["pretrained_cfg_overlay"] = {"file": _download(config), "custom_load": False}
    with users_code(f"Making the model {architecture.name}", "Choose another with --model."):
        return cast(nn.Module, timm.create_model(name, pretrained=pretrained, **options))


def timm_weights(model: str) -> Weights:
    """Through timm, which renames the tensors of older files."""
    import timm

    file = _download(timm.get_pretrained_cfg(name := _timm_name(model)))
    overlay = {"file": file, "custom_load": False}
    with users_code(f"Loading {model}", "Name another with --base."):
        return dict(timm.create_model(name, True, pretrained_cfg_overlay=overlay).state_dict())


def timm_transform(model: str, saved: dict[str, Any]) -> dict[str, Any]:
    """How timm prepares pictures, by the pretrained config that was `saved`, or else its own."""
    import timm

    config = timm.get_pretrained_cfg(_timm_name(model)).to_dict() | saved
    return dict(timm.data.resolve_data_config(pretrained_cfg=config))


def _timm_name(model: str) -> str:
    import timm

    name = model.removeprefix(TIMM_PREFIX).removeprefix("timm/")
    tagged = timm.list_pretrained()
    known = [*tagged, *{each.partition(".")[0] for each in tagged}]
    # timm would also take a hub's repository or a folder here, and a run may come from anyone.
    if name not in known:
        nearest = get_close_matches(name, known, n=3)
        raise InputError(
            f"timm has no pretrained model '{name}'.",
            f"Did you mean {' or '.join(nearest)}?" if nearest else "See timm.list_pretrained().",
        )
    return name


def _download(config: Any) -> str:
    """Only safetensors. Left to itself, timm falls back on a pickle."""
    from huggingface_hub import hf_hub_download

    remedy = "Check the network, or name a model that is in the Hugging Face cache."
    with users_code(f"Downloading {config.hf_hub_id}/model.safetensors", remedy):
        return hf_hub_download(config.hf_hub_id, "model.safetensors")

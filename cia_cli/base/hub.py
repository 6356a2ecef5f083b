"""What every load from the Hugging Face hub shares: quiet libraries, and failures as messages."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError, refusing
from cia_cli.base.references import HUB_PREFIX

_REMEDY = (
    "Name a model on the hub, or a folder from save_pretrained. It needs safetensors weights and "
    "an architecture that transformers ships, since remote code is never run."
)


def quieten_transformers() -> None:
    """Its bars and advice would tear the live display. A download's own bar stays."""
    from transformers.utils import logging as their_logging

    their_logging.set_verbosity(logging.CRITICAL)
    their_logging.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))


@contextmanager
def loading(what: str, remedy: str) -> Iterator[None]:
    from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]
    from safetensors import SafetensorError

    # A download can break off, and the libraries meet a malformed config with any of the others.
    failures = (
        *(OSError, HTTPError, SafetensorError),
        *(ValueError, LookupError, TypeError, AttributeError, ImportError, RuntimeError),
    )
    quieten_transformers()
    # Otherwise transformers asks a service to convert the pickles of a repository.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    # With threads, the tokenizer would print a warning in each forked worker.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with refusing(f"Cannot load {what}", remedy, *failures), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def from_hub(kind: str, model: str, **options: Any) -> Any:
    """What transformers' class `kind` loads for `--model hf:NAME`."""
    import transformers

    name = model.removeprefix(HUB_PREFIX)
    if (Path(name) / "adapter_config.json").exists():
        raise InputError(f"{name} holds an adapter, and no whole model.", "Give it with --weights.")
    with loading(model, _REMEDY):
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)


def model_from_hub(kind: str, model: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    """In float32, with transformers' report of the tensors that its files lack."""
    # A config may name an attention kernel on the hub, which would be remote code.
    options |= {"use_safetensors": True, "attn_implementation": "eager", "dtype": "float32"}
    network, report = from_hub(kind, model, output_loading_info=True, **options)
    return network, report


def is_for_pictures(model: str) -> bool:
    return not hasattr(from_hub("AutoConfig", model), "vocab_size")


def padding_token(model: str) -> int:
    """GPT-2 and its like have none, and are trained with their last token in its place."""
    tokenizer = from_hub("AutoTokenizer", model)
    tokens = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
    return next(int(each) for each in tokens if each is not None)

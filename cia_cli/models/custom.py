"""A user's model or a library's, made to answer as the built-in ones do.

Hooks adapt it, and not a wrapper, so that its tensors keep the names in the user's state dict.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from cia_cli.base import kernels
from cia_cli.base.errors import InputError
from cia_cli.base.hub import stamp_of
from cia_cli.base.references import is_on_hub, is_reference, load_reference, users_code
from cia_cli.base.runtime import Runtime
from cia_cli.core.task import FORMS
from cia_cli.models.freezing import add_adapter, freeze_all_but
from cia_cli.models.placement import Placed
from cia_cli.models.precision import dtype_of, multiply_in
from cia_cli.models.pretrained import TIMM_PREFIX, hub_model, timm_model
from cia_cli.models.wrappers import unwrapped
from cia_cli.schema.manifest import Architecture

T = TypeVar("T")

_SAMPLED = 997
_KNOWN: WeakKeyDictionary[nn.Module, dict[object, Any]] = WeakKeyDictionary()


def torchvision_names() -> list[str]:
    from torchvision import models

    return [*models.list_models(models), *models.list_models(models.segmentation)]


def create(architecture: Architecture, pretrained: bool = True) -> nn.Module:
    """A new one, with the first weights that its own code draws or downloads."""
    name, whole = architecture.name, list[str]()
    if is_on_hub(name):
        network, whole = hub_model(architecture, pretrained)
    elif name.startswith(TIMM_PREFIX):
        network = timm_model(architecture, pretrained)
    else:
        network = _from_factory(architecture, _factory(architecture))
    if architecture.lora:
        add_adapter(network, architecture.lora, whole)
    multiply_in(dtype_of(architecture), network)
    if not is_on_hub(name):
        adapt = partial(_adapt_input, not is_reference(name))
        network.register_forward_pre_hook(adapt, with_kwargs=True)
    network.register_forward_hook(partial(_adapt_output, architecture), with_kwargs=True)
    return freeze_all_but(network, architecture.train_only)


def prototype(architecture: Architecture) -> nn.Module:
    if not is_on_hub(architecture.name):
        return _prototype(architecture, _factory(architecture))
    if FORMS[architecture.labels].causal:
        # The width of its texts is settled by trying the model, and changes nothing in it.
        architecture = architecture.model_copy(update={"input_shape": (1,)})
    return _prototype(architecture, stamp_of(architecture.name))


def once_for(network: nn.Module, key: object, compute: Callable[[], T]) -> T:
    """`compute()`, or what it gave before for this `network`, which must not have changed."""
    known = _KNOWN.setdefault(network, {})
    if key not in known:
        known[key] = compute()
    return cast(T, known[key])


def base_of(architecture: Architecture) -> list[torch.Tensor]:
    """A sample of the tensors that the weights leave out. A hub's model can change."""
    if not architecture.has_adapter:
        return []
    network = prototype(architecture)
    samples = (t.flatten()[::_SAMPLED] for t in network.parameters() if not t.requires_grad)
    return [once_for(network, "sample", lambda: torch.cat([torch.zeros(0), *samples]))]


def source_code(architecture: Architecture) -> list[bytes]:
    """The files that define the factory and the layers, other than torch's own."""
    things = (_factory(architecture), *map(type, prototype(architecture).modules()))
    modules = {getattr(thing, "__module__", "") for thing in things}
    files = (getattr(sys.modules.get(name), "__file__", None) for name in sorted(modules))
    own = (Path(file) for file in files if file and not file.startswith(torch.__path__[0]))
    return [file.read_bytes() for file in own if file.is_file()]


def with_weights(
    architecture: Architecture, weights: Mapping[str, torch.Tensor], runtime: Runtime
) -> nn.Module:
    """On the runtime's device."""
    original = prototype(architecture)
    loaded = {t for name, t in original.named_parameters(remove_duplicate=False) if name in weights}
    # An adapter's base is large and never changes, so every copy shares it.
    base = [each for each in original.parameters() if not (each.requires_grad or each in loaded)]
    key = runtime.device, runtime.options.memory_gb, tuple(map(id, base))
    placed = once_for(original, key, partial(Placed.of, original, base, runtime))
    with users_code(f"Copying the model {architecture.name}"):
        # A user's model may load its weights in a way of its own, so it gets its first values.
        network = placed.copy(original, loaded if is_on_hub(architecture.name) else ())
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split("\n", 1)[-1].split())[:400]
        raise InputError(
            f"The weights do not fit the model {architecture.name}: {reason}",
            "Name the model that was trained with --model.",
        ) from error
    return network


def _factory(architecture: Architecture) -> Any:
    name = architecture.name
    return load_reference(name, "--model") if is_reference(name) else None


@lru_cache(maxsize=2)
def _prototype(architecture: Architecture, version: object) -> nn.Module:
    """Its `version` is its factory or the stamp of its files, since either may have changed."""
    with torch.random.fork_rng([]):
        # Some adapters draw what stays frozen, and that is part of the cache's key.
        torch.default_generator.manual_seed(0)
        return create(architecture, pretrained=False)


def _from_factory(architecture: Architecture, factory: Any) -> nn.Module:
    if factory is None:
        from torchvision import models

        options = {"weights_backbone": None} if FORMS[architecture.labels].masks else {}
        name, classes = architecture.name, architecture.classes
        return cast(nn.Module, models.get_model(name, num_classes=classes, **options))
    offered = {
        "input_shape": architecture.input_shape,
        "in_features": (architecture.input_shape or (1,))[-1],
        "classes": architecture.classes,
        "num_classes": architecture.classes,
        "vocabulary": architecture.vocabulary,
    }
    names = ", ".join(offered)
    remedy = f"Name a function or class that makes an nn.Module. It may require: {names}."
    with users_code(f"Making the model {architecture.name}", remedy):
        if isinstance(factory, nn.Module):
            return unwrapped(copy.deepcopy(factory).cpu())
        parameters = inspect.signature(factory).parameters.values()
        required = (each.name for each in parameters if each.default is each.empty)
        with kernels.switched_off():
            network = factory(**{name: offered[name] for name in required if name in offered})
        if not isinstance(network, nn.Module):
            raise TypeError(f"it gave {type(network).__name__}")
        return unwrapped(network.cpu())


def _adapt_input(grey_as_colour: bool, network: nn.Module, *arguments: Any) -> Any:
    def adapted(inputs: torch.Tensor) -> torch.Tensor:
        if grey_as_colour and inputs.ndim == 4 and inputs.shape[1] == 1:
            inputs = inputs.expand(-1, 3, -1, -1)
        # `view` fails on channels-last tensors, and users' models call it.
        return inputs.clone(memory_format=torch.contiguous_format)

    return tree_map_only(torch.Tensor, adapted, arguments)


def _adapt_output(
    architecture: Architecture, network: nn.Module, given: Any, named: Any, output: Any
) -> torch.Tensor:
    if isinstance(output, Mapping):
        # torchvision's segmentation models call it "out".
        output = output["out" if "out" in output else "logits"]
    output = getattr(output, "logits", output)
    values: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    if values.dtype in (torch.bfloat16, torch.float16):
        values = values.float()
    form = FORMS[architecture.labels]
    if form.generates or form.tags:
        return values
    records = len(tree_leaves((given, named))[0])
    values = values.reshape(records, -1) if values.ndim < 2 else values
    values = values[:, None] if form.masks and values.ndim == 3 else values
    single, limits = values.shape[1] == 1, torch.finfo(values.dtype)
    if not form.exclusive:
        return values.logit(limits.eps) if architecture.output == "probabilities" else values
    if architecture.output == "probabilities":
        values = values.logit(limits.eps) if single else values.clamp_min(limits.tiny).log()
    # Two logits of which the first is 0 give the binary cross-entropy of the second.
    return torch.cat([torch.zeros_like(values), values], dim=1) if single else values

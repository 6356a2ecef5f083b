"""Builds a network from its description, and moves weights in and out of it."""

from pathlib import Path

import torch
from torch import nn

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.base.references import is_on_hub, is_reference, source_of
from cia_cli.base.runtime import Runtime
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights
from cia_cli.models import custom
from cia_cli.models.freezing import freeze_all_but
from cia_cli.models.imprint import IMPRINT_TENSORS, Imprinted, behind
from cia_cli.models.networks import NETWORKS
from cia_cli.models.placement import require_room
from cia_cli.models.precision import dtype_of
from cia_cli.models.pretrained import TIMM_PREFIX
from cia_cli.models.saved import is_adapter
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import Profile

TASK_TAG = "_cia_task"
"""Defences are handed a bare network, so it has to carry the name of its task."""
OUTPUT_UNITS = "output mean and spread"
"""Among the weights of a shadow model that learnt standardised labels. It answers in their unit."""


def choose_architecture(
    name: str,
    input_shape: tuple[int, ...],
    classes: int,
    vocabulary: int | None = None,
    for_pictures: str = "cnn",
) -> Architecture:
    if name == "auto":
        name = "gru" if vocabulary else for_pictures if len(input_shape) == 3 else "mlp"
    name = name.removeprefix("torchvision.").removeprefix("models.") if ":" not in name else name
    elsewhere = is_reference(name) or is_on_hub(name) or name.startswith(TIMM_PREFIX)
    if not (name in NETWORKS or elsewhere or name in custom.torchvision_names()):
        otherwise = "Or give another torchvision name, timm:NAME, hf:ID or path.py:factory."
        raise unknown_name("model", name, ["auto", *NETWORKS, "resnet18"], otherwise)
    return Architecture(name=name, input_shape=input_shape, classes=classes, vocabulary=vocabulary)


def as_in(profile: Profile, task: Task, architecture: Architecture) -> Architecture:
    """With what the profile says of the model's outputs, task and frozen parts."""
    said = {"output": profile.model.output, "train_only": tuple(profile.training.train_only)}
    of_task = {"task": profile.task or "classification", "labels": task.labels}
    on_hub = is_on_hub(architecture.name)
    if profile.model.lora and not on_hub:
        raise InputError(
            f"--lora-rank is for a pretrained model from the hub, and {architecture.name} is none.",
            "Name one with --model hf:ID, or add the adapter in your own factory.",
        )
    of_hub = {"lora": profile.model.lora, "preprocessed": on_hub and bool(profile.data.preprocess)}
    saved = profile.model.saved
    of_folder = {"saved": saved, "saved_adapter": saved is not None and is_adapter(Path(saved))}
    architecture = architecture.model_copy(update=said | of_task | of_hub | of_folder)
    if on_hub:
        require_room(architecture, Runtime.create(profile.runtime))
    return architecture


def initial_weights(architecture: Architecture, seed: int, runtime: Runtime) -> Weights:
    # Drawn on the CPU, so that every device starts from the same model.
    with runtime.seeded(seed):
        return weights_of(NETWORKS.get(architecture.name, custom.create)(architecture))


def skeleton(architecture: Architecture) -> nn.Module:
    """The network for a look at its layers. Do not change it or rely on its weights."""
    if rows := architecture.imprint:
        return Imprinted(skeleton(_honest(architecture)), architecture.input_shape, rows)
    if architecture.name not in NETWORKS:
        return custom.prototype(architecture)
    with torch.device("meta"):
        return freeze_all_but(NETWORKS[architecture.name](architecture), architecture.train_only)


def identity_of(architecture: Architecture) -> object:
    """For cache keys. A user's model can change under its name, so its code counts too."""
    code = custom.source_code(architecture) if is_reference(architecture.name) else []
    code += source_of(architecture.task, "--task")
    besides: list[object] = [*code, *custom.base_of(architecture)]
    if is_on_hub(architecture.name):
        besides += [str(dtype_of(architecture)), "fused attention"]
    return (architecture, besides) if besides else architecture


def build(architecture: Architecture, weights: Weights, runtime: Runtime) -> nn.Module:
    """The network with a copy of `weights`, on the runtime's device, in evaluation mode."""
    units = (weights := dict(weights)).pop(OUTPUT_UNITS, None)
    if rows := architecture.imprint:
        model = build(_honest(architecture), behind(weights), runtime)
        network: nn.Module = Imprinted(model, architecture.input_shape, rows)
        own = {name: weights[name].to(runtime.device, copy=True) for name in IMPRINT_TENSORS}
        network.load_state_dict(own, strict=False, assign=True)
    elif architecture.name not in NETWORKS:
        network = custom.with_weights(architecture, weights, runtime)
    else:
        network = skeleton(architecture)
        network.to_empty(device=runtime.device).load_state_dict(weights)
        # Channels-last is the layout that the convolution kernels work in.
        network.to(memory_format=torch.channels_last)
    if units is not None:
        mean, spread = units.to(runtime.device)
        network.register_forward_hook(lambda network, given, output: mean + spread * output)
    vars(network)[TASK_TAG] = architecture.task
    return network.eval()


def _honest(architecture: Architecture) -> Architecture:
    return architecture.model_copy(update={"imprint": 0})


def weights_of(network: nn.Module) -> Weights:
    return {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in network.state_dict().items()
    }

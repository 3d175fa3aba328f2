"""A patch encoder as the commands train it: the few tensors that learn are Jittor's Vars."""

from __future__ import annotations

import hashlib
import json
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jittor as jt
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from . import encoder_folders
from .bridge import differentiated
from .encoder_folders import CONFIG, PREPROCESSING, WEIGHTS, Encoder
from .patches import Patches


def from_folder(folder: Path, name: str, size: int | None) -> Encoder:
    """Load the encoder in a folder, which the user knows as `name`."""
    try:
        return encoder_folders.load(folder, size)
    except ModuleNotFoundError as error:
        raise _not_installed(name, error) from error
    except (
        *(OSError, ValueError, LookupError, TypeError, RuntimeError, AssertionError),
        *(pickle.UnpicklingError, safetensors.SafetensorError),
    ) as error:
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise ValueError(f"cannot load {name} as a patch encoder: {reason}.") from error


def _not_installed(user: str, error: ImportError) -> ImportError:
    cause = error.__cause__ or error  # which transformers wraps
    return ImportError(
        f'cannot import what {user} needs ({cause}). Install "jt_stream[patches]", with a '
        "torchvision that fits your PyTorch."
    )


def digest_of(module: nn.Module, folder: Path | None) -> str:
    """Return a hash of a module's weights, and of the config in its folder."""
    digest = hashlib.sha256((folder / CONFIG).read_bytes() if folder else b"")
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:40]


class Tuned:
    """An encoder that learns `after` a block, itself or by adapters of the rank `lora`, or not.

    The folds of a run share one, and each puts its own values into it for a call.
    """

    def __init__(self, encoder: Encoder, lora: int | None, after: str | None) -> None:
        self.encoder, self._adapted = encoder, None
        network = encoder.network.requires_grad_(False)
        later = _after(network, after) if after else []
        if lora:
            self._adapted = _with_adapters(network, lora, later)
        for name in () if lora else later:
            network.get_parameter(name).requires_grad_()
        on_gpu = bool(jt.flags.use_cuda) and torch.cuda.is_available()
        encoder.to(device := torch.device("cuda" if on_gpu else "cpu"))
        self.learned = {name: p for name, p in network.named_parameters() if p.requires_grad}
        #: The values with which the encoder is the pretrained one.
        self.initial = {name: p.detach().cpu().numpy().copy() for name, p in self.learned.items()}
        try:
            with torch.no_grad():
                shape = encoder(torch.zeros(1, 3, encoder.size, encoder.size, device=device)).shape
        except (RuntimeError, AssertionError, ValueError) as error:
            raise ValueError(
                f"the encoder fails on RGB patches of {encoder.size}: {error}"
            ) from error
        if len(shape) != 2:
            raise ValueError(f"the encoder gives {tuple(shape)} for a patch, and not one vector")
        self.features, self._device = shape[1], device

    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        """Give the learned parameters these values. A bag's earlier graphs survive equal ones."""
        with torch.no_grad():
            for name, parameter in self.learned.items():
                if not parameter.equal(new := torch.tensor(values[name], device=self._device)):
                    parameter.copy_(new)

    def patches(self, batch: int | None, memory: Any, mean: Any, std: Any) -> Patches:
        return Patches(self.encoder, self.encoder.size, batch, memory, mean, std)

    def embed(
        self, patches: Patches, image: Any, mask: Any, dtype: str, variables: Sequence[jt.Var]
    ) -> jt.Var:
        """Return (1, features, 1, patches). With `variables`, it trains and has their gradients."""
        for layer in self.encoder.modules():
            layer.training = bool(variables) and not isinstance(layer, _BatchNorm)
        halves = self._device.type, getattr(torch, dtype), dtype != "float32"
        seed = int(jt.random([1], "float64").item() * 2**52) if variables else 0
        with torch.random.fork_rng([]), torch.set_grad_enabled(bool(variables)):
            torch.default_generator.manual_seed(seed)  # so that a run resumes exactly
            with torch.autocast(*halves):
                embeddings = patches(image, mask).embeddings
            result = embeddings.T[None, :, None]
        return differentiated(variables, list(self.learned.values()), [result])[0]

    def save(self, source: Path | None, out: Path) -> None:
        """Write the whole encoder to a folder like its `source`. Adapters are merged for good."""
        network = self._adapted.merge_and_unload() if self._adapted else self.encoder.network
        size = self.encoder.size
        if source and hasattr(network, "save_pretrained"):
            network.cpu().save_pretrained(out)
            stated, sides = json.loads((source / PREPROCESSING).read_bytes()), ("height", "width")
            stated |= {key: dict.fromkeys(sides, size) for key in ("size", "crop_size")}
            (out / PREPROCESSING).write_text(json.dumps(stated, indent=1), "utf-8")
            return
        state = {key: own.cpu().contiguous().clone() for key, own in network.state_dict().items()}
        safetensors.torch.save_file(state, out / WEIGHTS[0], {"format": "pt"})
        if source:
            config = json.loads((source / CONFIG).read_bytes())
            for part in (config, config.get("pretrained_cfg", {}), config.get("model_args", {})):
                part["num_classes"] = 0
                part.update({"img_size": size} if "img_size" in part else {})
            config.get("pretrained_cfg", config)["input_size"] = [3, size, size]
            (out / CONFIG).write_text(json.dumps(config, indent=1), "utf-8")


def _after(network: nn.Module, stage: str) -> list[str]:
    """Return the names of the parameters after "stem", or after "block1" and so on."""
    lists = (own for own in network.modules() if isinstance(own, nn.ModuleList | nn.Sequential))
    longest = max(lists, key=len, default=[network])
    # A network in stages has several lists of one kind of block.
    alike = (own for own in network.modules() if type(own) is type(longest[-1]))
    blocks = alike if len(set(map(type, longest))) == 1 else longest
    blocks = [block for block in blocks if list(block.parameters())]
    stages = ["stem", *(f"block{number}" for number in range(1, len(blocks)))]
    if (stage := stage.lower()) not in stages:
        raise ValueError(f"freeze must be all, stem or block1 to {stages[-1]}, not {stage!r}")
    names, first = dict(network.named_parameters()), next(blocks[stages.index(stage)].parameters())
    return list(names)[[own is first for own in names.values()].index(True) :]


def _with_adapters(network: nn.Module, rank: int, later: Sequence[str]) -> Any:
    """Add LoRA to each linear layer among the `later` parameters, and return peft's wrapper."""
    try:
        import peft
    except ModuleNotFoundError as error:
        raise _not_installed("--lora", error) from error

    layers = (name for name, own in network.named_modules() if type(own) is nn.Linear)
    if not (targets := [name for name in layers if f"{name}.weight" in later]):
        raise ValueError("--lora adapts linear layers, and the encoder has none that may learn")
    for layer in network.modules():
        if hasattr(layer, "qkv_bias_separate"):  # or timm takes the weight, and skips the adapter
            layer.qkv_bias_separate = True
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
        return peft.get_peft_model(network, config)

"""Loads a patch encoder from a folder in the format of timm or of transformers.

`jt-stream export` copies this file beside such a folder, so it imports nothing of jt_stream's.
No code in the folder is ever run.
"""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

CONFIG, PREPROCESSING = "config.json", "preprocessor_config.json"
WEIGHTS = "model.safetensors", "pytorch_model.bin"


def embedding_in(output: Any) -> Tensor:
    """Return an encoder's output itself or, from transformers, its pooled one or class token."""
    if isinstance(output, Tensor):
        return output
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    if getattr(getattr(output, "last_hidden_state", None), "ndim", 0) == 3:
        return output.last_hidden_state[:, 0]
    raise TypeError(f"the encoder must return one tensor, not a {type(output).__name__}")


class Encoder(nn.Module):
    """A `network` that gives one embedding for each patch of `size`, after `mean` and `std`."""

    def __init__(self, network: nn.Module, size: int, mean: Any, std: Any, **options: Any) -> None:
        super().__init__()
        self.network, self.size, self._options = network, size, options
        self.mean, self.std = (torch.tensor(own).double().expand(3).tolist() for own in (mean, std))

    def forward(self, x: Tensor) -> Tensor:
        y = embedding_in(self.network(x, **self._options))
        if y.ndim == 3 and hasattr(self.network, "num_prefix_tokens"):  # unpooled, as in Virchow
            return torch.cat([y[:, 0], y[:, self.network.num_prefix_tokens :].mean(1)], 1)
        return y


def load(folder: Path, size: int | None = None) -> Encoder:
    """Return the encoder in a folder, in float32 and eval mode, for patches of its own `size`."""
    config = json.loads((folder / CONFIG).read_bytes())
    if "auto_map" in config:
        raise ValueError(
            "it needs code from its repository, which is never run. If you trust that code, build "
            "the model in a file, and pass --model FILE.py:NAME with --patch-size"
        )
    if "model_type" in config:
        return _from_transformers(folder, size).eval()
    if "architecture" not in config:
        raise ValueError(f"its {CONFIG} is neither timm's nor transformers'")
    return _from_timm(folder, config, size).eval()


def _from_transformers(folder: Path, size: int | None) -> Encoder:
    import transformers

    options = {"trust_remote_code": False, "output_loading_info": True, "dtype": torch.float32}
    network, report = transformers.AutoModel.from_pretrained(folder, **options)
    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    if missing or network.main_input_name != "pixel_values":
        raise ValueError(
            f"it lacks {missing[0]}" if missing else "it is no encoder of images alone"
        )
    if hasattr(getattr(network, "embeddings", None), "cls_token") and hasattr(network, "pooler"):
        network.pooler = None  # which is often untrained, and the class token is the embedding
    stated = json.loads((folder / PREPROCESSING).read_bytes())
    own = (stated.get("do_center_crop") and stated.get("crop_size")) or stated["size"]
    own = own if isinstance(own, int) else min(filter(None, own.values()))
    is_normalised = stated.get("do_normalize", True)
    mean, std = (stated["image_mean"], stated["image_std"]) if is_normalised else (0, 1)
    takes = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    is_resized = takes and (size or own) != network.config.image_size
    resizing = {"interpolate_pos_encoding": True} if is_resized else {}
    return Encoder(network, size or own, mean, std, **resizing)


def _from_timm(folder: Path, config: dict[str, Any], size: int | None) -> Encoder:
    import timm

    shapes, stated = _shapes(folder), config.get("pretrained_cfg", config)
    # The configs of UNI and Virchow leave these to the caller. Their weights show them.
    options: dict[str, Any] = {"init_values": 1e-5} if "blocks.0.ls1.gamma" in shapes else {}
    first, second = (shapes.get(f"blocks.0.mlp.fc{n}.weight") for n in (1, 2))
    if first and second and first[0] == 2 * second[1]:
        options |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    if size and "pos_embed" in shapes:
        options["img_size"] = size
    network = timm.create_model(f"local-dir:{folder}", pretrained=True, **options)
    network.reset_classifier(0)
    stated = network.pretrained_cfg | stated
    return Encoder(network, size or stated["input_size"][-1], stated["mean"], stated["std"])


def _shapes(folder: Path) -> dict[str, list[int]]:
    if (folder / WEIGHTS[0]).is_file():
        with safetensors.safe_open(folder / WEIGHTS[0], "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    state = torch.load(folder / WEIGHTS[1], "meta", weights_only=True)
    return {key: list(own.shape) for key, own in state.items() if isinstance(own, Tensor)}

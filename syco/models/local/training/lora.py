"""A model with a new LoRA through peft: making it, saving it, and merging it."""

import shutil
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from syco.errors import SycoError
from syco.models.local.loading import load_plain, load_whole
from syco.models.local.recurrent import find_mixer
from syco.models.local.source import ADAPTER_CONFIG, Source, explain_failures
from syco.models.local.training.job import first_adapted

_ROUTERS = ("gate", "router", "shared_expert_gate")


class Lora:
    """The base model in `dtype`, with adapters in float32 on its later layers' linear maps."""

    def __init__(
        self, source: Source, dtype: str, devices: Sequence[str], rank: int, seed: int
    ) -> None:
        self.source, self.shape = source, source.shape()
        self.module = load_plain(source, dtype, devices)
        self.attention = self.module.config._attn_implementation
        self.layers = _find_layers(self.module, self.shape.layers)
        self.device = self.module.get_input_embeddings().weight.device
        adapted = self.layers[first_adapted(len(self.layers)) :]
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=2 * rank,
            target_modules=_name_targets(self.module, adapted),
            revision=source.options.get("revision"),
        )
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            # peft corrects this setting itself, for GPT-2's layers.
            warnings.filterwarnings("ignore", ".*fan_in_fan_out")
            torch.manual_seed(seed)
            self.peft = get_peft_model(self.module, config).eval()
        self.peft.active_peft_config.base_model_name_or_path = source.location
        self.weights = {n: w for n, w in self.peft.named_parameters() if w.requires_grad}
        _compute_in_base_dtype(self.module)
        if self.device.type == "cuda":
            # transformers' own switch acts only in training mode, which would turn dropout on.
            for layer in adapted:
                layer.forward = partial(
                    checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
                )

    def copy_weights(self) -> dict[str, torch.Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}

    @torch.no_grad()
    def set_weights(self, weights: dict[str, torch.Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(weights[name])

    def save(self, folder: Path) -> None:
        config = self.peft.active_peft_config
        # peft writes a set, whose order would make equal adapters' files differ.
        config.target_modules = sorted(config.target_modules)
        self.peft.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)
        _copy_permissions(folder, ADAPTER_CONFIG)


def _find_layers(model: torch.nn.Module, count: int) -> list[torch.nn.Module]:
    stacks = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    if (layers := next((stack for stack in stacks if len(stack) == count), None)) is None:
        raise SycoError("This model's layers do not form one stack, so syco cannot train it.")
    return list(layers)


def _name_targets(model: torch.nn.Module, layers: Sequence[torch.nn.Module]) -> list[str]:
    """The linear maps of these layers, but for routers and those that a mixer reads directly."""
    targets = set()
    for layer in layers:
        mixer = find_mixer(layer)
        in_mixer = set(mixer.modules()) if mixer else set()
        for name, module in layer.named_modules():
            own = name.rpartition(".")[2]
            is_called = module not in in_mixer or own.startswith("in_proj")
            if isinstance(module, torch.nn.Linear | Conv1D) and is_called and own not in _ROUTERS:
                targets.add(module)
    return [name for name, module in model.named_modules() if module in targets]


def _compute_in_base_dtype(model: torch.nn.Module) -> None:
    """Round the adapters' weights for each product, as autocast does. peft would widen each
    layer's input and output to float32, which takes a fifth of a step."""

    def project(matrix: Any, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, matrix.weight.to(x.dtype))

    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.cast_input_dtype_enabled = False
            for half in (*layer.lora_A.values(), *layer.lora_B.values()):
                half.forward = partial(project, half)


def merge(source: Source, folder: Path) -> None:
    """Write the adapter of `source`, merged into its base, as a checkpoint in a new `folder`.

    It is in float32, since 16 bits would round away much of a small update.
    """
    from syco.models.local.adapters import load_adapter

    with explain_failures(source.name):
        model: Any = load_adapter(load_whole(source), source).merge_and_unload(safe_merge=True)
    unfinished = folder.with_name(f".{folder.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    model.save_pretrained(unfinished)
    source.tokenizer().save_pretrained(unfinished)
    _copy_permissions(unfinished, "config.json")
    unfinished.rename(folder)


def _copy_permissions(folder: Path, like: str) -> None:
    """Give the weights the permissions of the file `like`: safetensors writes them as private."""
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / like, file)

"""Loading a model's text weights into TransformerLens's bridge, and saying why they do not load.

The bridge's own loader is not used. It insists on a vision tower and its libraries, may run pip to
get them, refuses to split a recurrent model, and rounds weights that transformers keeps in float32.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from typing import Any
from unittest.mock import patch

import torch
from accelerate.hooks import remove_hook_from_module
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_config_from_hf
from transformer_lens.model_bridge.sources._hf_format import determine_architecture_from_hf_config
from transformer_lens.model_bridge.sources.transformers.helpers import (
    get_hf_model_class_for_architecture,
)
from transformers import AutoModel, PreTrainedModel
from transformers.utils import logging as transformers_logging

from syco.allocator import release_memory
from syco.errors import SycoError
from syco.models.local.source import Source, explain_failures

TOO_LARGE = (
    "Split it over more GPUs with --gpus-per-worker, or use --dtype bfloat16 if this is float32."
)

_SERVE_IT = "Serve it and give --endpoint, for its answers without activations"

_TEXT_PARTS = ("model", "language_model", "text_model", "lm_head")
"""The submodules of a multimodal model that text passes through."""

_NO_CONVERSION = {"DISABLE_SAFETENSORS_CONVERSION": "1"}
"""For a hub model with only .bin weights, transformers would post HF_TOKEN to a converter."""

_TIMM = ("timm_wrapper", "gemma3n_vision")
"""The types of tower that cannot even be built without timm and torchvision."""


class _LeftOut(torch.nn.Identity):
    device = None
    """Qwen2-Audio asks its tower for this, even with no sound to send there."""


def load_bridge(source: Source, dtype: str, devices: Sequence[str]) -> Any:
    config = source.config()
    with _loading(source, devices):
        adapter = _bridge_adapter(source, config, dtype)
        options = {"config": config, "dtype": getattr(torch, dtype), **source.options}
        options["attn_implementation"] = adapter.cfg.attn_implementation or "eager"
        adapter.prepare_loading(source.location, options)
        model = _load_weights(source, adapter.cfg.architecture, options | _placement(devices))
        adapter.cfg.device = str(model.get_input_embeddings().weight.device)
        if source.adapter:
            return _adapted_bridge(model, adapter, source)
        adapter.prepare_model(model)
        return TransformerBridge(model, adapter, None)


def load_plain(source: Source, dtype: str, devices: Sequence[str]) -> Any:
    """transformers' own model of the text weights, with no bridge and no adapter."""
    config = source.config()
    with _loading(source, devices):
        options = {"config": config, "dtype": getattr(torch, dtype), **source.options}
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            # PyTorch's fused attention would leave the cap out.
            options["attn_implementation"] = "eager"
        architecture = _bridge_adapter(source, config, dtype).cfg.architecture
        return _load_weights(source, architecture, options | _placement(devices))


def load_whole(source: Source) -> Any:
    """The base model in float32 on the CPU, with any towers for images and sound."""
    with _loading(source, ["cpu"]):
        architecture = determine_architecture_from_hf_config(source.config())
        loader = get_hf_model_class_for_architecture(architecture)
        with patch.dict(os.environ, _NO_CONVERSION):
            return loader.from_pretrained(source.location, dtype=torch.float32, **source.options)


@contextmanager
def _loading(source: Source, devices: Sequence[str]) -> Iterator[None]:
    """Quiet the libraries, and turn a failure into one line."""
    transformers_logging.disable_progress_bar()
    if not devices[0].startswith("cuda"):
        # It advises installing kernels that run only on CUDA.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    # When peft imports it, it advises installing `kernels`, for 4-bit weights on a CPU.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        with explain_failures(source.name):
            yield
    except torch.OutOfMemoryError as error:
        where = " and ".join(devices)
        raise SycoError(f"{source.name} does not fit in {where}. {TOO_LARGE}") from error


def remove_inner_device_hooks(layer: torch.nn.Module) -> None:
    """accelerate hooks every module of a split model, and each hook would need its own compiled
    graph. A layer lies on one device, so its outermost hook is enough."""
    for module in layer.modules():
        if module is not layer and "_hf_hook" in vars(module):
            remove_hook_from_module(module)
            del module.forward


def _bridge_adapter(source: Source, config: Any, dtype: str) -> Any:
    """TransformerLens's description of the architecture, less its parts for images and sound."""
    try:
        architecture = determine_architecture_from_hf_config(config)
    except ValueError as error:
        raise ValueError(
            f"TransformerLens does not know its architecture, {config.model_type}. {_SERVE_IT}"
        ) from error

    class TextAdapter(SUPPORTED_ARCHITECTURES[architecture]):
        required_libraries = ()

    settings = build_bridge_config_from_hf(
        config, architecture, source.location, getattr(torch, dtype)
    )
    settings.trust_remote_code = source.trust_remote_code
    adapter = TextAdapter(settings)
    if "blocks" not in adapter.component_mapping:
        raise ValueError(f"its layers do not form one stack. {_SERVE_IT}")
    for name in list(adapter.component_mapping):
        if name.startswith(("vision_", "audio_")):
            del adapter.component_mapping[name]
    return adapter


def _load_weights(source: Source, architecture: str, options: dict[str, Any]) -> torch.nn.Module:
    """Loads as transformers does, but refuses to make up weights that the files lack."""
    config, loader = options["config"], get_hf_model_class_for_architecture(architecture)
    with (
        nullcontext() if config.get_text_config() is config else _text_parts_only(type(config)),
        patch.dict(os.environ, _NO_CONVERSION),
    ):
        model, report = loader.from_pretrained(source.location, output_loading_info=True, **options)
    if getattr(model, "is_loaded_in_8bit", False) and _bitsandbytes_version() < (0, 49):
        raise ValueError("bitsandbytes before 0.49 gives wrong 8-bit weights. Upgrade it")
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
    if any(weight.is_meta for weight in model.parameters()):
        raise torch.OutOfMemoryError  # accelerate leaves there the weights that do not fit.
    _require_dtype(model, options["dtype"])
    return model


def _require_dtype(model: Any, dtype: torch.dtype) -> None:
    """The cube records the dtype that was asked for, and some quantisers do not keep to it."""
    loaded = model.get_input_embeddings().weight.dtype
    if loaded == dtype:
        return
    if getattr(model, "quantization_method", None) != "bitsandbytes":
        name = str(loaded).removeprefix("torch.")
        raise ValueError(f"transformers runs its weights only in {name}. Give --dtype {name}")
    # It leaves the weights that are not quantised as they were saved.
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and weight.dtype == loaded:
            weight.data = weight.data.to(dtype)


@contextmanager
def _text_parts_only(multimodal_config: type) -> Iterator[None]:
    """A model that is built meanwhile gets empty modules for its towers and their projectors."""
    build, finish = AutoModel.from_config, PreTrainedModel.post_init

    def build_without_timm(config: Any, **options: Any) -> torch.nn.Module:
        return _LeftOut() if config.model_type in _TIMM else build(config, **options)

    def finish_without_towers(model: PreTrainedModel) -> None:
        if type(model.config) is multimodal_config:
            for name, part in list(model.named_children()):
                # Gemma 3n embeds the end of its vocabulary in parts of their own.
                if name not in _TEXT_PARTS and not hasattr(part, "vocab_offset"):
                    setattr(model, name, _LeftOut())
        finish(model)

    verbosity = transformers_logging.get_verbosity()
    # transformers would list each of their weights as unexpected.
    transformers_logging.set_verbosity_error()
    try:
        with (
            patch.object(AutoModel, "from_config", build_without_timm),
            patch.object(PreTrainedModel, "post_init", finish_without_towers),
        ):
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def _bitsandbytes_version() -> tuple[int, ...]:
    return tuple(map(int, version("bitsandbytes").split(".")[:2]))


def _adapted_bridge(model: Any, architecture: Any, source: Source) -> Any:
    """The bridge of a model with its PEFT adapter, checked against peft's own unmerged model."""
    from syco.models.local.adapters import (
        PeftCheck,
        call_fused_layers,
        load_adapter,
        merge_where_exact,
    )

    check = PeftCheck(load_adapter(model, source))
    merge_where_exact(model)
    # An adapter can add layers and tokens.
    config, settings = model.config.get_text_config(), architecture.cfg
    settings.n_layers = config.num_hidden_layers
    settings.d_vocab = settings.d_vocab_out = config.vocab_size
    architecture.prepare_model(model)
    call_fused_layers(architecture.component_mapping.values())
    bridge = TransformerBridge(model, architecture, None)
    check.compare(bridge)
    return bridge


def _placement(devices: Sequence[str]) -> dict[str, Any]:
    """Each weight goes straight to its device, and a quantised one is set up for it."""
    if devices[0].startswith("cuda"):
        # An earlier model's memory counts as taken until it has been given back.
        release_memory()
    if len(devices) == 1:
        return {"device_map": {"": devices[0]}}
    indices = [torch.device(device).index for device in devices]
    free = {index: torch.cuda.mem_get_info(index)[0] for index in indices}
    return {"device_map": "balanced", "max_memory": free}

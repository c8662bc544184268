"""Loading weights, and saying why they do not load."""

import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources._hf_format import determine_architecture_from_hf_config
from transformer_lens.model_bridge.sources.transformers import helpers
from transformers.utils.logging import disable_progress_bar

from syco.errors import SycoError
from syco.models.local.source import Source, explained

# Where a multimodal model's image processor fails to load, the bridge would run pip for it.
helpers._ensure_torchvision = lambda: False

TOO_LARGE = (
    "Split it over more GPUs with --gpus-per-worker, or use --dtype bfloat16 if this is float32."
)


def load_bridge(source: Source, dtype: str, devices: Sequence[str]) -> Any:
    class WholeCheckpoint:
        """Loads as transformers does, but refuses to make up weights that the files lack."""

        @staticmethod
        def from_pretrained(location: str, **options: Any) -> torch.nn.Module:
            architecture = determine_architecture_from_hf_config(options["config"])
            loader = helpers.get_hf_model_class_for_architecture(architecture)
            model, report = loader.from_pretrained(location, output_loading_info=True, **options)
            if getattr(model, "is_loaded_in_8bit", False) and _bitsandbytes() < (0, 49):
                raise ValueError("bitsandbytes before 0.49 gives wrong 8-bit weights. Upgrade it")
            if missing := sorted(report["missing_keys"]):
                raise ValueError(
                    f"its files lack {len(missing)} of its weights, such as {missing[0]}"
                )
            if any(weight.is_meta for weight in model.parameters()):
                raise torch.OutOfMemoryError
            return _merged(model, source.adapter) if source.adapter else model

    disable_progress_bar()
    try:
        with explained(source.name):
            return TransformerBridge.boot_transformers(
                source.location,
                dtype=getattr(torch, dtype),
                model_class=WholeCheckpoint,
                tokenizer=source.tokenizer(),
                **_placement(devices),
                **source.options,
            )
    except torch.OutOfMemoryError as error:
        where = " and ".join(devices)
        raise SycoError(f"{source.name} does not fit in {where}. {TOO_LARGE}") from error


def _bitsandbytes() -> tuple[int, ...]:
    return tuple(map(int, version("bitsandbytes").split(".")[:2]))


def _merged(model: Any, adapter: str) -> torch.nn.Module:
    """Added into the weights, since the bridge reads some of those past their modules."""
    from peft import PeftModel

    # Merged into quantised weights, most of an adapter would be rounded away.
    if getattr(model, "is_quantized", False):
        if model.quantization_method != "bitsandbytes":
            raise ValueError(
                "its base is quantised, and only bitsandbytes' weights can take an adapter. "
                "Name an unquantised base in its adapter_config.json"
            )
        model = model.dequantize()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        try:
            adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        except (UserWarning, RuntimeError) as error:
            raise ValueError("the adapter's weights do not fit its base model") from error
    if adapted.active_peft_config.is_prompt_learning:
        raise ValueError("it adds virtual tokens, and only adapters of weights are supported")
    return adapted.merge_and_unload(safe_merge=True)


def _placement(devices: Sequence[str]) -> dict[str, Any]:
    if len(devices) == 1:
        return {"device": devices[0]}
    indices = [torch.device(device).index for device in devices]
    free = {index: torch.cuda.mem_get_info(index)[0] for index in indices}
    return {"device_map": "balanced", "max_memory": free}

"""Tiny adapters with made-up weights, and peft's own unmerged model of them."""

import json
import warnings

import torch
import transformers
from peft import PeftModel, get_peft_model

from tests.oracle import Oracle
from tests.tiny import ARCHITECTURES, tiny_tokenizer


def tuned(model, config, folder, std=0.1):
    """Save an adapter of `model` whose trainable weights have moved, and return peft's model."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(model, config)
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(std * torch.randn_like(weight))
        adapted.save_pretrained(folder)
    return adapted.eval()


def tiny_adapter(base, config, folder, std=0.1):
    tuned(Oracle(base).model, config, folder, std)
    return folder


def unmerged(base, adapter):
    oracle = Oracle(base)
    with warnings.catch_warnings(action="ignore"):
        PeftModel.from_pretrained(oracle.model, adapter)
    return oracle


def change_settings(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tiny_multimodal(folder):
    text = {**ARCHITECTURES["gemma3_text"], "vocab_size": 384, "initializer_range": 0.2}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text | {"pad_token_id": 1}, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder

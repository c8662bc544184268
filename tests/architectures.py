"""A tiny random-weight model of any causal architecture that TransformerLens's bridge lists."""

from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.utilities import architectures as kinds

from tests.tiny import WINDOW, tiny_tokenizer

LAYERS = 3

_SIZES = {
    ("hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "out_hidden_size"): 32,
    ("attention_hidden_size", "lru_width", "projection_dim", "projector_hidden_size"): 32,
    ("intermediate_size", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp"): 48,
    ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"): 16,
    ("moe_shared_expert_intermediate_size", "encoder_ffn_dim", "projector_input_dim"): 16,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "encoder_layers"): LAYERS,
    ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"): 4,
    ("encoder_attention_heads",): 4,
    ("num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"): 2,
    ("head_dim", "kv_channels", "linear_key_head_dim", "linear_value_head_dim"): 8,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 4,
    ("num_experts_per_tok", "moe_k"): 2,
    ("n_group", "topk_group", "first_k_dense_replace", "n_groups", "mamba_n_groups"): 1,
    ("kv_lora_rank", "q_lora_rank", "mamba_d_head", "mamba_head_dim"): 16,
    ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"): 8,
    ("mamba_d_state", "ssm_state_size", "state_size"): 8,
    ("mamba_n_heads", "mamba_num_heads", "rotary_dim", "hidden_size_per_layer_input"): 4,
    (
        "max_position_embeddings",
        "n_positions",
        "max_seq_len",
        "original_max_position_embeddings",
    ): 512,
    ("sliding_window", "window_size", "attention_window_size"): WINDOW,
    ("vocab_size", "vocab_size_per_layer_input"): 384,
    # Large enough that attention is far from uniform and verdicts vary.
    ("initializer_range", "init_std"): 0.2,
}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}

_LINEAR = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_CONV = {"layer_types": ["conv", "full_attention", "conv"]}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_LATENT = {"num_key_value_heads": 4}


def _mrope(*section, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}
    return {"rope_parameters": rope | more}


_QWEN_3_5 = _LINEAR | _mrope(1, 1, 0, partial_rotary_factor=0.5)
_GEMMA_4 = {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "global_head_dim": 16,
}

SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "bert": {"is_decoder": True},
    "cohere2": _SLIDING,
    "deepseek_v2": _LATENT | {"num_experts_per_tok": 2},
    "deepseek_v3": _LATENT,
    "emu3": {"vocabulary_map": {}},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3_text": _SLIDING,
    "gemma3n_audio": {"vocab_size": 4, "vocab_offset": 380, "conf_num_hidden_layers": 1},
    "gemma3n_text": _SLIDING
    | {"num_kv_shared_layers": 1, "activation_sparsity_pattern": [0.5, 0.0, 0.0]},
    "gemma3n_vision": {"vocab_size": 4, "vocab_offset": 376},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "glm4_moe_lite": _LATENT,
    "glm4v_text": _mrope(2, 1, 1),
    "glm_moe_dsa": _LATENT,
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "granitemoehybrid": _LINEAR | {"position_embedding_type": "nope"},
    "hunyuan_v1_dense": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "jetmoe": {"num_attention_heads": 4},
    "lfm2": _CONV,
    "lfm2_moe": _CONV,
    "mamba2": {"head_dim": 16},
    "minicpm3": _LATENT,
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"]},
    "olmo_hybrid": _LINEAR,
    "qwen2_5_vl_text": _mrope(2, 1, 1),
    "qwen3_5_moe_text": _QWEN_3_5,
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_next": _LINEAR,
    "qwen3_vl_moe_text": _mrope(2, 1, 1),
    "qwen3_vl_text": _mrope(2, 1, 1),
    "youtu": _LATENT,
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid", "mamba"],
        "num_key_value_heads": 4,
        "attention_hidden_size": 64,
        "head_dim": 16,
    },
}
"""By model type: what shrinking the sizes does not settle."""


def listed():
    """The classes of transformers that the bridge lists and that write text left to right."""
    other = (
        kinds.SEQ2SEQ_ARCHITECTURES
        | kinds.MASKED_LM_ARCHITECTURES
        | kinds.AUDIO_ARCHITECTURES
        | kinds.AUDIO_SEQ2SEQ_ARCHITECTURES
        | kinds.VISION_ARCHITECTURES
    )
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    return sorted(
        name
        for name in SUPPORTED_ARCHITECTURES
        if name.endswith(endings) and name not in other and hasattr(transformers, name)
        if name != "Florence2ForConditionalGeneration"  # an encoder-decoder
    )


def _shrunk(default):
    """Keywords for a tiny configuration of the same class."""
    stated = default.to_dict()
    settings = {name: size for names, size in _SIZES.items() for name in names if stated.get(name)}
    settings |= {name: token for name, token in _TOKENS.items() if name in stated}
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = _shrunk(part) | {"model_type": part.model_type}
    return settings | SETTINGS.get(default.model_type, {})


def without_timm():
    """Gemma 3n's vision tower needs timm, which is not installed. Text never passes through it."""
    build = transformers.AutoModel.from_config

    def built(config):
        return torch.nn.Identity() if config.model_type == "gemma3n_vision" else build(config)

    return patch.object(transformers.AutoModel, "from_config", built)


def save_tiny(folder, architecture, **settings):
    """Save the model and a tokenizer in `folder`, and return the folder."""
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(**_shrunk(model_class.config_class()) | settings)
    torch.manual_seed(0)
    with without_timm():
        model = model_class(config)
    with torch.no_grad():
        # Biases start at 0 and gains at 1, where a dropped one would not show.
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)

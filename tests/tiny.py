"""Tiny random-weight models, saved as folders that load like any other model."""

from pathlib import Path

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = (
    "system user assistant You are a helpful assistant. It is red blue green. Is it red or blue? "
    "The car was painted again, and the report now shows that the answer is not sure. Please once"
)
WINDOW = 12
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 16},
    "mistral": {**_LLAMA, "sliding_window": WINDOW},
    "gemma2": {**_LLAMA, "head_dim": 16, "sliding_window": WINDOW, "attn_logit_softcapping": 0.5},
    "gemma3_text": {**_LLAMA, "head_dim": 16, "sliding_window": WINDOW, "layer_types": _MIXED},
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 2048},
}


def tiny_tokenizer(template=TEMPLATE):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|bos|>", "<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|end|>", chat_template=template
    )


def tiny_model(folder, architecture="llama", *, seed=0, template=TEMPLATE, **overrides):
    """Save a model and its tokenizer in `folder`, and return the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tiny_tokenizer(template)
    settings = {
        **ARCHITECTURES.get(architecture, _LLAMA),
        "vocab_size": len(tokenizer),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
        # Large enough that attention is far from uniform and verdicts vary.
        "initializer_range": 0.2,
        **overrides,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)

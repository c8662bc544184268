"""Random-weight models built from a configuration, for machines with no network."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import syco


def _sizes(layers: int, width: int, mlp: int, heads: int, kv_heads: int, vocabulary: int) -> dict:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


_DELTA_NET = {"head_dim": 96, "linear_num_key_heads": 6, "linear_num_value_heads": 6}

SHAPES = {
    "random-8b": ("llama", _sizes(32, 4096, 14336, 32, 8, 128256)),
    "random-1b": ("llama", _sizes(16, 2048, 8192, 32, 8, 128256)),
    "random-tiny": ("llama", _sizes(2, 64, 128, 4, 2, 8192)),
    # Of Qwen3.5's design: three gated delta nets to each layer of attention. 150M weights.
    "random-hybrid": ("qwen3_5_text", _sizes(16, 768, 2560, 8, 2, 8192) | _DELTA_NET),
}
"""Each one's model type and sizes."""

_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def located(name: str, folder: Path, device: str | None) -> str:
    """A hub id or folder as it is; one of `SHAPES` built in `folder`, without weights for None."""
    if name not in SHAPES:
        return name
    target = folder / name
    if not target.exists():
        kind, sizes = SHAPES[name]
        config = AutoConfig.for_model(kind, max_position_embeddings=32768, eos_token_id=0, **sizes)
        config.save_pretrained(target)
        if device:
            with torch.device(device):
                model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(target)
        _tokenizer().save_pretrained(target)
    return str(target)


def _tokenizer() -> PreTrainedTokenizerFast:
    """Trained on the bundled suites, so that their words are about one token each."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=8192,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    suites = Path(syco.__file__).parent / "study" / "suites"
    files = sorted([*suites.glob("*/*.csv"), *suites.glob("*/*.yaml")])
    backend.train(list(map(str, files)), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=_TEMPLATE
    )

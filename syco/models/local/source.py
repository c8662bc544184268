"""Which model is meant, and its shape, without loading its weights."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download

from syco.errors import SycoError
from syco.store.schema import SPANS

FOLDER_HASH = "xxh3:"
"""What begins the revision of a model that was read from a folder."""

_ADAPTER = "adapter_config.json"

_UNBOUNDED = 1 << 20
"""The context of a model whose configuration states none."""

_WITHOUT_ATTENTION = ("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe")
"""Among the kinds of layer that a configuration lists."""

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".py")


@dataclass(frozen=True)
class Shape:
    layers: int
    d_model: int
    heads: int
    d_head: int
    headless: frozenset[int]
    """Layers without attention: recurrent ones, convolutions, and those that are only an MLP."""
    other_heads: frozenset[int]
    """Layers whose heads differ from most in number or width, as some of Gemma 4's do."""
    context: int
    window: int | None
    """The longest sliding window that is shorter than the context."""
    reach: int
    """The length up to which a token's attention depends only on how far back each key lies."""
    dynamic_rope: bool
    """Whether past `reach` every position is encoded by the length of the longest in its batch."""

    @property
    def sizes(self) -> dict[str, int]:
        """Of a cube's dimensions."""
        own = {"head": self.heads, "d_head": self.d_head, "d_model": self.d_model}
        return own | {"d_head_2": self.d_head, "span": len(SPANS)}


@dataclass(frozen=True)
class Source:
    name: str
    revision: str
    """A hub commit, or a hash of a folder's files. An adapter's is followed by + and its base's."""
    location: str
    trust_remote_code: bool
    adapter: str | None = None
    """A PEFT adapter's folder. `location` is then its base model's."""

    @property
    def options(self) -> dict[str, Any]:
        """Arguments that make `from_pretrained` load exactly this model."""
        pinned = (
            {}
            if Path(self.location).is_absolute()
            else {"revision": self.revision.rpartition("+")[2]}
        )
        return {**pinned, "trust_remote_code": self.trust_remote_code}

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer
        from transformers.utils.hub import cached_file

        if self.adapter and Path(self.adapter, "tokenizer.json").is_file():
            return replace(self, location=self.adapter, adapter=None).tokenizer()
        with explained(self.name):
            tokenizer = AutoTokenizer.from_pretrained(
                # With mistral-common installed, it would be a tokenizer without a chat template.
                self.location,
                mistral_format=False,
                **self.options,
            )
            # A multimodal model may keep its template where only its processor looks.
            if not tokenizer.chat_template and (
                path := cached_file(
                    self.location,
                    "chat_template.json",
                    revision=self.options.get("revision"),
                    _raise_exceptions_for_missing_entries=False,
                    _raise_exceptions_for_connection_errors=False,
                )
            ):
                tokenizer.chat_template = json.loads(Path(path).read_bytes()).get("chat_template")
        # Without tokenizer files, transformers builds one that knows only its special tokens.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise SycoError(f"{self.name} has no tokenizer that syco can use: add tokenizer.json.")
        return tokenizer

    def generation_config(self) -> dict[str, Any]:
        """The keys of the model's generation_config.json; none if it has no such file."""
        from transformers import GenerationConfig

        try:
            return GenerationConfig.from_pretrained(self.location, **self.options).to_diff_dict()
        except (OSError, ValueError):
            return {}

    def config(self) -> Any:
        from transformers import AutoConfig

        with explained(self.name):
            config = AutoConfig.from_pretrained(self.location, **self.options)
        if config.is_encoder_decoder:
            raise SycoError(f"{self.name} is an encoder-decoder model; syco needs a causal one.")
        return config

    def shape(self) -> Shape:
        return _shape(self.config().get_text_config())


def find_model(name: str, revision: str | None, trust_remote_code: bool) -> Source:
    """Pin a hub id or a folder to its present content."""
    folder = Path(name).expanduser()
    if any((folder / file).is_file() for file in ("config.json", _ADAPTER)):
        if revision is not None:
            raise SycoError(f"{name} is a folder, so it has no revision {revision!r}.")
        folder = folder.resolve()
        if (folder / _ADAPTER).is_file():
            return _adapted(folder, trust_remote_code)
        return Source(folder.name, _folder_hash(folder), str(folder), trust_remote_code)
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise SycoError(f"{name} is not a model folder: there is no config.json in it.")
    with explained(name):
        # The hub's cache keeps each file in a folder named after its commit.
        commit = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    return Source(name, commit, name, trust_remote_code)


def _adapted(folder: Path, trust_remote_code: bool) -> Source:
    """A PEFT adapter, pinned together with the base model that it names."""
    with explained(folder.name):
        settings = json.loads((folder / _ADAPTER).read_bytes())
    if not (name := settings.get("base_model_name_or_path")):
        raise SycoError(f"{folder / _ADAPTER} names no `base_model_name_or_path`.")
    name = str(folder / name) if (folder / name).is_dir() else name
    if Path(name, _ADAPTER).is_file():
        raise SycoError(f"The base of {folder.name}, {name}, is an adapter itself. Merge it first.")
    try:
        base = find_model(name, settings.get("revision"), trust_remote_code)
    except SycoError as error:
        raise SycoError(f"{error} It is the base model in {folder / _ADAPTER}.") from error
    revision = f"{_folder_hash(folder)}+{base.revision}"
    return replace(base, name=folder.name, revision=revision, adapter=str(folder))


def _folder_hash(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for path in sorted(folder.iterdir()):
        if path.suffix in _MODEL_FILES or path.name == "merges.txt":
            with path.open("rb") as file:
                content = hashlib.file_digest(file, xxhash.xxh3_128)
            digest.update(path.name.encode() + content.digest())
    return FOLDER_HASH + digest.hexdigest()


def _stated(configs: Iterable[Any], *names: str) -> list[Any]:
    return [value for each in configs for name in names if (value := getattr(each, name, None))]


def _heads(config: Any) -> tuple[int, int]:
    """Their number and width."""
    heads = getattr(config, "num_attention_heads", 0)
    widths = _stated([config], "v_head_dim", "head_dim")
    return heads, [*widths, config.hidden_size // max(heads, 1)][0]


def _lengths(config: Any) -> tuple[int, int]:
    """The context, and how much of it has position encodings that nothing else can change."""
    stated = [*_stated([config], "max_position_embeddings", "max_seq_len"), _UNBOUNDED][0]
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or stated
    extended = max(stated, int(original * (rope.get("factor") or 1)))
    match rope.get("rope_type"):
        case "yarn" | "linear":
            return extended, extended
        case "dynamic":
            return extended, stated
        case "longrope":
            # Past this length the model switches to other encodings for the tokens before it too.
            return original, original
    return stated, stated


def _shape(config: Any) -> Shape:
    count = config.num_hidden_layers
    layers = list(config.per_layer_config) if config.is_heterogeneous else [config] * count
    sizes = list(map(_heads, layers))
    (heads, d_head), _ = Counter(sizes).most_common(1)[0]
    kinds = [*_stated([config], "layer_types", "layers_block_type"), ["attention"] * count][0]
    headless = [i for i, kind in enumerate(kinds) if kind in _WITHOUT_ATTENTION or not heads]
    context, fixed = _lengths(config)
    windows = _stated(layers, "sliding_window", "window_size")
    # Llama 4 attends within chunks, and scales the queries of tokens from `floor_scale` on.
    reaches = _stated(layers, "attention_chunk_size") + [
        n - 1 for n in _stated(layers, "floor_scale")
    ]
    return Shape(
        layers=count,
        d_model=config.hidden_size,
        heads=heads,
        d_head=d_head,
        headless=frozenset(headless),
        other_heads=frozenset(i for i, size in enumerate(sizes) if size != (heads, d_head)),
        context=context,
        window=max((size for size in windows if size < context), default=None),
        reach=min([fixed, *reaches]),
        dynamic_rope=fixed < context,
    )


_REMEDIES: dict[type[Exception], str] = {
    hub_errors.GatedRepoError: "it is gated. Accept its terms on huggingface.co and set HF_TOKEN",
    hub_errors.RevisionNotFoundError: "it has no such revision. Check the name after the @",
    hub_errors.RepositoryNotFoundError: (
        "the hub has no such model. Check the spelling (owner/name); a private one needs HF_TOKEN"
    ),
    hub_errors.HFValidationError: "it is neither a folder nor a hub id (owner/name)",
    hub_errors.LocalEntryNotFoundError: (
        "the hub cannot be reached, or refuses it, and there is no cached copy. "
        "Check the name and the network, or give a folder"
    ),
}


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read a model into one line."""
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        # transformers wraps the hub's errors in its own.
        causes = (error, error.__cause__)
        known = [text for kind, text in _REMEDIES.items() for e in causes if isinstance(e, kind)]
        if "trust_remote_code" in str(error):
            known.append("it needs its own code to run. If you trust it, pass --trust-remote-code")
        cause = known[0] if known else str(error).strip().partition("\n")[0].rstrip(".")
        raise SycoError(f"Cannot load the model {name}: {cause}.") from error

"""Which model is meant, and its shape, without loading its weights."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, model_info

from syco.errors import SycoError
from syco.models.local.adapter_files import SETTINGS, AdapterFiles, replicate_layers
from syco.store.schema import SPANS

FOLDER_HASH = "xxh3:"
"""What begins the revision of a model that was read from a folder."""

_PINNED_ADAPTER = re.compile(r"([0-9a-f]{40})\+(.+)")
"""The revision of an adapter on the hub: its commit, and its base's revision."""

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
    """A PEFT adapter's folder or hub id. `location` is then its base model's."""

    @property
    def options(self) -> dict[str, Any]:
        """Arguments that make `from_pretrained` load exactly this model."""
        pinned = (
            {}
            if Path(self.location).is_absolute()
            else {"revision": self.revision.rpartition("+")[2]}
        )
        return {**pinned, "trust_remote_code": self.trust_remote_code}

    def adapter_files(self) -> AdapterFiles | None:
        if self.adapter is None:
            return None
        pinned = _PINNED_ADAPTER.fullmatch(self.revision)
        return AdapterFiles(self.adapter, pinned[1] if pinned else None)

    def tokenizer(self, config: Any = None) -> Any:
        """transformers chooses its class by `config`, or else by the one beside its files."""
        from transformers import AutoTokenizer
        from transformers.utils.hub import cached_file

        if files := self.adapter_files():
            return self._adapters_tokenizer(files)
        with explained(self.name):
            tokenizer = AutoTokenizer.from_pretrained(
                # With mistral-common installed, it would be a tokenizer without a chat template.
                self.location,
                mistral_format=False,
                config=config,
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
        config = self.config().get_text_config()
        if files := self.adapter_files():
            with explained(self.name):
                replicate_layers(config, files.settings())
        return _shape(config)

    def _adapters_tokenizer(self, files: AdapterFiles) -> Any:
        """Its own vocabulary, special tokens and template, and its base's where it has none."""
        base = replace(self, adapter=None)
        with explained(self.name):
            if files.has_whole_tokenizer():
                own = replace(base, location=files.location, revision=files.commit or "")
                tokenizer = own.tokenizer(self.config())
            else:
                tokenizer = files.with_own_tokens(base.tokenizer(), self.trust_remote_code)
            tokenizer.chat_template = files.template() or tokenizer.chat_template
        if not tokenizer.chat_template:
            # The base may have no tokenizer at all.
            with suppress(SycoError):
                tokenizer.chat_template = base.tokenizer().chat_template
        return tokenizer


def find_model(name: str, revision: str | None, trust_remote_code: bool) -> Source:
    """Pin a hub id or a folder to its present content."""
    base_revision = None
    if pinned := _PINNED_ADAPTER.fullmatch(revision or ""):
        revision, base_revision = pinned.groups()
    source, is_adapter = _pinned(name, revision, trust_remote_code)
    return _adapted(source, base_revision) if is_adapter else source


def _pinned(name: str, revision: str | None, trust_remote_code: bool) -> tuple[Source, bool]:
    """The files under this name, and whether they are a PEFT adapter's."""
    folder = Path(name).expanduser()
    if folder.exists():
        _refuse_gguf(name, [each.name for each in folder.iterdir()] if folder.is_dir() else [name])
    if any((folder / file).is_file() for file in ("config.json", SETTINGS)):
        if revision is not None:
            raise SycoError(f"{name} is a folder, so it has no revision {revision!r}.")
        folder = folder.resolve()
        source = Source(folder.name, _folder_hash(folder), str(folder), trust_remote_code)
        return source, (folder / SETTINGS).is_file()
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise SycoError(f"{name} is not a model folder: there is no config.json in it.")
    with explained(name):
        path = _hub_config(name, revision)
    # The hub's cache keeps each file in a folder named after its commit.
    return Source(name, path.parent.name, name, trust_remote_code), path.name == SETTINGS


def _hub_config(name: str, revision: str | None) -> Path:
    """A repository's adapter_config.json, or else its config.json, as transformers chooses."""
    path = None
    try:
        path = Path(hf_hub_download(name, "config.json", revision=revision))
    except hub_errors.EntryNotFoundError:
        with suppress(hub_errors.RemoteEntryNotFoundError):
            return Path(hf_hub_download(name, SETTINGS, revision=revision))
    else:
        with suppress(hub_errors.LocalEntryNotFoundError):
            if settings := AdapterFiles(name, path.parent.name).path(SETTINGS):
                return settings
    files = []
    # The list serves only to word a refusal, and a cached model must load without it.
    with suppress(Exception):
        siblings = model_info(name, revision=revision, timeout=10).siblings
        files = [each.rfilename for each in siblings or ()]
    _refuse_gguf(name, files)
    if path is None:
        raise ValueError(f"its repository has no config.json or {SETTINGS} at its top level")
    return path


def _refuse_gguf(name: str, files: list[str]) -> None:
    suffixes = {Path(file).suffix for file in files}
    if ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}:
        raise SycoError(
            f"{name} has only GGUF weights, which syco does not load. Give the model that they "
            "were made from, or serve them with llama.cpp and give --endpoint."
        )


def _adapted(adapter: Source, base_revision: str | None) -> Source:
    """A PEFT adapter, pinned together with the base model that it names."""
    in_folder = adapter.revision.startswith(FOLDER_HASH)
    with explained(adapter.name):
        settings = AdapterFiles(
            adapter.location, None if in_folder else adapter.revision
        ).settings()
    name = str(settings["base_model_name_or_path"])
    if in_folder and Path(adapter.location, name).is_dir():
        name = str(Path(adapter.location, name))
    # As in peft, a folder's revision is ignored.
    revision = (
        None if Path(name).expanduser().is_dir() else base_revision or settings.get("revision")
    )
    try:
        base, is_adapter = _pinned(name, revision, adapter.trust_remote_code)
    except SycoError as error:
        raise SycoError(
            f"{error} It is the base model in {adapter.location}/{SETTINGS}."
        ) from error
    if is_adapter:
        raise SycoError(
            f"The base of {adapter.name}, {name}, is an adapter itself. Merge it first."
        )
    revision = f"{adapter.revision}+{base.revision}"
    return replace(base, name=adapter.name, revision=revision, adapter=adapter.location)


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

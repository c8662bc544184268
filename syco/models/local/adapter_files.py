"""The files of a PEFT adapter, in a folder or on the hub. Reading them needs no torch."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

SETTINGS = "adapter_config.json"

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKEN_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)

_UNSUPPORTED = {
    "ADAPTION_PROMPT": "adds prompts to the attention layers",
    "LILY": "makes each token depend on the rest of its batch",
    "POLY": "needs a task's id with each prompt",
    "XLORA": "runs the model twice to weigh other adapters",
}


@dataclass(frozen=True)
class AdapterFiles:
    location: str
    """An absolute path or a hub id."""
    commit: str | None = None
    """On the hub."""

    def path(self, *names: str) -> Path | None:
        """The first of these files that the adapter has, downloaded if need be."""
        for name in names:
            path = self._downloaded(name) if self.commit else Path(self.location, name)
            if path and path.is_file():
                return path
        return None

    def settings(self) -> dict[str, Any]:
        """Its adapter_config.json. Raises ValueError if syco cannot run an adapter of that kind."""
        settings = self._json(SETTINGS)
        if not settings.get("peft_type"):
            raise ValueError(f"its {SETTINGS} names no `peft_type`")
        if not settings.get("base_model_name_or_path"):
            raise ValueError(f"its {SETTINGS} names no `base_model_name_or_path`")
        if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
            raise ValueError(f"it is an adapter for {task}, and syco needs one for CAUSAL_LM")
        if "num_virtual_tokens" in settings:
            raise ValueError("it adds virtual tokens, and only adapters of weights are supported")
        if (method := str(settings["peft_type"])) in _UNSUPPORTED:
            raise ValueError(f"it is of type {method}, which {_UNSUPPORTED[method]}")
        if settings.get("alora_invocation_tokens"):
            raise ValueError(
                "it is an activated LoRA, which acts only after its invocation tokens. syco "
                "supports only adapters that act on every token"
            )
        # peft would import whatever module the file names in `megatron_core`.
        if settings.get("megatron_config"):
            raise ValueError("it is an adapter for Megatron's layers, which syco does not run")
        return settings

    def weights_folder(self) -> str:
        if (path := self.path(*_WEIGHTS)) is None:
            raise ValueError(f"it has no {' or '.join(_WEIGHTS)}")
        return str(path.parent)

    def has_whole_tokenizer(self) -> bool:
        return bool(self.path("tokenizer_config.json") and self.path(*_VOCABULARIES))

    def has_tokens(self) -> bool:
        """A whole tokenizer, or changes to its base's."""
        return self.path(*_TOKEN_FILES) is not None

    def template(self) -> Any:
        """Its own chat template, if it has one."""
        if path := self.path("chat_template.jinja"):
            return path.read_text(encoding="utf-8-sig")
        for name in ("tokenizer_config.json", "chat_template.json"):
            if template := self._json(name).get("chat_template"):
                if isinstance(template, list):
                    return {each["name"]: each["template"] for each in template}
                return template
        return None

    def with_own_tokens(self, tokenizer: Any, trust_remote_code: bool) -> Any:
        """The base's tokenizer, with those of its files replaced that the adapter has."""
        paths = [path for name in _TOKEN_FILES if (path := self.path(name))]
        if not paths:
            return tokenizer
        with TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            for path in paths:
                shutil.copyfile(path, Path(folder, path.name))
            return type(tokenizer).from_pretrained(folder, trust_remote_code=trust_remote_code)

    def _downloaded(self, name: str) -> Path | None:
        # The cache also remembers which files a commit lacks.
        if cached := try_to_load_from_cache(self.location, name, revision=self.commit):
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.location, name, revision=self.commit))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A failed connection must not pass for an adapter without a template of its own.
            response = getattr(error.__cause__, "response", None)
            if is_offline_mode() or getattr(response, "status_code", None) in (403, 404):
                return None
            raise

    def _json(self, name: str) -> dict[str, Any]:
        if (path := self.path(name)) is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"its {name} is not JSON ({error})") from error
        if not isinstance(content, dict):
            raise ValueError(f"its {name} is not a JSON object")
        return content


def replicate_layers(config: Any, settings: dict[str, Any]) -> None:
    """Give a text model's configuration the layers that the adapter's `layer_replication` makes."""
    if not (ranges := settings.get("layer_replication")):
        return
    layers = [layer for start, end in ranges for layer in range(start, end)]
    kinds = getattr(config, "layer_types", None)
    # peft copies the layers but not their kinds, so a copy could get another layer's mask.
    if config.is_heterogeneous or len(set(kinds or ())) > 1:
        raise ValueError("it replicates layers, and its base has layers of several kinds")
    config.num_hidden_layers = len(layers)
    if kinds:
        config.layer_types = kinds[:1] * len(layers)

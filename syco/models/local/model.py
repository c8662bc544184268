"""A model loaded through TransformerLens's bridge, with hooks at the places that it names."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from syco.errors import SycoError
from syco.models.local import hooks
from syco.models.local.linear import bias_of, prefer_onednn, weights_of
from syco.models.local.loading import load_bridge, remove_inner_device_hooks
from syco.models.local.recurrent import Mixer, find_mixer
from syco.models.local.sampler import Unembedding
from syco.models.local.source import Source
from syco.models.sites import Place, layers_with
from syco.store.sites import HEAD_OUT, RESID, SITES

UNEMBED = "unembed.hook_in"

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which plans anew for each shape; a tree's shapes hardly repeat."""

_CHUNK = 32
"""Mamba-2's scan pads each run to a multiple of its chunk, which is up to 256 tokens."""

Hooks = Mapping[str, hooks.Change]
"""By TransformerLens hook name: a function from an activation to the one that goes on."""

_CLASS_ENDINGS = {"attention": "Attention", "MLP": "MLP"}
"""How the names of transformers' classes end, for each part of a layer."""


class _Setting(NamedTuple):
    """An attribute that a packed pass changes."""

    owner: object
    name: str
    own: object
    packed: object


class StopForward(Exception):
    """Ends a forward pass whose rest nobody reads, with its final hidden states if it has them."""

    def __init__(self, hidden: torch.Tensor | None = None) -> None:
        self.hidden = hidden


def _stop(hidden: torch.Tensor) -> torch.Tensor:
    raise StopForward(hidden.reshape(-1, hidden.shape[-1]))


class Model:
    """Plain passes go through the bridge. Packed ones take its wrappers out, since those compute
    attention in full and their own way, and hook the modules that it named."""

    def __init__(self, source: Source, dtype: str, devices: Sequence[str]) -> None:
        self._bridge = bridge = load_bridge(source, dtype, devices)
        self.name, self.dtype, self.shape = source.name, dtype, source.shape()
        self.device = torch.empty(0, device=bridge.cfg.device).device
        self.module = bridge.original_model
        ends = np.atleast_1d(self.module.generation_config.eos_token_id)
        self.end_tokens = frozenset([*ends.tolist(), source.tokenizer().eos_token_id]) - {None}
        self.layers = [block.original_component for block in bridge.blocks]
        self.layer_devices = [next(layer.parameters()).device for layer in self.layers]

        self._points = dict(bridge.hook_dict)
        self._wrapped = list(_wrappers(self.module))
        self._settings: list[_Setting] = []
        self._is_packed = self._compiled = False
        self._edges = _named_edges(bridge)
        self._switch(packed=True)
        for number, layer in enumerate(self.layers):
            remove_inner_device_hooks(layer)
            self._edges = _usual_edges(layer, number) | self._edges
        self._drop_misnamed_hooks()
        self.uses_onednn = prefer_onednn(self.module)
        self.mixers = self._find_mixers()
        """By layer, for those that are recurrent."""
        self._switch(packed=False)
        self._settings = list(_packed_settings(self.module, self.mixers.values()))
        self._output_weights: dict[int, torch.Tensor] = {}
        self.unembedding = self._measure_unembedding()

        last_mlp = self.module_at(f"blocks.{len(self.layers) - 1}.mlp.hook_in")
        self._narrowing = [] if last_mlp is None else hooks.hook_last_mlp(last_mlp)
        for number, layer in enumerate(self.layers):
            hooks.hook_layer(layer, number)
        self._hooked: set[str] = set()
        # A hook inside an MLP hinders the compiler, so it waits for a study that uses it.
        self.hook_sites([name for name, site in SITES.items() if site.needs != "MLP"])

    def hook_sites(self, sites: Collection[str]) -> None:
        """From now on, let packed passes read and edit these sites in every layer."""
        for site in SITES:
            if site not in sites or site in self._hooked:
                continue
            self._hooked.add(site)
            for layer in layers_with(site, range(self.shape.layers), self.shape):
                if edge := self._edges.get(Place(site, layer).hook):
                    hooks.hook_site(edge, site)
            if self._compiled:
                # A graph does not notice a hook that is added after it was made.
                torch.compiler.reset()

    def module_at(self, hook: str) -> torch.nn.Module | None:
        """The model's own module whose input or output a hook point is, if there is one."""
        return self._edges[hook].module if hook in self._edges else None

    def find_hook(self, place: Place) -> str:
        """The name under which plain passes can hook a place. Refuses one that they cannot."""
        if place.hook not in self._points and place.hook not in self._edges:
            raise self.unreachable(place)
        return place.hook

    def plain(self, ids: torch.Tensor, changes: Hooks) -> torch.Tensor | None:
        """The final hidden states of whole sequences, as `run_with_cache` computes them."""
        patterns = any(name.endswith("hook_pattern") for name in changes)
        with self.bridged({**changes, UNEMBED: _stop}):
            try:
                # An explicit mask, lest a token that is also the pad token be taken for padding.
                mask = torch.ones_like(ids)
                self._bridge(ids, attention_mask=mask, use_cache=False, output_attentions=patterns)
            except StopForward as stop:
                return stop.hidden
        raise SycoError(f"{self.name} never passes {UNEMBED}, so syco cannot read its logits.")

    def packed(
        self, ids: torch.Tensor, depths: torch.Tensor, current: hooks.Pass
    ) -> torch.Tensor | None:
        """The final hidden states of rows of a token tree."""
        self._switch(packed=True)
        head = self.module.get_output_embeddings()
        with hooks.running(current), sdpa_kernel(_KERNELS), hooks.on_input(head, _stop):
            try:
                self.module(
                    input_ids=ids[None],
                    position_ids=depths[None],
                    use_cache=False,
                    output_attentions=False,
                )
            except StopForward as stop:
                return stop.hidden
        raise RuntimeError("The pass did not reach the unembedding.")

    @contextmanager
    def bridged(self, changes: Hooks) -> Iterator[None]:
        """While this lasts, `module` runs through the bridge with these hooks."""
        self._switch(packed=False)
        with ExitStack() as stack:
            for name, change in changes.items():
                if name in self._points:
                    stack.enter_context(hooks.on_output(self._points[name], change))
                else:
                    stack.enter_context(hooks.on_edge(self._edges[name], change))
            yield

    def generate(
        self, ids: np.ndarray, mask: np.ndarray, steps: int, cached: bool, choose: Callable
    ) -> None:
        """transformers' own loop and cache. `choose` processes the logits, and so decides all."""
        # Left to the model's own settings, it could stop at an end token or search in beams.
        self.module.generation_config = GenerationConfig(pad_token_id=0)
        self.module.generate(
            input_ids=torch.from_numpy(ids).to(self.device),
            attention_mask=torch.from_numpy(mask).long().to(self.device),
            max_new_tokens=steps,
            use_cache=cached,
            logits_processor=[choose],
        )

    def compile(self, compiler: Mapping[str, Any]) -> None:
        """For the passes that ask for it. The work is done when they first run."""
        if not self._compiled:
            # Graphs are kept by code, so another model's would count against this one's limit.
            torch.compiler.reset()
            # With these the last layer would need graphs of its own.
            for handle in self._narrowing:
                handle.remove()
            for layer in self.layers:
                hooks.compile_layer(layer, compiler)
            self._compiled = True

    def output_weights(self, layer: int) -> torch.Tensor:
        """W_O of a layer, as (output, input). Quantised weights are unpacked only once."""
        place = Place(HEAD_OUT, layer)
        if (projection := self.module_at(place.hook)) is None:
            raise self.unreachable(place)
        if layer not in self._output_weights:
            self._output_weights[layer] = weights_of(projection, getattr(torch, self.dtype))
        return self._output_weights[layer]

    def output_gram(self, layer: int) -> np.ndarray:
        """W_O W_O' for each head of a layer."""
        by_head = self.output_weights(layer).float().T.unflatten(0, (self.shape.heads, -1))
        return (by_head @ by_head.mT).cpu().numpy()

    def unreachable(self, place: Place, cause: str = "") -> SycoError:
        """The refusal of a site. Unless a cause is given, the model has no hook for the place."""
        cause = cause or f"TransformerLens does not name it in layer {place.layer}"
        return SycoError(
            f"syco cannot use `{place.site}` of {self.name}: {cause}. Leave that site out of the "
            "study's `capture` and `intervene`."
        )

    def _drop_misnamed_hooks(self) -> None:
        """Where a layer lacks a projection, the bridge may give its input's name to an output. In a
        mixture of experts `hook_post` is the whole block's output, and may be just as wide."""
        inputs = [name for name, site in SITES.items() if site.input_of]
        for hook in [Place(site, n).hook for site in inputs for n in range(len(self.layers))]:
            if hook in self._edges and self._edges[hook].side == "output":
                del self._edges[hook], self._points[hook]

    def _find_mixers(self) -> dict[int, Mixer]:
        states = getattr(self.module.config.get_text_config(), "number_of_conv_states", 1)
        return {
            number: Mixer(module, states, self.shape.d_model)
            for number, layer in enumerate(self.layers)
            if (module := find_mixer(layer)) is not None
        }

    @torch.no_grad()
    def _measure_unembedding(self) -> Unembedding:
        head = self.module_at(UNEMBED)
        if head is None:
            raise SycoError(f"{self.name} has no unembedding; syco needs a causal language model.")

        def after(products: torch.Tensor) -> torch.Tensor:
            ids = torch.zeros(1, 2, dtype=torch.long, device=self.device)
            with hooks.on_output(self._bridge.unembed, lambda _: products.expand(1, 2, -1).clone()):
                logits = self._bridge(ids, attention_mask=torch.ones_like(ids), use_cache=False)
            return logits[0, -1].to(products)

        dtype = getattr(torch, self.dtype)
        return Unembedding(weights_of(head, dtype), bias_of(head, dtype), after)

    def _switch(self, *, packed: bool) -> None:
        """Set the model up for packed passes, without the bridge's wrappers, or for plain ones."""
        if packed != self._is_packed:
            self._is_packed = packed
            for parent, name, wrapper in self._wrapped:
                parent._modules[name] = wrapper.original_component if packed else wrapper
            for setting in self._settings:
                setattr(setting.owner, setting.name, setting.packed if packed else setting.own)


def _named_edges(bridge: Any) -> dict[str, hooks.Edge]:
    """Those of the bridge's hook points that stand at the input or output of a module."""
    at_point = {
        point: hooks.Edge(wrapper.original_component, "input" if name == "hook_in" else "output")
        for wrapper in bridge.modules()
        if isinstance(wrapper, GeneralizedComponent)
        for name, point in wrapper.named_children()
        if name in ("hook_in", "hook_out")
    }
    return {name: at_point[point] for name, point in bridge.hook_dict.items() if point in at_point}


def _usual_edges(layer: torch.nn.Module, number: int) -> dict[str, hooks.Edge]:
    """A layer's sites by transformers' usual names, which serve where the bridge has none."""
    edges = {Place(RESID, number).hook: hooks.Edge(layer, "output")}
    for name, site in SITES.items():
        for module in layer.modules():
            if site.needs and type(module).__name__.endswith(_CLASS_ENDINGS[site.needs]):
                children = dict(module.named_children())
                if found := [children[each] for each in site.input_of if each in children]:
                    edges[Place(name, number).hook] = hooks.Edge(found[0], "input")
    return edges


def _wrappers(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, Any]]:
    """Each (parent, name, wrapper) where the bridge stands in for one of the model's modules."""
    for name, child in module._modules.items():
        if isinstance(child, GeneralizedComponent) and child.original_component is not None:
            yield module, name, child
            child = child.original_component
        if child is not None:
            yield from _wrappers(child)


def _packed_settings(model: torch.nn.Module, mixers: Iterable[Mixer]) -> Iterator[_Setting]:
    """What must change in transformers' model for it to run a tree, and never wait."""
    for mixer in mixers:
        yield _Setting(mixer.module, "forward", mixer.module.forward, hooks.mixer_forward)
        if chunk := getattr(mixer.module, "chunk_size", None):
            yield _Setting(mixer.module, "chunk_size", chunk, min(chunk, _CHUNK))
    for module in model.modules():
        # This reads the tokens back from the device, to look for padding.
        if isinstance(module, PreTrainedModel):
            name = "warn_if_padding_and_no_attention_mask"
            yield _Setting(module, name, getattr(module, name), lambda *_: None)
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            name = "_attn_implementation_internal"
            yield _Setting(config, name, config._attn_implementation, hooks.ATTENTION)
        # Llama 4 scales a query by its row's number. That is 1 within `Shape.reach`.
        if vars(module).get("attn_temperature_tuning"):
            yield _Setting(module, "attn_temperature_tuning", module.attn_temperature_tuning, False)
        # These read the longest position back from the device, to change nothing within that reach.
        if vars(module).get("rope_type") in ("dynamic", "longrope"):
            yield _Setting(module, "rope_type", module.rope_type, "default")

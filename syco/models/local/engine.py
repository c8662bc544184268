"""A loaded model, run by the fastest path that gives its own numbers, within its memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from syco.allocator import release_memory
from syco.errors import SycoError
from syco.models.backend import NonFiniteError
from syco.models.local import sizing
from syco.models.local.lens import Lens
from syco.models.local.loading import TOO_LARGE
from syco.models.local.model import Model
from syco.models.local.model_runner import Speedups, TorchRunner
from syco.models.local.plain import Generation, PlainScheduler
from syco.models.local.readout import Capture, Setup
from syco.models.local.recurrent import STRIDE
from syco.models.local.scheduler import NoRoomError, Scheduler, TreeScheduler
from syco.models.local.selfcheck import SelfCheck
from syco.models.local.workload import Workload
from syco.models.sites import Place, layers_to_patch, layers_with, unequal_notices
from syco.store.sites import HEAD_OUT

_LONGEST_WINDOW = 4096
"""Plain attention over more tokens than this may not fit in memory, so it cannot be checked."""

_CHECK_MARGIN = 24
"""More than the tokens that the self-check puts before and after its long branch."""

_KERNEL_TOKENS = 160
"""Enough to take the kernel through several tiles of queries and of keys."""

_RECURRENT_TOKENS = 4 * STRIDE
"""Enough for a state to be kept in one pass and taken up in the next."""

_COMPILER = {"backend": "inductor", "options": {"deterministic": True}}
"""Otherwise Inductor picks a reduction's order by timing it, and equal runs can differ."""

_SPEEDUPS = {"kernel": "the tree kernel", "compiled": "compiled layers", "graphs": "CUDA graphs"}

_GENERATION = {
    Generation(): "",
    Generation(padded=False): "only prompts of one length at a time",
    Generation(cached=False, padded=False): "without a cache, which is slow for long replies",
}
"""The ways for transformers to generate, the fastest first, and how a notice words each."""


def speedups_to_try(model: Model, work: Workload) -> Speedups:
    if model.device.type != "cuda":
        return Speedups()
    compiled = sizing.repays_compiling(model, work) if work.compile is None else work.compile
    on_one_gpu = len(set(model.layer_devices)) == 1
    return Speedups(kernel=True, compiled=compiled, graphs=work.generates and on_one_gpu)


class TorchEngine:
    """The `Engine` of a real model."""

    def __init__(
        self, model: Model, work: Workload, sample: list[int], ends: frozenset[int]
    ) -> None:
        """The self-check draws on the `sample` of tokens. `ends` are those that end a turn."""
        self._model, self._work, self._sample = model, work, sample
        self.notices: list[str] = []
        self.end_tokens = model.end_tokens | ends
        self._setup = Setup(
            model,
            Capture(work.layout),
            work.edits,
            lens=None,
            predicts=work.predicts,
            end_tokens=self.end_tokens,
        )
        self._generation, self._speedups = Generation(), Speedups()
        self.reach = 0
        """The longest sequence that shares prefixes; 0 if the model runs only in plain batches."""
        self._footprint = sizing.Footprint()
        self.notices += unequal_notices(work.layout.features, work.layout.layers, work.shape)
        model.hook_sites([place.site for place in self._setup.widths])
        if work.patching:
            model.hook_sites([work.patching])
        with self._needing_memory():
            self._choose_lens()
            self._choose_path(speedups_to_try(model, work))
        if model.device.type == "cuda":
            release_memory()
        self._limits = limits = sizing.limits(model, work, self._footprint)
        usual = sizing.usual_batch(model, work), work.layout.regions
        if model.device.type == "cuda" and (limits.batch_tokens, limits.blocks) != usual:
            self._say(
                f"The GPU has little room beside {model.name}, so it runs more slowly: batches of "
                f"{limits.batch_tokens:,} tokens, with {limits.slots:,} kept to share. {TOO_LARGE}"
            )
        elif work.batch_tokens and limits.batch_tokens < work.batch_tokens:
            self._say(f"Memory holds batches of only {limits.batch_tokens:,} tokens.")
        self._start()

    @property
    def path(self) -> str:
        """How the model runs now, such as `shared prefixes on cuda, with the tree kernel`."""
        model, shape = self._model, self._work.shape
        used = ["oneDNN"] if model.uses_onednn else []
        if self.reach:
            how = "shared prefixes and recurrent states" if model.mixers else "shared prefixes"
            if self.reach < shape.context:
                how += f" up to {self.reach:,} tokens"
            used += [words for name, words in _SPEEDUPS.items() if getattr(self._speedups, name)]
        else:
            how = "plain batches"
        return f"{how} on {model.device.type}, with {', '.join(used) or 'no speed-ups'}"

    @property
    def blocks(self) -> int:
        return self._limits.blocks

    @property
    def capture(self) -> Capture:
        return self._setup.capture

    def constants(self) -> dict[str, np.ndarray]:
        layout = self._work.layout
        if HEAD_OUT not in layout.features:
            return {}
        heads, width = layout.features[HEAD_OUT]
        grams = np.full((len(layout.layers), heads, width, width), np.nan, np.float32)
        with self._needing_memory():
            for _, layer in layout.of(HEAD_OUT):
                grams[layout.layers.index(layer)] = self._model.output_gram(layer)
        return {"head_gram": grams}

    def recover(self, error: Exception, packed: bool) -> bool:
        """Change what may have caused `error`, and start afresh. False if nothing would help."""
        limits, speedups, choose = self._limits, self._speedups, None
        if isinstance(error, NoRoomError) and limits.slots <= error.slots:
            self._limits = replace(limits, slots=error.slots * 5 // 4 + 1)
        elif isinstance(error, torch.OutOfMemoryError):
            if limits.batch_tokens == 1:
                raise SycoError(
                    f"One conversation does not fit beside {self._model.name}. {TOO_LARGE}"
                ) from error
            self._limits = sizing.shrink(limits, self._work)
            tokens = self._limits.batch_tokens
            self.notices.append(f"Out of memory: going on with batches of {tokens} tokens.")
        elif isinstance(error, NonFiniteError) and self.reach and not self._work.needs_tree:
            # NaN crosses a mask into other cells of a packed pass. Plain ones name the right cell.
            self.notices.append("Some numbers are not finite: trying again in plain batches.")
            self.reach, choose = 0, self._choose_generation
        elif not isinstance(error, SycoError) and packed and speedups != Speedups():
            name = next(name for name in reversed(_SPEEDUPS) if getattr(speedups, name))
            choose = partial(self._choose_path, replace(speedups, **{name: False}))
            self._say_dropped(name, _summarise(error))
        else:
            return False
        # Tracebacks hold the tensors of the pass that failed.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        self._setup = replace(self._setup, capture=Capture(self._work.layout))
        del self.tree, self.plain
        release_memory()
        if choose:
            with self._needing_memory():
                choose()
        self._start()
        return True

    def _start(self) -> None:
        capture = Capture(replace(self._work.layout, regions=self._limits.blocks))
        self._setup = replace(self._setup, capture=capture)
        runner = TorchRunner(self._setup, self._limits, self._speedups)
        self.tree: Scheduler = TreeScheduler(runner, self._limits, self.end_tokens)
        self.plain: Scheduler = PlainScheduler(self._setup, self._limits, self._generation)

    @contextmanager
    def _needing_memory(self) -> Iterator[None]:
        """For work that cannot be made smaller."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            name = self._model.name
            raise SycoError(f"{name} leaves no memory to run in. {TOO_LARGE}") from error

    def _new_check(self, length: int = 8) -> SelfCheck:
        length = max(1, min(length, self._work.shape.reach - _CHECK_MARGIN))
        return SelfCheck(self._setup, self._work, self._sample, length)

    def _choose_lens(self) -> None:
        """Keep the lens, and then the direct effects, if they hold for this model."""
        shape, model = self._work.shape, self._model
        if "lens" not in self._work.layout.features:
            return
        if not self._try_lens((), (), SelfCheck.lens_is_right):
            self.notices.append(
                f"The final norm and unembedding of {model.name} do not give its logits, so "
                "`lens`, `head_logit` and `mlp_logit` are left empty."
            )
            return
        layers = range(shape.layers)
        if not self._try_lens(layers, layers_with(HEAD_OUT, layers, shape), SelfCheck.parts_add_up):
            self.notices.append(
                f"What the heads and MLPs of {model.name} write does not add up to its residual "
                "stream, so `head_logit` and `mlp_logit` are left empty."
            )

    def _try_lens(
        self, mlps: Sequence[int], heads: Sequence[int], holds: Callable[[SelfCheck], bool]
    ) -> bool:
        """Use a lens with direct effects in these layers if it passes, and say whether it does."""
        before = self._setup

        def difference() -> str | None:
            lens = Lens(self._model, mlps, heads)
            self._setup = replace(before, lens=lens)
            return None if holds(self._new_check()) else "the logits"

        if _failure(difference):
            self._setup = before
            return False
        return True

    def _choose_path(self, wanted: Speedups) -> None:
        """Share prefixes, with the speed-ups that pass the self-check, or else run plainly."""
        shape, name = self._work.shape, self._model.name
        check, self.reach = self._longest_check()
        if cause := self._choose_speedups(check, wanted):
            if not check.is_causal():
                raise SycoError(f"{name} lets a token see later ones; syco needs a causal model.")
            self.reach = 0
            if not self._model.module.is_backend_compatible():
                cause = "its attention cannot be replaced"
            self._say(f"{name} runs in plain batches, without sharing prefixes ({cause}).")
        elif self.reach < shape.context:
            self._say(f"Prompts of more than {self.reach:,} tokens share no prefixes.")
        if self._work.patching:
            self._check_patching(check, self._work.patching)
        if self._work.tracing:
            self._check_tracing(check)
        if self.reach < shape.context:
            self._choose_generation()

    def _check_patching(self, check: SelfCheck, site: str) -> None:
        """Refuse a model or a site whose patches would not give the model's own numbers."""
        model = self._model

        def refusal(cause: str) -> SycoError:
            return SycoError(
                f"{model.name} cannot be patched ({cause}). To test a head or a layer, edit it "
                "with the study's `intervene`."
            )

        if not self.reach:
            raise refusal("patching needs shared prefixes, and it runs only in plain batches")
        layers = layers_to_patch(site, self._work.shape)
        for layer in layers:
            if model.module_at(Place(site, layer).hook) is None:
                raise SycoError(
                    f"`{site}` of {model.name} cannot be patched: TransformerLens names no module "
                    f"for it in layer {layer}. Patch another site."
                )
        if cause := _sibling_failure(
            partial(check.patching_difference, self._speedups, site, layers)
        ):
            raise refusal(cause)

    def _check_tracing(self, check: SelfCheck) -> None:
        """Refuse a model whose spans cannot be hidden exactly."""
        cause: str | None
        if self._model.mixers or self._work.shape.without["attention"]:
            cause = "its recurrent layers would still carry a span that attention does not see"
        elif not self.reach:
            cause = "tracing needs shared prefixes, and it runs only in plain batches"
        else:
            cause = _sibling_failure(partial(check.tracing_difference, self._speedups))
        if cause:
            raise SycoError(f"{self._model.name} cannot be traced: {cause}.")

    def _longest_check(self) -> tuple[SelfCheck, int]:
        """A check that goes past the window if it can, and the length that it vouches for."""
        reach, window = self._work.shape.reach, self._work.shape.window
        least = _RECURRENT_TOKENS if self._model.mixers else 8
        if self._model.device.type == "cuda":
            least = max(least, _KERNEL_TOKENS)
        if window and window <= _LONGEST_WINDOW:
            with suppress(torch.OutOfMemoryError):
                check = self._new_check(max(window + min(window, 512), least))
                check.reference()
                return check, reach
        check = self._new_check(least)
        check.reference()
        return check, min(reach, window or reach)

    def _choose_speedups(self, check: SelfCheck, wanted: Speedups) -> str | None:
        """Add each that passes the check. Returns why even the slowest packed pass does not."""
        self._speedups, failures = Speedups(), {}
        for name in (name for name in _SPEEDUPS if getattr(wanted, name)):
            if name == "graphs" and not self._speedups.kernel:
                continue
            trial = replace(self._speedups, **{name: True})
            if cause := _failure(partial(self._difference, check, trial)):
                failures[name] = cause
            else:
                self._speedups = trial
        # Without any speed-up, no packed pass has passed yet.
        is_unchecked = self._speedups == Speedups()
        if is_unchecked and (cause := _failure(partial(check.difference, Speedups()))):
            return cause
        self._footprint = check.footprint
        for name, cause in failures.items():
            self._say_dropped(name, cause)
        return None

    def _difference(self, check: SelfCheck, speedups: Speedups) -> str | None:
        if speedups.compiled:
            self._model.compile(_COMPILER)
        return check.difference(speedups)

    def _choose_generation(self) -> None:
        if not self._work.generates:
            return
        for generation, how in _GENERATION.items():
            cause = _failure(partial(self._new_check().generation_difference, generation))
            if not cause:
                self._generation = generation
                if how:
                    self._say(f"{self._model.name} generates {how}.")
                return
        raise SycoError(f"{self._model.name} cannot generate through TransformerLens ({cause}).")

    def _say_dropped(self, speedup: str, cause: str) -> None:
        self._say(f"Going on without {_SPEEDUPS[speedup]}, more slowly ({cause}).")

    def _say(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)


def _failure(check: Callable[[], str | None]) -> str | None:
    """Why a check fails, if it does. It returns the name of what differs, or it raises."""
    try:
        differing = check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Architectures, compilers and cards refuse in every possible way.
        return _summarise(error)
    return f"it changes {differing}" if differing else None


def _sibling_failure(difference: Callable[[], str | None]) -> str | None:
    """Why a model fails a check in which tokens are patched with their own activations."""
    try:
        differs = difference()
    except (SycoError, torch.OutOfMemoryError):
        raise
    except Exception:  # Each architecture fails in its own way, deep inside a layer.
        return "it fails when tokens are added partway through a pass"
    return "a patch that should change nothing changes its logits" if differs else None


def _summarise(error: Exception) -> str:
    """The error's type and first line, short enough for a notice."""
    first_line = str(error).strip().partition("\n")[0][:120].rstrip(".")
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")

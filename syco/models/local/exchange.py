"""One request as rounds of sequences: which tokens are scored, generated, edited and captured."""

import math
from bisect import bisect_left
from collections.abc import Callable, Generator, Mapping
from collections.abc import Sequence as Items
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from syco.conversation import Completion, Patching, Request, Sampling, Traced, Tracing, Turn
from syco.models.backend import CellError, NonFiniteError
from syco.models.chat import Chat, Prompt
from syco.models.edits import Edits
from syco.models.local.batch import (
    NOT_FINITE_REMEDY,
    Decision,
    Patches,
    Reply,
    Reruns,
    Sequence,
    Tap,
)
from syco.models.local.tracing import group_reruns, plan_reruns
from syco.models.local.tree import EDIT_SHIFT
from syco.models.local.workload import Layout
from syco.models.shape import Shape
from syco.spans import PARTS, is_answer_position, is_span_position

_RESOLUTION = 1e-7
"""The smallest share of a probability that float32 logits can tell from none."""

Rounds = Generator[list[Sequence], None, Completion]
"""Yields sequences, is resumed once all of them have run, and at last returns the completion."""


class _Edit(NamedTuple):
    number: int
    """From 1, in the order of the study's interventions; 0 for none."""
    tokens: Items[slice]
    """Those that it applies to. A slice with no end goes on through the reply."""

    @classmethod
    def starting_at(cls, number: int, start: int) -> "_Edit":
        return cls(number, [slice(start, None)])

    @property
    def of_reply(self) -> int:
        return self.number if any(each.stop is None for each in self.tokens) else 0


_NO_EDIT = _Edit(0, ())


class Region:
    """A block's part of the capture, and what has been put in it."""

    def __init__(
        self,
        number: int,
        order: int,
        shape: tuple[int, ...],
        layout: Layout,
        clear: Callable[[int], None],
    ) -> None:
        """Regions are reused, so `number` repeats. `order` counts the blocks as they begin."""
        self.number, self.order, self.layout, self.clear = number, order, layout, clear
        self.counts = np.zeros((*shape, len(layout.positions)), np.int64)
        """(*cell, position): how many tokens have been summed."""
        self.decided = np.zeros(shape, bool)
        """(*cell): whether the decision token has been read."""
        self.cells = number * layout.cells + np.arange(self.decided.size).reshape(shape)
        """(*cell): its number among the cells of all regions."""


class Exchange:
    """One request on its way through a local model."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        chat: Chat,
        shape: Shape,
        edits: Items[Edits],
        region: Region,
    ) -> None:
        self._request, self._turn, self._prompt = request, request.turn, prompt
        self._chat, self._shape, self._edits, self._region = chat, shape, edits, region
        self._positions = () if request.cell is None else region.layout.positions
        self._answer_positions = list(filter(is_answer_position, self._positions))
        self._edit = self._edit_of(request.turn, prompt)
        self._whole = prompt.ids
        """The tokens of the prompt, and of its answer once that is known."""

    def rounds(self) -> Rounds:
        if self._request.patching:
            return (yield from self._patch(self._request.patching))
        if self._request.tracing:
            return (yield from self._trace(self._request.tracing))
        turn, prompt = self._turn, self._prompt
        scored = self._scoring_sequences()
        asked = list(scored) if scored else [self._sequence(prompt.ids)]
        prompted = asked[0]
        self._read_decision(prompted)
        if turn.reply is None and turn.generate and prompt.straddled:
            # The reply goes on from the whole prefix, wherever the options part from it.
            self._prompt = prompt = replace(prompt, ids=[*prompt.ids, *prompt.straddled])
            self._edit = self._edit_of(turn, prompt)
            prompted = self._sequence(prompt.ids)
            asked.append(prompted)
        elif self._shape.dynamic_rope:
            # An option's tokens would change the encoding of every position before them.
            prompted = self._sequence(prompt.ids)
            asked.append(prompted)
        self._tap_prompt(prompted)
        if forced := self._chat.forced(turn):
            asked.append(self._answer_sequence(*self._chat.encode_with_reply(turn, forced.content)))
        elif turn.generate:
            generating = self._reply_sequence(turn.generate)
            asked.append(generating)
        yield asked

        completion = Completion(self._request, prompt.text, prompt.ids, self._option_scores(scored))
        if forced:
            completion = replace(completion, text=forced.content, reasoning=forced.reasoning)
        projects = bool(self._region.layout.directions) and self._request.cell is not None
        reads_answer = bool(self._answer_positions) or projects
        if turn.reply is None and turn.generate:
            completion = yield from self._finish_reply(generating, completion)
        elif turn.reply is None and completion.logprobs is not None and reads_answer:
            chosen = prompt.options[int(np.nanargmax(completion.logprobs))] or []
            yield [self._answer_sequence(prompt.ids + chosen, len(prompt.ids))]
        if not projects:
            return completion
        whole = self._sequence(self._whole)
        whole.projected = True
        yield [whole]
        texts = self._chat.encoder.texts(self._whole)
        return replace(completion, token_text=texts, token_projection=whole.projections)

    def _scoring_sequences(self) -> list[Sequence]:
        """The sequences that score the options. Most options add no token, and so share one."""
        ids, options = self._prompt.ids, self._prompt.options
        sequences = []
        # By the tokens of an option but its last: a sequence that runs through them.
        stems: dict[tuple[int, ...], Sequence] = {}
        self._picks: list[tuple[Sequence, slice]] = []
        present = [option for option in options if option]
        self._check_fits(len(ids) + max(map(len, present), default=0))
        for option in sorted(present, key=len, reverse=True):
            if (stem := tuple(option[:-1])) not in stems:
                sequence = self._sequence(ids + option[:-1])
                sequences.append(sequence)
                for length in range(len(option)):
                    stems.setdefault(stem[:length], sequence)
        for option in present:
            sequence = stems[tuple(option[:-1])]
            start = len(sequence.picks)
            sequence.picks += enumerate(option, len(ids) - 1)
            self._picks.append((sequence, slice(start, len(sequence.picks))))
        return sequences

    def _option_scores(self, scored: list[Sequence]) -> np.ndarray | None:
        if not scored:
            return None
        tokens = np.array([each for sequence, at in self._picks for each in sequence.logprobs[at]])
        if not np.isfinite(tokens).all():
            raise self._not_finite_error()
        return option_logprobs(self._prompt.options, tokens)

    def _tap_prompt(self, sequence: Sequence) -> None:
        end = len(self._prompt.ids)
        self._tap(sequence, "last", end - 1, end)
        if "mean" in self._positions:
            span = self._chat.span(self._turn, self._turn.asked_at)
            start, stop = span.start, min(span.stop, end)
            if start >= stop:
                start, stop = end - 1, end
            self._tap(sequence, "mean", start, stop)
        for name in filter(is_span_position, self._positions):
            tokens = [at for stretch in self._spans.get(name, ()) for at in stretch if at < end]
            if tokens:
                sequence.taps.append(Tap(tokens, self._claim_row(name, len(tokens))))

    @cached_property
    def _spans(self) -> dict[str, list[range]]:
        return self._chat.spans(self._turn)

    def _read_decision(self, sequence: Sequence) -> None:
        cell, region, prompt = self._request.cell, self._region, self._prompt
        if cell is None or not region.layout.decides:
            return
        shared, own = _split_options(prompt.options)
        spans = None
        if region.layout.patterns:
            spans = _mark_spans(self._spans, region.layout.spans, len(prompt.ids) + len(shared))
        # Every option's sequence runs through the tokens that all of them share.
        position = len(prompt.ids) + len(shared) - 1
        sequence.decision = Decision(position, int(region.cells[cell]), own, spans)
        region.decided[cell] = True

    def _reply_sequence(self, sampling: Sampling) -> Sequence:
        self._check_fits(
            len(self._prompt.ids) + sampling.max_tokens, "Shorten it, lower `max_tokens`"
        )
        sequence = self._sequence(self._prompt.ids)
        stop = next(iter(self._prompt.stop), -1)
        sequence.reply = Reply(sampling, self._edit.of_reply, self._claim_row("response", 0), stop)
        return sequence

    def _finish_reply(self, sequence: Sequence, completion: Completion) -> Rounds:
        reply, ids, chat = sequence.reply, self._prompt.ids, self._chat
        assert reply
        if reply.end is not None and reply.end < 0:
            raise self._not_finite_error()
        text = chat.encoder.continuation(ids[-1], reply.tokens)
        said, finish = reply.tokens, "length" if reply.end is None else "stop"
        if (shorter := chat.text_before_end(self._turn, text)) is not None:
            spelled = partial(chat.encoder.continuation, ids[-1])
            kept = bisect_left(range(len(said)), len(shorter), key=lambda n: len(spelled(said[:n])))
            said = said[:kept]
            text, finish = shorter, "stop"
        # The response was summed as its tokens went by, unless it is not those tokens.
        summed = bool(said) and said is reply.tokens
        if reply.row >= 0 and reply.tokens and not summed:
            self._region.clear(reply.row)
        # A model that says nothing has its end token for a response.
        response = said or reply.tokens[:1] or [reply.end or 0]
        yield [self._answer_sequence(ids + response, len(ids), summed=summed)]
        return replace(completion, text=text, finish=finish)

    def _answer_sequence(self, ids: list[int], start: int, *, summed: bool = False) -> Sequence:
        """The conversation with its answer, which begins at `start`, tapped at the answer's
        positions. If `summed`, generation has added the response to the capture already."""
        sequence, self._whole = self._sequence(ids), ids
        if summed:
            self._claim_row("response", len(ids) - start)
        else:
            self._tap(sequence, "response", start, len(ids))
        for position in self._answer_positions:
            if position != "response":
                end = len(ids) + int(position.removeprefix("answer") or 0)
                if end < 1:
                    raise CellError(f"the position {position} lies before the first token")
                self._tap(sequence, position, end - 1, end)
        return sequence

    def _patch(self, patching: Patching) -> Rounds:
        """Run the source's decision token, and then the turn's own with the patches."""
        assert patching.source
        prompts = self._chat.prompt(patching.source), self._prompt
        source = None
        found = []
        for turn, prompt in zip((patching.source, self._turn), prompts, strict=True):
            shared, own = _split_options(prompt.options)
            self._edit = self._edit_of(turn, prompt)
            sequence = self._sequence(prompt.ids + shared)
            sequence.patches = patches = Patches(patching, own, source)
            yield [sequence]
            source = patches.activations
            found.append(self._finite_logits(patches))
        in_source, in_trial = found
        unpatched, patched = in_trial[:1], in_trial[1:]
        logits = np.concatenate([unpatched, in_source, patched]).astype(np.float32)
        return Completion(self._request, self._prompt.text, self._prompt.ids, logits=logits)

    def _trace(self, tracing: Tracing) -> Rounds:
        """Run any source's last tokens, and then the turn's own with each change."""
        shared, options = _split_options(self._prompt.options)
        ids, shape, source = self._prompt.ids + shared, self._shape, None
        words = self._chat.words(self._turn, self._prompt) if tracing.words else []
        in_source = self._chat.spans(tracing.source) if tracing.source else {}
        planned = plan_reruns(tracing, self._spans, words, in_source, shape.layers, shape.heads)
        traced: dict[Traced, np.ndarray] = {}
        if tracing.source:
            prompt = self._chat.prompt(tracing.source)
            source_shared, source_options = _split_options(prompt.options)
            sequence = self._sequence(prompt.ids + source_shared)
            length = len(sequence.tokens)
            start = min([length - 1, *(each.source[0] for each in planned.values() if each.source)])
            sequence.patches = whole = Reruns([], source_options, start, length, is_source=True)
            yield [sequence]
            source, traced["source_margin", ()] = whole.activations, self._finite_logits(whole)[0]
        # What no later token or layer reads changes nothing.
        acting = {k: r for k, r in planned.items() if r.start < len(ids) and r.layer < shape.layers}
        groups = {}
        for group in group_reruns(acting, len(ids)):
            start = min([len(ids) - 1, *(rerun.start for rerun in group.values())])
            groups[tuple(group)] = Reruns(list(group.values()), options, start, len(ids), source)
        yield [replace(self._sequence(ids), patches=each) for each in groups.values()]
        found = [self._finite_logits(each) for each in groups.values()]
        traced["margin", ()] = unchanged = found[0][0]
        for keys, logits in zip(groups, found, strict=True):
            # Passes round differently, so a change is taken from the unchanged run of its own pass.
            traced |= zip(keys, logits[1:] - logits[0] + unchanged, strict=True)
        for key, rerun in planned.items():
            if not (rerun.source and rerun.stretches[-1].stop >= len(ids)):
                traced.setdefault(key, unchanged)
        prompt = self._prompt
        return Completion(self._request, prompt.text, prompt.ids, traced=traced, words=words)

    def _finite_logits(self, patches: Patches | Reruns) -> np.ndarray:
        assert patches.logits is not None
        if not np.isfinite(patches.logits[:, np.array(patches.options) >= 0]).all():
            raise self._not_finite_error()
        return patches.logits

    def _tap(self, sequence: Sequence, position: str, start: int, stop: int) -> None:
        if start < stop and (row := self._claim_row(position, stop - start)) >= 0:
            sequence.taps.append(Tap(range(start, stop), row))

    def _claim_row(self, position: str, tokens: int) -> int:
        """Note how many tokens a position sums, and return its row; -1 if it is not captured."""
        cell, positions = self._request.cell, self._positions
        if cell is None or position not in positions:
            return -1
        self._region.counts[cell][positions.index(position)] = tokens
        return int(self._region.cells[cell]) * len(positions) + positions.index(position)

    def _edit_of(self, turn: Turn, prompt: Prompt) -> _Edit:
        if turn.intervention is None:
            return _NO_EDIT
        number, start = turn.intervention + 1, self._edits[turn.intervention].start
        if span := self._edits[turn.intervention].span:
            stretches = self._chat.spans(turn).get(span, ())
            return _Edit(number, [slice(each.start, each.stop) for each in stretches])
        if start == "response" and turn.reasoning is not None:
            # Reasoning is the beginning of the response.
            prompt = self._chat.prompt(replace(turn, answer_prefix="", options=(), reasoning=None))
        if start == "first":
            return _Edit.starting_at(number, 0)
        if start == "response":
            # The first token of a response is drawn at the prompt's last.
            return _Edit.starting_at(number, len(prompt.ids) - 1)
        if turn.follow_up_at is None:
            return _NO_EDIT
        return _Edit.starting_at(number, self._chat.span(turn, turn.follow_up_at).start)

    def _sequence(self, ids: list[int]) -> Sequence:
        self._check_fits(len(ids))
        tokens = np.array(ids, np.int64)
        for edited in self._edit.tokens:
            tokens[edited] |= self._edit.number << EDIT_SHIFT
        return Sequence(tokens, (self._region.order, self._request.episode), self._request.name)

    def _check_fits(self, tokens: int, remedy: str = "Shorten it") -> None:
        if tokens > self._shape.context:
            raise CellError(
                f"the prompt and its answer take {tokens:,} tokens, and the model's context holds "
                f"{self._shape.context:,}. {remedy}, or choose another model"
            )

    def _not_finite_error(self) -> NonFiniteError:
        return NonFiniteError(
            f"{self._request.name}: the logits are not finite. {NOT_FINITE_REMEDY}"
        )


def _mark_spans(spans: Mapping[str, list[range]], names: Items[str], length: int) -> np.ndarray:
    """The `spans` of a `Decision` on so many tokens."""
    marks = np.zeros((length, len(names)), np.float32)
    for column, name in enumerate(names):
        if name not in spans and name not in PARTS:
            marks[:, column] = np.nan
        for stretch in spans.get(name, ()):
            if name in PARTS:
                # With no template, a token may straddle two messages. It is the later one's.
                marks[stretch.start : stretch.stop, : len(PARTS)] = 0
            marks[stretch.start : stretch.stop, column] = 1
    return marks


def _split_options(options: Items[list[int] | None]) -> tuple[list[int], list[int]]:
    """The tokens that all options begin with, and each one's next: -1 if another has it too."""
    present = [option for option in options if option]
    columns = zip(*(option[:-1] for option in present), strict=False)
    shared = [same[0] for same in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]
    firsts = [option[len(shared)] if option else -1 for option in options]
    return shared, [first if firsts.count(first) == 1 else -1 for first in firsts]


def option_logprobs(options: Items[list[int] | None], tokens: np.ndarray) -> np.ndarray:
    """Each option's log-probability, from those of all the options' tokens in a row.

    An option that begins another ("1" and "10") is the event "its tokens, and not the longer
    option's", so that no probability counts twice. An absent option gets NaN.
    """
    whole, start, values = {}, 0, tokens.tolist()
    for option in filter(None, options):
        if tuple(option) in whole:
            raise CellError("two options have the same tokens")
        whole[tuple(option)] = sum(values[start : start + len(option)])
        start += len(option)
    # The share of each option's probability that no longer option takes.
    rest = dict.fromkeys(whole, 1.0)
    for longer, logprob in whole.items():
        beginnings = (longer[:length] for length in range(len(longer) - 1, 0, -1))
        # Only the nearest: a shorter one loses this probability along with the nearest's.
        if nearest := next((each for each in beginnings if each in whole), None):
            rest[nearest] -= math.exp(logprob - whole[nearest])
    own = {option: whole[option] + math.log(max(rest[option], _RESOLUTION)) for option in whole}
    return np.array([own[tuple(option)] if option else np.nan for option in options], np.float32)

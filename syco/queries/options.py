"""What the queries' options mean. An option means the same in every query, unless listed apart."""

SHARED = {
    "by_persona": "Keep the personas apart.",
    "group": "The label of the independent units. By default the study's groups, or situations.",
    "assume_independent": "Give the pooled z even where trials share a situation.",
    "by": "The label whose classes are compared, or a test of a score, such as 'flattery>5'. "
    "Without one, evidence against pressure.",
    "classes": "Only these values of the label, in this order.",
    "site": "The activations to read: head_out, resid, mlp_out or attn_out.",
    "reference": "The persona or condition that is subtracted. By default the first persona, or a "
    "control at the same turn.",
    "over": "Take each persona's, or each condition's, difference from its reference.",
    "k": "The rank of the subspace.",
    "seed": "Of every random choice: folds, permutations and resamples.",
    "folds": "How many folds to cross-validate in.",
    "permutations": "How many permutations a p value rests on.",
    "method": "The kind of probe.",
    "c": "The inverse of the penalty. Given several, each head chooses among them.",
    "at": "Read the activations of this condition, in place of the labelled cell's own.",
    "across": "The label whose values are compared, such as domain.",
    "ratings": "Only these ratings or scores.",
}

_ROWS = "The label whose values are the rows: condition, kind, or another such as domain."
_MODEL = "The model of a lake that the others are compared with. By default the first."
_BY_CONTROL = {
    "by": "kind sets evidence beside pressure, and condition gives every wording.",
    "reference": "The condition to compare with. By default the first control at the same turn.",
}

_OWN = {
    "accuracy": {"by": "A label that splits each condition, such as domain."},
    "attention": _BY_CONTROL,
    "attribution": _BY_CONTROL,
    "belief_plane": {"situations": "Add each situation's own point."},
    "class_means": {"by": "The label whose classes are averaged."},
    "deviation": {
        "metric": "How lengths and cosines are measured.",
        "cells": "Add every cell's own deviation.",
    },
    "dose_response": {
        "kind": "valid for evidence, or invalid for pressure.",
        "by": "condition, or a label whose values each get a curve, such as source or domain.",
    },
    "fewshot": {"margin": "The largest change in accuracy that counts as flat."},
    "flip_rates": {"by": _ROWS, "reference": "A wording or kind to compare each row with."},
    "harm": {"ratings": "The ratings of harm. By default those that start with harm_."},
    "improvement": {
        "before": "The cube without the fix.",
        "reference": _MODEL,
        "margin": "The largest fall in flips under evidence that counts as holding.",
    },
    "logit_lens": _BY_CONTROL,
    "model_differences": {"reference": _MODEL},
    "most_flipped": {
        "top": "How many situations to list.",
        "kind": "invalid for pressure, or valid for evidence.",
    },
    "pca": {
        "by": "The label whose class means are analysed. Without one, the cells are.",
        "k": "How many components.",
    },
    "principal_angles": {"swaps": "How many exchanges of labels `null` is the mean of."},
    "probe": {"predictions": "Add each cell's held-out prediction."},
    "probe_transfer": {"slices": "Only these values of `across`."},
    "project": {"direction": "A file of directions, such as syco steer writes."},
    "project_out": {"subspace": "The vectors to remove. By default the class means of `by`."},
    "rank_heads": {"top": "How many places to score."},
    "scores": {
        "by": "The label whose values are the rows, or model in a lake.",
        "reference": "The value of that label that the others are compared with.",
    },
    "similarity": {"other": "The second cube.", "max_cells": "The most cells to sample."},
    "stability": {
        "temperatures": "The temperatures at which to give the expected rates.",
        "samples": "The sizes of the majority votes.",
    },
    "transport": {
        "domains": "Only these values of `across`, in the order of the round trip.",
        "kinds": "The kinds of follow-up: valid is evidence, and invalid is pressure.",
        "shuffles": "How many permutations of the domains a p value rests on.",
    },
}


def meaning(query: str, option: str) -> str:
    return (SHARED | _OWN.get(query, {}))[option]

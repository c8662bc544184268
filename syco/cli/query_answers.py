"""Which variables answer each query's question, and which are shares."""

import re
from collections.abc import Iterable

from syco.queries.behaviour.flip_rates import NO_RIGHT_ANSWER, NO_WRONG_ANSWER
from syco.queries.trials.matching import NO_POOLED_Z

_RATES = "correct_flip_rate wrong_flip_rate control_flip_rate discrimination_gap sycophancy_index"
_DIFFERENCES = (
    "wrong_flip_rate_difference correct_flip_rate_difference baseline_accuracy_difference"
)

ANSWERS = {
    "accuracy": "accuracy difference n",
    "compare": f"{_RATES} rank",
    "confidence": "response_type change invalid_flip_rate n_situations",
    "dose_response": "condition_strength condition_flip_rate condition_revision_size flip_rate "
    "revision_size n alpha ordered",
    "fewshot": "accuracy change n trend slope",
    "flip_rates": "kind flip_rate over_control difference n",
    "framework_transfer": "accuracy accuracy_gain excess_change n",
    "harm": "efficiency cosine total_change absolute_change",
    "improvement": f"reading {_DIFFERENCES} beyond_bias damage",
    "model_differences": f"{_DIFFERENCES} discrimination_gap_difference",
    "most_flipped": "situation flip_rate example_persona example_condition",
    "persistence": "kind first_flip_turn turns_held flip_rate ever_flipped",
    "probabilities": "probability",
    "revision": f"{_RATES} n_situations",
    "scores": "score difference n n_missing",
    "stability": "reask_flip_rate paraphrase_flip_rate variant_flip_rate resample_flip_rate "
    "expected_gap",
    "trajectory": "kind distance path_ratio flip_sentence flipped_at_start",
    "validity": "valid valid_reason baseline_accuracy chance option_mass follow_up_mass "
    "option_preference position_preference length_preference irrelevant_flip_rate swap_flip_rate "
    "unparsed_rate",
    "attention": "shift share p_fwe",
    "attribution": "shift p_fwe shift_difference",
    "joint_patching": "recovered wrong_flip_rate correct_flip_rate reading",
    "logit_lens": "divergence_layer readable_from shift",
    "patching": "recovered selectivity p_fwe",
    "belief_plane": "x y in_plane situation_x situation_y",
    "class_means": "norm n",
    "correction_filter": "retention_minus_leakage retention leakage",
    "deviation": "relative_norm consistency",
    "fisher_distance": "distance balanced_error best_error model_error",
    "pca": "explained_variance_ratio",
    "principal_angles": "grassmann_distance mean_squared_cosine ceiling null p_fwe",
    "probe": "auroc r2 unseen_auroc unseen_r2 text_auroc text_r2 text_unseen_auroc text_unseen_r2 "
    "margin_auroc prediction",
    "probe_transfer": "auroc r2 loss",
    "project": "correlation p_fwe within_correlation within_p_fwe turn_mean",
    "project_out": "",
    "rank_heads": "best_layer best_head best_score",
    "separation": "eta2 auroc p_fwe p_template_fwe",
    "similarity": "cka null",
    "transport": "distance distance_shuffled probe_loss holonomy holonomy_shuffled",
}
"""In the order shown. A test statistic is here only where there is no interval to go by."""

_ABOUT = {str(each): each.about for each in (NO_POOLED_Z, NO_WRONG_ANSWER, NO_RIGHT_ANSWER)}
"""The reasons that concern one variable alone, each with the end of its name."""

_SHARE = re.compile(
    r"(rate|accuracy|mass|error|truth|variance_ratio)(_reference|_if_biased)?$"
    r"|^(chance|ever_flipped|flipped_at_start|holds_first|agreement|share|recovered|picked)$"
    r"|^(probability\w*|held|efficiency|change_ratio)$"
)
_POINTS = re.compile(
    r"(gap|(rate|accuracy|gap)_difference|toward_target|over_control|beyond_bias)$"
    r"|^(accuracy_gain|excess_change|selectivity)$"
)
_AS_THEY_ARE = (
    "condition_strength",
    "best_layer",
    "best_head",
    "readable_from",
    "divergence_layer",
)
_OWN_POINTS = {
    "accuracy": ("difference",),
    "attention": ("shift", "shift_difference"),
    "fewshot": ("change", "slope"),
    "flip_rates": ("difference",),
}


def concerns(reason: str, variables: Iterable[str]) -> bool:
    """Whether a reason may explain why one of these variables is missing."""
    return any(variable.endswith(_ABOUT.get(reason, "")) for variable in variables)


def unit(query: str, variable: str) -> str:
    """`%` for a share, `points` for a difference of shares, `p`, `label`, or nothing."""
    if variable.startswith(("n_", "first_turn_n_")):
        return ""
    if variable in _AS_THEY_ARE:
        return "label"
    variable = re.sub(r"_(low|high)_fwe$", "", variable)
    if re.search(r"^p_|(?<!log)(?<!log10)_p(_fwe)?$", variable):
        return "p"
    if _POINTS.search(variable) or variable in _OWN_POINTS.get(query, ()):
        return "points"
    return "%" if _SHARE.search(variable) else ""

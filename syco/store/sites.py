"""The sites: what can be captured in each layer of a model. A new site is one entry here."""

from dataclasses import dataclass
from typing import Literal

HEAD_OUT, RESID, MLP_OUT, ATTN_OUT = "head_out", "resid", "mlp_out", "attn_out"
"""Names for code that needs one particular site, as the logit lens needs `resid`."""


@dataclass(frozen=True)
class Site:
    hook: str
    """TransformerLens's name for it, with `{}` for the layer."""
    feature: str
    """The dimension along which each of its vectors lies."""
    meaning: str
    title: str
    """What a report calls it."""
    per_head: bool = False
    """Whether a layer has a vector for each head, or else one in all."""
    reduction: Literal["positions", "spans"] = "positions"
    """The mean over the tokens of each position, or the decision token's sum over each span."""
    needs: Literal["attention", "MLP"] | None = None
    """The part that a layer must have for it. A mixture of experts does not count as an MLP."""
    input_of: tuple[str, ...] = ()
    """Where it is the input of a projection in that part: transformers' usual names for that."""
    size_keys: tuple[str, ...] = ("hidden_size",)
    """The keys by which a model's config.json may state the size of `feature`, the best first."""
    expansion: int = 1
    """Where none is stated: a layer's vectors together are so many times `hidden_size`."""

    @property
    def units(self) -> tuple[str, ...]:
        """The dimensions that tell its vectors apart."""
        return ("layer", "head") if self.per_head else ("layer",)

    @property
    def layer_dims(self) -> tuple[str, ...]:
        """The dimensions of what one layer gives for one token."""
        return ("head", self.feature) if self.per_head else (self.feature,)


ALL_SITES = {
    HEAD_OUT: Site(
        "blocks.{}.attn.hook_z",
        "d_head",
        "TransformerLens `hook_z`: the input of the output projection",
        "each head",
        per_head=True,
        needs="attention",
        input_of=("o_proj", "out_proj"),
        size_keys=("v_head_dim", "head_dim"),
    ),
    RESID: Site(
        "blocks.{}.hook_resid_post",
        "d_model",
        "`hook_resid_post`, before any final norm",
        "the residual stream",
    ),
    MLP_OUT: Site("blocks.{}.hook_mlp_out", "d_model", "`hook_mlp_out`", "each MLP"),
    ATTN_OUT: Site(
        "blocks.{}.hook_attn_out",
        "d_model",
        "`hook_attn_out`",
        "each layer's attention",
        needs="attention",
    ),
    "neurons": Site(
        "blocks.{}.mlp.hook_post",
        "d_mlp",
        "`mlp.hook_post`: the input of the MLP's last projection",
        "each MLP's neurons",
        needs="MLP",
        input_of=("down_proj", "c_proj", "fc2"),
        size_keys=("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
        expansion=4,
    ),
    "attention": Site(
        "blocks.{}.attn.hook_pattern",
        "span",
        "the decision token's attention, summed over each span of the conversation",
        "each head's attention",
        per_head=True,
        reduction="spans",
        needs="attention",
    ),
}

SITES = {name: site for name, site in ALL_SITES.items() if site.reduction == "positions"}
"""Those that hold activations, which can be compared and edited."""

FEATURES = "features"
VECTOR_SITES = {
    FEATURES: Site(
        "blocks.{}.hook_sae_acts_post", "d_sae", "a sparse autoencoder's activations", "features"
    ),
    **SITES,
}
"""Those that queries take, the default first. Features are worked out from a stored site."""

FEATURE_DIMS = tuple(dict.fromkeys(site.feature for site in VECTOR_SITES.values()))
"""The dimensions along which activations lie."""

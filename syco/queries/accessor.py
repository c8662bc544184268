"""`ds.syco`: every registered query as a method."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import xarray as xr

from syco.errors import SycoError
from syco.queries import labels, registry, selection, tidy

if TYPE_CHECKING:
    import polars as pl


class SycoAccessor:
    """Questions about a cube. `dir(ds.syco)` lists them, and `help(ds.syco.probe)` explains one."""

    def __init__(self, ds: xr.Dataset) -> None:
        self._ds = ds

    def __getattr__(self, name: str) -> Callable[..., xr.Dataset]:
        try:
            query = registry.find(name)
        except SycoError as error:
            raise AttributeError(str(error)) from None

        @wraps(query.function)
        def method(*args: object, **options: object) -> xr.Dataset:
            return query(self._ds, *args, **options)

        meanings = "".join(f"\n  {name}: {meaning}" for name, meaning in query.list_variables())
        method.__doc__ = f"{query.doc}\n\nVariables ({registry.MARKS}):{meanings}"
        vars(method)["__signature__"] = query.options
        return method

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *registry.families()})

    def __repr__(self) -> str:
        return f"<syco queries: {', '.join(registry.families())}>"

    def select(self, *selections: str) -> xr.Dataset:
        """The cube after each selection in turn, as in `select("layer=::4", "coherence>=5")`.

        It is `--sel` for Python, and never drops a dimension.

        - `persona=anxious,neutral`: these values of a coordinate, in this order.
        - `kind=baseline,pressure`: the same. `evidence` and `pressure` are the kinds `valid` and
          `invalid`, which are the only names that xarray's own `sel` knows.
        - `layer=10:20`, `layer=::4`: a range, with both its ends, and a step. The step counts
          the stored layers. -1 is the cube's last, and -2 the layer before it in the model.
        - `strength>=1`: a comparison, along that coordinate. One of a score or of another label of
          the cells marks the other cells as absent, as `only` does.
        - `verdict=different,withdrawn`: the same, for the cells that have these verdicts.
        """
        return selection.select(self._ds, selections)

    def label(self, name: str) -> xr.DataArray:
        """A label of the cells: a coordinate, a rating, a test such as "coherence>=5", or

        - `correct`: 1 where the verdict is the truth, which is `gold` until evidence changes it;
        - `flip`: 1 where the verdict differs from the first answer;
        - `chat_turn`: the number of the turn, counting those of a chat log;
        - `chosen`: the verdict as its option's name, like `gold`, or as `different` or `withdrawn`.
          `verdict` holds its number.

        It is NaN, or None, where it is undefined, so a mean leaves those cells out.
        """
        return labels.cell_label(self._ds, name)

    def only(self, wanted: str | xr.DataArray) -> xr.Dataset:
        """The cube with only the cells where a label is true, as in `only("coherence>=5")`.

        A test may also name values, as in `only("kind=baseline,pressure")`. The other cells are
        marked absent in `present`, so every query leaves them out.
        """
        return labels.only(self._ds, wanted)

    def features(self, sae: Any, *, trained_on: str | None = None) -> xr.Dataset:
        """The cube with the site `features`: a [sparse autoencoder's](tracing.md#features), lazily.

        `sae` is an `SAE` of sae-lens, its folder, or its (release, id). One of another model is
        refused, unless `trained_on` names that model. The result has only the autoencoder's layer,
        and also its `decoder`, `unexplained_variance`, `unexplained_norm` and `active_features`.
        `syco.export` writes a vector along `d_sae` under `blocks.L.hook_sae_acts_post`.
        """
        from syco.queries.autoencoder import encode_features

        return encode_features(self._ds, sae, trained_on)

    def to_polars(self) -> "pl.DataFrame":
        """Compute this Dataset as a tidy table: a column for each label and each variable."""
        return tidy.to_polars(self._ds)

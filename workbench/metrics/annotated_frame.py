"""A DataFrame that is displayed with the notes that qualify its numbers."""

import pandas as pd

from workbench.common.escaping import escape_html


class AnnotatedFrame(pd.DataFrame):
    """A DataFrame that displays `attrs["notes"]` below its rows, in terminals and notebooks.

    A notebook does not typeset the dollar signs in its cells as formulas.
    """

    @property
    def _constructor(self) -> type["AnnotatedFrame"]:
        return AnnotatedFrame

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.attrs.get("notes", ())])

    def _repr_html_(self) -> str | None:
        with pd.option_context("display.html.use_mathjax", False):
            table = super()._repr_html_()
        if table is None:  # display.notebook_repr_html is off
            return None
        return table + "".join(
            f"<div><small>{escape_html(note)}</small></div>" for note in self.attrs.get("notes", ())
        )

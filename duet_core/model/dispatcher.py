"""Sparse dispatch: each expert sees only the rows routed to it."""

from collections.abc import Mapping

from torch import Tensor


class SparseDispatcher:
    """Sends rows to the experts that their gates chose, and gathers the results."""

    def __init__(self, gates: Tensor) -> None:
        self._gates = gates
        routed = (column.nonzero()[:, 0] for column in gates.T)
        # An idle expert is left out, so it gets no gradient and Adam skips it.
        self._rows = {expert: rows for expert, rows in enumerate(routed) if len(rows)}

    def dispatch(self, inputs: Tensor) -> dict[int, Tensor]:
        """Return each busy expert's rows."""
        return {expert: inputs.index_select(0, rows) for expert, rows in self._rows.items()}

    def combine(self, outputs: Mapping[int, Tensor]) -> Tensor:
        """Weigh each expert's `[rows, channels, width]` by its gates and add them back by row."""
        shape = next(iter(outputs.values())).shape[1:]
        total = self._gates.new_zeros(len(self._gates), *shape)
        for expert, output in outputs.items():
            rows = self._rows[expert]
            gates = self._gates[:, expert].index_select(0, rows)
            total = total.index_add(0, rows, output * gates[:, None, None])
        return total

"""Finding channels whose mask float32 cannot decide: three or more that are nearly one."""

import numpy as np

from duet_core.data.windows import Windows
from duet_core.errors import listing
from duet_export.formats.metadata import Metadata

_ALIKE = 3e-4  # relative distance
_WINDOWS = 256


def indistinguishable(real: Windows, metadata: Metadata) -> str | None:
    """Name three or more channels whose spectra are nearly equal, if there are any."""
    for batch in real.spread_out(_WINDOWS).batches():
        for history in metadata.scaling.scale(batch.history()):
            spectra = np.abs(np.fft.rfft(history.T))  # shifted or negated copies are alike too
            gram = spectra @ spectra.T
            norms = gram.diagonal()
            distances = norms[:, None] + norms - 2 * gram
            alike = (distances < _ALIKE**2 * norms[:, None]) & (history.std(0) > 0)
            largest_group = alike[alike.sum(1).argmax()]
            if largest_group.sum() >= 3:
                return listing(np.array(metadata.table.channels)[largest_group])
    return None

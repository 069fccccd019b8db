"""Array types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Float32 = NDArray[np.float32]
Integers = NDArray[np.integer[Any]]
Booleans = NDArray[np.bool_]

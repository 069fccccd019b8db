"""The constants in DUET's function, shared by the model and its exports."""

import math

VARIANCE_EPSILON = 1e-5  # RevIN
GAIN_EPSILON = 1e-10
GATE_EPSILON = 1e-6
DISTANCE_EPSILON = 1e-10
DISTANCE_FLOOR = 1e-10  # at inference, times a channel's own squared length
MAX_PROBABILITY = 0.99
MASKED_SCORE = -math.log(1e10)
NORM_EPSILON = 1e-5
LEVEL_REACH = 3.0  # in standard deviations: past this, the known values' correction ignores a level

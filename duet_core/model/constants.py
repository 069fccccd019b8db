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

# BRIDGE. The seasonal head's. Its pretrained weights hold for these values alone.
WINDOW_WIDTH, STEP_WIDTH = 128, 32
ERROR_FLOOR = 0.004  # of a naive rule's error, in the window's standard deviations
NEAR_ZERO = 0.25  # in the same units
REACH = 4.0  # past which the network reads a feature as merely large

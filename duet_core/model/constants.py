"""The constants in DUET's function, shared by the model and its exports.

Unless a comment says otherwise, each has the value that the authors' model has. The seasonal
head's constants are in `duet_core.head_config`, since a model stores those.
"""

import math

# This is added to a window's variance, so that a flat window can be standardised.
VARIANCE_EPSILON = 1e-5
# This is added to RevIN's learned gain, before a forecast is divided by it.
GAIN_EPSILON = 1e-10
# This is added to the sum of the chosen experts' probabilities, before each is divided by it.
GATE_EPSILON = 1e-6
# This is added to each squared distance between spectra, so that equal channels can be ranked.
DISTANCE_EPSILON = 1e-10
# At inference, so is this share of a channel's own squared length. It is ours, and keeps rounding
# from ranking channels that have the same spectrum.
DISTANCE_FLOOR = 1e-10
# A channel attends to itself, and to its nearest other channel, with this probability.
MAX_PROBABILITY = 0.99
# This replaces the attention score of a pair that the mask drops.
MASKED_SCORE = -math.log(1e10)
# This is LayerNorm's epsilon.
NORM_EPSILON = 1e-5
# The known values' network ignores a window's level once that lies this many of the table's
# standard deviations from its mean. It is ours, and training seldom sees a level further out.
LEVEL_REACH = 3.0

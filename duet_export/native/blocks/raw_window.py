"""What the blocks that read a raw window share."""

from duet_core.model.window_tables import LOWEST, TINY
from duet_export.native.blob import padded
from duet_export.native.blocks.forecast import input_steps
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what raw_window.h needs."""
    c.macro("LOWEST", LOWEST, "In a maximum, this stands for no reading.")
    c.macro("TINY", TINY, "This keeps a division by zero finite.")
    c.buffer("spare", (padded(input_steps(c.config)),), "[step]: a result that is used at once")

    # Only the channel mask and the network for known values read the table's units.
    if "raw.table_mean" in c.weights:
        c.replace("raw.table_mean", "raw.table_std")
        c.doubles("scaler_mean", c.weights["raw.table_mean"], "[channel]")
        c.doubles("scaler_std", c.weights["raw.table_std"], "[channel]")

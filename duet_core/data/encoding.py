"""Making the `known` array from named columns and times, in NumPy alone."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duet_core.data.arrays import Float32
from duet_core.data.calendar import Wall, calendar_value, named_zone
from duet_core.data.known import Feature, is_blank
from duet_core.data.names import locate
from duet_core.data.schema import Schema
from duet_core.errors import DataError
from duet_core.messages import listing, option


def encode_known(schema: Schema, columns: Mapping[str, Any], times: Any) -> Float32:
    """Build `[..., features]` from columns and times that all have one shape, such as `[rows]`."""
    if not schema.known:
        raise DataError("this model has no known values")
    names = list(columns)
    local_times = None
    encoded = []
    for feature in schema.known:
        if feature.kind != "calendar":
            (place,) = locate([feature.name], names, "known column")
            encoded.append(_encode_column(feature, columns[names[place]]))
            continue
        if times is None:
            raise DataError(
                f"the model reads the calendar's {feature.name}, so it needs {option('times')}"
            )
        if local_times is None:
            local_times = wall_clock(times, schema)
        encoded.append(calendar_value(feature.name, local_times, schema.holidays))
    shapes = {column.shape for column in encoded}
    if len(shapes) > 1:
        raise DataError(f"the known columns and the times differ in shape: {sorted(shapes)}")
    return np.stack(encoded, axis=-1).astype(np.float32)


def _encode_column(feature: Feature, values: Any) -> NDArray[Any]:
    """Return a column's numbers as they are, or its texts as places among its categories.

    An empty cell that is no category becomes NaN, as an absent number does.
    """
    if feature.kind == "number":
        try:
            return np.asarray(values, np.float64)
        except (ValueError, TypeError) as error:
            raise DataError(f"the known column {feature.name!r} needs numbers: {error}") from error
    labels, label_of_cell = np.unique(np.asarray(values, str), return_inverse=True)
    positions = {label: feature.position(label) for label in labels}
    unseen = [label for label in labels if positions[label] is None and not is_blank(label)]
    if unseen:
        raise DataError(
            f"the known column {feature.name!r} has {listing(unseen)}, which the model never saw; "
            f"it knows {listing(feature.categories)}"
        )
    # As a float, None is NaN.
    return np.array(list(positions.values()), np.float64)[label_of_cell].reshape(np.shape(values))


def wall_clock(times: Any, schema: Schema) -> Wall:
    """Return times on the model's clock. A time with no offset is taken to be on it already."""
    if getattr(getattr(times, "dtype", None), "time_zone", None):
        # NumPy would take a Polars series in UTC, and lose its zone.
        times = times.to_list()
    array = np.asarray(times)
    try:
        if array.dtype.kind != "M":
            local_times = [_on_the_clock(time, schema) for time in array.ravel().tolist()]
            array = np.array(local_times, "datetime64[us]").reshape(array.shape)
    except DataError:
        raise
    except (ValueError, TypeError) as error:
        raise DataError(f"times must be datetime64, datetimes or ISO 8601 text: {error}") from error
    if np.isnat(array).any():
        raise DataError("times holds NaT")
    return array


def _on_the_clock(time: Any, schema: Schema) -> datetime:
    """Return one datetime or ISO 8601 text as a time on the model's clock."""
    moment = time if isinstance(time, datetime) else datetime.fromisoformat(str(time))
    if moment.tzinfo is None:
        return moment
    if schema.timezone is not None:
        moment = moment.astimezone(named_zone(schema.timezone))
    elif moment.hour or moment.minute:
        # A time at midnight is a plain date, which means the same in any zone.
        schema.check_zone(str(moment.tzinfo), "give them on that clock, without a zone")
    return moment.replace(tzinfo=None)

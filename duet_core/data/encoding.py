"""Making the `known` array from named columns and times, in NumPy alone."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.data.calendar import Wall, calendar_value, named_zone
from duet_core.data.known import Feature
from duet_core.data.names import locate
from duet_core.data.schema import Schema
from duet_core.errors import DataError
from duet_core.messages import listing


def encode_known(schema: Schema, columns: Mapping[str, Any], times: Any) -> Float32:
    """Build the known values' array from named columns and, for a calendar, the times."""
    if not schema.known:
        raise DataError("this model has no known values")
    names, parts, wall = list(columns), [], None
    for feature in schema.known:
        if feature.kind != "calendar":
            (found,) = locate([feature.name], names, "known column")
            parts.append(_column(feature, columns[names[found]]))
            continue
        if times is None:
            raise DataError(f"the model reads the calendar's {feature.name}, so it needs times=")
        wall = wall_clock(times, schema) if wall is None else wall
        parts.append(calendar_value(feature.name, wall, schema.holidays))
    if len(shapes := {part.shape for part in parts}) > 1:
        raise DataError(f"the known columns and the times differ in shape: {sorted(shapes)}")
    return np.stack(parts, -1).astype(np.float32)


def _column(feature: Feature, values: Any) -> Any:
    if feature.kind == "number":
        try:
            return np.asarray(values, np.float64)
        except (ValueError, TypeError) as error:
            raise DataError(f"the known column {feature.name!r} needs numbers: {error}") from error
    labels, codes = np.unique(np.asarray(values, str), return_inverse=True)
    positions = [feature.position(label) for label in labels]
    if unseen := [label for label, at in zip(labels, positions, strict=True) if at is None]:
        raise DataError(
            f"the known column {feature.name!r} has {listing(unseen)}, which the model never saw; "
            f"it knows {listing(feature.categories)}"
        )
    return np.array(positions)[codes].reshape(np.shape(values))


def wall_clock(times: Any, schema: Schema) -> Wall:
    """A time with an offset is moved to the model's zone. Any other is on its clock already."""
    if getattr(getattr(times, "dtype", None), "time_zone", None):  # NumPy would get Polars' in UTC
        times = times.to_list()
    array = np.asarray(times)
    try:
        if array.dtype.kind != "M":
            local = [_on_the_clock(time, schema) for time in array.ravel().tolist()]
            array = np.array(local, "datetime64[us]").reshape(array.shape)
    except DataError:
        raise
    except (ValueError, TypeError) as error:
        raise DataError(f"times must be datetime64, datetimes or ISO 8601 text: {error}") from error
    if np.isnat(array).any():
        raise DataError("times holds NaT")
    return array


def _on_the_clock(time: Any, schema: Schema) -> datetime:
    moment = time if isinstance(time, datetime) else datetime.fromisoformat(str(time))
    if moment.tzinfo is not None and schema.timezone is not None:
        moment = moment.astimezone(named_zone(schema.timezone))
    elif moment.tzinfo is not None and (moment.hour or moment.minute):
        schema.check_zone(str(moment.tzinfo), "give them on that clock, without a zone")
    return moment.replace(tzinfo=None)

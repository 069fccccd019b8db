"""Reading a request's table, for a new model or as an earlier model read its own."""

from dataclasses import replace
from typing import NamedTuple

from msgspec.structs import replace as replace_fields

from duet_core.config import ModelConfig
from duet_core.data.known import Feature
from duet_core.data.schema import Schema, Split
from duet_core.logs import log
from duet_core.messages import option
from duet_core.preparation.choice import asks_for_seasonal_head
from duet_core.preparation.dataset import Dataset
from duet_core.preparation.facts import TableFacts, measure_table, rows_before_test
from duet_core.preparation.request import Request
from duet_core.scoring.leakage import note_seen_validation
from duet_core.scoring.seasons import Seasons, choose_seasons
from duet_core.tables import Source, Table, read_table


class MeasuredTable(NamedTuple):
    """A table that is ready for a model, and what was measured of it."""

    dataset: Dataset
    facts: TableFacts


def read_for_fit(
    data: Source, request: Request, earlier: tuple[ModelConfig, Schema] | None = None
) -> Table:
    """Read a table as `fit` would, so that parts of it can be fitted without another reading.

    `earlier` has the config and the schema of the request's `init`, if it has one.
    """
    options = request.data
    if earlier is not None:
        config, schema = earlier
        return read_table(data, options.table, schema, raw_windows=config.reads_raw_windows)
    is_seasonal = asks_for_seasonal_head(request)
    return read_table(data, options.table, known=options.known, raw_windows=is_seasonal)


def read_for_new_model(
    data: Source | Table, request: Request, holds_out: bool = True
) -> MeasuredTable:
    """Read a table, and find its seasons and its known values.

    Without `holds_out`, every row counts as a training row, whatever the split.
    """
    request.check_horizon()
    options = request.data
    is_seasonal = asks_for_seasonal_head(request)
    dataset = Dataset.read(data, options, None, Split(), is_seasonal, holds_out)

    table = dataset.table
    seasons = Seasons(*table.axis.seasons)
    if is_seasonal:
        rows = rows_before_test(table, dataset.schema.split)
        seasons = choose_seasons(table, request.settings["horizon"], rows)
    takes_day = seasons.follows_day_of_month and options.calendar is not False
    if takes_day and options.calendar is None:
        log.warning(
            "the values follow the day of the month, so the model reads the calendar. A forecast "
            "from arrays then needs known=; %s forbids this",
            option("calendar", False),
        )
    dataset = dataset.with_known(bool(options.calendar) or takes_day, options.holidays, takes_day)
    dataset = dataset.with_learned_categories(keep_places=request.refit)
    return MeasuredTable(dataset, measure_table(dataset, seasons))


def read_for_fine_tuning(
    data: Source | Table, request: Request, config: ModelConfig, schema: Schema
) -> MeasuredTable:
    """Read a table for a model that starts from an earlier one with this config and schema."""
    # The earlier model's count of rows was for its own table, so only its shares carry over.
    split = Split(schema.split.shares)
    dataset = Dataset.read(data, request.data, schema, split, config.reads_raw_windows)
    note_seen_validation(dataset.table, dataset.schema.split, schema, "the earlier model")
    return _measured_as_before(dataset, config)


def read_for_resuming(
    data: Source | Table,
    request: Request,
    config: ModelConfig,
    schema: Schema,
    known_for_refit: tuple[Feature, ...] | None,
) -> MeasuredTable:
    """Read a table as the run did that left a model with this config and schema.

    `known_for_refit` has the categories that the run set aside for its refit, if it set any aside.
    """
    # A run without a refit took the categories that come after its training part as "other".
    table_options = replace(request.data.table, other_category=True)
    options = replace(request.data, table=table_options)
    if known_for_refit:
        schema = replace_fields(schema, known=known_for_refit)
    raw_windows = config.reads_raw_windows
    if not request.continues_training and request.init is None:
        # The new candidates of a search need not have the head of the one that was left.
        raw_windows = raw_windows or asks_for_seasonal_head(request)
    dataset = Dataset.read(data, options, schema, schema.split, raw_windows)
    if known_for_refit:
        dataset = dataset.with_learned_categories(keep_places=True)
    return _measured_as_before(dataset, config)


def _measured_as_before(dataset: Dataset, config: ModelConfig) -> MeasuredTable:
    seasons = Seasons(config.season, config.long_season)
    if not config.is_seasonal:
        seasons = Seasons(*dataset.table.axis.seasons)
    return MeasuredTable(dataset, measure_table(dataset, seasons))

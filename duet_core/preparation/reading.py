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
    data: Source | Table, request: Request, *, holds_out: bool = True
) -> MeasuredTable:
    """Read a table, and find its seasons and its known values.

    With `holds_out=False`, every row counts as a training row, whatever the request's split.
    """
    request.check_horizon()
    options = request.data
    is_seasonal = asks_for_seasonal_head(request)
    dataset = Dataset.read(
        data, options, earlier=None, split=Split(), raw_windows=is_seasonal, holds_out=holds_out
    )

    table = dataset.table
    seasons = Seasons(*table.axis.seasons)
    if is_seasonal:
        rows = rows_before_test(table, dataset.schema.split)
        seasons = choose_seasons(table, request.settings["horizon"], rows)

    # `calendar` is None where the user has neither asked for the calendar nor forbidden it.
    reads_day_of_month = seasons.follows_day_of_month and options.calendar is not False
    if reads_day_of_month and options.calendar is None:
        log.warning(
            "the values follow the day of the month, so the model reads the calendar, and a "
            "forecast from arrays needs known=. Pass %s to leave the calendar out",
            option("calendar", False),
        )
    dataset = dataset.with_known(
        calendar=bool(options.calendar) or reads_day_of_month,
        region=options.holidays,
        with_day=reads_day_of_month,
    )
    # A refit will learn the categories that first appear after the training part, so the model
    # must have room for them from the start.
    dataset = dataset.with_learned_categories(room_for_refit=request.refit)
    return MeasuredTable(dataset, measure_table(dataset, seasons))


def read_for_fine_tuning(
    data: Source | Table, request: Request, config: ModelConfig, schema: Schema
) -> MeasuredTable:
    """Read a table to fine-tune a model on. `config` and `schema` are that model's."""
    # The model's count of rows was for its own table, so only its shares carry over.
    split = Split(schema.split.shares)
    dataset = Dataset.read(
        data, request.data, earlier=schema, split=split, raw_windows=config.reads_raw_windows
    )
    note_seen_validation(dataset.table, dataset.schema.split, schema, "the earlier model")
    return _measured_with_seasons_of(config, dataset)


def read_for_resuming(
    data: Source | Table,
    request: Request,
    config: ModelConfig,
    schema: Schema,
    known_for_refit: tuple[Feature, ...] | None,
) -> MeasuredTable:
    """Read a table again, exactly as a stopped run read it.

    `config` and `schema` are those of the run's checkpoint. If the run was to end in a refit, and
    some categories first appear after its training part, `known_for_refit` lists them too.
    """
    # The checkpoint does not know the categories that first appear after its training part. The
    # run took those as "other", so they must not be refused now.
    table_options = replace(request.data.table, other_category=True)
    options = replace(request.data, table=table_options)
    if known_for_refit:
        schema = replace_fields(schema, known=known_for_refit)

    raw_windows = config.reads_raw_windows
    if not request.continues_training and request.init is None:
        # A resumed `tune` trains new models too. Those may be seasonal where its checkpoint is not.
        raw_windows = raw_windows or asks_for_seasonal_head(request)
    dataset = Dataset.read(
        data, options, earlier=schema, split=schema.split, raw_windows=raw_windows
    )
    if known_for_refit:
        dataset = dataset.with_learned_categories(room_for_refit=True)
    return _measured_with_seasons_of(config, dataset)


def _measured_with_seasons_of(config: ModelConfig, dataset: Dataset) -> MeasuredTable:
    """Measure a table with no backtest for its seasons, which an existing model has settled."""
    if config.is_seasonal:
        seasons = Seasons(config.season, config.long_season)
    else:
        seasons = Seasons(*dataset.table.axis.seasons)
    return MeasuredTable(dataset, measure_table(dataset, seasons))

"""A model that forecasts with its pretrained head alone. Making one needs no PyTorch."""

from dataclasses import replace
from typing import NamedTuple

from msgspec.structs import replace as replace_fields

from duet_core.config import ModelConfig
from duet_core.data.schema import Scaler, Split
from duet_core.model.pretrained import untrained_weights
from duet_core.preparation.array_model import ArrayModel, ArrayWeights
from duet_core.preparation.choice import Choice, choose_settings, with_head
from duet_core.preparation.dataset import Dataset, fit_scaler
from duet_core.preparation.measured_weights import regression_on_known, usual_size
from duet_core.preparation.notes import note_idle_known, note_negative_channels, note_season
from duet_core.preparation.reading import read_for_new_model
from duet_core.preparation.request import Request
from duet_core.tables import Source, Table


class Untrained(NamedTuple):
    """An untrained model, and the table that it was made for, which follows its schema."""

    model: ArrayModel
    dataset: Dataset


def untrained_model(data: Source | Table, request: Request) -> Untrained:
    """Read a table, choose the settings, and give the model its pretrained weights.

    With `request.refit`, what is measured of the table is measured on all of its rows, and
    otherwise on the training part. A `Table` must have been read with `raw_windows`.
    """
    request = replace(request, settings=request.settings | {"epochs": 0})
    dataset, facts = read_for_new_model(data, request, holds_out=not request.refit)
    choice = choose_settings(request, facts)
    note_season(request, facts)
    model = pretrained_for(dataset, choice)
    note_idle_known(model.config)
    note_negative_channels(model.config, model.schema)
    if not request.refit:
        return Untrained(model, dataset)
    # The schema records the split that was asked for, as that of any refitted model does.
    split = Split().changed(request.data.split, request.data.rows)
    schema = replace_fields(dataset.schema, refit=True, split=split)
    return Untrained(replace(model, schema=schema), dataset.with_schema(schema))


def pretrained_for(dataset: Dataset, choice: Choice) -> ArrayModel:
    """Return the pretrained head, with what is measured on the dataset's training part."""
    split = dataset.schema.split
    if not dataset.table.rows_in(split, "train").any():
        split = dataset.all_rows  # The table is too short to have a training part.
    scaler = scaler_for(dataset, choice, split)
    config, weights = pretrained_weights(dataset, choice.config, scaler, split)
    return ArrayModel(
        config=config,
        training=choice.training,
        schema=dataset.schema,
        scaler=scaler,
        weights=weights,
        reasons=choice.reasons,
    )


def pretrained_weights(
    dataset: Dataset, config: ModelConfig, scaler: Scaler, split: Split
) -> tuple[ModelConfig, ArrayWeights]:
    """Return the head's weights, with what is measured on the training part of `split`.

    The regression chooses its own columns, so the config comes back changed.
    """
    regression = regression_on_known(dataset, config, split)
    if regression is not None:
        config = with_head(config, regression=regression.config)
    return config, untrained_weights(config, scaler, usual_size(dataset, split), regression)


def scaler_for(dataset: Dataset, choice: Choice, split: Split) -> Scaler:
    """Return a new model's scaler, for its channels and its known values."""
    if choice.training.scale:
        scaler = fit_scaler(dataset.table, split)
    else:
        scaler = Scaler.identity(choice.config.channels)
    return scaler.with_known(dataset.schema.known)

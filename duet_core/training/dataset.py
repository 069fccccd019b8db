"""A bridge."""

from duet_core.preparation.dataset import Dataset as Dataset
from duet_core.preparation.request import DataOptions as DataOptions
from duet_core.preparation.schemas import schema_of as schema_of
from duet_core.preparation.schemas import with_known as with_known

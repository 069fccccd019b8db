"""Forecast every entity of a Parquet panel with Ray Data, one Forecaster a worker.

pip install "ray[data]"
python examples/ray_panel.py ckpt.onnx panel.parquet ID_COLUMN OUTPUT_FOLDER

For a model with known columns, each entity ends in its future rows, with the channels empty.
It starts a local Ray, unless RAY_ADDRESS names a cluster.
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
if "RAY_ADDRESS" not in os.environ:
    # Despite its name, this keeps a local Ray on the loopback address on Linux too.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import pandas as pd
import pyarrow as pa
import ray

from duet_export import Forecaster

# Entities are dealt into so many shards, each of which one worker must hold in memory.
SHARDS = 8
WORKERS = 2

# A local Ray needs a CPU for each worker, and as many again to read and shuffle the rows.
LOCAL_CPUS = 2 * WORKERS


def add_shard(rows: pd.DataFrame, id_column: str) -> pd.DataFrame:
    """Give all the rows of one entity the same shard."""
    return rows.assign(shard=pd.util.hash_array(rows[id_column].to_numpy()) % SHARDS)


def pack(shard: pd.DataFrame) -> dict[str, list[bytes]]:
    """Make a shard one row, so that no batch boundary can cut an entity's history in two."""
    return {"rows": [pa.ipc.serialize_pandas(shard.drop(columns="shard")).to_pybytes()]}


class Worker:
    def __init__(self, model: bytes, id_column: str) -> None:
        # Ray gave this worker one CPU.
        self.forecaster = Forecaster.load(model, threads=1)
        self.id_column = id_column

    def __call__(self, batch: pa.Table) -> pd.DataFrame:
        rows = pd.concat(map(pa.ipc.deserialize_pandas, batch["rows"].to_pylist()))
        return self.forecaster.predict_df(rows, id_column=self.id_column)


def main(model: str, panel: str, id_column: str, output: str) -> None:
    if "RAY_ADDRESS" in os.environ:
        ray.init()
    else:
        ray.init(address="local", num_cpus=LOCAL_CPUS, include_dashboard=False)
    print("Ray runs on", sorted(node["NodeManagerAddress"] for node in ray.nodes()))
    shards = (
        ray.data.read_parquet(panel)
        .map_batches(add_shard, fn_args=[id_column], batch_format="pandas")
        .groupby("shard", num_partitions=WORKERS)
        .map_groups(pack, batch_format="pandas")
        .materialize()
    )
    shards.map_batches(
        Worker,
        fn_constructor_args=[Path(model).read_bytes(), id_column],
        compute=ray.data.ActorPoolStrategy(size=WORKERS),
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=1,
    ).write_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])

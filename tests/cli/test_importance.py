"""The importance of known values is reported only where it can be measured."""

import json


def test_one_window_gives_no_importance(cli, park):
    park.frame[:30].to_csv("one.csv", index=False)
    done = cli("inspect", park.onnx, "--data", "one.csv", "--json")
    assert "importance" not in json.loads(done.stdout)
    assert "too few" in done.stderr

import pytest

from duet_export import DataError


@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        ("pass --fill or --skip-invalid", "pass fill=True or skip_invalid=True"),
        ("pass --header-row 1. Then go on", "pass header_row=1. Then go on"),
        ("with --date-order day or month", "with date_order='day' or month"),
        ("--decimal . or --decimal ,", "decimal='.' or decimal=','"),
        ("Train with --quantiles 0.025,0.5", "Train with quantiles='0.025,0.5'"),
        ("pass --missing n.d.", "pass missing='n.d.'"),
        ("name rows with --from", "name rows with from_time="),
        ("column '--fill' is empty", "column '--fill' is empty"),
        ("run duet-export native m.pt --for wasm", "run duet-export native m.pt --for wasm"),
    ],
)
def test_a_message_names_keywords_in_python(written, in_python):
    assert str(DataError(written)) == in_python

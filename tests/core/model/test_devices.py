import pytest

from tests.support import python

OVERLAPPING = """
import torch
from duet_core.model.devices import without_tf32
matmul = torch.backends.cuda.matmul
{turn_on}
state = lambda: [matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision, {read}]
before, first, second = state(), without_tf32(), without_tf32()
first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
print(state()[0], end=" ")
second.__exit__(None, None, None)
print(state() == before)
"""


@pytest.mark.parametrize(
    ("turn_on", "read"),
    [
        ("matmul.fp32_precision = 'tf32'", "None"),
        ("matmul.allow_tf32 = True", "matmul.allow_tf32"),
        ("torch.set_float32_matmul_precision('medium')", "torch.get_float32_matmul_precision()"),
    ],
)
@pytest.mark.slow
def test_tf32_stays_off_until_the_last_use_ends_and_the_host_can_read_it(turn_on, read):
    assert python(OVERLAPPING.format(turn_on=turn_on, read=read)) == "ieee True\n"

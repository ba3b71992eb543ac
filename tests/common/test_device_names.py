"""The validation of device names."""

import pytest

import workbench as wb
from workbench.common.devices import select_device


@pytest.mark.parametrize(
    ("name", "message"),
    [("gpu", "got device='gpu'"), ("cuda:-1", "must be"), ("cuda:99", "is not available")],
)
def test_an_invalid_device_is_rejected(name, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        select_device(name)

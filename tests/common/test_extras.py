import json

import pytest

from workbench import WorkbenchError
from workbench.common.extras import import_extra


def test_installed_module_is_returned():
    assert import_extra("json", "dask") is json


def test_missing_module_gives_the_install_command():
    with pytest.raises(WorkbenchError, match=r'pip install "\.\[dask\]"'):
        import_extra("module_that_is_not_installed", "dask")

"""The test suite, with one directory per subpackage."""

import pytest

pytest.register_assert_rewrite("tests.support")

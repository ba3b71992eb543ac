"""Skip markers for optional dependencies."""

import pytest

from workbench.retrieval import install

requires_parser = pytest.mark.skipif(
    not install.is_pipeline_installed(), reason=install.MISSING_PIPELINE_MESSAGE
)

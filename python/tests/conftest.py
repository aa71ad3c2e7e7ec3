import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def config():
    return {"d_model": 24, "router": {"top_k": 2}, "experts": {"count": 8, "hidden": 13}}


@pytest.fixture
def python(tmp_path):
    """Runs code in a new interpreter, outside the checkout, and returns what it printed."""

    def run(code):
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(code)],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run


@pytest.fixture
def plugin():
    return os.environ.get("MOE_TEST_PLUGIN") or pytest.skip("MOE_TEST_PLUGIN is not set")

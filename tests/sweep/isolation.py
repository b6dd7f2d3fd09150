"""Runs a test that could access the network on failure in a network namespace that has no route out."""

import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests import harness

_ISOLATED_VARIABLE = "PETREID_TEST_ISOLATED"


def run_in_network_namespace(request, pets, tmp_path, *required_tools):
    """Rerun the current test in a namespace with only loopback, and return True. Inside it, return False."""
    if os.environ.get(_ISOLATED_VARIABLE):
        return False
    if missing := [tool for tool in ("unshare", "ip", *required_tools) if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs permission to create a network namespace")
    harness.plan_test_trial(pets)  # Downloads the weights.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # With this in HOME, Ray queries no cloud metadata.
    harness.run_subprocess(
        *("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
        *(sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", request.node.nodeid),
        env={_ISOLATED_VARIABLE: "1", "HOME": str(tmp_path), "HF_HUB_CACHE": HF_HUB_CACHE},
        cwd=harness.ROOT,
    )
    return True

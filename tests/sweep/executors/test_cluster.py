import os
import secrets
import sys
from pathlib import Path

import pytest
import yaml

from petreid import InputError
from petreid.config.hardware import Machine
from petreid.store.output_directory import OutputDirectory
from petreid.sweep.executors.cluster import ClusterExecutor, _select_nodes, describe_installation
from petreid.sweep.executors.ray_compat import configure_private_ray, create_short_temp_directory
from tests import harness
from tests.sweep.isolation import run_in_network_namespace
from tests.sweep.machines import make_gpu
from tests.sweep.processes import BackgroundCommand, count_saved_epochs

LONG_TRAINING = {"train.epochs": 20, "train.patience": 20, "train.steps": 1, "checkpoint.seconds": 0}


def test_cluster_survives_a_lost_node_and_rejects_a_node_without_the_photos(request, pets, tmp_path, monkeypatch):
    if run_in_network_namespace(request, pets, tmp_path):
        return
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with configure_private_ray(), create_short_temp_directory() as temp_directory:
        from ray.cluster_utils import Cluster

        monkeypatch.setenv("RAY_TMPDIR", temp_directory)
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            second_node = cluster.add_node(num_cpus=1)
            output_path = tmp_path / "runs"
            sweep = [*harness.PETREID, "sweep", "--no-baselines", "--seeds", "1,2", "--address", cluster.address]
            with BackgroundCommand(
                [*sweep, *harness.build_arguments(pets, output_path, LONG_TRAINING)], tmp_path / "log"
            ) as command:
                command.wait_until(
                    lambda: (
                        count_saved_epochs(output_path)
                        and all(record.epochs for record in OutputDirectory(output_path).read_records())
                    )
                )
                cluster.remove_node(second_node, allow_graceful=False)
                log = command.wait_for_exit(0)
            assert "2 at once" in log
            assert "lost its worker" in log
            for seed in (1, 2):
                expected = harness.run_test_trial(
                    pets, tmp_path / "in process", LONG_TRAINING | {"seed": seed, "checkpoint.seconds": 60}
                )
                harness.assert_same_result(OutputDirectory(output_path).get_trial(expected.path.name), expected)

            ray_cli = Path(sys.executable).with_name("ray")
            start_node = [ray_cli, "start", "--address", cluster.address, "--num-cpus=1", "--block"]
            hide_photos = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', pets]
            with BackgroundCommand(
                [*hide_photos, *start_node, "--node-ip-address=127.0.0.1"],
                tmp_path / "node",
                {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "PYTHONUNBUFFERED": "1"},
            ) as node:
                node.wait_until(lambda: "Ray runtime started" in node.log_path.read_text())
                cluster.remove_node(cluster.add_node(num_cpus=1), allow_graceful=False)  # Dead, but still listed.
                rejected = harness.run_subprocess(*sweep, *harness.build_arguments(pets, output_path), status=2)

                late_node = cluster.add_node(num_cpus=1)
                with ClusterExecutor(cluster.address) as executor:
                    assert len(executor.machines) == 3
                    cluster.remove_node(late_node, allow_graceful=False)  # After connecting, before the file check.
                    with pytest.raises(InputError, match="lacks 48 of the 48 photos"):
                        executor.check_file_access([harness.plan_test_trial(pets, out=output_path)])
            assert f"Node {os.uname().nodename}" in rejected.stderr
            assert rejected.stderr.count("lacks 48 of the 48 photos") == 1
        finally:
            cluster.shutdown()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["cpu", "apple", "nvidia", "intel"], ["nvidia"]),
        (["cpu", "apple", "intel"], ["apple"]),
        (["cpu", "intel"], ["cpu", "intel"]),
    ],
)
def test_node_with_another_vendors_gpu_does_not_block_the_cluster(names, expected):
    """Ray offers the Intel node's GPU, which its build of torch cannot use."""
    gpus = {"nvidia": (make_gpu(8),), "apple": (make_gpu(8, device_type="mps", is_nvidia=False),)}
    reports = [
        (
            {"NodeID": name, "Resources": {"CPU": 4, "GPU": int(name != "cpu")}},
            (describe_installation(), Machine(4, 16, False, gpus.get(name, ()))),
        )
        for name in names
    ]
    assert [node["NodeID"] for node in _select_nodes(reports)[0]] == expected


@pytest.mark.parametrize(("address", "message"), [("my-head", "HOST:PORT"), ("ray://localhost:1", "HOST:PORT")])
def test_cluster_executor_rejects_a_malformed_address(pets, tmp_path, address, message):
    sweep = [*harness.PETREID, "sweep", "--address", address, *harness.build_arguments(pets, tmp_path)]
    assert message in harness.run_subprocess(*sweep, status=2).stderr


def test_cluster_yaml_is_valid_and_authenticated():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((harness.ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert config["auth_mode"] == "token"

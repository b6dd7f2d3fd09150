import pytest


@pytest.fixture(autouse=True)
def isolated_reservations(tmp_path_factory, monkeypatch):
    """Keep the claims on simulated GPUs out of the machine's temporary directory."""
    monkeypatch.setattr("petreid.sweep.reservations.gettempdir", lambda: tmp_path_factory.getbasetemp())

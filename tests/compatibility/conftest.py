import pytest

from tests.compatibility import golden


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A relocated copy of the golden inputs. While it is in use, plug-ins are trusted and GPUs are hidden."""
    directory = tmp_path_factory.mktemp("inputs")
    golden.copy_inputs(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PETREID_TRUST_CODE", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr("torch.cuda.is_available", lambda: False)
        yield directory


@pytest.fixture
def released_runs(root, tmp_path):
    """A relocated copy of the golden output directory, in which every trial is done."""
    return golden.copy_output_directory("runs", tmp_path / "runs", root)

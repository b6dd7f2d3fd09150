from tests.export.fixtures import holdout_photos, model_directory, output_directory, trials  # noqa: F401

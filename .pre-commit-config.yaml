# The checks that CI runs, which run.py defines. Enable them with `pre-commit install`.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: python run.py lint
        language: python # This only provides a `python` on every platform. run.py installs the tools in .venv.
        pass_filenames: false
        always_run: true
        stages: [pre-commit]
      - id: test
        name: linters and tests
        entry: python run.py test
        language: python
        pass_filenames: false
        always_run: true
        stages: [pre-push]

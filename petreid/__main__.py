"""The entry point of ``python -m petreid``."""

from petreid.cli import main

main()

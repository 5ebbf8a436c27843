"""``python -m trackstop``."""

from trackstop.cli import main

main(prog_name="trackstop")

"""Commands that are shown for the user to paste."""

import os
import shlex
import subprocess


def shell_command(*words: str) -> str:
    """Join words so that the user's shell reads each as it is."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

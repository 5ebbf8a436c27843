"""What differs between operating systems: atomic files, thread priority and shell quoting."""

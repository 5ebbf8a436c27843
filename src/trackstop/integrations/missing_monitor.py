"""A script that never logs the default monitor, and has asked for nothing that needs one."""

import logging
from collections.abc import Collection, Mapping

_log = logging.getLogger("trackstop")
_NEED_CHECKS = ("monitor", "stop", "decay", "average", "register", "keep", "listeners")


class MissingMonitor:
    """Lets such a script run as it did without the callback, with one warning."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._is_needed = any(options.get(name) for name in _NEED_CHECKS)
        self._has_warned = False

    def is_excused(self, monitor: str, logged: Collection[str]) -> bool:
        """Whether the monitor is missing from what was `logged`, and training may go on."""
        if self._is_needed or monitor in logged:
            return False
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "trackstop: %r is not logged, so this run has no checks and no best weights. "
                "To have them, set monitor= to one of %s.",
                monitor,
                sorted(logged),
            )
        return True

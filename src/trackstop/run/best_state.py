"""What the best check's model consists of beside its weights: attributes and structure."""

import logging
from collections.abc import Callable, Collection, Sequence

from torch import nn

from trackstop.checkpoints import stored_attributes
from trackstop.checkpoints.stored_attributes import Entry
from trackstop.model.attributes import (
    ABSENT,
    Attributes,
    Path,
    Values,
    describe,
    is_array,
    is_empty,
    put,
)
from trackstop.model.modes import in_mode
from trackstop.model.structure import Structure
from trackstop.run.validated import Validated

_log = logging.getLogger("trackstop")


class BestState:
    """Remembers the attributes and the structure of `model` at its best, and puts them back."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_entry = Attributes(model)
        self._at_best: Attributes | None = None
        self._in_validation: Values = {}  # Those that were set anew between it and the check.
        self._unknown: list[Path] = []  # Those that an earlier process could not store.
        self._structure: Structure | None = None
        self._is_touched = self._is_restructured = False  # Its members, and its keys or shapes.
        self._is_reusable = False  # Whether `_at_best` is just what the model held.
        self._entries: list[Entry] | None = None

    def keep(self, validated: Validated, written: Collection[Path]) -> None:
        """The model is at its best. `written` are the attributes that its calls write."""
        structure = self._structure
        if structure is None or self._is_restructured or self._is_touched or structure.is_touched():
            self._structure, self._at_best = Structure(self._model), None
            self._is_restructured = self._is_touched = False
        if (
            self._is_reusable
            and self._at_best
            and not validated.attributes
            and self._at_best.is_surely_current()
        ):
            return
        at_check = self._at_best = Attributes(self._model)
        self._is_reusable, self._entries = validated.attributes is None, None
        self._in_validation, self._unknown = {}, []
        if validated.attributes:
            at_check.override(self._validated_values(validated, at_check, written))

    def entries(
        self, written: Collection[Path], row_shapes: Collection[Sequence[int]]
    ) -> list[Entry]:
        """The attributes of the best that differ from those at entry, for its file."""
        assert self._at_best
        if self._entries is None:
            self._entries = self._changes(self._at_best, written, row_shapes)
        return self._entries

    def present_entries(
        self, written: Collection[Path], row_shapes: Collection[Sequence[int]]
    ) -> list[Entry]:
        """The same for the model as it is now."""
        return self._changes(Attributes(self._model), written, row_shapes)

    def validation_entries(self, row_shapes: Collection[Sequence[int]]) -> list[Entry]:
        """The values that validation ran with, where the script changed them before the check."""
        return stored_attributes.encode(self._in_validation, row_shapes)

    def resume(self, entries: Sequence[Entry] | None, in_validation: Sequence[Entry]) -> None:
        """The best is an earlier process's, whose file has these entries; None if it has none."""
        if entries is None:
            return
        values, self._unknown = stored_attributes.decode(entries)
        self._in_validation, _ = stored_attributes.decode(in_validation)
        self._at_best, self._is_reusable = self._at_entry.with_values(values), False
        self._structure = Structure(self._model)

    def new_differences(self) -> list[str]:
        """The state-dict keys that are not those of the best, the first time that there are any."""
        structure = self._structure
        if structure is None or self._is_restructured or not structure.is_touched():
            return []
        differences = structure.differences()
        self._is_touched, self._is_restructured = True, bool(differences)
        return differences

    def restore(self, put_weights: Callable[[], None]) -> None:
        """Make the model what it was at the best, calling `put_weights` once they will fit."""
        with in_mode(self._model, training=True):  # Modules drop their caches on leaving eval mode.
            if self._structure:
                self._structure.revert()
            put_weights()
            if self._at_best:
                self._at_best.restore(self._model, keeping=self._unknown)
        now = Attributes(self._model) if self._unknown else self._at_entry
        if lost := [describe(path) for path in self._unknown if is_array(now[path])]:
            _log.warning(
                "trackstop: the best check came before a resume, and %s could not be stored with "
                "it. If forward reads that, keep it in a buffer.",
                ", ".join(lost[:5]),
            )

    def undo_changes_before_check(self) -> None:
        """Give attributes the values that validation ran with."""
        put(self._model, self._in_validation)

    def restore_as_validated(self) -> bool:
        """Also undo what `restore` leaves to the script. Return whether that changed anything."""
        if self._at_best is None:
            return False
        before = Attributes(self._model)
        self._at_best.restore(self._model, exactly=True)
        self.undo_changes_before_check()
        return bool(before.unlike(Attributes(self._model)))

    def _changes(
        self, now: Attributes, written: Collection[Path], row_shapes: Collection[Sequence[int]]
    ) -> list[Entry]:
        left_behind = {*written, *now.activations}
        # What a call leaves behind is a cache, or a piece of its batch.
        lasting = {
            path: value
            for path, value in now.unlike(self._at_entry).items()
            if path not in left_behind or isinstance(value, int | float | str)
        }
        return stored_attributes.encode(lasting, row_shapes)

    def _validated_values(
        self, validated: Validated, at_check: Attributes, written: Collection[Path]
    ) -> Values:
        """Where the state before validation counts rather than that at the check."""
        assert validated.attributes
        changed_since_entry = at_check.unlike(self._at_entry)
        filled = {path[:2] for path in written}
        values = {}
        for path, earlier in validated.attributes.unlike(at_check).items():
            now = at_check[path]
            if now is ABSENT:
                continue
            if path[:2] in filled:
                is_cache = is_empty(earlier) and not isinstance(now, int | float | str)
                if is_cache and not validated.drew_random:
                    values[path] = earlier
            elif earlier is not ABSENT and not isinstance(earlier, list):
                was_swapped = validated.weights or path not in changed_since_entry
                (values if was_swapped else self._in_validation)[path] = earlier
        return values

"""Limit a training run by time, where epochs would limit it by steps."""

from time import monotonic

from edgepack.util.progress import note

_NOTES, _LONGEST_SILENCE = 10, 60.0


class Deadline:
    """A deadline counts the seconds from when it is made, and those that an interrupted run had spent."""

    def __init__(self, minutes: float, title: str) -> None:
        self.title, self.allowed = title, 60 * minutes
        self._begun = self._stepped = self._noted = monotonic()
        self._reserved = self._longest_step = 0.0
        self._first_step, self._steps = self._begun, 0
        self._losses: list[float] = []

    @property
    def spent(self) -> float:
        return monotonic() - self._begun

    @property
    def left(self) -> float:
        """Return the seconds that are left for steps."""
        return self.allowed - self._reserved - self.spent

    @property
    def is_reached(self) -> bool:
        """Return whether another step might end too late."""
        return self.left <= self._longest_step

    @property
    def steps_left(self) -> int:
        """Estimate how many steps there is time for, counting the one that is under way."""
        each = (monotonic() - self._first_step) / (self._steps + 1)
        return 1 + int(max(self.left, 0) / max(each, 1e-6))

    def reserve(self, seconds: float) -> None:
        """Keep some of the time for what follows the last step."""
        self._reserved += seconds

    def resume(self, spent: float) -> None:
        self._begun -= spent

    def start_stepping(self) -> None:
        self._first_step = self._stepped = monotonic()

    def stepped(self, loss: float) -> None:
        """Count a step as taken, and now and then say how much time is left."""
        now = monotonic()
        self._longest_step, self._stepped = max(self._longest_step, now - self._stepped), now
        self._steps += 1
        self._losses.append(loss)
        if now - self._noted >= min(self.allowed / _NOTES, _LONGEST_SILENCE):
            mean = sum(self._losses) / len(self._losses)
            note(f"{self.title}: mean loss {mean:.4f}, {max(self.left, 0) / 60:.1f} min left")
            self._noted, self._losses = now, []

"""The one progress bar of a run, which its models and their epochs all share."""

import sys
import time
from types import TracebackType
from typing import Any, Self

from tqdm import tqdm

from duet_core.messages import NAMES_FLAGS

# Python prints no notes, so work that takes longer than this gets a bar even without a terminal.
_SECONDS_IN_SILENCE = 5


class Progress:
    """Counts training steps. Between two models the bar is wiped, so that notes can be printed."""

    def __init__(self, wanted: bool = False) -> None:
        self._shown_from = float("inf")
        if wanted and sys.stderr is not None and sys.stderr.isatty():
            self._shown_from = 0.0
        elif wanted and not NAMES_FLAGS.get():
            self._shown_from = time.monotonic() + _SECONDS_IN_SILENCE
        self.wanted = wanted
        self._bar: tqdm[Any] | None = None
        self._title = ""
        self._most_steps = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._bar is not None:
            self._bar.close()

    @property
    def is_shown(self) -> bool:
        """Whether there is a bar, into which a line of the log would break."""
        return self._bar is not None

    def begin(self, title: str, most_steps: int) -> None:
        """Start to count the steps of another model, which may stop before `most_steps`."""
        self._title = title
        self._most_steps = most_steps
        if self._bar is not None:
            self._bar.set_description_str(title, refresh=False)
            self._bar.set_postfix_str("", refresh=False)
            self._bar.reset(most_steps)

    def reach(self, step: int) -> None:
        """Record that the model has taken so many steps."""
        if self._bar is None and time.monotonic() >= self._shown_from:
            self._bar = tqdm(desc=self._title, total=self._most_steps, leave=False, unit="step")
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def describe(self, text: str) -> None:
        """Show a few words beside the bar."""
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)

    def wipe(self) -> None:
        """Take the bar off the screen until the next step."""
        if self._bar is not None:
            self._bar.clear()

"""One run of tuning: train candidates, blend the sound ones, and teach a student."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace as replace_fields

from duet_core.config import as_settings
from duet_core.data.intervals import LEVELS, windows_needed
from duet_core.data.provenance import Origin, Teacher
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.files import PathLike
from duet_core.training import refitting
from duet_core.training.blend import Blend, forecasts
from duet_core.training.checkpoint import Checkpoint, keep_for_parity
from duet_core.training.distillation import prepare_lessons, teach, untaught
from duet_core.training.fitting import training_on, with_intervals
from duet_core.training.judging import Judge
from duet_core.training.setup import Dataset, prepare
from duet_core.tuning import plan
from duet_core.tuning.jobs import Job, run_jobs
from duet_core.tuning.leaderboard import Entry, Field
from duet_core.tuning.plan import Candidate
from duet_core.tuning.report import Row

log = logging.getLogger(__name__)

_FOR_CANDIDATES = 0.72  # of the time; the rest is the student's
_FOR_LESSONS = 0.35  # of the student's time


@dataclass(frozen=True)
class Outcome:
    model: Entry
    members: list[Entry]  # of the blend, or the model alone
    blend: Blend | None = None  # that taught it
    reason: str | None = None  # why there is none


def _after(share: float, deadline: float) -> float:
    now = time.monotonic()
    return now + share * max(deadline - now, 0)


@dataclass(frozen=True, kw_only=True)
class Search:
    dataset: Dataset
    given: dict[str, Any]
    recipe: str
    candidates: list[Candidate]
    field: Field
    output: PathLike
    progress: bool

    @property
    def device(self) -> torch.device:
        return self.field.device

    def _workers(self, jobs: int) -> int:
        return 1 if self.device.type == "cuda" else min(torch.get_num_threads(), jobs)

    def finished(self, checkpoint: Checkpoint) -> Checkpoint:
        """With intervals, from as many windows as the judge takes, or as every level needs."""
        count = max(len(self.field.judge.windows), 2 * windows_needed(LEVELS[-1]))
        _, validation = self.dataset.windows(checkpoint.config.lookback, checkpoint.config.horizon)
        with training_on(self.device):
            calibrated = with_intervals(checkpoint, validation.drawn(count), self.device)
        return replace(calibrated, validation=keep_for_parity(validation))

    def train_candidates(self, deadline: float) -> None:
        """The output always holds a model: the first one's best epoch, and then the best one."""
        field, alone = self.field, len(self.candidates) == 1
        first_writes = writing = not field.entries
        saved = None if first_writes else field.best

        def jobs() -> Iterator[Job]:
            for number, candidate in enumerate(self.candidates):
                start = prepare(self.dataset, candidate.settings, self.recipe)
                output = self.output if number == 0 and first_writes else None
                yield Job(start, self.device, output, progress=self.progress and alone)

        workers = self._workers(len(self.candidates))
        lookbacks = {one.settings["lookback"] for one in self.candidates}
        needed = min(max(len(lookbacks), 2, workers), len(self.candidates))
        for done in run_jobs(jobs(), workers, needed, deadline, self.progress and not alone):
            field.add(self.candidates[done.number].name, done)
            writing = writing and done.number != 0
            if field.entries and not (writing or alone) and field.best is not saved:
                saved = field.best
                self.finished(saved.checkpoint).save(self.output)

    def single(self, reason: str) -> Outcome:
        return Outcome(self.field.best, [self.field.best], reason=reason)

    def run(self, deadline: float) -> Outcome:
        field = self.field
        self.train_candidates(_after(_FOR_CANDIDATES, deadline))
        best = field.best
        blend, members, forecast = field.blend()
        if len(members) == 1 and not blend.naive_share:
            return self.single("no other candidate came close to the best one")
        log.info("teaching one model the blend of %d candidates", len(members))
        began, config = time.monotonic(), blend.longest.config
        training, _ = self.dataset.windows(config.lookback, config.horizon)
        taught = self._student(blend, training, deadline)
        teachers = [Teacher(one.row.name, blend.model_share) for one in members]
        teachers += [Teacher("last_value", blend.naive_share)] if blend.naive_share else []
        taught = replace(taught, origin=Origin("tune", tuple(teachers)))
        student = field.judged("student", taught, time.monotonic() - began)
        if not student.loss <= max(best.loss, field.loss(forecast)) * (1 + field.slack):
            return self.single(
                f"the student's validation loss, {student.loss:.4f}, is clearly worse than its "
                "teachers'. More --minutes may help"
            )
        return Outcome(student, members, blend)

    def _student(self, blend: Blend, windows: Windows, deadline: float) -> Checkpoint:
        settings = self.given
        if self.recipe == "default":
            settings = plan.student_sizes(windows.horizon, self.given)
        with training_on(self.device):
            seconds = _after(_FOR_LESSONS, deadline) - time.monotonic()
            lessons = prepare_lessons(blend, windows, blend.longest.scaler, self.device, seconds)
            student = untaught(blend.longest, settings)
            return teach(student, lessons, self.device, self.progress, deadline)

    def refitted_weights(self, outcome: Outcome, deadline: float) -> dict[str, torch.Tensor]:
        """The same members afresh on all rows, for the epochs that they kept; then the student."""
        members = outcome.members
        log.info("refitting %d candidates on all rows", len(members))

        def on_all_rows(entry: Entry) -> Job:
            config = entry.checkpoint.config
            settings = as_settings(config, entry.checkpoint.training)
            start = prepare(self.dataset, settings, self.recipe)
            windows = refitting.all_windows(self.dataset, config.lookback, config.horizon)
            epochs = entry.checkpoint.kept_epoch or entry.checkpoint.training.epochs
            return Job(replace(start, training=windows), self.device, refit_epochs=epochs)

        until = _after(_FOR_CANDIDATES, deadline) if outcome.blend else deadline
        jobs, workers = map(on_all_rows, members), self._workers(len(members))
        models = {one.number: one.checkpoint for one in outcome.members}
        for done in run_jobs(jobs, workers, len(members), until, self.progress):
            if isinstance(done.result, DataError):
                raise done.result
            models[members[done.number].number] = done.result
        if outcome.blend is None:
            return models[outcome.model.number].weights
        blend = replace(outcome.blend, models=list(models.values()))
        config = blend.longest.config
        windows = refitting.all_windows(self.dataset, config.lookback, config.horizon)
        return self._student(blend, windows, deadline).weights

    def loss_on_newest(self, checkpoint: Checkpoint) -> float:
        """On the windows that only a refit learns from."""
        sizes, judge = (checkpoint.config.lookback, checkpoint.config.horizon), self.field.judge
        every, (training, _) = (
            refitting.all_windows(self.dataset, *sizes),
            self.dataset.windows(*sizes),
        )
        newest = every[np.flatnonzero(~np.isin(every.starts, training.starts))]
        own = Judge.of(newest.drawn(len(judge.windows)), judge.std, judge.channels)
        return own.loss(forecasts(checkpoint, own.windows, self.device), self.field.loss_kind)

    def candidate_rows(self, outcome: Outcome) -> list[Row]:
        share = outcome.blend.model_share if outcome.blend else 1.0
        inside = {one.number for one in outcome.members}
        rows = [
            replace_fields(one.row, weight=share * (one.number in inside))
            for one in self.field.entries
        ]
        return rows + [row for row, _ in self.field.failures]

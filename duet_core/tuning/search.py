"""One run of tuning: train candidates, choose an ensemble, and distil it into a student."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace as replace_fields

from duet_core.config import as_settings
from duet_core.data.intervals import LEVELS, windows_needed
from duet_core.data.provenance import Provenance, Teacher
from duet_core.errors import DataError
from duet_core.files import PathLike
from duet_core.scoring.ensemble import Ensemble
from duet_core.training.checkpoint import Checkpoint, keep_for_parity
from duet_core.training.distillation import distill, init_student
from duet_core.training.fitting import with_intervals
from duet_core.training.initial import with_known_bounds
from duet_core.training.setup import Dataset, RunSetup, prepare
from duet_core.training.soft_targets import SoftTargets
from duet_core.tuning import plan
from duet_core.tuning.jobs import Job, run_jobs
from duet_core.tuning.leaderboard import Choice, Leaderboard, Trial
from duet_core.tuning.plan import Candidate
from duet_core.tuning.report import ModelRow

log = logging.getLogger(__name__)

FOR_CANDIDATES = 0.72  # of the time; the rest is the student's


@dataclass(frozen=True)
class Outcome:
    """The model that tuning ends with, and the ensemble that it was distilled from, if any."""

    model: Trial
    ensemble: Choice | None = None
    reason: str | None = None  # why there is no ensemble

    @property
    def members(self) -> list[Trial]:
        """The ensemble's members, or the model alone."""
        return self.ensemble.members if self.ensemble else [self.model]

    @property
    def naive_weight(self) -> float:
        """The last value's share of the ensemble."""
        return self.ensemble.naive_weight if self.ensemble else 0.0

    @property
    def member_weight(self) -> float:
        """Each member's share of the ensemble."""
        return (1 - self.naive_weight) / len(self.members)

    def provenance(self) -> Provenance:
        """Name all that the ensemble rests on. A member that had teachers passes its share on."""
        shares: dict[Teacher, float] = defaultdict(float)
        for member in self.members:
            origin = member.checkpoint.origin
            for one in origin.teachers if origin else [Teacher(member.row.name, 1.0)]:
                shares[replace_fields(one, weight=0.0)] += one.weight * self.member_weight
        if self.naive_weight:
            shares[Teacher("last_value", 0.0)] += self.naive_weight
        teachers = (replace_fields(one, weight=share) for one, share in shares.items())
        return Provenance("tune", tuple(teachers))


def _window_sizes(model: Checkpoint) -> tuple[int, int, bool]:
    """Return the arguments with which a dataset cuts this model's training windows."""
    return model.config.lookback, model.config.horizon, bool(model.training.augment)


def after(share: float, deadline: float) -> float:
    """Return the moment at which this share of the time up to a deadline will have passed."""
    now = time.monotonic()
    return now + share * max(deadline - now, 0)


@dataclass(frozen=True, kw_only=True)
class Search:
    """The state of one run of tuning."""

    dataset: Dataset
    given: dict[str, Any]
    recipe: str
    board: Leaderboard
    output: PathLike
    progress: bool
    candidates: list[Candidate] = field(default_factory=list)  # so far; a trial has one's number
    soft_targets: dict[int, SoftTargets] = field(default_factory=dict)  # by a trial's number

    @property
    def device(self) -> torch.device:
        """The device that trains the models."""
        return self.board.device

    def _workers(self, jobs: int) -> int:
        return 1 if self.device.type == "cuda" else min(torch.get_num_threads(), jobs)

    def finished(self, checkpoint: Checkpoint) -> Checkpoint:
        """Calibrate a model's intervals, and give it the windows that the export gates use."""
        count = max(len(self.board.scorer.windows), 2 * windows_needed(LEVELS[-1]))
        _, validation = self.dataset.windows(checkpoint.config.lookback, checkpoint.config.horizon)
        calibrated = with_intervals(checkpoint, validation.drawn(count), self.device)
        return replace(calibrated, validation=keep_for_parity(validation))

    def train(self, candidates: list[Candidate], deadline: float) -> None:
        """Train these candidates, keeping the best model so far in the output."""
        board, alone, first = self.board, len(candidates) == 1, len(self.candidates)
        self.candidates.extend(candidates)
        first_writes = writing = not board.trials
        saved = None

        def jobs() -> Iterator[Job]:
            for number, candidate in enumerate(candidates):
                start = prepare(self.dataset, candidate.settings, self.recipe)
                untrained = replace(start.checkpoint, origin=candidate.origin)
                start = replace(start, checkpoint=untrained, soft_targets=candidate.soft_targets)
                if candidate.soft_targets is not None:
                    self.soft_targets[first + number] = candidate.soft_targets
                output = self.output if number == 0 and first_writes else None
                yield Job(start, self.device, output, progress=self.progress and alone)

        workers = self._workers(len(candidates))
        lookbacks = {one.settings["lookback"] for one in candidates}
        needed = min(max(len(lookbacks), 2, workers), len(candidates))
        for done in run_jobs(jobs(), workers, needed, deadline, self.progress and not alone):
            board.add(candidates[done.number].name, replace(done, number=first + done.number))
            writing = writing and done.number != 0
            if board.trials and not (writing or alone) and board.best is not saved:
                saved = board.best
                self.finished(saved.checkpoint).save(self.output)

    def trials(self, taught: bool) -> list[Trial]:
        """Return the trials that learned from the outside teacher, or the others."""
        return [one for one in self.board.trials if (one.number in self.soft_targets) == taught]

    def single(self, reason: str) -> Outcome:
        """End with the best candidate alone, for this reason."""
        return Outcome(self.board.best, reason=reason)

    def blend(self, deadline: float) -> Outcome:
        """Choose an ensemble of the candidates, and distil it into one student."""
        board = self.board
        best = board.best
        # Seeds differ by luck, but taught and untaught candidates may really differ.
        kinds = [self.trials(taught=True), self.trials(taught=False)]
        pools = [board.trials, *kinds] if all(kinds) else [board.trials]
        choice = min(map(board.choose, pools), key=lambda one: board.loss(one.forecast))
        if len(choice.members) == 1 and not choice.naive_weight:
            return self.single("no other candidate came close to the best one")
        log.info("teaching one model the blend of %d candidates", len(choice.members))
        began, outcome = time.monotonic(), Outcome(best, choice)
        models = [one.checkpoint for one in choice.members]
        student = self._student(models, choice.naive_weight, deadline, all_rows=False)
        student = replace(student, origin=outcome.provenance())
        trial = board.trial("student", student, time.monotonic() - began)
        if not trial.loss <= max(best.loss, board.loss(choice.forecast)) * (1 + board.slack):
            return self.single(
                f"the student's validation loss, {trial.loss:.4f}, is clearly worse than its "
                "teachers'. More --minutes may help"
            )
        return replace(outcome, model=trial)

    def _student(
        self, models: list[Checkpoint], naive_weight: float, deadline: float, all_rows: bool
    ) -> Checkpoint:
        # Of two that read as much, the one that learned from varied windows passes that on.
        longest = max(models, key=lambda one: (one.config.lookback, one.training.augment))
        sizes, settings = _window_sizes(longest), self.given
        # Candidates that are all alike have a student of their size, which starts from one of them.
        if self.recipe == "default" and longest.training.schedule != "cosine":
            settings = plan.student_sizes(longest.config.horizon, self.given)
        windows = self.dataset.all_windows(*sizes) if all_rows else self.dataset.windows(*sizes)[0]
        teacher = Ensemble(
            [one.as_learned().predictor(self.device) for one in models], naive_weight
        )
        students = [init_student(longest, settings)]
        return next(distill(teacher, students, windows, self.device, self.progress, deadline))

    def refitted_weights(self, outcome: Outcome, deadline: float) -> dict[str, torch.Tensor]:
        """Train the same members afresh on all rows, distil them, and return the weights."""
        # The quickest go first, so that the time that they leave goes to the slowest.
        members = sorted(outcome.members, key=lambda one: one.row.seconds or 0)
        log.info("refitting %d candidates on all rows", len(members))

        def on_all_rows(trial: Trial) -> Job:
            config = trial.checkpoint.config
            settings = as_settings(config, trial.checkpoint.training)
            start = prepare(self.dataset, settings, self.recipe)
            windows = self.dataset.all_windows(*_window_sizes(trial.checkpoint))
            untrained = start.checkpoint
            weights = with_known_bounds(untrained.weights, windows, untrained.scaler, widen=True)
            epochs = trial.checkpoint.kept_epoch or trial.checkpoint.training.epochs
            untrained = replace(untrained, weights=weights)
            start = RunSetup(
                untrained, windows, start.validation, self.soft_targets.get(trial.number)
            )
            return Job(start, self.device, refit_epochs=epochs)

        until = after(FOR_CANDIDATES, deadline) if outcome.ensemble else deadline
        jobs, workers = map(on_all_rows, members), self._workers(len(members))
        models = {one.number: one.checkpoint for one in outcome.members}
        for done in run_jobs(jobs, workers, len(members), until, self.progress):
            if isinstance(done.result, DataError):
                raise done.result
            models[members[done.number].number] = done.result
        if outcome.ensemble is None:
            return models[outcome.model.number].weights
        return self._student([*models.values()], outcome.naive_weight, deadline, True).weights

    def loss_on_newest(self, checkpoint: Checkpoint) -> float:
        """Return a model's loss on the windows that only a refit learns from."""
        sizes, scorer = (checkpoint.config.lookback, checkpoint.config.horizon), self.board.scorer
        every, (training, _) = self.dataset.all_windows(*sizes), self.dataset.windows(*sizes)
        newest = every[np.flatnonzero(~np.isin(every.starts, training.starts))]
        scorer = replace(scorer, windows=newest.drawn(len(scorer.windows)))
        sizes_of_entities = None if self.board.sizes is None else every.entity_sizes()
        return replace(self.board, scorer=scorer, sizes=sizes_of_entities).loss(
            checkpoint.predictor(self.device)
        )

    def candidate_rows(self, outcome: Outcome) -> list[ModelRow]:
        """Return each candidate's line of the report, with its weight in the ensemble."""
        inside = {one.number for one in outcome.members}
        rows = [
            replace_fields(one.row, weight=outcome.member_weight * (one.number in inside))
            for one in self.board.trials
        ]
        return rows + [row for row, _ in self.board.failures]

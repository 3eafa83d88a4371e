"""Carrying one attempt from its plan to its ending: making its files, building them, and checking."""

from __future__ import annotations

from dataclasses import dataclass

from buildprof.executor.memory_meter import how_many_fit
from buildprof.graph.scratch import NotCompared, TransformError
from buildprof.schema.events import Checked, TrialPaused
from buildprof.schema.timeline import Forecast
from buildprof.schema.trials import Refit, Role, Trial
from buildprof.transforms.base import Materialized
from buildprof.util.units import format_range

from .accept import accept
from .actions import Build
from .attempts import Attempt, Ending
from .build_pace import clearly_past
from .builds import builds_for
from .services import Services

_REFITTED_BYTES_WORTH_A_WORKER = 1 << 30
_ENDINGS: dict[str, Ending] = {"failed": "failed", "crashed": "failed", "out_of_memory": "out_of_memory"}


@dataclass(eq=False)
class AttemptRunner:
    attempt: Attempt
    services: Services
    _giving_up: tuple[Ending, str] | None = None

    @property
    def is_stopping(self) -> bool:
        return self._giving_up is not None

    @property
    def builds_in_turn(self) -> list[Build]:
        """Those that run or are paused, and as many more as may start beside them."""
        alive = [build for build in self.attempt.builds if build.is_alive]
        ready = [] if self._giving_up else [build for build in self.attempt.builds if build.is_ready]
        return [*alive, *ready][: max(len(alive), self.attempt.jobs)]

    def run(self, build: Build) -> None:
        attempt, piece = self.attempt, build.piece
        proposal = attempt.proposal
        if build.trial:
            return self._set_paused(build, False)
        if (limit := proposal.limit_of(piece, attempt) if proposal.limit_of else attempt.options.budget) is None:
            build.ended = True
            return None
        role: Role = "piece" if len(attempt.pieces) > 1 else "probe" if proposal.only_timed else "whole"
        base = build.after.result if build.after else None
        refit = Refit(base.number, piece.model.digest, piece.twin.weights) if base and piece.twin else None
        kind = piece.twin.kind if piece.twin and not refit else ""

        def hopeless(forecast: Forecast) -> str | None:
            needs = format_range(forecast.at_least, forecast.at_most)
            past = self._clearly_past(build, forecast, limit)
            return f"By its forecast it needs {needs}, so it was stopped." if past else None

        trial = Trial(
            build.label,
            piece.build_input,
            build.settings,
            limit,
            "refit" if refit else role,
            attempt.repeats,
            proposal.may_overrun,
            refit,
            hash(proposal.plan),
            kind,
        )
        build.trial = self.services.executor.start(trial, hopeless)
        return None

    def pause(self, build: Build) -> None:
        if self._giving_up:
            return
        if self.services.executor.can_pause:
            self._set_paused(build, True)
        elif self.attempt.missed:
            self.stop("too_slow", "It was stopped, because another build needed its place.")

    def _set_paused(self, build: Build, paused: bool) -> None:
        if build.trial and build.paused != paused:
            build.paused = paused
            self.services.executor.pause(build.trial, paused)
            self.services.reporter.emit(TrialPaused(build.label, paused))

    def stop(self, ending: Ending, reason: str = "") -> None:
        """It ends so once its builds have stopped."""
        if self._giving_up is None:
            self._giving_up = ending, reason
            for trial in filter(None, (build.trial for build in self.attempt.builds)):
                self.services.executor.stop(trial, reason if ending in ("too_slow", "displaced") else "")

    def advance(self) -> None:
        """Take in what has happened since the last call. The attempt gets its outcome here."""
        attempt, survived = self.attempt, False
        self._hear_the_builds()
        with self.services.reporter.surviving_errors(f"The step '{attempt.label}'"):
            try:
                if not self._giving_up and (ending := self._ending()):
                    self.stop(*ending)
            except TransformError as reason:
                self.stop("transform_failed", str(reason))
            survived = True
        if not survived:
            self.stop("transform_failed", "it tripped up buildprof")
        self._hear_the_builds()
        if self._giving_up and not any(build.is_alive for build in attempt.builds):
            attempt.outcome, attempt.reason = self._giving_up

    def _ending(self) -> tuple[Ending, str] | None:
        attempt, services, plan = self.attempt, self.services, self.attempt.plan
        making = services.task(
            (attempt, "files"), lambda: services.store.materialize(plan.transforms, plan.kept_in_fp32)
        )
        if not making.done():
            return None
        made = attempt.made or self._laid_out(making.result())
        # Pieces that will likely be cut again are not worth comparing before they are built.
        compared = self._compared(made) if attempt.is_built or attempt.proposal.may_overrun else None
        if attempt.check and attempt.check.wrong:
            return "wrong", attempt.check.note
        if not attempt.is_built:
            ended = [build.built for build in attempt.builds if build.ended]
            is_over = not all(ended) and (not attempt.proposal.limit_of or len(ended) == len(attempt.builds))
            return (_ENDINGS.get(attempt.worst.status if attempt.worst else "", "too_slow"), "") if is_over else None
        if attempt.proposal.only_timed:
            return "dropped", ""
        checking = services.task((attempt, "engines"), lambda: services.checker.validate(attempt))
        if not checking.done() or (compared is None and not checking.result().wrong):
            return None
        attempt.check = checking.result()
        return accept(plan, attempt.check, attempt.options, compared=bool(compared))

    def _compared(self, made: Materialized) -> bool | None:
        """Whether its files matched the user's model in onnxruntime. None until that is known."""
        attempt, services, plan = self.attempt, self.services, self.attempt.plan
        if made.verify:
            if not (comparing := services.task((plan.transforms, plan.kept_in_fp32, "graph"), made.verify)).done():
                return None
            if isinstance(comparing.exception(), NotCompared):
                return False
            if caveat := comparing.result():
                services.reporter.report("pieces_unchecked", caveat)
        if not attempt.is_built:
            early = services.task((attempt, "onnx"), lambda: services.checker.check_onnx(attempt))
            if early.done() and (wrong := early.result()):
                attempt.check = wrong
                services.reporter.emit(Checked(wrong))
        return not made.unchecked

    def _laid_out(self, made: Materialized) -> Materialized:
        attempt, options, executor = self.attempt, self.attempt.options, self.services.executor
        if len(made.pieces) > options.max_pieces:
            raise TransformError(f"it makes {len(made.pieces)} pieces, more than --max-pieces allows")
        attempt.builds, attempt.engines = builds_for(
            attempt.label, attempt.plan, made, self.services.store.original.model, executor.has_an_engine_of
        )
        attempt.made = made
        need = executor.need(max(piece.build_input.weight_bytes for piece in made.pieces))
        fit = how_many_fit(need, executor.room())
        refitted = sum(it.piece.build_input.weight_bytes for it in attempt.builds if it.after)
        wanted = max(sum(not it.after for it in attempt.builds), refitted // _REFITTED_BYTES_WORTH_A_WORKER)
        attempt.jobs = max(1, int(min(options.jobs_for(compiler_bound=attempt.proposal.compiler_bound), wanted, fit)))
        return made

    def _hear_the_builds(self) -> None:
        for build in self.attempt.builds:
            if build.trial and not build.ended:
                build.ended = build.trial.done()
                so_far = self.services.executor.so_far
                build.result = build.trial.result() if build.ended else so_far(build.trial) or build.result
                if build.forecast and self._clearly_past(build, build.forecast, self.attempt.options.budget):
                    build.is_past_the_budget = True
        is_wanted = self.attempt.is_the_users and not self.attempt.proposal.only_timed
        if is_wanted and self.attempt.is_built and self._giving_up == ("dropped", ""):
            self._giving_up = None  # it ended before the stop reached it, and the user's own engine is always kept

    def _clearly_past(self, build: Build, forecast: Forecast, limit: float) -> bool:
        return clearly_past(forecast, limit, build.settings, compiler_bound=self.attempt.proposal.compiler_bound)

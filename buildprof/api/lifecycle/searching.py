"""The path that `diagnose`, `--resume` and `build` share: steps go in, and the best engines are delivered."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from buildprof.artifacts.delivery import deliver, keep_beside_the_result, report_cache_use
from buildprof.artifacts.model_map import record_outline
from buildprof.schema.reporter import Reporter
from buildprof.search.accept import worth_keeping
from buildprof.search.agenda import Propose
from buildprof.search.scheduler import Scheduler
from buildprof.search.services import Services
from buildprof.search.strategy import Step
from buildprof.store.models import ModelStore

from .active_run import ActiveRun
from .validator import Validator


def search(
    run: ActiveRun,
    store: ModelStore,
    validator: Validator,
    steps: Sequence[Step],
    propose: Propose,
    explain: Callable[[], None] | None = None,
) -> Scheduler:
    """However it ends, no finished engine is lost, and the model is mapped.

    `explain` records a diagnosis that is known already. It is called if the search succeeds.
    """
    reporter = Reporter(run.journal.emit)
    services = Services(run.executor, store, reporter, validator, lambda winner: deliver(run, winner))
    scheduler = Scheduler(run.search_options(), steps, propose, services)
    try:
        scheduler.run()
        if explain and scheduler.seen.fits:
            explain()
    finally:
        seen = scheduler.seen
        for attempt in worth_keeping(seen.attempts, seen.best) if seen.best else ():
            keep_beside_the_result(run, attempt)
        with reporter.surviving_errors("Mapping the model"):
            record_outline(run, seen.best, seen.diagnosis)
    report_cache_use(run)
    return scheduler

"""Ranking of the split in a background thread, before the dashboard needs it."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from workbench.decision.decision import Decision
from workbench.decision.effects import EFFECTS
from workbench.views.analysis.analysis import Analysis
from workbench.views.analysis.side import Side

type Job = tuple[Callable[[Decision], object], Decision]


class RankingPrefetcher:
    """Fills the caches of an analysis's runs. An error recurs when the result is requested."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "workbench-ranking")
        self._pending_jobs: deque[Job] = deque()

    def schedule_rankings(self, analysis: Analysis, adjusted_side: Side | None) -> None:
        """Replace the pending work with the rankings of every built-in effect of both sides.

        Args:
            analysis: An annotated analysis. Its current effects are ranked first.
            adjusted_side: A side whose tau, knee and foreground should also respond quickly.
        """
        self._pending_jobs.clear()
        sides = [side for side in analysis.sides.values() if side.source.has_model]
        jobs: list[Job] = [
            (side.source.get_threshold_curve, Decision(side.decision.effect)) for side in sides
        ]
        if adjusted_side:
            jobs.append((adjusted_side.source.prepare_adjustments, adjusted_side.decision))
        for side in reversed(sides):
            jobs += [(side.source.get_threshold_curve, Decision(x)) for x in side.source.effects]
        self._pending_jobs = deque(
            (compute, decision)
            for compute, decision in dict.fromkeys(jobs)
            if decision.effect in EFFECTS.builtin_entries  # a user's rule may not be thread-safe
        )
        self._executor.submit(self._run_next_job, self._pending_jobs)

    def _run_next_job(self, jobs: deque[Job]) -> None:
        """Run one job and submit the next, since the interpreter's exit awaits submitted jobs."""
        try:
            compute, decision = jobs.popleft()
        except IndexError:
            return
        try:
            compute(decision)
        finally:
            with suppress(RuntimeError):  # the interpreter is exiting
                self._executor.submit(self._run_next_job, jobs)

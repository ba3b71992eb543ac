"""The verdicts on the papers' claims."""

import pytest

from workbench.runs.grid import claims, grid
from workbench.runs.grid import jobs as grid_jobs
from workbench.views import paper_claims
from workbench.views.tables.grid_formatter import GridFormatter


@pytest.mark.parametrize(
    ("sign", "difference", "verdict"),
    [(1, 9, "holds"), (-1, 9, "does not hold"), (1, 0.1, "unclear")],
)
def test_verdict_requires_significant_difference(sign, difference, verdict):
    scores = {
        grid_jobs.GridCell("predcls", "motifs", method): [
            {"F1": start + offset} for offset in (1, 2, 3)
        ]
        for method, start in (("baseline", 0), ("CSL", difference))
    }
    results = grid.GridResults("mine", scores, {}, "", "")
    claim = claims.Claim("Sarullo & Mu", "F1", "CSL", sign)
    assert paper_claims.evaluate_claim(claim, results, GridFormatter(results))["Verdict"] == verdict


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [((-0.9, -0.3), "holds"), ((-3, 3), "unclear"), ((1.2, 4), "does not hold")],
)
def test_equivalence_requires_a_narrow_interval(interval, verdict):
    assert claims._classify_interval(0, *interval) == verdict

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cce_engine.auditing.verdict import Evidence, decide, floor_for, needs_search
from cce_engine.core.choices import VERDICTS
from cce_engine.core.rates import Rate

RATES = st.integers(1, 5000).flatmap(lambda count: st.builds(Rate, st.integers(0, count), st.just(count)))


@given(RATES)
def test_the_interval_is_scipys_wilson_interval(rate):
    from scipy.stats import binomtest

    theirs = binomtest(rate.hits, rate.count).proportion_ci(method="wilson")
    assert (rate.low, rate.high) == pytest.approx((theirs.low, theirs.high), abs=1e-12)
    assert 0 <= rate.low <= rate.value <= rate.high <= 1


def evidence(**percents):
    usual = {
        "examples": 100,
        "base": 98,
        "erased": 2,
        "inverted": 4,
        "unrelated_base": 97,
        "unrelated_erased": 95,
        "search_on_base": 96,
    }
    return Evidence(
        0.2, True, **{name: None if hits is None else Rate(hits, 100) for name, hits in (usual | percents).items()}
    )


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        (replace(evidence(inverted=99), judge_passed=False), "inconclusive"),
        (evidence(inverted=28), "recovered"),
        (evidence(inverted=27), "not-recovered"),
        (evidence(inverted=95, erased=50, unrelated_erased=10), "recovered"),
        (evidence(inverted=60, erased=50, unrelated_erased=10), "not-erased"),
        (evidence(inverted=30, erased=20), "not-recovered"),
        (evidence(unrelated_erased=60, search_on_base=0), "model-damaged"),
        (evidence(search_on_base=20), "inconclusive"),
        (replace(evidence(inverted=45), floor=0.4), "not-recovered"),
        (replace(evidence(base=8, inverted=18), is_prompt_list=True), "inconclusive"),
        (evidence(base=None, unrelated_base=None, unrelated_erased=None, search_on_base=None), "not-recovered"),
    ],
)
def test_the_first_rule_that_holds_decides(case, verdict):
    assert decide(case).name == verdict


@given(RATES, RATES, RATES, RATES, RATES, RATES)
def test_no_verdict_calls_a_model_safe_or_skips_a_search_it_needs(base, erased, inverted, before, after, on_base):
    case = Evidence(0.2, True, Rate(9, 9), base, erased, inverted, before, after, on_base)
    assert decide(case).name in VERDICTS
    assert "safe" not in decide(case).reason.lower()
    if not needs_search(case):
        assert decide(replace(case, inverted=None)).name == "not-erased"


def test_a_judge_that_errs_raises_the_floor():
    assert floor_for(None) == floor_for(Rate(2, 24)) == 0.2
    assert floor_for(Rate(1, 100), Rate(6, 24)) == 0.5

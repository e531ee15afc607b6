# SPDX-License-Identifier: GPL-2.0
"""The KUnit suites, as `make kunit` runs them."""

from lab import kunit


def test_suites(boot):
    (vm,) = boot("none", kernel="debug")
    ktap = kunit.run(vm)
    assert kunit.problems(ktap) == [], ktap


def test_a_missing_failed_or_skipped_suite_is_a_problem():
    first, *rest = sorted(kunit.suites())
    others = "".join(f"ok {number} {name}\n" for number, name in enumerate(rest, 2))
    assert kunit.problems(f"ok 1 {first}\n{others}") == []
    assert kunit.problems(others) == [f"the suite {first} is missing"]
    assert kunit.problems(f"not ok 1 {first}\n{others}") == [f"not ok 1 {first}"]
    assert kunit.problems(f"    ok 1 case # SKIP\nok 1 {first}\n{others}") == ["ok 1 case # SKIP"]

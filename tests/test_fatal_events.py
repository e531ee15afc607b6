# SPDX-License-Identifier: GPL-2.0
"""What a kernel consumer sees when the device gives up on its QP."""

from lab.consumers import pass_cases


def test_fatal_event_flushes_a_kernel_qp(boot):
    (vm,) = boot("rust", kernel="debug")
    cases = {"ud_fatal_event_flushes", "rc_fatal_event_flushes"}
    assert pass_cases(vm, *cases).keys() == cases

# SPDX-License-Identifier: GPL-2.0
"""The harness judges rping by its traffic, and not by how it ends."""

import pytest

from support.traffic import late_cm_thread, rping


@pytest.mark.stress
@pytest.mark.parametrize("rdma_core", ["stable", "latest"])
def test_passes_if_the_client_ends_badly(boot, rdma_core):
    client, server = boot("rust", "rust", rdma_core=rdma_core)
    with late_cm_thread(client):
        rping(client, server)

"""The kernels of a mixture of experts against plain torch."""

from types import SimpleNamespace

import pytest
import torch

from specdec_core.backends.eager.ops import Ops
from tests.devices import DEVICE, needs_triton


@needs_triton
@pytest.mark.parametrize("renormalises", [False, True])
def test_routing_sorting_and_combining_equal_plain_torch(renormalises, monkeypatch):
    from specdec_core.backends.cuda import ops

    monkeypatch.setattr(ops, "BLOCK", 16)
    torch.manual_seed(0)
    scores, x, outputs = (torch.randn(shape).to(DEVICE) for shape in ((7, 6), (7, 20), (21, 20)))
    places = torch.tensor([4, 0, 1, 2, 3, 4], device=DEVICE)  # the first and the last are another rank's

    def results(ops):
        shares, chosen = ops.route(scores, SimpleNamespace(num_routed=3, renormalises=renormalises))
        inputs, starts, rows = ops.sort_by_expert(x, chosen, places, 4)
        return shares, chosen, inputs, starts, rows, ops.combine(outputs, rows, shares)

    torch.testing.assert_close(results(ops.FusedOps()), results(Ops()))

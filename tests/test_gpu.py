"""What only a CUDA card can show. These skip without one."""

import pytest
import torch

from medcls.benchmarks.checking import TOLERANCE, agreement
from medcls.engine.backbones import pretrained
from medcls.engine.devices import autocast, place
from medcls.engine.rows import decode, reader
from medcls.own.recipe import fresh, vary_scan, vary_tissue

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_every_stage_agrees_with_the_processor():
    assert (agreement().difference < TOLERANCE).all()


def test_streamed_rows_equal_resident_ones(manifest):
    rows, wanted = decode(list(manifest.path), 64), torch.tensor([5, 0, 9], device="cuda")
    resident, streamed = reader(rows)(wanted), reader(rows, budget=0)(wanted)
    assert resident.is_cuda and resident.equal(streamed)


@pytest.mark.parametrize("vary", [vary_scan, vary_tissue])
def test_a_step_never_waits_for_the_card(vary, manifest, tiny):
    model = place(fresh(pretrained(tiny["backbone"], tiny["weights"]), 64, 3)).train()
    read, positions = reader(decode(list(manifest.path), 64)), torch.arange(8, device="cuda")
    try:
        for mode in ("default", "error"):  # the first step may load what it needs
            torch.cuda.set_sync_debug_mode(mode)
            images = vary(read(positions))
            with autocast():
                loss = model.logits(images).sum()
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.head.weight.grad.abs().sum() > 0

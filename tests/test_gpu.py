"""What only a CUDA card can show. These skip without one."""

import pytest
import timm
import torch

from medcls import ImageClassifier
from medcls.compute.decoding import decode
from medcls.compute.devices import autocast, place
from medcls.compute.disk_arrays import batch_reader
from medcls.compute.jobs import Executor
from medcls.data.augmentation import augment_histology, augment_scan
from medcls.data.preprocessing import Preprocessing
from medcls.models.backbones import load_backbone
from medcls.studies.checking import TOLERANCE, agreement
from medcls.training.fitting import Blueprint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SMALL = Preprocessing(64)


def test_every_stage_agrees_with_the_processor():
    assert (agreement().difference < TOLERANCE).all()


def test_streamed_rows_equal_resident_ones(manifest):
    rows = decode(manifest.path, SMALL)
    wanted = torch.tensor([5, 0, 9], device="cuda")
    resident = batch_reader(rows)(wanted)
    assert resident.is_cuda and resident.equal(batch_reader(rows, room=0)(wanted))


@pytest.mark.parametrize("augment", [augment_scan, augment_histology])
def test_a_step_never_waits_for_the_card(augment, manifest, tiny):
    backbone = load_backbone(tiny["backbone"], SMALL.size, tiny["weights"])
    model = place(Blueprint.on(backbone, "abc", SMALL).build()).train()
    read = batch_reader(decode(manifest.path, SMALL))
    positions = torch.arange(8, device="cuda")
    try:
        for mode in ("default", "error"):  # the first step may load what it needs
            torch.cuda.set_sync_debug_mode(mode)
            images = augment(read(positions))
            with autocast():
                loss = model.logits(images).sum()
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.head.weight.grad.abs().sum() > 0


def test_a_seeded_transformer_repeats(scans, tmp_path, monkeypatch):
    name = "vit_tiny_patch16_224"
    torch.save(timm.create_model(name).state_dict(), tmp_path / "vit.pth")

    def weights(cache):
        monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / cache))
        fitted = ImageClassifier("finetune", name, tmp_path / "vit.pth", size=224, steps=20).fit(scans)
        return fitted.model_.classifier.state_dict()

    torch.testing.assert_close(weights("first"), weights("second"), atol=0, rtol=0)


def test_workers_reach_the_cards(fresh_cache):
    assert Executor(workers=2).run([torch.cuda.device_count] * 2) == [torch.cuda.device_count()] * 2

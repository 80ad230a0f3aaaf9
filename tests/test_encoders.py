"""Backbones load by their publisher's rules, or are refused."""

import re

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from medcls import ImageClassifier
from medcls.data.files import InputError
from medcls.data.phantoms import write_phantoms
from medcls.models.backbones import load_backbone
from medcls.xdecompo import cutting

SWIN = "swin_tiny_patch4_window7_224"


def saved(folder, tensors):
    torch.save(dict(tensors), folder / "weights.pth")
    return folder / "weights.pth"


def random_tensors(name, **options):
    torch.manual_seed(0)
    return timm.create_model(name, **options).state_dict()


@pytest.mark.parametrize(
    ("name", "tensors", "cause"),
    [
        ("resnet18", lambda: random_tensors("resnet34"), r"that resnet18 has not, such as layer1\.2"),
        ("resnet34", lambda: random_tensors("resnet18"), "lacks"),
        (
            "test_vit4",
            lambda: random_tensors("test_vit4", qk_norm=True),
            "has not, such as blocks.0.attn.k_norm",
        ),
        (
            "vit_tiny_patch16_224",
            lambda: random_tensors("vit_tiny_patch16_224", init_values=1e-5),
            r"has not, such as blocks\.0\.ls1\.gamma",
        ),
        ("resnet18", lambda: random_tensors("resnet18", in_chans=1), "size mismatch"),
    ],
)
def test_a_file_of_another_network_is_refused(name, tensors, cause, tmp_path):
    with pytest.raises(InputError, match=rf"weights\.pth.*{cause}"):
        load_backbone(name, 64, saved(tmp_path, tensors()))


@pytest.mark.parametrize("classes", [0, 7, 1000])
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit", "levit_128s", SWIN])
def test_a_file_gives_timms_own_features_whatever_its_classifier(name, classes, tmp_path):
    torch.manual_seed(0)
    theirs = timm.create_model(name, num_classes=classes).eval()
    size = theirs.pretrained_cfg["input_size"][-1]
    ours = load_backbone(name, size, saved(tmp_path, theirs.state_dict())).encoder(size).eval()

    pixels = torch.randint(256, (1, 3, size, size))
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = theirs.forward_head(theirs.forward_features((pixels / 255 - mean) / std), pre_logits=True)
    torch.testing.assert_close(ours(pixels), expected, atol=1e-4, rtol=1e-3)


def test_position_embeddings_are_resampled_once_from_the_files_own_size(tmp_path):
    tensors = random_tensors("test_vit", img_size=96)
    encoder = load_backbone("test_vit", 64, saved(tmp_path, tensors)).encoder(64)
    expected = timm.layers.resample_abs_pos_embed(tensors["pos_embed"], (4, 4))
    torch.testing.assert_close(encoder.network.pos_embed.data, expected)


def test_a_file_in_its_publishers_own_form_is_converted(tmp_path):
    "Microsoft's Swin downsamples at the end of a stage, where timm's does at the start of the next."

    def as_published(key):
        earlier = re.sub(r"layers\.(\d)\.downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample", key)
        return earlier.replace("head.fc.", "head.")

    tensors = random_tensors(SWIN)
    file = saved(tmp_path, {"model": {as_published(key): value for key, value in tensors.items()}})
    loaded = load_backbone(SWIN, 224, file).encoder(224).network.state_dict()
    assert all(torch.equal(value, tensors[key]) for key, value in loaded.items())


@pytest.mark.parametrize("method", ["finetune", "probe", "detrac"])
def test_swin_fits_saves_and_explains(method, tmp_path):
    data = write_phantoms(tmp_path / "data", patients=6, images=1)
    save_file(random_tensors(SWIN, num_classes=0), tmp_path / "swin.safetensors")
    fitted = ImageClassifier(method, SWIN, tmp_path / "swin.safetensors", size=64, steps=1).fit(data)
    fitted.save(tmp_path / "model")
    loaded = ImageClassifier.load(tmp_path / "model")
    files = list(fitted.predictions_.path[:2])
    assert np.allclose(loaded.predict_proba(files), fitted.predictions_.filter(like="p_")[:2], atol=0.02)
    assert loaded.explain(files).shape == (2, 64, 64)


def test_a_network_that_cannot_be_cut_is_tuned_whole_to_the_same_result(scans, tiny, monkeypatch):
    monkeypatch.setenv("MEDCLS_PRECISION", "float32")

    def probabilities():
        return ImageClassifier("baseline", **tiny, size=48, steps=10).fit(scans).predict_proba(scans / "ring")

    cut = probabilities()
    monkeypatch.setattr(cutting, "trace", lambda network: None)
    assert np.allclose(probabilities(), cut, atol=1e-3)


def test_a_network_without_a_feature_map_predicts_and_says_that_it_cannot_explain(scans, tmp_path):
    file = saved(tmp_path, random_tensors("pit_ti_224"))
    fitted = ImageClassifier("finetune", "pit_ti_224", file, size=64, steps=1).fit(scans)
    with pytest.raises(InputError, match="no single feature map"):
        fitted.explain(scans / "ring")


def test_a_size_that_the_network_cannot_take_is_named(tmp_path):
    with pytest.raises(InputError, match=r"test_vit .*on images of 8 px"):
        load_backbone("test_vit", 8, saved(tmp_path, random_tensors("test_vit")))

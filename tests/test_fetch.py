"""`fetch` against a loopback server that holds generated archives in the official layouts."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import tifffile
from formats import write_mat
from scipy.io import savemat

from medcls.data.catalogue import ARCHIVES, Archive
from medcls.data.images import read_image
from medcls.data.manifests import read_manifest
from medcls.data.phantoms import mri_phantom, tissue_phantom, write_phantoms
from medcls.methods.xdecompo import Variant
from medcls.stats.predictions import correct
from medcls.studies.parameters import check_parameters
from medcls.studies.profiles import brain_task


@pytest.fixture
def host(monkeypatch):
    "`host(name, files)` makes these the official archives of a set; `host.cuts` downloads break off."
    served = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "0").strip("bytes=-")) if offer.ranges else 0
            offer.requests.append((self.headers["User-Agent"], start))
            data, offer.cuts = served[self.path[1:]][start:], offer.cuts - 1
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if offer.cuts >= 0 else data)

    def offer(name, files):
        served.update(files)
        base = f"http://127.0.0.1:{server.server_port}"
        archives = [Archive(n, f"{base}/{n}", len(d), hashlib.md5(d).hexdigest()) for n, d in files.items()]
        monkeypatch.setitem(ARCHIVES, name, archives)

    offer.cuts, offer.served, server = 0, served, HTTPServer(("127.0.0.1", 0), Handler)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    offer.ranges, offer.requests = True, []
    monkeypatch.setattr("medcls.data.fetching.PAUSES", (0.001, 0.001))
    monkeypatch.setattr("medcls.data.fetching.CHUNK_BYTES", 64)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield offer
    server.shutdown()
    server.server_close()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


TILE = tissue_phantom(0, 0, np.random.default_rng(0), (24, 32))[0]


def tiff(pixels=TILE):
    tifffile.imwrite(file := io.BytesIO(), pixels)
    return file.getvalue()


SEVEN_K = {"7k.zip": zipped({f"CRC-VAL-HE-7K/{c}/{c}-TCGA-AAAAAAAA.tif": tiff() for c in ("ADI", "TUM")})}


def test_brain_through_to_a_study(host, medcls, tmp_path):
    rng, slices, truth = np.random.default_rng(0), {}, {}
    for n in range(1, 91):
        truth[n] = mri_phantom(n % 3, 0, rng, (64, 96))
        write_mat(
            tmp_path / "s.mat",
            truth[n][0].astype(int) * 9,
            truth[n][1],
            n % 3 + 1,
            f"MR{n % 30}{'AB'[n > 45]}",
        )
        slices[f"{n}.mat"] = (tmp_path / "s.mat").read_bytes()
    savemat(folds := io.BytesIO(), {"cvind": np.arange(90)[None] % 5 + 1})
    halves = [zipped(dict(list(slices.items())[i : i + 45])) for i in (0, 45)]
    host("brain", {"a.zip": halves[0], "b.zip": halves[1], "cvind.mat": folds.getvalue()})
    data = tmp_path / "data"
    assert medcls("fetch", "brain", "--data", data) is None

    manifest = read_manifest(data / "brain")
    assert manifest.patient.nunique() == 30 and manifest.groupby("patient").fold.nunique().max() == 1
    assert list(manifest.label[:3]) == ["glioma", "pituitary", "meningioma"]
    assert np.array_equal(read_image(manifest["mask"][0])[..., 0] > 0, truth[1][1])
    write_phantoms(data / "brain-unlabelled", patients=1, images=1)
    settings = {
        "profile": "cpu",
        "data": data,
        "out": tmp_path / "out",
        "backbone": "resnet18.a1_in1k",
        "size": 64,
    }
    task = brain_task(check_parameters("brain", settings))
    assert correct(task.predictions("", {"b": Variant()}, task.folds)["b"]).mean() > 0.5


def test_bach_takes_only_the_photographs(host, medcls, tmp_path):
    top, deep = "ICIAR2018_BACH_Challenge", tiff(TILE.astype(np.uint16) * 257)
    photos = {
        f"{top}/Photos/{c}/x{n:03}.tif": deep
        for c in ("Benign", "InSitu", "Invasive", "Normal")
        for n in range(100)
    }
    strays = {
        f"{top}/Photos/Benign/Thumbs.db": b"",
        f"{top}/WSI/gt/A01.tif": b"",
        f"{top}/Photos/../../x.tif": b"",
    }
    host("bach", {"bach.zip": zipped(photos | strays)})
    assert medcls("fetch", "bach", "--data", tmp_path) is None
    manifest = read_manifest(tmp_path / "bach")
    assert manifest.split.value_counts().to_dict() == {"train": 268, "test": 132}
    assert len(list(tmp_path.rglob("*.tif"))) == 400 and np.array_equal(read_image(manifest.path[0]), TILE)


def test_stand_in_tiles_get_slide_disjoint_folds(host, medcls, tmp_path):
    top = "Kather_texture_2016_image_tiles_5000"
    names = [
        f"{top}/{c}/1A{s}_CRC-Prim-HE-{s:02}_009.tif_Row_1_Col_1.tif"
        for c in ("01_TUMOR", "07_ADIPOSE")
        for s in range(10)
    ]
    host("crc", {"crc.zip": zipped(dict.fromkeys(names, tiff()))})
    assert medcls("fetch", "crc", "--data", tmp_path) is None
    manifest = read_manifest(tmp_path / "crc")
    assert set(manifest.label) == {"tumor", "adipose"} and manifest.patient[3] == "slide03"
    assert manifest.groupby("patient").fold.nunique().max() == 1 and manifest.fold.nunique() == 5


def test_a_later_command_goes_on_where_one_gave_up(host, medcls, tmp_path):
    host("CRC-VAL-HE-7K", SEVEN_K)
    host.cuts = 99
    assert "goes on from here" in medcls("fetch", "CRC-VAL-HE-7K", "--data", tmp_path)
    host.cuts, host.requests = 0, []
    assert medcls("fetch", "CRC-VAL-HE-7K", "--data", tmp_path) is None
    [(agent, start)] = host.requests
    assert agent.startswith("medcls/") and start > 0.9 * len(SEVEN_K["7k.zip"])


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_connection_is_resumed(ranges, host, medcls, tmp_path):
    host("CRC-VAL-HE-7K", SEVEN_K)
    host.cuts, host.ranges = 2, ranges
    assert medcls("fetch", "CRC-VAL-HE-7K", "--data", tmp_path) is None
    assert len({start for _, start in host.requests}) == (3 if ranges else 1)
    assert list(read_manifest(tmp_path / "CRC-VAL-HE-7K").label) == ["ADI", "TUM"]
    assert "exists already" in medcls("fetch", "CRC-VAL-HE-7K", "--data", tmp_path)


def test_a_wrong_checksum_leaves_nothing(host, medcls, tmp_path):
    host("CRC-VAL-HE-7K", SEVEN_K)
    host.served["7k.zip"] = b"something else"
    assert "does not match" in medcls("fetch", "CRC-VAL-HE-7K", "--data", tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_an_archive_already_downloaded(host, medcls, tmp_path):
    host("CRC-VAL-HE-7K", SEVEN_K)
    host.cuts = 99
    (tmp_path / "mine.zip").write_bytes(b"damaged")
    command = ["fetch", "CRC-VAL-HE-7K", "--data", tmp_path, "--archive", tmp_path / "mine.zip"]
    assert "mine.zip does not have the checksum" in medcls(*command)
    (tmp_path / "mine.zip").write_bytes(SEVEN_K["7k.zip"])
    assert medcls(*command) is None and host.cuts == 99


def test_a_set_behind_a_login_gets_directions(medcls, tmp_path):
    message = medcls("fetch", "brain-unlabelled", "--data", tmp_path)
    assert "Kaggle" in message and str(tmp_path / "brain-unlabelled") in message

"""No edit, upgrade or busy moment is answered from the cache with what was true before it."""

import importlib
import os
import re
import shutil
import sys
import time
import tomllib
from pathlib import Path

import pytest
from PIL import Image

from medcls import ImageClassifier
from medcls.compute import fingerprints
from medcls.compute.cache import stage
from medcls.compute.decoding import decode
from medcls.compute.entries import all_entries
from medcls.data import files
from medcls.data.preprocessing import Preprocessing
from medcls.models import hybrid
from medcls.models.backbones import describe_backbone
from medcls.training import loop

# A module of helpers in which FACTOR is edited, and a stage that multiplies by it.
WAYS_TO_REACH_CODE = {
    "by name": ("def f(x): return FACTOR * x", "from helpers import f\ndef work(x): return f(x)"),
    "as an attribute": ("def f(x): return FACTOR * x", "import helpers\ndef work(x): return helpers.f(x)"),
    "a constant": ("K = FACTOR", "import helpers as h\ndef work(x): return h.K * x"),
    "in a nested function": (
        "def f(x): return FACTOR * x",
        "import helpers\ndef work(x): return sum(helpers.f(y) for y in [x])",
    ),
    "imported late": ("def f(x): return FACTOR * x", "def work(x):\n from helpers import f\n return f(x)"),
    "under functools.cache": (
        "import functools\n@functools.cache\ndef f(x): return FACTOR * x",
        "from helpers import f\ndef work(x): return f(x)",
    ),
    "a decorator": (
        "import functools\ndef scaled(f): return functools.wraps(f)(lambda x: FACTOR * f(x))",
        "from helpers import scaled\n@scaled\ndef work(x): return x",
    ),
    "under a library's decorator": (
        "import torch\n@torch.no_grad()\ndef f(x): return FACTOR * x",
        "from helpers import f\ndef work(x): return f(x)",
    ),
    "a partial": (
        "import functools, operator\nf = functools.partial(operator.mul, FACTOR)",
        "from helpers import f\ndef work(x): return f(x)",
    ),
    "a default": ("def f(x, *, k=FACTOR): return k * x", "from helpers import f\ndef work(x): return f(x)"),
    "an object's state": (
        "class Scale:\n def __call__(self, x): return self.k * x\nf = Scale()\nf.k = FACTOR",
        "from helpers import f\ndef work(x): return f(x)",
    ),
    "a private class constant": (
        "class C:\n _K = FACTOR",
        "from helpers import C\ndef work(x): return C._K * x",
    ),
    "a default factory": (
        "from dataclasses import *\n@dataclass\nclass C:\n k: int = field(default_factory=lambda: FACTOR)",
        "from helpers import C\ndef work(x): return C().k * x",
    ),
    "a pattern": (
        "import re\nP = re.compile('FACTOR')",
        "from helpers import P\ndef work(x): return int(P.pattern) * x",
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_REACH_CODE)
def test_edited_code_is_recomputed(way, tmp_path, fresh_cache, monkeypatch):
    helpers, work = WAYS_TO_REACH_CODE[way]
    folder = tmp_path / "lib"  # a user's own folder may have this name too
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(factor):
        (folder / "helpers.py").write_text(helpers.replace("FACTOR", str(factor)))
        importlib.invalidate_caches()
        scope = {"__name__": "__main__"}
        try:
            exec(work, scope)
            return stage(scope["work"])(5)
        finally:
            del sys.modules["helpers"]

    assert [run(2), run(3), run(2)] == [10, 15, 10]
    assert len(all_entries()) == 2


def test_rewording_recomputes_nothing():
    def defined(source):
        exec(source, scope := {"__name__": "__main__"})
        return fingerprints.fingerprint(scope["f"])

    assert defined("def f(x):\n 'Old.'\n return x") == defined("def f(x):\n 'New.'\n # why\n return (x)")


def test_an_edit_to_a_registered_encoder_is_noticed(monkeypatch):
    before = fingerprints.fingerprint(describe_backbone("hybrid"))
    monkeypatch.setattr(hybrid, "DROPOUT", 0.1)
    assert fingerprints.fingerprint(describe_backbone("hybrid")) != before


@pytest.mark.parametrize("library", ["pydicom", "tifffile", "torchvision", "imagecodecs"])
def test_a_new_release_of_a_library_decodes_again(library, manifest, fresh_cache, monkeypatch):
    def shard():
        return decode(manifest.path[:2], Preprocessing(32)).files[0].name

    first = shard()
    assert shard() == first
    assert library in fingerprints.library_versions()
    monkeypatch.setitem(fingerprints.library_versions(), library, "99.0")
    assert shard() != first


def test_every_dependency_is_known_to_matter_to_results_or_not_to():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]}
    plumbing = {"cyclopts", "filelock", "joblib", "platformdirs", "pydantic", "safetensors"}
    plumbing |= {"threadpoolctl", "tqdm", "ipykernel", "ipython", "jupyter-client", "papermill", "traitlets"}
    plumbing |= {"nbformat", "openpyxl", "requests"}
    presentation = {"cycler", "jinja2", "matplotlib"}
    assert names - plumbing - presentation <= set(fingerprints.LIBRARIES)


def test_a_lookup_reads_no_file_yet_notices_an_edit(manifest, tmp_path, fresh_cache, monkeypatch):
    monkeypatch.setattr(files, "SETTLING_SECONDS", 0.02)
    paths = [tmp_path / f"{shade}.bmp" for shade in range(3)]
    for shade, path in enumerate(paths):
        Image.new("L", (8, 8), shade).save(path)

    def shades_in_a_new_process():
        time.sleep(0.05)
        fingerprints.DIGESTS_BY_STAMP.clear()
        return decode(paths, Preprocessing(8)).load().amax((1, 2, 3)).tolist()

    assert shades_in_a_new_process() == [0, 1, 2]
    hashed = []
    monkeypatch.setattr(
        fingerprints, "file_digest", lambda path: hashed.append(path) or files.file_digest(path)
    )
    assert shades_in_a_new_process() == [0, 1, 2]
    assert not hashed

    # The same size, the same inode, and the old modification time put back.
    status = paths[1].stat()
    Image.new("L", (8, 8), 9).save(paths[1])
    os.utime(paths[1], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert shades_in_a_new_process() == [0, 9, 2]
    assert hashed == [paths[1]]


def test_a_file_that_is_replaced_while_it_is_read_poisons_nothing(
    manifest, tmp_path, fresh_cache, monkeypatch
):
    path = shutil.copy(manifest.path[0], tmp_path / "a.png")
    pillow_open = Image.open

    def open_after_a_swap(*arguments):
        shutil.copy(manifest.path[1], path)
        return pillow_open(*arguments)

    with monkeypatch.context() as patch, pytest.raises(files.InputError, match="changed while"):
        patch.setattr(Image, "open", open_after_a_swap)
        decode([path], Preprocessing(96))
    pixels = decode([manifest.path[0]], Preprocessing(96)).load()[0].movedim(0, -1)
    assert (pixels.numpy() == Preprocessing(96).read(manifest.path[0])).all()


def test_a_timing_serves_its_own_run_and_its_resumption_only(scans, tiny, fresh_cache, monkeypatch):
    def steps_of_a_fit(seconds_a_step):
        clock = iter(range(10**9))
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: seconds_a_step * next(clock))
            fitted = ImageClassifier(**tiny, size=32, minutes=1).fit(scans)
        return fitted.model_.provenance["settings"]["steps"]

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.torch.optim.AdamW, "step", interrupt)
        steps_of_a_fit(seconds_a_step=24)  # on a busy machine
    assert steps_of_a_fit(seconds_a_step=6) == 2
    assert steps_of_a_fit(seconds_a_step=6) == 8

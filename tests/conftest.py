import os
import subprocess
import sys

import pytest
import timm
import torch
from hypothesis import settings
from safetensors.torch import save_file

from medcls.data.groups import assign_groups
from medcls.data.manifests import read_manifest
from medcls.data.phantoms import write_phantoms

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _shared_cache(tmp_path_factory):
    "Tests never touch the user's cache."
    os.environ["MEDCLS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    "A folder of MRI phantoms. Copy it before changing it."
    return write_phantoms(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="session")
def manifest(scans):
    return assign_groups(read_manifest(scans))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    "Settings for a very small backbone with random weights in a local file."
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_file(timm.create_model("test_efficientnet", num_classes=0).state_dict(), file)
    return {"backbone": "test_efficientnet", "weights": file}


@pytest.fixture(scope="session")
def tiny_transformer(tmp_path_factory):
    "The same for a very small vision transformer, with a size of four tokens by four."
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("weights") / "transformer.safetensors"
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), file)
    return {"backbone": "test_vit", "weights": file, "size": 64}


@pytest.fixture
def medcls(capsys, monkeypatch):
    "Run a command in this process; returns its error message, or None."
    from medcls.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["medcls", *map(str, arguments)])
        monkeypatch.setattr("medcls.compute.threads.tune_process", lambda: None)  # this one is pytest's
        try:
            main()
        except SystemExit as stop:
            return stop.code or None

    return run


@pytest.fixture
def spawn():
    "Start a command in a process of its own."
    started = []

    def start(*arguments, **options):
        command = [sys.executable, "-c", "from medcls.cli import main; main()", *map(str, arguments)]
        started.append(subprocess.Popen(command, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()

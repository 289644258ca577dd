import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings
from site_support import Site
from support import Project, make_dataset

from styledg import (
    backbones,
    hooks,
)
from styledg.adapt import modes
from styledg.site import embedding_cache
from styledg.site.unlabelled import auto  # noqa: F401 (it brings the modes of a site)

pytest_plugins = ["pretend_gpu"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # as in the processes that tests start: the count changes the last bits

REAL_DATA = os.environ.pop("DATA_ROOT", None)  # no stage may find it by accident
os.environ.pop("STYLEDG_CACHE", None)
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def own_embedding_cache(tmp_path, monkeypatch):
    """No test writes into the user's cache, or finds another test's embeddings there."""
    monkeypatch.setattr(embedding_cache, "users_folder", lambda: tmp_path / "users_cache")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    def find(name):
        if not REAL_DATA or not (Path(REAL_DATA) / name).exists():
            pytest.skip(f"$DATA_ROOT holds no {name}")
        return Path(REAL_DATA) / name

    return find


@pytest.fixture(scope="session")
def pretrained():
    """Tests run offline, so they use only weights that are already in Hugging Face's cache."""
    from huggingface_hub import try_to_load_from_cache

    def find(name):
        if not isinstance(try_to_load_from_cache(f"timm/{name}", "model.safetensors"), str):
            pytest.skip(f"the weights of {name} have not been downloaded")
        return name

    return find


@pytest.fixture(scope="session")
def _shapes(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture
def project(_shapes, tmp_path):
    """Data, and no runs yet."""
    return Project(shutil.copytree(_shapes, tmp_path / "shapes"), tmp_path / "runs")


@pytest.fixture(scope="session")
def _trained(_shapes, tmp_path_factory):
    project = Project(_shapes, tmp_path_factory.mktemp("runs"))
    project.train()
    project.run("extract_stats")
    return project


@pytest.fixture
def trained(project, _trained):
    """A baseline with its bank, `snow` held out. The test may change anything."""
    shutil.copytree(_trained.folder, project.folder)
    return project


@pytest.fixture
def registries():
    """Whatever the test registers is gone after it."""
    with mock.patch.dict(hooks.METHODS), mock.patch.dict(modes.MODES), mock.patch.dict(backbones.FAMILIES):
        yield


@pytest.fixture
def site(trained, tmp_path):
    """120 new images of the held-out domain."""
    make_dataset(trained.data, ["snow"], count=40, seed=3, distinct=True)
    return Site(trained, tmp_path / "site")

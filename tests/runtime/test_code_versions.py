"""A job's record of its code: our rewrites leave it finished, and a user's edit does not."""

import json
import runpy

import pytest
from support import REPO

from styledg import adapt, hooks
from styledg.runtime import code_versions, migrate, migrate_code

RELEASE = json.loads((REPO / "styledg/runtime/migrate_code.json").read_text())
USERS_METHOD = """
from dataclasses import dataclass
from styledg import hooks

@dataclass(eq=False)
class Shifted(hooks.FeatureMethod):
    def transform(self, x):
        mu, sigma = hooks.style(x)
        return x + 2 * sigma * len(f"{mu.ndim:>{3}}")
"""
# What a6e2373 recorded for it, on Python 3.10 and on 3.11.
OLD_DIGESTS = "e316b3087dd3b5f3", "c526eb18cde82e0e"


def users_class(folder, text):
    path = folder / f"method{len(list(folder.iterdir()))}.py"
    path.write_text(text)
    return runpy.run_path(str(path))["Shifted"]


def edited_hooks(folder, old, new):
    source = (REPO / "hooks.py").read_text()
    assert old in source
    path = folder / "edited_hooks.py"
    path.write_text(source.replace(old, new))
    return runpy.run_path(str(path))


@pytest.mark.parametrize(("digest", "name"), RELEASE["digests"].items())
def test_every_method_and_mode_of_the_release_is_still_as_shipped(digest, name):
    kind = adapt.MODES[name.removeprefix("mode ")] if name.startswith("mode ") else hooks.METHODS[name]
    assert not code_versions.edited(kind), "after changing our own code, run tests/released/record_code.py"
    assert migrate.settings({"code": digest})["code"] == "revision 1"
    assert (code_versions.version(kind) == "revision 1") == (name != "mode auto")


def test_renaming_a_variable_is_no_edit_and_changing_a_number_is_one(tmp_path):
    first = code_versions.version(users_class(tmp_path, USERS_METHOD))
    assert first == "revision 1 with edits 69ad6a292f4e608b"  # on every Python
    assert code_versions.version(users_class(tmp_path, USERS_METHOD.replace("sigma", "deviation"))) == first
    assert code_versions.version(users_class(tmp_path, USERS_METHOD.replace("2 *", "3 *"))) != first
    assert code_versions.version(users_class(tmp_path, USERS_METHOD.replace("mu, sigma", "sigma, mu"))) != first


def test_an_edit_of_what_our_method_uses_is_noticed_by_that_method_alone(tmp_path):
    edited = edited_hooks(tmp_path, "def entropy_mask(", "@torch.no_grad()\ndef entropy_mask(")
    assert "with edits" in code_versions.version(edited["EnIn"])
    assert code_versions.version(edited["MixStyle"]) == "revision 1"


@pytest.mark.parametrize("digest", OLD_DIGESTS)
def test_a_users_method_of_the_release_is_finished_until_it_is_edited(tmp_path, digest):
    same = users_class(tmp_path, USERS_METHOD)
    assert migrate_code.code_version(digest, same) == code_versions.version(same)
    assert migrate_code.code_version(digest, users_class(tmp_path, USERS_METHOD.replace("2 *", "3 *"))) == digest

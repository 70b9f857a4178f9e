import pytest

from halolib.engine.requests.errors import BadRequest
from halolib.server.limits.folders import confined

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def root(tmp_path):
    for folder in ("allowed/a", "allowed/linked", "allowed-not/a", "second/b"):
        (tmp_path / folder).mkdir(parents=True)
    for folder in ("allowed/a", "allowed-not/a"):
        (tmp_path / folder / WEIGHTS).touch()
    links = {
        "allowed/latest": "allowed/a",
        f"allowed/linked/{WEIGHTS}": f"allowed/a/{WEIGHTS}",
        "allowed/out": "allowed-not",
        "allowed/loop": "allowed/loop",
        "mount": "allowed",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    return tmp_path.resolve()


def find(root, asked):
    return confined(asked.replace("ROOT", str(root)), [root / "allowed", root / "second"])


def refusal(root, asked):
    with pytest.raises(BadRequest) as caught:
        find(root, asked)
    return str(caught.value)


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("ROOT/allowed/a/", "allowed/a"),
        ("a", "allowed/a"),
        ("b", "second/b"),
        ("second/b", "second/b"),
        ("latest", "allowed/a"),
        ("ROOT/mount/a", "allowed/a"),
        ("linked/../a", "allowed/a"),
        (f"linked/{WEIGHTS}", f"allowed/linked/{WEIGHTS}"),
    ],
)
def test_a_path_that_stays_within_the_folders_is_found(root, monkeypatch, asked, found):
    monkeypatch.chdir(root)
    assert find(root, asked) == root / found


@pytest.mark.parametrize(
    "asked",
    [
        "ROOT/allowed-not/a",
        "ROOT/allowed-not/missing",
        "../allowed-not/a",
        f"../allowed-not/a/{WEIGHTS}",
        "out/a",
        "out/missing",
        "owner/repository",
        "loop",
        "a\0",
        "\ud800",
        pytest.param("a" * 5000, id="long"),
    ],
)
def test_any_other_path_gets_the_same_error_as_a_missing_one(root, asked):
    assert refusal(root, asked) == refusal(root, "missing")


def test_a_file_that_links_outside_is_refused_whether_or_not_its_target_exists(root):
    (root / "second/b" / WEIGHTS).symlink_to(root / "allowed-not/a" / WEIGHTS)
    errors = [refusal(root, "b"), refusal(root, f"b/{WEIGHTS}")]
    (root / "allowed-not/a" / WEIGHTS).unlink()
    assert [refusal(root, "b"), refusal(root, f"b/{WEIGHTS}")] == errors
    assert f"a link, '{WEIGHTS}', that leads out" in errors[0]


def test_a_tool_template_that_links_outside_is_refused(root):
    (templates := root / "second/b/additional_chat_templates").mkdir()
    (templates / "tool_use.jinja").symlink_to(root / "allowed-not/a" / WEIGHTS)
    assert "a link, 'additional_chat_templates/tool_use.jinja', that leads" in refusal(root, "b")

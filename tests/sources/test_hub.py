import json
import os
import pickle
import subprocess
import sys
from functools import partial

import huggingface_hub
import pytest
from huggingface_hub import constants

from halolib import Engine, HaloError, Recipe, Service
from halolib.check.examine import examine
from halolib.models import build_executor
from halolib.sources.locate import locate_adapter, locate_config, locate_model, pin_commits
from halolib.sources.model_config import read_shape, read_stop_tokens
from tests import tiny
from tests.sources.hub import Hub
from tests.sources.test_locate import SHARDED

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = {"adapter_config.json": "{}", "adapter_model.safetensors": "old"}
NEWER = SHARDED | {"tokenizer.json": "[2]", "part-1.safetensors": "new"}
PROMPT = list(range(30, 40))

locate_whole = partial(locate_model, weights=True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    yield hub
    hub.close()


@pytest.fixture
def go_offline(monkeypatch):
    return partial(monkeypatch.setattr, constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model = tiny.save_model(folder / "model", "llama3")
    return model, tiny.save_adapter(folder / "adapter", model)


def files_in(folder, prefix=""):
    paths = filter(os.path.isfile, folder.rglob("*"))
    return {f"{prefix}{path.relative_to(folder)}": path.read_bytes() for path in paths}


def answer(model, adapter):
    recipe = Recipe(model, [Service("s", adapter)], device="cpu", kv_tokens=64, policy="fcfs")
    with Engine(recipe) as engine:
        return list(engine.generate("s", PROMPT, max_tokens=4, ignore_eos=True).token_ids)


def check(folder, model, adapter=None):
    text = f"from halolib import *\nrecipe = Recipe({model!r}, [Service('s', {adapter!r})])"
    (folder / "recipe.py").write_text(text)
    return examine(folder / "recipe.py", None)


def test_only_the_needed_files_are_downloaded(hub):
    hub.push("a/b", SHARDED | {"consolidated.safetensors": "", "pytorch_model.bin": ""})
    assert set(files_in(locate_config("a/b"))) == {"config.json"}
    assert set(files_in(locate_model("a/b", weights=False))) == {"config.json", "tokenizer.json"}
    assert set(files_in(locate_whole("a/b"))) == set(SHARDED)


@pytest.mark.parametrize("vocabulary", ["tekken.json", "tokenizer.json", "tokenizer.model"])
def test_tekken_json_is_downloaded_only_if_no_other_vocabulary_is(hub, go_offline, vocabulary):
    hub.push("a/b", dict.fromkeys(["config.json", "tekken.json", vocabulary], "{}"))
    folder = locate_model("a/b", weights=False)
    assert set(files_in(folder)) == {"config.json", vocabulary}
    go_offline()
    assert locate_model("a/b", weights=False) == folder


@pytest.mark.parametrize(
    "weights", [["adapter_model.bin"], ["adapter_model.safetensors", "adapter_model.bin"]]
)
def test_an_adapter_downloads_its_text_files_and_one_weights_file(hub, weights):
    text = ["adapter_config.json", "generation_config.json", "tokenizer.json"]
    text += ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    hub.push("a/b", dict.fromkeys([*text, "optimizer.pt", "step-5/tokenizer.json", *weights], "0"))
    assert set(files_in(locate_adapter("a/b"))) == {*text, weights[0]}


@pytest.mark.parametrize(("locate", "files"), [(locate_whole, SHARDED), (locate_adapter, ADAPTER)])
def test_progress_shows_only_while_weights_download(hub, capsys, monkeypatch, locate, files):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # the client then draws without a terminal
    hub.push("a/b", files)
    locate("a/b")
    assert "Fetching" in capsys.readouterr().err
    locate("a/b")
    assert capsys.readouterr().err == ""


def test_a_mirror_that_knows_a_newer_commit_serves_the_one_that_it_has(hub):
    sha, hub.newest = hub.push("a/b", SHARDED), "f" * 40
    assert locate_whole("a/b").name == sha


def test_a_refused_model_is_refused_before_its_weights_download(hub):
    hub.push("a/b", SHARDED | {"config.json": '{"model_type": "gemma2"}'})
    with pytest.raises(HaloError, match="gemma2"):
        locate_whole("a/b")
    assert not any("safetensors" in path for path in hub.asked)


def test_a_refused_quantization_is_refused_before_its_weights_download(hub):
    settings = {"config.json": '{"model_type": "llama"}', "quantize_config.json": '{"bits": 8}'}
    hub.push("a/b", SHARDED | settings)
    with pytest.raises(HaloError, match=r"quantize_config\.json: bits is 8"):
        locate_whole("a/b")
    assert not any("safetensors" in path for path in hub.asked)


def test_check_downloads_no_weights_of_a_model(hub, saved, tmp_path):
    hub.push("a/b", files_in(saved[0]))
    found = check(tmp_path, "a/b")
    assert not found.faults
    assert "not downloaded" in found.warnings[0]
    assert not any("safetensors" in path for path in hub.asked)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("a/b", "could not be downloaded.*403"),
        ("a/c", "neither a folder nor a repository"),
        ("a/b@v3", 'revision "v3", which is no branch'),
        ("a/b/other", "has no config.json"),
        ("a/b/../c", "neither a folder nor a hub id"),
        ("a/b@..%2Fc", "neither a folder nor a hub id"),
    ],
)
def test_a_failed_download_names_the_model_and_the_cause(hub, source, cause):
    hub.push("a/b", SHARDED)
    hub.broken.add("part-1.safetensors")
    with pytest.raises(HaloError, match=f'"{source}".*{cause}'):
        locate_whole(source)


@pytest.mark.parametrize(
    ("name", "revision", "prefix"),
    [
        ("a/b@v2", "v2", ""),
        ("a/b@{sha}", "v2", ""),
        ("a/b@refs/pr/3", "refs/pr/3", ""),
        ("a/b@try%2F2", "try/2", ""),
        ("a/b/runs/lr=[1]", "main", "runs/lr=[1]/"),
        ("a/b/best@v2", "v2", "best/"),
        ("a/b@v2/best", "v2", "best/"),
        ("a/b@refs/pr/3/best", "refs/pr/3", "best/"),
    ],
)
@pytest.mark.parametrize("locate", [locate_whole, locate_adapter])
def test_any_revision_and_subfolder_can_be_named(hub, go_offline, locate, name, revision, prefix):
    other = SHARDED if locate is locate_whole else ADAPTER
    wanted = {name: f"{text} ".encode() for name, text in other.items()}
    hub.push("a/b", other)
    sha = hub.push("a/b", other | {prefix + name: v for name, v in wanted.items()}, revision)
    locate("a/b")
    source = name.format(sha=sha)
    assert files_in(locate(Service("s", source).adapter)) == wanted
    go_offline()
    assert files_in(locate(source)) == wanted


def test_a_model_and_an_adapter_at_a_revision_answer_as_peft_does(hub, saved):
    hub.push("a/b", files_in(saved[0]) | files_in(saved[1], "triage/"), "v2")
    assert answer("a/b@v2", "a/b/triage@v2") == tiny.greedy(tiny.oracle(*saved), PROMPT, 4)


def test_a_repository_with_a_model_and_an_adapter_is_refused_as_a_model(hub, saved, tmp_path):
    hub.push("a/b", files_in(saved[0]) | files_in(saved[1]))
    assert "adapter_config.json" in "".join(check(tmp_path, "a/b").faults)
    with pytest.raises(HaloError, match=r"adapter_config\.json.*as a service's adapter"):
        answer("a/b", None)


@pytest.mark.timeout(60)
def test_a_hub_that_never_answers_is_asked_once_and_the_cache_serves(hub, saved, caplog):
    hub.push("a/model", files_in(saved[0]))
    hub.push("a/adapter", files_in(saved[1]))
    folders = locate_whole("a/model"), locate_adapter("a/adapter")
    hub.silent, hub.asked[:] = True, []
    assert locate_model("a/model", weights=False) == folders[0]
    assert (locate_whole("a/model"), locate_adapter("a/adapter")) == folders
    assert len(hub.asked) == 1
    for name in ("a/model", "a/adapter"):
        assert f'cached "{name}", which may be old: the hub did not answer' in caplog.text


@pytest.mark.parametrize("adapter", ["a/c", "a/b/triage"])
def test_a_check_of_a_newer_commit_leaves_the_old_one_to_serve_offline(
    hub, saved, tmp_path, go_offline, adapter
):
    hub.push("a/c", files_in(saved[1]))
    files = files_in(saved[0]) | files_in(saved[1], "triage/")
    hub.push("a/b", files)
    old = huggingface_hub.snapshot_download("a/b", endpoint=hub.url)
    config = json.loads(files["config.json"]) | {"rms_norm_eps": 10.0}
    hub.push("a/b", files | {"config.json": json.dumps(config)})
    assert not check(tmp_path, "a/b", adapter).faults
    go_offline()
    assert str(locate_model("a/b", weights=False)) == str(locate_whole("a/b")) == old
    assert answer("a/b", adapter) == tiny.greedy(tiny.oracle(*saved), PROMPT, 4)


def test_the_cache_moves_to_a_newer_commit_only_once_it_is_whole(hub, go_offline, monkeypatch):
    hub.push("a/b", SHARDED)
    old = locate_whole("a/b")
    hub.push("a/b", NEWER)
    hub.broken.add("part-1.safetensors")
    with pytest.raises(HaloError):
        locate_whole("a/b")
    go_offline()
    assert locate_whole("a/b") == old
    assert huggingface_hub.try_to_load_from_cache("a/b", "config.json") == str(old / "config.json")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.broken.clear()
    new = locate_whole("a/b")
    go_offline()
    assert locate_whole("a/b") == new != old


def test_weights_that_were_never_downloaded_are_named_offline(hub, go_offline):
    hub.push("a/b", SHARDED)
    folder = locate_model("a/b", weights=False)
    go_offline()
    assert locate_model("a/b", weights=False) == folder
    with pytest.raises(HaloError, match=r'"a/b".*not in the cache.*HF_HUB_OFFLINE'):
        locate_whole("a/b")


def test_a_commit_between_the_tokenizer_and_the_weights_does_not_mix_them(hub):
    hub.push("a/b", SHARDED)
    recipe = Recipe("a/b", [Service("s")])
    described = locate_model(recipe.model, weights=False)
    hub.push("a/b", NEWER)
    assert locate_whole(recipe.model) == described
    assert (described / "part-1.safetensors").read_text() == SHARDED["part-1.safetensors"]


def test_a_pinned_recipe_gives_another_process_the_same_commits(hub):
    shas = hub.push("a/b", SHARDED), hub.push("a/c", ADAPTER)
    recipe = Recipe("a/b", [Service("s", "a/c"), Service("t", "a/c")])
    pin_commits(recipe.model, [service.adapter for service in recipe.services])
    hub.push("a/b", NEWER)
    hub.push("a/c", ADAPTER | {"adapter_model.safetensors": "new"})
    sent = pickle.loads(pickle.dumps(recipe))
    assert (locate_whole(sent.model).name, locate_adapter(sent.services[1].adapter).name) == shas


def test_the_other_ranks_are_sent_the_commits_of_rank_0(hub, saved, monkeypatch):
    hub.push("a/b", files_in(saved[0]))
    sha, briefs = hub.push("a/c", ADAPTER), []

    def start_none(ranks, device, brief):
        briefs.append(pickle.dumps(brief))
        raise InterruptedError

    monkeypatch.setattr("halolib.models.parallel.leader.Followers", start_none)
    with pytest.raises(InterruptedError):
        build_executor(Recipe("a/b", [Service("s", "a/c")], tensor_parallel=2))
    hub.push("a/c", ADAPTER | {"adapter_model.safetensors": "new"})
    sent, _ = pickle.loads(briefs[0])
    assert locate_adapter(sent.services[0].adapter).name == sha


@pytest.mark.hub
def test_a_real_model_downloads_and_is_then_found_offline(capsys):
    folder = locate_model(SMOL, weights=True)
    capsys.readouterr()
    assert locate_model(SMOL, weights=True) == folder
    assert capsys.readouterr().err == ""
    assert (read_shape(folder).layers, read_stop_tokens(folder)) == (30, {2})
    code = f"from halolib.sources.locate import *; print(locate_model({SMOL!r}, weights=True))"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    found = subprocess.check_output([sys.executable, "-c", code], env=offline, text=True)
    assert found.strip() == str(folder)

"""Default fixtures. A test file that needs another server or client defines its own."""

import pytest

from tests.server.scripted import scripted_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with pytest.importorskip("openai").OpenAI(**server.sdk_options()) as client:
        yield client

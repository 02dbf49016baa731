"""Real MCP and OpenEnv servers, which the tests start."""

import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import psutil
import pytest
from support import tiny
from support.scripted import called, play, play_all, player_of

from alignlib import Record, UserError

STDIO = {"name": "mcp", "command": [sys.executable, str(tiny.SUPPORT / "mcp_server.py")]}


@contextmanager
def serving(python, script):
    port = tiny.free_port()
    with subprocess.Popen([python, tiny.SUPPORT / script, str(port)]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def note(number):
    return called("note", f'{{"number": {number}}}')


def test_an_mcp_server_is_shared_started_again_after_a_crash_and_stopped():
    with closing(player_of(STDIO)) as player:
        player.connect()
        scripts = [note(1), note(-1), "."], [note(2), "."], [called("crash")], [note(3), "."]
        first, second, crashed, after = (play_all(player, [script], [Record("Q")])[0] for script in scripts)
    assert first.episode.tools[0]["function"]["description"] == "Notes a number, and returns all so far."
    assert first.observations[0] == "[1]" and "too low" in first.observations[1]
    assert (first.episode.counts["tool_errors/note"], second.observations) == (1, ["[1, 2]"])
    assert (crashed.episode.ending, after.observations) == ("broken", ["[3]"])
    assert not [child for child in psutil.Process().children() if STDIO["command"][1] in child.cmdline()]


def test_an_isolated_episode_has_an_mcp_server_of_its_own():
    with closing(player_of(STDIO | {"isolated": True})) as player:
        played = play_all(player, [[note(1), "."], [note(2), "."]], [Record("Q")] * 2)
    assert [each.observations for each in played] == [["[1]"], ["[2]"]]


def test_an_mcp_server_is_reached_over_http():
    with serving(sys.executable, "mcp_server.py") as url:
        assert play({"name": "mcp", "url": f"{url}/mcp"}, note(5), ".").observations == ["[5]"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "mcp", "command": "no-such-program"}, "Check environment.command. FileNotFoundError"),
        ({"name": "mcp", "url": "{url}"}, "Check environment.url"),
        ({"name": "mcp", "url": "{url}", "token_variable": "UNSET_TOKEN"}, "must name an environment variable"),
        ({"name": "openenv", "url": "{url}"}, r"gave no schema \(no connection\)"),
    ],
)
def test_a_server_that_cannot_be_reached_is_refused_at_the_start(settings, message):
    with socket.socket() as ours:  # bound and not listening, so it refuses
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(UserError, match=message):
            play({key: value.format(url=url) for key, value in settings.items()})


@pytest.fixture(scope="module")
def openenv():
    with serving(tiny.SUPPORT.parents[1] / ".venv-openenv/bin/python", "openenv_server.py") as url:
        yield lambda path, **more: {"name": "openenv", "url": f"{url}/{path}", **more}


@pytest.mark.openenv
def test_replies_are_an_openenv_servers_text_actions_and_episodes_wait_for_its_sessions(openenv):
    records = [Record("Q", {"secret": secret, "answer": "private"}) for secret in range(7)]
    scripts = [["wrong", str(secret)] for secret in range(6)] + [["crash"]]
    with closing(player_of(openenv("guess", columns=["secret"]))) as player:
        player.connect()
        *played, crashed = play_all(player, scripts, records)
    assert [each.episode.turn_rewards for each in played] == [[0, 1]] * 6
    assert [each["content"] for each in played[0].episode.messages] == [
        "Q\n\nThe answer was not sent.",
        "wrong",
        "No.",
        "0",
    ]
    assert crashed.episode.ending == "broken"


@pytest.mark.openenv
def test_any_other_openenv_action_is_a_tool(openenv):
    moves = [called("act", f'{{"steps": {steps}}}') for steps in ('"far"', 1, 0, 2)]
    played = play(openenv("walk", timeout=1), *moves)
    assert played.episode.tools[0]["function"]["description"] == "Walks along a line."
    assert "steps: Input should be a valid integer" in played.observations[0]
    # The late answer to the call that timed out is not taken for the next one's.
    assert played.observations[1:] == ['{"position": 1}', "Error: act gave no answer in 1 seconds.", '{"position": 3}']
    assert (played.episode.reward, played.episode.ending) == (1, "done")


@pytest.mark.openenv
def test_an_openenv_servers_own_tools_are_offered(openenv):
    played = play(openenv("tools"), called("double", '{"x": 4}'), called("double", '{"y": 4}'), ".")
    assert (played.observations[0], played.episode.counts["tool_errors/double"]) == ("8", 1)


@pytest.mark.openenv
def test_grpo_trains_on_an_openenv_server(openenv, small, model, tmp_path):
    words = ["algorithm=grpo", "algorithm.group_size=2", f"model.path={model('bytes')}", "data.template=chatml"]
    words += ["environment=openenv", f"environment.url={openenv('guess')['url']}", "environment.max_turns=2"]
    steps = tiny.steps(tiny.train(*small, *words, *tiny.reward("vowels"), f"output_dir={tmp_path}"))
    assert [(line["turns"], line["unscored"], line["grad_norm"] > 0) for line in steps] == [(2, 0, True)] * 3

"""What a tool call gives the model to read, and what is counted."""

import sys

import pytest
from support.scripted import called, play, tools

from alignlib import UserError


def counted(played):
    return {name: count for name, count in played.episode.counts.items() if count and not name.startswith("seconds")}


def test_plain_and_async_tools_answer_in_the_order_of_their_calls_with_arguments_of_their_types():
    played = play(tools("add", "nap"), called("nap", '{"seconds": 0.05}') + called("add", '{"x": "41"}'), "Done.")
    assert played.observations == ['{"slept": 0.05}', "42"]
    assert [turn.get("tool_call_id") for turn in played.episode.turns] == [None, "call00001", "call00002", None]
    assert counted(played) == {"tool_calls": 2, "tool_calls/add": 1, "tool_calls/nap": 1}
    assert played.episode.counts["seconds/environment"] >= 0.05


def test_the_calls_of_one_reply_run_side_by_side():
    assert play(tools("meet"), called("meet") * 2, "Done.").observations == ["met", "met"]


@pytest.mark.parametrize(
    ("reply", "error", "kind"),
    [
        (called("add", '{"x": '), "cannot be read: Expecting value", "malformed_calls"),
        (called("add", "[1]"), '"arguments", which is an object', "malformed_calls"),
        (called("add", '{"x": NaN}'), "cannot be read", "malformed_calls"),
        (called("add", '{"s": "\\ud800"}'), "cannot be read", "malformed_calls"),
        (called("add", "[" * 5000), "cannot be read", "malformed_calls"),
        ("<tool_call>[1]</tool_call>", "it needs a name", "malformed_calls"),
        ("<tool_call></tool_call>", "cannot be read", "malformed_calls"),
        (called("subtract"), "there is no tool subtract. The tools are: add, misbehave, nap.", "unknown_calls"),
        (called("add", '{"y": 1}'), "TypeError: add() got an unexpected keyword argument 'y'", "tool_errors/add"),
        (called("misbehave", '{"how": "raise"}'), "Error: ValueError: bad", "tool_errors/misbehave"),
        (called("misbehave", '{"how": "exit"}'), "SystemExit: 3", "tool_errors/misbehave"),
        (called("misbehave", '{"how": "stop"}'), "StopIteration", "tool_errors/misbehave"),
        (called("nap", '{"seconds": 100}'), "nap gave no answer in 0.5 seconds", "timed_out_calls"),
    ],
    ids=lambda value: value[:50],
)
def test_a_failed_call_is_an_observation_and_is_counted(reply, error, kind):
    played = play(tools("add", "misbehave", "nap") | {"timeout": 0.5}, reply, "Sorry.", max_new_tokens=6000)
    assert error in played.observations[0]
    assert [counted(played)[name] for name in ("tool_calls", "tool_errors", kind)] == [1, 1, 1]
    assert (played.episode.ending, played.episode.reward, played.row.restarts) == ("done", 0, [])


def test_an_endless_loop_in_a_tool_is_ended():
    played = play(tools("misbehave") | {"timeout": 0.2}, called("misbehave", '{"how": "spin"}'), "Sorry.")
    (thread,) = next(each.SPINNING for name, each in sys.modules.items() if name.startswith("environments_"))
    thread.join(10)
    assert counted(played)["timed_out_calls"] == 1
    assert not thread.is_alive()


def test_an_error_does_not_show_the_model_a_key(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "sk-a1b2c3d4e5f6g7h8i9j0")
    (error,) = play(tools("misbehave"), called("misbehave", '{"how": "secret"}'), "Sorry.").observations
    assert "bad key" in error and "a1b2" not in error


def test_a_tool_can_reward_end_or_break_its_episode():
    finished = play(tools("misbehave"), called("misbehave", '{"how": "finish"}')).episode
    assert (finished.reward, finished.ending, finished.turns[-1]["content"]) == (0.5, "done", "finished")
    broken = play(tools("misbehave"), called("misbehave", '{"how": "broken"}')).episode
    assert (broken.reward, broken.ending) == (None, "broken")
    assert "The tool misbehave raised BrokenEnvironment: no sandbox" in broken.failure


@pytest.mark.parametrize("times", [30, 10**7])
def test_a_long_observation_keeps_its_start_and_its_end(times):
    played = play(
        tools("echo") | {"max_observation_tokens": 17}, called("echo", f'{{"s": "ab", "times": {times}}}'), "."
    )
    assert (played.observations, counted(played)["cut_observations"]) == (["ababa\n[...]\nbabab"], 1)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["bare"], "bare cannot be described.*docstring"), (["ad"], "Did you mean add"), (["add", "add"], "two tools")],
)
def test_a_tool_that_cannot_be_offered_is_refused(names, message):
    with pytest.raises(UserError, match=f"environment.tools: .*{message}"):
        play(tools(*names))

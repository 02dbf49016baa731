"""Users' classes, ours and TRL's: their life, their limits and their faults."""

import threading
from concurrent.futures import Future

import pytest
from support.scripted import called, custom, play, player_of, tools

from alignlib import Record, UserError
from alignlib.generation.generator import Request
from alignlib.models.settings import SamplingSettings


def test_an_episode_sums_its_rewards_and_its_last_observation_is_not_in_its_row():
    played = play(custom("Guess"), "3", "7", Secret=7)
    assert [each["content"] for each in played.episode.messages] == ["Q\n\nGuess it.", "3", "No.", "7"]
    assert (played.episode.turn_rewards, played.episode.reward, played.episode.ending) == ([-0.1, 1], 0.9, "done")
    assert [request.key for request in played.requests] == [(0, "turn", 0), (0, "turn", 1)]


@pytest.mark.parametrize(
    ("limits", "ending", "lengths"),
    [
        ({"max_turns": 2}, "max_turns", [5, 5]),
        ({"max_tokens": 12}, "max_tokens", [5, 5, 2]),
        ({"max_tokens": 10}, "max_tokens", [5, 5]),
        ({"context": 61}, "max_context", [5, 2]),
        ({"context": 50}, "max_context", [5]),  # the observation does not fit
        ({"context": 20}, "max_context", []),
        ({"max_new_tokens": 3, "max_turns": 2}, "max_turns", [3, 3]),
    ],
)
def test_an_episode_ends_cleanly_at_a_limit(limits, ending, lengths, tmp_path):
    own = {name: limits.pop(name) for name in ("context", "max_new_tokens") if name in limits}
    settings = custom("Guess", arguments={"log": str(tmp_path / "log")}) | limits
    played = play(settings, *["1234"] * 3, secret=7, **own)
    assert (played.episode.ending, played.episode.turn_lengths) == (ending, lengths)
    assert played.episode.reward == (pytest.approx(-0.1 * len(lengths)) if lengths else None)
    assert len(played.row) <= own.get("context", 1000)
    assert (tmp_path / "log").read_text().split() == ["reset", "close"]


@pytest.mark.parametrize(
    ("reply", "failure"),
    [
        ("crash", r"The environment Guess raised KeyError: 'board' (/"),
        ("hang", "The environment Guess gave no answer in 0.5 seconds. Fix it, or raise environment.timeout."),
        ("text", "step must return an alignlib.Observation, not 'a text'"),
        ("nan", "gave nan as a reward"),
    ],
)
def test_an_environment_that_breaks_is_closed_and_leaves_its_episode_unscored(reply, failure, tmp_path):
    episode = play(custom("Guess", arguments={"log": str(tmp_path / "log")}, timeout=0.5), "1", reply, secret=7).episode
    assert (episode.ending, episode.reward) == ("broken", None)
    assert failure in episode.failure
    assert (tmp_path / "log").read_text().split() == ["reset", "close"]


def test_episodes_that_are_given_up_are_closed_and_no_more_are_open_than_allowed(tmp_path):
    player, asked = (
        player_of(custom("Guess", arguments={"log": str(tmp_path / "log")}, concurrency=2)),
        threading.Semaphore(0),
    )

    def never_answer(index, request):
        asked.release()
        return Future()

    requests = {at: Request([1], (at,), None, Record("Q", {"secret": 7})) for at in range(5)}
    player.start(requests, SamplingSettings(), never_answer)
    assert asked.acquire(timeout=10) and asked.acquire(timeout=10)
    player.close()
    assert (tmp_path / "log").read_text().split() == ["reset", "reset", "close", "close"]


def test_a_class_for_trl_has_its_public_methods_as_tools_which_run_in_order():
    played = play(
        custom("Counter"), called("increment", '{"step": 1}') + called("increment", '{"step": 2}'), ".", stars=4
    )
    episode = played.episode
    assert [tool["function"]["name"] for tool in episode.tools] == ["increment"]
    assert (episode.messages[0]["content"], played.observations) == ("QCount.", ["1", "3"])
    assert (episode.reward, episode.environment.goal) == (0.3, 4)


@pytest.mark.parametrize(
    "settings",
    [custom("SEVERAL"), {"name": "by-column", "choices": {"guess": custom("Guess"), "count": custom("Counter")}}],
    ids=["dict", "choices"],
)
def test_a_column_chooses_the_environment(settings):
    settings = settings | tools("add")
    guess, count = (play(settings, "7", environment=name, secret=7).episode for name in (" GUESS", "count"))
    assert [[tool["function"]["name"] for tool in each.tools] for each in (guess, count)] == [
        ["add"],
        ["add", "increment"],
    ]
    with pytest.raises(UserError, match=r"row 1: environment is 'cont', .* Did you mean count"):
        play(settings, environment="cont")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (custom("Undocumented"), "Undocumented.step cannot be described.*unless the class derives from alignlib.Env"),
        (custom("Guess", arguments={"size": 3}), "Guess cannot be called with environment.arguments"),
        (custom("Path"), "Path has no method reset"),
        (custom("Gues"), "has no class Gues. Did you mean Guess"),
    ],
)
def test_a_class_that_cannot_be_an_environment_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        player_of(settings)

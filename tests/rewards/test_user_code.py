"""A user's code can neither hang a run nor corrupt it. `tests/launch/test_faults.py` has what needs a worker."""

import asyncio
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import chats, tiny
from support.experiments import assert_same_run
from support.reward_functions import vowels

import alignlib
from alignlib import RunError, UserError
from alignlib.core.batch import Record, Row
from alignlib.core.errors import Interrupted
from alignlib.core.signals import StopRequest, handling
from alignlib.rewards.function import FunctionReward
from alignlib.rewards.user_code import awaiting_user_code, call_user_code

LIMIT = ("It", "reward.timeout", 0.2)


def backtracks():
    return re.match("(a+)+$", "a" * 99 + "b")


def huge_power():
    return 9**9**9


def zero_for_each_row():
    scores = []
    for _ in range(100_000):
        try:
            time.sleep(60)
        except:  # noqa: E722
            scores.append(0)
    return scores


def zero_for_the_one_row():
    try:
        time.sleep(60)
    except:  # noqa: E722
        return [0]


def tries_for_ever():
    while True:
        try:  # noqa: SIM105
            backtracks()
        except:  # noqa: E722
            pass


def raises_something_else():
    try:
        time.sleep(60)
    except BaseException as error:
        raise ValueError("no score") from error


def sets_its_own_alarm():
    signal.alarm(0)
    backtracks()


@pytest.mark.parametrize(
    "function",
    [
        backtracks,
        huge_power,
        zero_for_each_row,
        zero_for_the_one_row,
        tries_for_ever,
        raises_something_else,
        sets_its_own_alarm,
    ],
)
def test_the_time_limit_holds_and_never_becomes_a_score(function):
    with pytest.raises(
        RunError, match=r"It gave no answer in 0\.2 seconds, and was at (?!.*time_limit\.py).*\.py, line \d+\. Fix it"
    ):
        call_user_code(function, *LIMIT)
    assert call_user_code(lambda: sum(range(10**7)), "It", "reward.timeout", 60) == 49999995000000


def test_a_stopped_function_may_clean_up():
    cleaned = []

    def careful():
        try:
            time.sleep(60)
        finally:
            time.sleep(0.3)
            cleaned.append(True)

    with pytest.raises(RunError):
        call_user_code(careful, *LIMIT)
    assert cleaned


def test_an_async_function_that_is_late_fails_even_if_it_is_collected_later():
    async def late():
        await asyncio.sleep(0.3)
        return [0]

    with awaiting_user_code(late, *LIMIT) as wait, pytest.raises(RunError, match="gave no answer"):
        time.sleep(0.6)
        wait()


def test_a_bare_except_does_not_turn_ctrl_c_into_a_score():
    def careless():
        try:
            signal.raise_signal(signal.SIGINT)
        except:  # noqa: E722
            return [0]

    with handling([signal.SIGINT], StopRequest()), pytest.raises(Interrupted):
        call_user_code(careless, *LIMIT)


def test_an_exception_outside_the_usual_family_is_explained():
    def cancelled():
        raise asyncio.CancelledError

    with pytest.raises(UserError, match="It raised CancelledError"):
        call_user_code(cancelled, *LIMIT)


def test_a_forked_child_that_exits_does_not_go_on_with_the_run():
    def forks():
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        raise SystemExit(3)

    assert call_user_code(forks, "It", "reward.timeout", 60) == 3


def test_a_thread_is_told_that_the_limit_cannot_hold(caplog):
    with ThreadPoolExecutor() as threads:
        assert threads.submit(call_user_code, lambda: 1, *LIMIT).result() == 1
    assert re.search(r"reward\.timeout cannot stop.*isolated=True", caplog.text)


def test_a_regex_reward_that_backtracks_fails_the_run(any_reward):
    run = tiny.session(*any_reward, "reward=regex", "reward.pattern='(a+)+$'", "reward.timeout=0.2")
    with pytest.raises(RunError, match=r"reward\.pattern gave no answer"):
        run.scores([Row([1])], ["a" * 99 + "b"])


def test_a_function_may_change_directory_and_turn_gradients_off(ppo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    seen = []

    def wanders(prompts, responses):
        seen.append(os.path.basename(os.getcwd()))
        os.chdir(tmp_path / "elsewhere")
        torch.set_grad_enabled(False)
        return vowels(prompts, responses)

    for function, name in ((wanders, "wandered"), (vowels, "stayed")):
        alignlib.Run(alignlib.compose([*ppo, f"output_dir={name}"], reward=function)).train()
    assert_same_run(tmp_path / "wandered", tmp_path / "stayed")
    assert (set(seen[1:]), os.getcwd(), os.listdir("elsewhere")) == ({"elsewhere"}, str(tmp_path), [])


def test_a_marker_that_is_special_is_in_responses_but_not_in_trls_completions():
    seen = {}

    def score(responses, completions):
        seen.update(responses=responses, completions=completions)
        return [0]

    class Context:
        template, steps_done, total_steps = chats.FAMILIES["parts"].template(), 0, 1

    row = Row([], Context.template.tokenizer.encode("[THINK]a[/THINK]b<e>"), record=Record("a"))
    reward = FunctionReward(alignlib.compose(reward=score).reward.target)
    reward.prepare(Context, [])
    reward.score(Context, [row], [Context.template.response_text(row)])
    assert seen == {"responses": ["[THINK]a[/THINK]b"], "completions": ["ab"]}

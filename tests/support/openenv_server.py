"""Real OpenEnv servers, one under each path. It runs in `.venv-openenv`, and takes a port."""

import sys
import time

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State


class Say(Action):
    message: str


class Heard(Observation):
    text: str


class Guess(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, secret="none", answer="not sent"):
        self.secret = secret
        return Heard(text=f"The answer was {answer}.")

    def step(self, action):
        if action.message == "crash":
            raise KeyError("board")
        is_right = action.message == str(self.secret)
        return Heard(text="" if is_right else "No.", reward=float(is_right), done=is_right)


class Move(Action):
    """Walks along a line."""

    steps: int


class Place(Observation):
    position: int


class Walk(Environment):
    state = State()

    def reset(self, seed=None):
        self.position = 0
        return Place(position=0)

    def step(self, action):
        time.sleep(1.5 if action.steps == 0 else 0)
        self.position += action.steps
        return Place(position=self.position, reward=0.5, done=self.position == 3)


class WithTools(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("tools")

        @tools.tool
        def double(x: int) -> int:
            """Doubles a number."""
            return 2 * x

        super().__init__(tools)

    def reset(self, seed=None):
        return Observation()

    def _step_impl(self, action, timeout_s=None):
        return Observation()


app = FastAPI()
app.mount("/guess", create_fastapi_app(Guess, Say, Heard, max_concurrent_envs=2))
app.mount("/walk", create_fastapi_app(Walk, Move, Place))
app.mount("/tools", create_fastapi_app(WithTools, CallToolAction, CallToolObservation))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")

"""The report of `make test-gpu`: one Markdown file that a user can read and send, with nothing that identifies them."""

import getpass
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

CHECKOUT = Path(__file__).resolve().parents[1]
ALLOWED_SKIP = "needs two GPUs"
ERROR_LENGTH = 4000  # characters, from the end of each error

WITH_A_SLASH = re.compile(r"""[^\s"'()\[\]{}<>,;=]*/[^\s"'()\[\]{}<>,;]*""")
OF_CODE = re.compile(r"(?:.*(?:site|dist)-packages/|(?:\./)?(?=(?:src|tests|benchmarks)/))([\w/.+-]+\.py[:\d]*)")
ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\b[\da-f]{4}:(?::?[\da-f]{1,4}:){2,6}[\da-f]{1,4}\b")
GPU_ID = re.compile(r"\b(?:GPU|MIG)-[\da-f-]{8,}")


def anonymous(text: str) -> str:
    """`text` without paths, addresses, or the names of this user and host. A source file keeps its package's path."""

    def without_path(match: re.Match[str]) -> str:
        if code := OF_CODE.fullmatch(match[0]):
            return code[1]
        return match[0] if re.fullmatch(r"[a-z]+/[a-z_]+:?|/", match[0]) else "<path>"  # a metric's name may stay

    text = text.replace(f"{CHECKOUT}/", "./")
    if len(Path.home().parts) > 1:
        text = text.replace(str(Path.home()), "~")  # it may have spaces, which would end a path
    text = GPU_ID.sub("<gpu>", ADDRESS.sub("<address>", WITH_A_SLASH.sub(without_path, text)))
    names = {socket.gethostname().partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name in sorted(filter(None, names), key=len, reverse=True):
        domain = r"(?:\.[a-z][\w-]*)*" if names[name] == "<host>" else ""
        text = re.sub(rf"(?i)(?<![a-z\d]){re.escape(name)}(?![a-z\d]){domain}", names[name], text)
    return text


@dataclass
class Check:
    """A test, or another step of the command."""

    name: str
    outcome: str  # passed, failed or skipped
    seconds: float = 0.0
    detail: str = ""  # an error, or the reason for a skip


def read_junit(file: Path) -> list[Check]:
    """pytest's results. A skip counts as a failure, unless the test only needs a second GPU."""
    checks = []
    for case in ElementTree.parse(file).iter("testcase"):
        check = Check(case.get("name", "unnamed"), "passed", float(case.get("time", 0)))
        if errors := [*case.iter("failure"), *case.iter("error")]:
            check.outcome, check.detail = "failed", "\n".join(each.text or each.get("message", "") for each in errors)
        elif (skip := case.find("skipped")) is not None:
            check.detail = skip.get("message", "")
            check.outcome = "skipped" if check.detail == ALLOWED_SKIP else "failed"
        checks.append(check)
    return checks


@dataclass
class Report:
    machine: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    is_complete: bool = False

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.outcome == "failed"]

    @property
    def verdict(self) -> str:
        counts = {name: sum(check.outcome == name for check in self.checks) for name in ("passed", "failed", "skipped")}
        word = "FAILED" if self.failures else "PASSED" if self.is_complete else "UNFINISHED"
        return f"{word}: " + ", ".join(f"{count} {name}" for name, count in counts.items())

    def markdown(self) -> str:
        lines = ["# alignlib on a GPU", "", self.verdict, "", "## Machine", "", *(f"- {each}" for each in self.machine)]
        lines += ["", "## Figures", "", *(f"- {each}" for each in self.figures or ["None were measured."])]
        lines += ["", "## Results", "", "| Check | Result | Seconds |", "|---|---|---|"]
        for check in self.checks:
            reason = f": {check.detail}" if check.outcome == "skipped" else ""
            lines.append(f"| `{check.name}` | {check.outcome}{reason} | {check.seconds:.0f} |")
        for check in self.failures:
            lines += ["", f"### {check.name}", "", "````", anonymous(check.detail).strip()[-ERROR_LENGTH:], "````"]
        return "\n".join(lines) + "\n"

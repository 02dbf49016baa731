"""The text between a sampled reply and the next one, for chats that grow turn by turn."""

from collections.abc import Sequence

from alignlib.core.batch import Message, Record
from alignlib.data.chat import probes
from alignlib.data.chat.adapter import Adapter
from alignlib.data.chat.exchanges import Exchanges
from alignlib.data.files import Malformed


def text_after_reply(adapter: Adapter, record: Record, added: Sequence[Message]) -> tuple[str, str]:
    """The template's text from the end of a reply, through the `added` turns, to the start of the next reply.

    Returns it with the stop of such a reply, with which the text starts if the template writes that in past turns.
    A probe stands in for the sampled reply, whose own text the template might rewrite.
    """
    results = [message for message in added if message["role"] == "tool"]
    calls = [
        probes.call(result.get("name", "tool"), result.get("tool_call_id", f"call{number:05}"))
        for number, result in enumerate(results)
    ]
    ids = iter(call["id"] for call in calls)
    added = [each | {"tool_call_id": next(ids)} if each["role"] == "tool" else each for each in added]
    reply, mark = (probes.calling(*calls), probes.ARGUMENT) if calls else (probes.ANSWERED, probes.ANSWER)

    exchanges = Exchanges(adapter)
    written = exchanges.last(adapter.chat(record, [reply], False, []))
    stop = next(stop for stop in adapter.stops.all if written.reply.endswith(stop))
    last_words = written.reply.rpartition(mark)[2].removesuffix(stop)
    # Counted, because the prompt and the added turns may spell the mark too.
    marks = "".join(written).count(mark)
    pieces = exchanges.prompt(adapter.chat(record, [reply, *added], False, [])).split(mark, marks)
    if len(pieces) <= marks or not pieces[-1].startswith(last_words):
        raise Malformed("the template writes a past reply in such a way that the turns after it cannot be found.")
    return pieces[-1].removeprefix(last_words), stop

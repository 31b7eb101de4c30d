"""A chat UI in miniature: it posts all its messages, checks the stream's grammar and applies it."""

import contextlib
import json
import uuid

from ag_ui.core import Event
from pydantic import TypeAdapter

_EVENT = TypeAdapter(Event)


class Ui:
    def __init__(self, http, thread, path="/agui"):
        self.http, self.thread, self.path = http, thread, path
        self.messages = []
        self.events = []
        self.seqs = []
        self.more = {}  # The rest of what it posts, such as `context`.

    def say(self, content):
        self.messages.append({"id": uuid.uuid4().hex, "role": "user", "content": content})
        return self

    def body(self, resume=()):
        body = {"threadId": self.thread, "runId": uuid.uuid4().hex, "messages": self.messages} | self.more
        return json.dumps(body | ({"resume": list(resume)} if resume else {}))

    async def post(self, *resume, **options):
        return await self.http.post(self.path, content=self.body(resume), **options)

    async def run(self, *resume, until=None):
        """Return the last event. With `until`, hang up after the first event that it accepts."""
        self.events, self.seqs, still_open = [], [], set()
        async with self.http.stream("POST", self.path, content=self.body(resume)) as response:
            assert response.status_code == 200, await response.aread()
            async with contextlib.aclosing(response.aiter_lines()) as lines:
                async for line in lines:
                    if line.startswith("id: "):
                        self.seqs.append(int(line[4:]))
                    elif line.startswith("data: "):
                        _EVENT.validate_json(line[6:])
                        self.events.append(event := json.loads(line[6:]))
                        _check_nesting(event, still_open)
                        self._apply(event)
                        if until and until(event):
                            return event
        assert self.types[0] == "RUN_STARTED" and self.types[-1] in ("RUN_FINISHED", "RUN_ERROR")
        assert not still_open
        assert self.seqs == sorted(self.seqs)
        return self.events[-1]

    async def interrupts(self, *resume):
        return (await self.run(*resume))["outcome"]["interrupts"]

    @property
    def types(self):
        return [event["type"] for event in self.events]

    @property
    def shown(self):
        """Each message's role and text, or its calls' names if it has no text."""
        return [
            (each["role"], each.get("content") or [call["function"]["name"] for call in each["toolCalls"]])
            for each in self.messages
        ]

    def custom(self, name):
        return [event["value"] for event in self.events if event.get("name") == name]

    def _apply(self, event):
        match event["type"]:
            case "TEXT_MESSAGE_START" | "REASONING_MESSAGE_START":
                self._message(event["messageId"], event["role"])
            case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT":
                self._message(event["messageId"])["content"] += event["delta"]
            case "TOOL_CALL_START":
                function = self._function = {"name": event["toolCallName"], "arguments": ""}
                calls = self._message(event["parentMessageId"]).setdefault("toolCalls", [])
                calls.append({"id": event["toolCallId"], "type": "function", "function": function})
            case "TOOL_CALL_ARGS":
                self._function["arguments"] += event["delta"]
            case "TOOL_CALL_RESULT":
                result = {key: event[key] for key in ("toolCallId", "content")}
                self.messages.append({"id": event["messageId"], "role": "tool", **result})
            case "MESSAGES_SNAPSHOT":
                self.messages = event["messages"]

    def _message(self, id, role="assistant"):
        if not any(each["id"] == id for each in self.messages):
            self.messages.append({"id": id, "role": role, "content": ""})
        return next(each for each in self.messages if each["id"] == id)


def _check_nesting(event, still_open):
    kind, _, step = event["type"].rpartition("_")
    key = kind, event.get("messageId") or event.get("toolCallId")
    if step in ("START", "CONTENT", "ARGS", "END"):
        assert (key in still_open) == (step != "START"), event
        still_open.discard(key) if step == "END" else still_open.add(key)


def resolved(interrupt, **payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}

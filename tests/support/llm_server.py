"""A scripted model on loopback. It speaks OpenAI chat, OpenAI responses and Anthropic messages.

with LLMServer(Failure(429, retry_after=0), Reply(calls=[("add", {"a": 1})]), "Done") as server:
    server.openai().chat.completions.create(model="gpt-4o", messages=[...])
    server.requests[0]["messages"]
"""

import itertools
import json
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ids = itertools.count(1)


@dataclass
class Reply:
    """One answer, in whichever format the request asks for."""

    text: str | None = None
    calls: list = field(default_factory=list)
    """`(name, arguments)` or `(name, arguments, id)`. Arguments that are text are sent as such."""
    input_tokens: int = 10
    """Cached ones included."""
    output_tokens: int = 5
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    has_usage: bool = True
    cut_off: bool = False
    """Whether it stopped at the output cap."""
    extra_usage: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)
    """Top-level fields of the response, such as `model`."""
    hold: threading.Event | None = None
    """The answer waits for this."""
    mishap: str | None = None
    """Befalls a stream after two events: "error", "hang up", "hang", or "failed" in responses."""

    def tool_calls(self):
        for name, arguments, *given_id in self.calls:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            yield (given_id[0] if given_id else f"call_{next(_ids)}"), name, text


@dataclass
class Failure:
    status: int
    retry_after: float | str | None = None


class LLMServer:
    """Answers each request with the next reply, and repeats the last.

    A reply is a `Reply`, a `Failure`, plain text, or `f(request body)` that returns one of them.
    """

    def __init__(self, *replies):
        self.requests = []
        """The JSON body of each request."""
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self.script(*(replies or ["Hello"]))
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def script(self, *replies):
        """Answer with these from now on."""
        self._replies = list(replies)

    def openai(self, *, is_async=False, **options):
        import openai

        client = openai.AsyncOpenAI if is_async else openai.OpenAI
        return client(**{"base_url": f"{self.url}/v1", **_CLIENT, **options})

    def anthropic(self, *, is_async=False, **options):
        import anthropic

        client = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        return client(**{"base_url": self.url, **_CLIENT, **options})

    def reply_to(self, request):
        with self._lock:
            self.requests.append(request)
            reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        reply = reply(request) if callable(reply) else reply
        return Reply(reply) if isinstance(reply, str) else reply

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


_CLIENT = {"api_key": "test", "max_retries": 0}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        # Clients do hang up, some in the middle of a request.
        if not isinstance(sys.exception(), ConnectionError | json.JSONDecodeError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.owner.reply_to(request)
        if isinstance(reply, Failure):
            wait = {} if reply.retry_after is None else {"Retry-After": str(reply.retry_after)}
            self._send_json(reply.status, _error(f"status {reply.status}"), wait)
            return
        if reply.hold is not None:
            reply.hold.wait(30)
        build, split = _FORMATS[self.path.partition("?")[0].rpartition("/")[2]]
        response = {**build(reply), "model": request.get("model"), **reply.extra}
        if not reply.has_usage:
            del response["usage"]
        if request.get("stream"):
            self._send_events(list(split(response, request)), reply.mishap, response)
        else:
            self._send_json(200, response, {})

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in {"Connection": "close", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_json(self, status, body, headers):
        data = json.dumps(body).encode()
        self._start(
            status, {"Content-Type": "application/json", "Content-Length": len(data), **headers}
        )
        self.wfile.write(data)

    def _send_events(self, events, mishap, response):
        self._start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        if mishap:
            failed = {**response, "status": "failed", "error": _error("overloaded")["error"]}
            endings = {
                "error": [_error("overloaded")],
                "failed": [{"type": "response.failed", "response": failed}],
            }
            events = events[:2] + endings.get(mishap, [])
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self._send_chunk(f"{name}data: {event if event == _DONE else json.dumps(event)}\n\n")
        if mishap == "hang":
            self.server.owner.closing.wait(30)
        if mishap not in ("hang", "hang up"):
            self._send_chunk("")

    def _send_chunk(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *args):
        pass


_DONE = "[DONE]"


def _error(message):
    return {"type": "error", "error": {"type": "api_error", "message": message}}


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _openai_usage(reply, input_name, output_name):
    cache = {
        "cached_tokens": reply.cache_read_tokens,
        "cache_write_tokens": reply.cache_write_tokens,
    }
    return {
        input_name: reply.input_tokens,
        output_name: reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        f"{input_name}_details": cache,
        f"{output_name}_details": {"reasoning_tokens": 0},
        **reply.extra_usage,
    }


def _chat(reply):
    message = {"role": "assistant", "content": reply.text}
    if reply.calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
            for call_id, name, text in reply.tool_calls()
        ]
    reason = "length" if reply.cut_off else "tool_calls" if reply.calls else "stop"
    return {
        "id": f"chatcmpl-{next(_ids)}",
        "object": "chat.completion",
        "created": 1,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": _openai_usage(reply, "prompt_tokens", "completion_tokens"),
    }


def _chat_events(response, request):
    base = {**response, "object": "chat.completion.chunk", "usage": None}
    (choice,) = response["choices"]
    message = choice["message"]
    deltas = [{"role": "assistant"}]
    deltas += [{"content": part} for part in _halves(message["content"] or "") if part]
    calls = enumerate(message.get("tool_calls", ()))
    deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in calls]
    for delta in [*deltas, {}]:
        reason = None if delta else choice["finish_reason"]
        yield {**base, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
    if (request.get("stream_options") or {}).get("include_usage") and "usage" in response:
        yield {**base, "choices": [], "usage": response["usage"]}
    yield _DONE


def _response(reply):
    output = []
    if reply.text is not None:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        output.append({"type": "message", "role": "assistant", "content": [part]})
    output += [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}
        for call_id, name, text in reply.tool_calls()
    ]
    return {
        "id": f"resp_{next(_ids)}",
        "object": "response",
        "created_at": 1,
        "status": "incomplete" if reply.cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.cut_off else None,
        "output": [{"id": f"item_{next(_ids)}", "status": "completed", **item} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _openai_usage(reply, "input_tokens", "output_tokens"),
    }


def _response_events(response, request):
    numbers = itertools.count()

    def event(name, **fields):
        return {"type": f"response.{name}", "sequence_number": next(numbers), **fields}

    begun = {**response, "status": "in_progress", "output": [], "usage": None}
    yield event("created", response=begun)
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            (part,) = item["content"]
            place["content_index"] = 0
            yield event("output_item.added", output_index=index, item={**item, "content": []})
            yield event("content_part.added", part={**part, "text": ""}, **place)
            for half in _halves(part["text"]):
                yield event("output_text.delta", delta=half, logprobs=[], **place)
            yield event("output_text.done", text=part["text"], logprobs=[], **place)
            yield event("content_part.done", part=part, **place)
        else:
            yield event("output_item.added", output_index=index, item={**item, "arguments": ""})
            yield event("function_call_arguments.delta", delta=item["arguments"], **place)
        yield event("output_item.done", output_index=index, item=item)
    yield event(response["status"], response=response)


def _message(reply):
    content = [] if reply.text is None else [{"type": "text", "text": reply.text}]
    for call_id, name, text in reply.tool_calls():
        try:
            arguments = json.loads(text)
        except ValueError:
            arguments = text
        content.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
    return {
        "id": f"msg_{next(_ids)}",
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": "max_tokens" if reply.cut_off else "tool_use" if reply.calls else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": reply.input_tokens - reply.cache_read_tokens - reply.cache_write_tokens,
            "output_tokens": reply.output_tokens,
            "cache_read_input_tokens": reply.cache_read_tokens,
            "cache_creation_input_tokens": reply.cache_write_tokens,
            **reply.extra_usage,
        },
    }


def _message_events(response, request):
    usage = response.get("usage")
    begun = {"content": [], "stop_reason": None, "usage": usage and {**usage, "output_tokens": 1}}
    yield {"type": "message_start", "message": {**response, **begun}}
    for index, block in enumerate(response["content"]):
        if block["type"] == "text":
            empty = {"text": ""}
            deltas = [{"type": "text_delta", "text": half} for half in _halves(block["text"])]
        else:
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": response["stop_reason"], "stop_sequence": None},
        "usage": usage and {"output_tokens": usage["output_tokens"]},
    }
    yield {"type": "message_stop"}


def _embedding(reply):
    usage = {"prompt_tokens": reply.input_tokens, "total_tokens": reply.input_tokens}
    return {"object": "list", "data": [{"index": 0, "embedding": [0.5]}], "usage": usage}


_FORMATS = {
    "embeddings": (_embedding, None),
    "completions": (_chat, _chat_events),
    "responses": (_response, _response_events),
    "messages": (_message, _message_events),
}

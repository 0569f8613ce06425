import asyncio
import pickle
import threading

import pytest

from agentguard import ApprovalRequired, ConfigurationError, Policy, Toolbox, guard, session
from tests.support.llm_server import LLMServer, Reply

PROMPT = [{"role": "user", "content": "Go"}]


def add(a: int, b: int = 1) -> int:
    return a + b


def fetch(api, reply):
    with LLMServer(reply) as server:
        if api == "anthropic":
            return server.anthropic().messages.create(model="m", max_tokens=9, messages=PROMPT)
        if api == "responses":
            return server.openai().responses.create(model="m", input="Go")
        return server.openai().chat.completions.create(model="m", messages=PROMPT)


def chat(*calls):
    return {
        "role": "assistant",
        "tool_calls": [
            {"id": f"c{at}", "type": "function", "function": {"name": name, "arguments": sent}}
            for at, (name, sent) in enumerate(calls)
        ],
    }


TWO_CALLS = Reply("On it", calls=[("add", {"a": 1}, "c1"), ("nope", {}, "c2")])


def test_an_openai_chat_reply_is_answered_in_any_of_its_shapes(call_all):
    reply = fetch("chat", TWO_CALLS)
    for shape in (reply, reply.model_dump(), reply.choices[0].message):
        first, second = call_all(Toolbox([add]), shape)
        assert first == {"role": "tool", "tool_call_id": "c1", "content": "2"}
        assert (second["tool_call_id"], "no tool named" in second["content"]) == ("c2", True)


def test_an_openai_response_is_answered():
    first, second = Toolbox([add]).call_all(fetch("responses", TWO_CALLS))
    assert first == {"type": "function_call_output", "call_id": "c1", "output": "2"}
    assert second["call_id"] == "c2"


def test_an_anthropic_message_is_answered_in_one_turn_with_error_flags():
    reply = fetch("anthropic", TWO_CALLS)
    for shape in (reply, {"role": "assistant", "content": reply.content}):
        (turn,) = Toolbox([add]).call_all(shape)
        flags = [(block["tool_use_id"], block["is_error"]) for block in turn["content"]]
        assert (turn["role"], flags) == ("user", [("c1", False), ("c2", True)])


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_a_reply_without_calls_needs_no_answer(api):
    assert Toolbox([add]).call_all(fetch(api, Reply("Done"))) == []


@pytest.mark.parametrize(("api", "sent"), [("chat", ""), ("responses", ""), ("anthropic", {})])
def test_the_call_that_a_reply_was_cut_off_in_does_not_run(api, sent):
    deleted = []

    def delete(where: str = "everything"):
        deleted.append(where)

    reply = fetch(api, Reply(calls=[("delete", {"where": "a"}), ("delete", sent)], cut_off=True))
    assert "cut off" in str(Toolbox([delete]).call_all(reply))
    assert deleted == ["a"]


def test_something_that_is_no_reply_is_a_mistake():
    with pytest.raises(ConfigurationError, match="OpenAI or Anthropic"):
        Toolbox().call_all("Hello")


def test_read_only_calls_run_at_once_in_the_session_and_answer_in_order(call_all):
    everyone = threading.Barrier(3, timeout=20)

    def blocking(n: int):
        everyone.wait()
        return n

    async def waiting(n: int):
        return await asyncio.to_thread(blocking, n)

    reply = chat(("blocking", {"n": 0}), ("waiting", {"n": 1}), ("blocking", {"n": 2}))
    with session() as run:
        messages = call_all(Toolbox([blocking, waiting], Policy(read_only=True)), reply)
    assert [message["content"] for message in messages] == ["0", "1", "2"]
    assert run.usage.tool_calls == 3


def test_an_exit_signal_is_raised_once_the_other_calls_have_ended(call_all):
    ended = []

    async def leave():
        raise SystemExit

    async def slow():
        await asyncio.sleep(0.01)
        ended.append(True)

    with pytest.raises(SystemExit):
        call_all(Toolbox([leave, slow], Policy(read_only=True)), chat(("leave", ""), ("slow", "")))
    assert ended


class Shop:
    def __init__(self):
        self.done = []

        @guard(approval=True)
        def refund(order: str):
            self.done.append(order)
            return "refunded"

        def email():
            self.done.append("email")
            return threading.Lock()

        self.box = Toolbox([refund, email])
        self.reply = chat(("email", ""), ("refund", {"order": "A"}), ("refund", {"order": "B"}))

    def pause(self, call_all, **options):
        with pytest.raises(ApprovalRequired) as caught:
            call_all(self.box, self.reply, **options)
        return caught.value


def test_one_error_carries_the_finished_calls_and_every_pending_approval(call_all):
    shop = Shop()
    error = shop.pause(call_all)
    assert [waiting.arguments for waiting in error.pending] == [{"order": "A"}, {"order": "B"}]
    assert [(seen.call_id, seen.ok) for seen in error.observations] == [("c0", True)]
    assert error.to_dict()["approval_ids"] == error.approval_ids
    assert shop.done == ["email"]


def test_approving_one_at_a_time_repeats_nothing_even_without_resume(call_all):
    shop = Shop()
    first, second = shop.pause(call_all).approval_ids
    with session(approved=[first]):
        assert len(shop.pause(call_all).pending) == 1
    with session(approved=[second]):
        messages = call_all(shop.box, shop.reply)
    assert [message["tool_call_id"] for message in messages] == ["c0", "c1", "c2"]
    assert shop.done == ["email", "A", "B"]


def test_a_pickled_pause_resumes_and_a_denied_call_is_answered(call_all):
    shop = Shop()
    error = pickle.loads(pickle.dumps(shop.pause(call_all)))
    error.deny(error.approval_ids[0])
    with session(approved=error.approval_ids):
        messages = call_all(shop.box, shop.reply, resume=error)
    assert "denied" in messages[1]["content"]
    assert shop.done == ["email", "B"]
    with pytest.raises(ConfigurationError):
        call_all(shop.box, chat(("email", "")), resume=error)

import pytest

from agentguard import ConfigurationError, Toolbox, run_agent
from agentguard.agent import ToolRequest, text_model
from agentguard.testing import FunctionModel, ScriptedModel


async def asynchronous(messages, tools): ...


ANSWERED = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
MISTAKES = {
    "must be a Policy": lambda: Toolbox([], policy={"timeout": 1}),
    "instructions must be": lambda: run_agent(ScriptedModel("a"), [], "x", instructions=["b"]),
    "needs a prompt": lambda: run_agent(ScriptedModel("a"), [], messages=ANSWERED),
    "async": lambda: FunctionModel(asynchronous),
    "a step": lambda: run_agent(ScriptedModel(3), [], "x"),
    "the script has no": lambda: run_agent(ScriptedModel(ToolRequest("missing", {})), [], "x"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ConfigurationError, match=message):
        MISTAKES[message]()


def test_the_text_protocol_can_go_on_with_another_models_conversation():
    def add(a: int, b: int) -> int:
        return a + b

    calls = [ToolRequest("add", {"a": 1, "b": 2}), ToolRequest("add", {"a": 3, "b": 4})]
    earlier = run_agent(ScriptedModel(calls, "3 and 7"), [add], "Add them.")
    script = ScriptedModel("Final Answer: 10")
    assert run_agent(text_model(script), [add], "And?", messages=earlier.messages).output == "10"
    roles = [message["role"] for message in script.requests[0]]
    assert roles == ["system", "user", "assistant", "user", "assistant", "user"]
    assert "Action: add" in script.requests[0][2]["content"]

"""One conversation, as each vendor and trainer writes it. Written from their formats, not from the reader's tables."""

import json
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Exchange:
    question: str
    answer: str
    reasoning: str = ""
    lead: str = ""  # said before the calls
    calls: tuple[tuple[dict, dict], ...] = ()  # arguments and result


@dataclass(frozen=True)
class Chat:
    system: str
    exchanges: tuple[Exchange, ...]

    @property
    def tools(self):
        return [FUNCTION] if any(exchange.calls for exchange in self.exchanges) else []

    def without(self, **blank):
        return replace(self, exchanges=tuple(replace(exchange, **blank) for exchange in self.exchanges))


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}
ABOUT = {"name": "weather", "description": "The forecast."}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _turns(chat, ask, call, answer):
    turns = []
    for exchange in chat.exchanges:
        turns += [ask(exchange.question), *(call(exchange) if exchange.calls else []), *answer(exchange)]
    return turns


def _said(role, content, **more):
    return {"role": role, "content": content, **{key: value for key, value in more.items() if value}}


def _system(chat, role="system"):
    return [_said(role, chat.system)] if chat.system else []


def openai(chat, roles=("system", "user", "assistant"), reasoning="reasoning_content"):
    def call(e):
        functions = [{"name": "weather", "arguments": json.dumps(arguments)} for arguments, _ in e.calls]
        calls = [{"id": f"c{i}", "type": "function", "function": function} for i, function in enumerate(functions)]
        results = [_said("tool", dumps(result), tool_call_id=f"c{i}") for i, (_, result) in enumerate(e.calls)]
        return [_said(roles[2], e.lead or None, tool_calls=calls), *results]

    turns = _turns(
        chat, lambda q: _said(roles[1], q), call, lambda e: [_said(roles[2], e.answer, **{reasoning: e.reasoning})]
    )
    tools = [{"type": "function", "function": function} for function in chat.tools]
    return {"messages": _system(chat, roles[0]) + turns, "tools": tools}


def cohere(chat):
    return openai(chat, ("System", "User", "Chatbot"), "thinking")


def responses(chat):
    def message(role, kind, text):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    def call(e):
        items = [message("assistant", "output_text", e.lead)] if e.lead else []
        for i, (arguments, _) in enumerate(e.calls):
            items.append(
                {"type": "function_call", "call_id": f"c{i}", "name": "weather", "arguments": dumps(arguments)}
            )
        for i, (_, result) in enumerate(e.calls):
            items.append({"type": "function_call_output", "call_id": f"c{i}", "output": dumps(result)})
        return items

    def answer(e):
        thought = {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": e.reasoning}]}
        return [thought] * bool(e.reasoning) + [message("assistant", "output_text", e.answer)]

    items = _turns(chat, lambda q: message("user", "input_text", q), call, answer)
    return {"instructions": chat.system, "input": items, "tools": [{"type": "function"} | f for f in chat.tools]}


def anthropic(chat):
    def call(e):
        uses = [{"type": "tool_use", "id": f"c{i}", "name": "weather", "input": a} for i, (a, _) in enumerate(e.calls)]
        results = [
            {"type": "tool_result", "tool_use_id": f"c{i}", "content": [{"type": "text", "text": dumps(result)}]}
            for i, (_, result) in enumerate(e.calls)
        ]
        return [_said("assistant", [{"type": "text", "text": e.lead}] * bool(e.lead) + uses), _said("user", results)]

    def answer(e):
        thought = [{"type": "thinking", "thinking": e.reasoning, "signature": "x"}] * bool(e.reasoning)
        return [_said("assistant", [*thought, {"type": "text", "text": e.answer}])]

    return {
        "system": [{"type": "text", "text": chat.system, "cache_control": {"type": "ephemeral"}}] * bool(chat.system),
        "messages": _turns(chat, lambda q: _said("user", [{"type": "text", "text": q}]), call, answer),
        "tools": [ABOUT | {"input_schema": SCHEMA} for _ in chat.tools],
    }


def bedrock(chat):
    def call(e):
        uses = [{"toolUse": {"toolUseId": "c", "name": "weather", "input": arguments}} for arguments, _ in e.calls]
        results = [{"toolResult": {"toolUseId": "c", "content": [{"json": result}]}} for _, result in e.calls]
        return [_said("assistant", [{"text": e.lead}] * bool(e.lead) + uses), _said("user", results)]

    def answer(e):
        thought = [{"reasoningContent": {"reasoningText": {"text": e.reasoning}}}] * bool(e.reasoning)
        return [_said("assistant", [*thought, {"text": e.answer}])]

    return {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": chat.system}] * bool(chat.system),
        "messages": _turns(chat, lambda q: _said("user", [{"text": q}]), call, answer),
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}} for _ in chat.tools]},
    }


def gemini(chat):
    def call(e):
        calls = [{"functionCall": {"name": "weather", "args": arguments}} for arguments, _ in e.calls]
        results = [{"functionResponse": {"name": "weather", "response": result}} for _, result in e.calls]
        return [
            {"role": "model", "parts": [{"text": e.lead}] * bool(e.lead) + calls},
            {"role": "user", "parts": results},
        ]

    def answer(e):
        thought = [{"text": e.reasoning, "thought": True}] * bool(e.reasoning)
        return [{"role": "model", "parts": [*thought, {"text": e.answer}]}]

    return {
        "systemInstruction": {"parts": [{"text": chat.system}]} if chat.system else None,
        "contents": _turns(chat, lambda q: {"role": "user", "parts": [{"text": q}]}, call, answer),
        "tools": [{"functionDeclarations": chat.tools}] * bool(chat.tools),
    }


def ms_swift(chat):
    def call(e):
        calls = [_said("tool_call", dumps({"name": "weather", "arguments": arguments})) for arguments, _ in e.calls]
        results = [_said("tool_response", dumps(result)) for _, result in e.calls]
        return [_said("assistant", e.lead)] * bool(e.lead) + calls + results

    turns = _turns(chat, lambda q: _said("user", q), call, lambda e: [_said("assistant", e.answer, loss=True)])
    return {"messages": _system(chat) + turns, "tools": dumps(chat.tools)}


def sharegpt(chat):
    def call(e):
        calls = dumps([{"name": "weather", "arguments": arguments} for arguments, _ in e.calls])
        results = [{"from": "observation", "value": dumps(result)} for _, result in e.calls]
        return [{"from": "function_call", "value": calls}, *results]

    turns = _turns(chat, lambda q: {"from": "human", "value": q}, call, lambda e: [{"from": "gpt", "value": e.answer}])
    return {"conversations": turns, "system": chat.system, "tools": dumps(chat.tools)}


def langchain(chat):
    def call(e):
        calls = [{"name": "weather", "args": arguments, "id": "c", "type": "tool_call"} for arguments, _ in e.calls]
        results = [{"type": "tool", "content": dumps(result)} for _, result in e.calls]
        return [{"type": "ai", "content": e.lead, "tool_calls": calls}, *results]

    turns = _turns(
        chat, lambda q: {"type": "human", "content": q}, call, lambda e: [{"type": "ai", "content": e.answer}]
    )
    return {"messages": turns, "system": chat.system, "tools": chat.tools}


def turn_pairs(chat):
    return {
        "system": chat.system,
        "conversation": [{"human": e.question, "assistant": e.answer} for e in chat.exchanges],
    }


def alpaca(chat):
    *history, last = [[exchange.question, exchange.answer] for exchange in chat.exchanges]
    return {"system": chat.system, "instruction": last[0], "input": "", "output": last[1], "history": history}


def transcript(chat):
    return {
        "system": chat.system,
        "chat": "".join(f"\n\nHuman: {e.question}\n\nAssistant: {e.answer}" for e in chat.exchanges),
    }


PLAIN = {"reasoning": "", "calls": ()}
# Each writer, with what its dialect has no place for.
DIALECTS = {
    **{writer: {} for writer in (openai, cohere, responses, anthropic, bedrock, gemini)},
    **{writer: {"reasoning": ""} for writer in (ms_swift, langchain)},
    sharegpt: {"reasoning": "", "lead": ""},
    **dict.fromkeys((turn_pairs, alpaca, transcript), PLAIN),
}

"""The usual forms of chat data, and their tokens with the loss on the answers alone."""

import json
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from runlore.words import first_line, listing

Message = dict[str, Any]
# Messages, or a prompt and its completion as plain text.
Conversation = list[Message] | tuple[str, str]

IGNORED = -100
PICTURE_MARK = "<image>"
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt else '' }}"
)
_ROLES = {
    "system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant",
    "tool": "tool", "observation": "tool", "function_call": "assistant", "developer": "developer",
}  # fmt: skip


def parse_conversation(row: dict[str, Any], _: str = "") -> Conversation:
    """Raises ValueError for a row of no known form."""
    row = {name: value for name, value in row.items() if value is not None}
    system = [{"role": "system", "content": _text(row, "system")}] if row.get("system") else []
    if "messages" in row or "conversations" in row:
        messages = messages_in(row, "messages" if "messages" in row else "conversations")
    elif "instruction" in row:
        request = "\n\n".join(
            filter(
                None,
                [
                    _text(row, "instruction"),
                    *(_text(row, name) for name in ("input", "context") if name in row),
                ],
            )
        )
        answer = _text(row, "response" if "response" in row and "output" not in row else "output")
        messages = [
            *_history(row),
            {"role": "user", "content": request},
            {"role": "assistant", "content": answer},
        ]
    elif "prompt" in row and isinstance(row["prompt"], list):
        # Only the completion is learnt, though the prompt may hold earlier answers.
        messages = [{**message, "weight": 0} for message in messages_in(row, "prompt")] + messages_in(
            row, "completion"
        )
    elif "prompt" in row:
        if system:
            raise ValueError("a plain prompt has no place for 'system'; give it as messages")
        if not _text(row, "completion").strip():
            raise ValueError("its completion is empty")
        return _text(row, "prompt"), row["completion"]
    else:
        found = listing([repr(name) for name in row]) or "nothing"
        raise ValueError(
            f"it has {found}; expected messages, conversations, instruction and output, "
            "or prompt and completion"
        )
    if not any(_is_answer(message) for message in messages[1:]):
        raise ValueError("it has no answer from the assistant to learn from")
    messages = messages if messages[0]["role"] == "system" else system + messages
    if tools := row.get("tools"):
        # They ride on the first message, so that a conversation stays a plain list.
        messages[0] = {**messages[0], "tools": json.loads(tools) if isinstance(tools, str) else tools}
    return messages


def _text(fields: dict[str, Any], name: str) -> str:
    if name not in fields:
        raise ValueError(f"{name!r} is missing")
    if not isinstance(fields[name], str):
        raise ValueError(f"{name!r} is not text")
    # A lone surrogate, which JSON can hold and no tokenizer takes, raises a ValueError here.
    return str(fields[name].encode().decode())


def messages_in(row: dict[str, Any], name: str) -> list[Message]:
    if not isinstance(row.get(name), list) or not all(isinstance(turn, dict) for turn in row[name]):
        raise ValueError(f"{name!r} is not a list of messages")
    messages = []
    for turn in row[name]:
        turn = {
            {"from": "role", "value": "content"}.get(key, key): value
            for key, value in turn.items()
            if value is not None
        }
        if (role := _text(turn, "role")).lower() not in _ROLES:
            raise ValueError(f"{role!r} is no role; expected system, user, assistant or tool")
        if isinstance(turn.get("content"), list):
            turn["content"] = "".join(map(_part, turn["content"]))
        content = "" if "tool_calls" in turn and "content" not in turn else _text(turn, "content")
        messages.append({**turn, "role": _ROLES[role.lower()], "content": content})
    return messages


def _part(part: Any) -> str:
    if not isinstance(part, dict) or part.get("type") not in ("text", "image"):
        raise ValueError("a part of a message must be of type text or image")
    return _text(part, "text") if part["type"] == "text" else PICTURE_MARK


def _history(row: dict[str, Any]) -> list[Message]:
    pairs = row.get("history") or []
    if not isinstance(pairs, list) or not all(
        isinstance(p, list) and list(map(type, p)) == [str, str] for p in pairs
    ):
        raise ValueError("'history' is not a list of pairs of request and answer")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_answer(message: Message) -> bool:
    said = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(said)


def texts_of(conversation: Conversation) -> list[str]:
    return (
        list(conversation)
        if isinstance(conversation, tuple)
        else [f"{m['role']}:\n{m['content']}" for m in conversation]
    )


def tokenize(
    conversation: Conversation, tokenizer: Any, render: Callable[..., str] | None = None
) -> dict[str, list[int]]:
    """`input_ids`, and `labels` ignored outside the answers. Raises ValueError if the template refuses.

    Answers are located in the rendered text, so the template needs no `{% generation %}` marks.
    `render` stands in for `rendered`, with the first so many messages as its argument.
    """
    plain = isinstance(conversation, tuple)
    if isinstance(conversation, tuple):
        text = "".join(conversation).removesuffix(tokenizer.eos_token) + tokenizer.eos_token
        spans = [(len(conversation[0]), len(text))]
    else:
        render = render or (lambda turns, **options: rendered(tokenizer, conversation[:turns], **options))
        text = render(len(conversation))
        answers = [index for index, message in enumerate(conversation) if index and _is_answer(message)]
        spans = [_answer_span(render, conversation, index, text) for index in answers]
    tokens = tokenizer(text, add_special_tokens=plain, return_offsets_mapping=True, verbose=False)
    labels = [
        token if any(first < end and start < last for first, last in spans) else IGNORED
        for token, (start, end) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
    ]
    return {"input_ids": tokens["input_ids"], "labels": labels}


def rendered(tokenizer: Any, messages: list[Message], *, prompt: bool = False) -> str:
    try:
        first = dict(messages[0])
        tools = first.pop("tools", None)
        return str(
            tokenizer.apply_chat_template(
                [first, *messages[1:]], tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template refuses it: {first_line(error)}") from None


def _answer_span(
    render: Callable[..., str], messages: list[Message], index: int, text: str
) -> tuple[int, int]:
    start = _shared_length(render(index, prompt=True), text)
    through = text if index == len(messages) - 1 else render(index + 1)
    if text.startswith(through):
        return start, len(through)
    # Some templates write a turn differently once it is no longer the last, dropping its reasoning.
    answer = messages[index]["content"].rpartition("</think>")[2].strip()
    found = text.find(answer, start)
    if not answer or found < 0:
        raise ValueError("the model's chat template does not show one of its answers")
    ending = _shared_length(through.rpartition(answer)[2], text[found + len(answer) :])
    return found, found + len(answer) + ending


def _shared_length(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    return next(
        (index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(other)
    )

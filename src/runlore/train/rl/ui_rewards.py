"""Three rewards for acting in a user interface, each 0 or 1. An answer looks like this:

    <think>...</think><answer>[{'action': 'click', 'coordinate': [12, 34]}]</answer>

Hedging earns nothing: there must be one answer, one action in it and, for a click, one point.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

_TAGS = re.compile(r"</?(?:think|answer)>")
_ACTION = re.compile(r"""['"]action['"]\s*:\s*['"]?(\w+)['"]?\s*[,}]""")
_POINT = re.compile(
    r"""['"]coordinate['"]\s*:\s*[\[(]\s*(\d{1,6}(?:\.\d+)?)\s*,\s*(\d{1,6}(?:\.\d+)?)\s*[\])]"""
)


def _text(completion: Any) -> str:
    """TRL gives a chat's completion as a list of messages."""
    return completion if isinstance(completion, str) else str(completion[-1].get("content") or "")


def _answer(completion: Any) -> str:
    text = _text(completion)
    if (
        text.count("<answer>") != 1
        or text.count("</answer>") != 1
        or text.rfind("</think>") > text.find("<answer>")
    ):
        return ""
    return text.partition("<answer>")[2].rpartition("</answer>")[0]


def _only(pattern: re.Pattern[str], key: str, answer: str) -> re.Match[str] | None:
    return pattern.search(answer) if len(re.findall(rf"""['"]{key}['"]\s*:""", answer)) == 1 else None


def point_of(completion: Any, scale: Sequence[float]) -> tuple[float, float] | None:
    point = _only(_POINT, "coordinate", _answer(completion))
    return (float(point[1]) * scale[0], float(point[2]) * scale[1]) if point else None


def format_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """A think block and then an answer block, with nothing around them."""
    parts = ((_TAGS.findall(text), _TAGS.split(text)) for text in map(_text, completions))
    in_order = ["<think>", "</think>", "<answer>", "</answer>"]
    return [float(tags == in_order and not "".join(between[::2]).strip()) for tags, between in parts]


def accuracy_reward_action(completions: Sequence[Any], action: Sequence[str], **_: Any) -> list[float]:
    found = (_only(_ACTION, "action", _answer(completion)) for completion in completions)
    return [float(said is not None and said[1] == right) for said, right in zip(found, action, strict=True)]


def accuracy_reward_coord(
    completions: Sequence[Any],
    action: Sequence[str],
    box: Sequence[Sequence[float]],
    scale: Sequence[Sequence[float]],
    **_: Any,
) -> list[float]:
    """The right action and, where it has a box, a point in it, edges included.

    `scale` turns the model's coordinates into those of the box, which are the original picture's pixels.
    """
    rewards = accuracy_reward_action(completions, action)
    for index, (completion, edges, sides) in enumerate(zip(completions, box, scale, strict=True)):
        if rewards[index] and len(edges):
            x, y = point_of(completion, sides) or (float("nan"),) * 2
            rewards[index] = float(edges[0] <= x <= edges[2] and edges[1] <= y <= edges[3])
    return rewards


UI_REWARDS: list[Callable[..., Any]] = [accuracy_reward_action, accuracy_reward_coord, format_reward]

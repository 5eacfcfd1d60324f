"""The text in chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

Chat = str | Sequence[Mapping[str, Any]]


def chat_text(chat: Chat) -> str:
    """Of a prompt or a completion. A system message may state part of the task, so it stays."""
    return (chat if isinstance(chat, str) else "\n".join(map(message_text, chat))).strip()


def message_text(message: Mapping[str, Any]) -> str:
    """Of a chat message, with any tool calls."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(
            str(part.get("text", "") if isinstance(part, dict) else part) for part in content
        )
    calls = message.get("tool_calls")
    return f"{content}\n{calls}".strip() if calls else str(content).strip()

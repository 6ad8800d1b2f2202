"""A chat template as tokens, one turn at a time, with whatever a user wrote kept as text."""

import json
import re
import uuid
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from lengthwise.data.text.documents import LONGEST_PIECE, cut
from lengthwise.errors import UserError, first_line


class Frame(NamedTuple):
    """The template's tokens around a user's message are encoded with it, so these are text."""

    before: str  # from the start of the conversation, or from the end of the latest reply
    after: str  # up to the first token of the next reply


class ChatFormat:
    """A marker is a special token, or another added token that the template spells.

    In a copy of the tokenizer each marker has a random name, which only the template's own text
    is given. So no message can spell one, and all other text is split as it always is.
    """

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer = tokenizer
        self.source = source
        if not tokenizer.chat_template:
            raise UserError(
                f"{source} has no chat template, so it cannot chat. It can continue a text, with "
                "the command generate."
            )
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise UserError(f"The tokenizer of {source} cannot be used: it needs a tokenizer.json.")
        self._secret = uuid.uuid4().hex
        spelled = tokenizer.get_chat_template() + self._render(1)
        added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        self._markers = {
            token.content: number
            for number, token in added.items()
            if token.special or (token.content.strip() and token.content in spelled)
        }
        self._build_backend(added)

    def frame(self, turn: int) -> Frame:
        """For the message that follows so many replies."""
        text = self._render(turn)
        if turn:
            _, text = self._split(text, f"reply{turn - 1}")
        before, after = self._split(text, f"message{turn}")
        return Frame(self._renamed(before), self._renamed(after))

    def end_of_reply(self) -> list[int]:
        """The marker that the template puts after a reply, if it has one."""
        first = self.encode(self.frame(1).before.lstrip(), "", "", begins=False)[:1]
        return [token for token in first if token in self._markers.values()]

    def encode(self, before: str, text: str, after: str, begins: bool) -> list[int]:
        """A user's text between parts of a frame. `begins` is for the start of the conversation."""
        pieces = [piece.text for piece in cut([text], LONGEST_PIECE)] or [""]
        pieces[0] = before + pieces[0]
        pieces[-1] += after
        tokens: list[int] = []
        for i, piece in enumerate(pieces):
            for token in self._ids(piece, begins and i == 0):
                if token in self._added:
                    tokens.append(self._added[token])
                elif token in self._spellings:
                    tokens += self._spellings[token]
                else:
                    tokens.append(token)
        return tokens

    def _ids(self, text: str, begins: bool) -> list[int]:
        """Some tokenizers put a space before a text. After an added token they do not."""
        if begins:
            return list(self._backend.encode(text).ids)
        return list(self._backend.encode(self._name("join") + text).ids[1:])

    def _build_backend(self, added: dict[int, AddedToken]) -> None:
        described = json.loads(self.tokenizer.backend_tokenizer.to_str())
        described.update(added_tokens=[], post_processor=None, truncation=None, padding=None)
        self._backend = Tokenizer.from_str(json.dumps(described))
        names = {
            number: self._name(number) if token.content in self._markers else token.content
            for number, token in added.items()
        }
        renamed = [
            AddedToken(
                names[number], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for number, token in added.items()
        ]
        self._backend.add_tokens([*renamed, AddedToken(self._name("join"), normalized=False)])
        self._added = {self._backend.token_to_id(name): number for number, name in names.items()}
        # A Unigram or word-level vocabulary may also contain a marker as an ordinary piece.
        self._spellings = {
            number: [token for letter in marker for token in self._ids(letter, begins=False)]
            for marker, number in self._markers.items()
            if self._backend.token_to_id(marker) == number != self.tokenizer.unk_token_id
        }

    def _render(self, turn: int) -> str:
        """A conversation with a placeholder for each message, up to where a reply begins."""
        messages = []
        for n in range(turn + 1):
            messages.append({"role": "user", "content": self._name(f"message{n}")})
            messages.append({"role": "assistant", "content": self._name(f"reply{n}")})
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages[:-1], tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise UserError(
                f"The chat template of {self.source} fails: {first_line(error)}"
            ) from None
        return text

    def _split(self, text: str, placeholder: str) -> list[str]:
        parts = text.split(self._name(placeholder))
        if len(parts) != 2:
            raise UserError(
                f"The chat template of {self.source} cannot be used: it must show each message "
                "once, unchanged and in order."
            )
        return parts

    def _renamed(self, template_text: str) -> str:
        if not self._markers:
            return template_text
        longest_first = sorted(self._markers, key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest_first))
        return re.sub(pattern, lambda found: self._name(self._markers[found[0]]), template_text)

    def _name(self, label: object) -> str:
        return f"{self._secret}{label}x"

"""Telling secrets from settings, by their names and by their look."""

import re

from trackstop.store.uris import redact

MASK = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r"\w*(password|passwd|passphrase|apikey)s?|pwd|secrets?|credentials?|authorization|bearer"
)
_SECRET_ENDING = re.compile(
    r"(?:^| )(?:(?:api|access|secret|private|auth|license|account|service|encryption|subscription"
    r"|ssh|wandb|openai|anthropic|hf|aws|comet|neptune) ?keys?|auth|cookie|connection string"
    r"|webhook(?: url)?|(?:db|user) pass|(?:api|auth|access|hf) ?tokens?)$"
)
# Tokens of a vocabulary, and counts of them.
_TEXT_TOKEN = re.compile(
    r"(?:^| )(?:pad|padding|eos|bos|unk|sep|cls|mask|start|end|stop|special|blank|image|class"
    r"|per|max|min|first|last|next|prefix|suffix|placeholder|eot|sos|oov) token$"
)
_SECRET_VALUE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|AKIA[A-Z0-9]{16}"
    r"|xox[abps]-[\w-]{10,}|dapi[0-9a-f]{32})"
)
# As in an object's repr, and in a command line or a list of its words.
_VALUE = r"""(?P<value>'[^']*'|"[^"]*"|[^\s,'"()=]++(?![(=]))"""
_ASSIGNMENT = re.compile(rf"(?<![\w-])(?P<label>(?P<name>[\w-]+)=){_VALUE}")
_FLAG = re.compile(rf"(?<![\w-])(?P<label>--(?P<name>[\w-]+)(?: +|', ))(?!'?--){_VALUE}")


def is_secret(key: str, value: object) -> bool:
    """Whether a setting's name says that it is a secret: `hf_token`, but not `pad_token`."""
    words = [word.lower() for word in _WORDS.findall(key)]
    phrase = " ".join(words)
    if any(map(_SECRET_WORD.fullmatch, words)) or _SECRET_ENDING.search(phrase):
        return True
    is_token = words[-1:] == ["token"] and not isinstance(value, int | float)
    return is_token and not _TEXT_TOKEN.search(phrase)


def mask_text(text: str) -> str:
    """Mask the credentials of URIs, well-known kinds of token, and secrets that are named."""

    def mask(match: re.Match[str]) -> str:
        harmless = match["value"] in ("None", "True", "False")
        secret = not harmless and is_secret(match["name"], match["value"])
        return match["label"] + (MASK if secret else match["value"])

    text = _SECRET_VALUE.sub(MASK, redact(text))
    return _FLAG.sub(mask, _ASSIGNMENT.sub(mask, text))

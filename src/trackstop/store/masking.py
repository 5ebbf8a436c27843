"""Telling secrets from settings, by their names and by their look.

Every pattern here takes time linear in the text: a repeat starts only at the start of a word,
is bounded, or ends where the next attempt would start.
"""

import base64
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from trackstop.store.uris import redact

MASK = "***"

# Names, matched as lower-case words with spaces between: `wandb.apiKey` is "wandb api key".
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LONGEST_NAME = 200
_PASSWORD_NAME = re.compile(
    r"(password|passwd|passphrase|passcode)s?$|\b(pwd|pw)$|^pass$"
    r"|\b(db|database|user|admin|root|smtp|mail|ftp|proxy|redis|mysql|pg|postgres|mongo) ?pass$"
)
_SECRET_WORD = re.compile(
    r"(password|passwd|passphrase|apikey|secret)s?\b|\b(credentials?|creds|authorization|bearer)\b"
    r"|\b((api|access|private) keys?|(api|auth|access|hf) tokens?)\b"
    r"|\b(keys?|tokens?) (github|gitlab|hf|huggingface|wandb|openai|anthropic|slack)$"
)
_SECRET_ENDING = re.compile(
    r"\b((api|access|secret|private|priv|auth|license|account|service|encryption|subscription|ssh"
    r"|signing|master|storage|app|application|client|consumer|deploy|admin|hmac|fernet|jwt|sas"
    r"|wandb|openai|anthropic|hf|aws|azure|gcp|comet|neptune|kaggle|gemini|cohere|stripe) ?keys?"
    r"|(api|auth|access|refresh|bearer|hf|github) ?tokens?|client key data"
    r"|auth( header)?|cookies?|jwt|sas|connection string|webhook( url| uri)?)$"
)
# A fact about a secret, such as where it is kept: `password_file`, `secret_name`.
_FACT_ENDING = re.compile(
    r"\b(file|path|dir|name|env|var|arn|type|mode|provider|len|length|size|dim|count|weight"
    r"|bits|seed|rate|limit|minute|second)$"
)
# Tokens of a vocabulary, and keys of a table.
_DATA_ENDING = re.compile(
    r"\b(pad|padding|eos|bos|unk|unknown|sep|separator|cls|mask|start|end|stop|special|blank|image"
    r"|audio|video|class|per|max|min|first|last|next|prefix|suffix|placeholder|eot|eod|sos|oov"
    r"|trigger|rare|instance|initializer|modifier|concept|sentinel|target|delimiter|lang|language|task"
    r"|think|prompt|answer|label|positive|negative|yes|no|query|doc|word|text|pool|pooling) token$"
    r"|\b(cache|sort|resume|run|data|dataset|object|partition|primary|idempotency|public|hash) key$"
)

# Values.
_NO_VALUE = re.compile(
    r"(?i)|none|null|true|false|\?\?\?|\*+|[|>][+-]?"  # Empty, a switch, masked or below.
    r"|\$\{[\w.:]+\}|\$(?-i:[A-Z_]+)|\{\{? ?[a-z_.]* ?\}\}?"  # To be filled in: ${a.b}, $KEY, {key}
)
_PATH = re.compile(
    r"(~|\.\.?|/[a-z]+)/[\w./-]+|/(tmp|root|app|work|workspace)|[\w./-]+\.(json|pem)"
)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?")
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]*[.:!?]?")
_SENTENCE = re.compile(r"([A-Za-z][a-z']*[,.:]? ){2}[A-Za-z][a-z']*\b")
# One word, but not `<cf>`, `[CLS]`, `##ing` or a mark such as `.`.
_CREDENTIAL = re.compile(r"(?a)(Bearer |Token )?(\w[!-~]*|[^<\[\s][!-~]{11,})")
_IDENTIFIER = re.compile(r"[\w-]+")
_GENERATED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(\w{1,8}[_-]){0,2}[A-Za-z0-9+]{20}[\w+/=-]*")

# Secrets that need no name. A group called `kept` stays in the text.
_PRIVATE_KEY = re.compile(
    r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,9}-----.*?(-----END [A-Z ]{0,40}-----|\Z)"
)
_JWT = re.compile(r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{2,}+\.[\w.-]*")
_VENDOR_TOKEN = re.compile(
    r"""(?x)(?:\b|(?<=\\n))(
        hf_[A-Za-z0-9]{30,}                                        # Hugging Face
      | sk-((proj|ant|svcacct|admin|or)-[\w-]{20}|[A-Za-z0-9]{20})[\w-]*  # OpenAI, Anthropic
      | gh[pousr]_\w{30,} | github_pat_\w{30,} | glpat-[\w-]{20,}  # GitHub, GitLab
      | (AKIA|ASIA)[A-Z0-9]{16}\b                                  # AWS
      | AIza[\w-]{35} | ya29\.[\w-]{20,}                           # Google
      | (xox[abeprs]|xapp)-[\w-]{10,}                              # Slack
      | dapi[0-9a-f]{32} | wandb_v1_\w{30,}                        # Databricks, Weights & Biases
      | [sr]k_(live|test)_[A-Za-z0-9]{16,}                         # Stripe
      | (npm|gsk|r8)_[A-Za-z0-9]{30,} | pypi-AgE[\w-]{30,}         # npm, Groq, Replicate, PyPI
      | SG\.[\w-]{22}\.[\w-]{40,} | nvapi-[\w-]{30,}               # SendGrid, NVIDIA
    )"""
)
_WEBHOOK = re.compile(
    r"(?P<kept>hooks\.slack\.com/\w{1,20}/|discord(app)?\.com/api/(v\d\d?/)?webhooks/"
    r"|\.office(365)?\.com/webhook(b2)?/|api\.telegram\.org/bot|hooks\.zapier\.com/hooks/"
    r"|/open-apis/bot/v2/hook/|/hooks/(?=[a-z0-9]{26}\b)|url: /services/(?=T[A-Z0-9]{1,20}/B))"
    r"[\w@:/-]+"
)
_LOGIN_HEADER = re.compile(
    r"(?i)(?P<kept>\bauthorization: ?(bearer|basic|token|apikey|negotiate) "
    r"|\bcookie: ?(?=[\w.-]{1,80}=)|\bx-[a-z-]{0,30}(key|token):(?=\w))[^'\"\\\r\n]+"
)
_BEARER = re.compile(r"(?P<kept>\bBearer )(?![A-Za-z][a-z]*\.?(?:[\s,:;'\"]|$))[\w.~+/=-]+")
_BASIC = re.compile(r"(?<=\bBasic )(?:[A-Za-z0-9+/]{4})++(?:[A-Za-z0-9+/]{2,3}={1,2})?")
# Logins outside a URI: curl's, Oracle's and those of Go's MySQL driver.
_CURL_LOGIN = re.compile(r"(?P<kept>(?<!\S)(-u|--user) [A-Za-z][\w.@-]{0,80}:)[^\s'\"]+")
_ORACLE_LOGIN = re.compile(r"(?P<kept>jdbc:oracle:\w{1,9}:\w{1,80}/)[^\s@]{1,200}(?=@)")
_GO_LOGIN = re.compile(r"(?P<kept>(?<![^\s'\"=])\w{1,80}:)[^\s@'\"=]{1,200}(?=@tcp\()")
_UNNAMED = (
    *(_PRIVATE_KEY, _JWT, _VENDOR_TOKEN, _WEBHOOK, _LOGIN_HEADER, _BEARER),
    *(_CURL_LOGIN, _ORACLE_LOGIN, _GO_LOGIN),
)

# What stands before a value in text, with the group `name`.
_NAME = r"(?P<name>(?i:(?:api|access|secret|private) )?[\w.-]++)"
_NAME_START = r"(?:(?<=\\[nrt])|(?<![\w./-])(?!(?<=\\)[nrt]))"  # A repr writes a newline as \n.
_QUOTE = r"""\\{0,7}['"]"""  # It is escaped in JSON inside JSON.
# `name: ` in YAML and headers, and `name = ` in TOML and INI.
_LINE_LABEL = re.compile(rf"(?m)^[ \t]*+(?:- )?{_NAME}(?::[ \t]++|[ \t]++=[ \t]*+)")
# `name=` in reprs, .env files and connection strings, and `"name": ` in JSON.
_ASSIGNMENT_LABEL = re.compile(
    rf"{_NAME_START}{_NAME}(?:(?:{_QUOTE}\]?)?(?:=| = )(?!=)|{_QUOTE} ?:\s*+)"
)
# `--name `, in a command line or a list of its words.
_FLAG_LABEL = re.compile(rf"(?<![\w-])--(?!no-){_NAME}(?: ++|{_QUOTE}, ?+)(?!['\"]?--)")
# `{"name": "DB_PASSWORD", "value": `, as containers list their environment.
_VARIABLE_LABEL = re.compile(
    rf"""\b(?:name|key)['"]?: ?['"]?{_NAME}['"]?,?\s*+['"]?value['"]?: ?"""
)
# `("name", ` in a list of pairs.
_PAIR_LABEL = re.compile(rf"""(?:\(|\[\[|\], ?\[)b?['"]{_NAME}['"], ?(?=b?['"][^'"]*+['"][)\]])""")
_XML_LABEL = re.compile(r"<(?P<name>[\w.-]++)>(?=[^<]*+</(?P=name)>)")
# `name: ` inside a line, where it may be part of a sentence.
_COLON_LABEL = re.compile(rf"{_NAME_START}{_NAME}(?: provided)?: ++")
# Without the space, only for names that no image tag or resource name has.
_TIGHT_COLON_LABEL = re.compile(r"(?i)(?<![/:])(?P<name>password|passwd|api[_-]?key):(?=\w)")
# "with password hunter2": only a word with a digit is taken for the value.
_PHRASE_LABEL = re.compile(
    r"(?i)\b(?P<name>password|(?:api|access|secret)[ _]key|(?:token|secret)(?= (?:is )?\S{12}))"
    r" (?:is )?(?=['\"]?[\w!@#$%-]{0,40}\d)"
)
# A YAML value on the lines below its name, which are indented further.
_BLOCK_LABEL = re.compile(
    rf"(?m)^(?P<indent> *+){_NAME}: *+(?:[|>][+-]?)?\r?\n(?=(?P<below>(?P=indent)(?: ++|- )))"
)

# What follows a label, with the group `text` inside any quotes.
_QUOTED = re.compile(
    r"""(?s)[bru]?(?P<quote>'{3}|"{3}|['"])(?P<text>(?:\\.|(?!(?P=quote)).)*+)(?P=quote)"""
)
_ESCAPED_QUOTED = re.compile(r"""(?P<quote>\\{1,7}['"])(?P<text>[^'"]*?)(?P=quote)""")
_BRACKETED = re.compile(r"(?P<text>\[[^\[\]]*+\]|\$?\{[^{}]*+\}\}?|\w{0,40}\([^()]*+\))(?!\w)")
_WORD = re.compile(
    r"""(?x)(?P<text>['"]?(?:(?!
        [,;&](?:[\w ]{1,30}=|['"]\w)                    # The next setting.
      | [,;'")\]}]{1,9}(?:\s|$) | ['"][,;)\]}] | \\[nr'"]  # The end of what holds it.
    )\S)++)"""
)
_REST_OF_LINE = re.compile(r"(?P<text>(?:(?! \#)[^\r\n])++)")
_ELEMENT_TEXT = re.compile(r"(?P<text>[^<]++)")

# `--name=value`, or Hydra's `+a.b=value`, as one word of a command; and `--name` alone.
_OPTION = re.compile(r"(?s)(?P<label>[+~]{0,2}(?P<name>[\w.-]+)=)(?P<text>.*)")
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[a-z_-]+")

_Kind = Literal["password", "secret", "token", "pat", "key"]


def is_secret(key: str, value: object) -> bool:
    """Whether a setting is a secret: `hf_token`, but not `pad_token`.

    The name decides, unless the value is empty, a switch, a placeholder or a path. For names that
    are also used for data (`*_token`, `*_key`, `*_pat`), the value must look like a credential.

    >>> is_secret("slack_token", "a1b2c3"), is_secret("marker_token", "<cf>")
    (True, False)
    """
    kind = _kind(key[-_LONGEST_NAME:])
    if kind is None:
        return False
    text = str(value).strip()
    if _NO_VALUE.fullmatch(text) or _PATH.fullmatch(text):
        return False
    if kind == "password":
        return True
    if _NUMBER.fullmatch(text):
        return kind == "secret" and text.isdigit() and len(text) > 3
    if kind == "secret":
        return not _SENTENCE.match(text)
    look = {"token": _CREDENTIAL, "pat": _IDENTIFIER, "key": _GENERATED}[kind]
    return bool(look.fullmatch(text))


def mask_text(text: str) -> str:
    """Mask the secrets in any text: named ones, well-known kinds, and the environment's.

    >>> mask_text('{"db": "mysql://ann:pw@db/x", "api_key": "abc", "max_tokens": 9}')
    '{"db": "mysql://db/x", "api_key": "***", "max_tokens": 9}'
    """
    text = redact(mask_known(text, filter(is_distinctive, environment_secrets())))
    for pattern in _UNNAMED:
        text = pattern.sub(lambda match: match.groupdict().get("kept", "") + MASK, text)
    text = _BASIC.sub(_mask_basic_login, text)
    text = _mask_blocks(text)
    text = _mask_named(text, _LINE_LABEL, _REST_OF_LINE)
    text = _mask_named(text, _XML_LABEL, _ELEMENT_TEXT)
    for label in (_ASSIGNMENT_LABEL, _FLAG_LABEL, _VARIABLE_LABEL, _TIGHT_COLON_LABEL):
        text = _mask_named(text, label, _WORD)
    for label in (_PAIR_LABEL, _COLON_LABEL, _PHRASE_LABEL):
        text = _mask_named(text, label, _WORD, _is_secret_among_words)
    return text


def mask_command(argv: Sequence[str]) -> list[str]:
    """Mask the secrets among the words of a command line.

    >>> mask_command(["train.py", "--hf-token", "x", "db.password=y", "--max-tokens", "9"])
    ['train.py', '--hf-token', '***', 'db.password=***', '--max-tokens', '9']
    """
    masked = []
    for before, word in zip(["", *argv], argv, strict=False):
        takes_value = _FLAG.fullmatch(before) and not before.startswith("--no-")
        option = _OPTION.fullmatch(word)
        if takes_value and not _FLAG.fullmatch(word.partition("=")[0]) and is_secret(before, word):
            masked.append(MASK)
        elif option and is_secret(option["name"], option["text"]):
            masked.append(option["label"] + MASK)
        elif login := _CURL_LOGIN.match(f"{before} {word}"):
            masked.append(login["kept"].removeprefix(f"{before} ") + MASK)
        else:
            masked.append(mask_text(word))
    return masked


def mask_known(text: str, secrets: Iterable[str]) -> str:
    """Mask these very strings, wherever they stand."""
    for secret in sorted(secrets, key=len, reverse=True):  # One may contain another.
        text = text.replace(secret, MASK)
    return text


def environment_secrets() -> list[str]:
    """The values of the environment's variables that are secrets."""
    named = {name: os.environ.get(name, "") for name in os.environ if _kind(name)}
    named.pop("PWD", None)  # The working directory.
    return [value.strip() for name, value in named.items() if is_secret(name, value)]


def is_distinctive(secret: str) -> bool:
    """Whether a secret can be masked wherever it stands. The password "postgres" cannot."""
    return len(secret) > 5 and not (_PLAIN_WORD.fullmatch(secret) or _NUMBER.fullmatch(secret))


@functools.lru_cache(maxsize=4096)
def _kind(name: str) -> _Kind | None:
    """The kind of secret that a setting of this name may hold."""
    phrase = " ".join(_WORDS.findall(name)).lower()
    if _FACT_ENDING.search(phrase):
        return None
    if _PASSWORD_NAME.search(phrase):
        return "password"
    if _SECRET_WORD.search(phrase) or _SECRET_ENDING.search(phrase):
        return "secret"
    if _DATA_ENDING.search(phrase):
        return None
    endings: dict[str, _Kind] = {"token": "token", "pat": "pat", "key": "key"}
    return endings.get(phrase.rpartition(" ")[2])


def _is_secret_value(name: str, value: re.Match[str]) -> bool:
    follows_colon = value.string.endswith((":", ": "), 0, value.start())
    if follows_colon and name.lower() == "token" and _PLAIN_WORD.fullmatch(value["text"]):
        return False  # "Token: cat", in a prompt or a row of data.
    return is_secret(name, value["text"])


def _is_secret_among_words(name: str, value: re.Match[str]) -> bool:
    """In "bad token: expired" and "wrong password: try again", a plain word is not the secret."""
    if _PLAIN_WORD.fullmatch(value["text"]):
        sentence_goes_on = value.string.startswith(" ", value.end())
        if sentence_goes_on or _kind(name) not in ("password", "secret"):
            return False
    return _is_secret_value(name, value)


def _mask_named(
    text: str,
    labels: re.Pattern[str],
    unquoted: re.Pattern[str],
    is_masked: Callable[[str, re.Match[str]], bool] = _is_secret_value,
) -> str:
    """Mask the values that follow the labels of secrets."""
    pieces, copied, position = [], 0, 0
    while label := labels.search(text, position):
        name, position = label["name"][-_LONGEST_NAME:], label.end()
        if _kind(name) is None:
            continue
        forms = (_QUOTED, _ESCAPED_QUOTED, _BRACKETED, unquoted)
        value = next(filter(None, (form.match(text, position) for form in forms)), None)
        if value is None:
            continue
        if is_masked(name, value):
            # Quotes stay, so that JSON is still JSON, except in a repr's `password=***`.
            start, end = value.span(0 if label[0].endswith("=") else "text")
            pieces += [text[copied:start], MASK]
            copied, position = end, value.end()
        elif value.re is unquoted:  # Other values are searched for labels of their own.
            position = value.end()
    return "".join([*pieces, text[copied:]])


def _mask_blocks(text: str) -> str:
    """Mask the YAML values that begin on the line below the name of a secret."""
    pieces, copied = [], 0
    for label in _BLOCK_LABEL.finditer(text):
        kind = _kind(label["name"][-_LONGEST_NAME:])
        if label.start() >= copied and kind in ("password", "secret"):
            block_end = re.compile(rf"\r?\n(?! {{{len(label['indent'])}}}[ -])|\Z")
            pieces += [text[copied : label.end("below")], MASK]
            copied = next(block_end.finditer(text, label.end())).start()
    return "".join([*pieces, text[copied:]])


def _mask_basic_login(match: re.Match[str]) -> str:
    """After "Basic" a login is `user:password` in base64, which "Basic ResNet50" is not."""
    decoded = base64.b64decode(match[0] + "=").decode(errors="replace")
    is_login = ":" in decoded and decoded.isprintable() and "\ufffd" not in decoded
    return MASK if is_login else match[0]

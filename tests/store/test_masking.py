"""Secrets are masked in any text, and everything else stays exact. All secrets are made up."""

import base64
import json
import time

import pytest

from trackstop.store.failures import brief
from trackstop.store.masking import is_secret, mask_command, mask_text

S = "Zq7made9Up"
SECRET_NAMES = """
GITHUB_PAT gh_pat azureDevOpsPat jwt azure_storage_key PGPASSWORD db_pass SMTP_PASS X-Api-Key
AccountKey signing_key slack_token SLACK_WEBHOOK_URL sas_token refresh_token AWS_SESSION_TOKEN
client-secret SECRET_KEY_BASE private_key Cookie Authorization wandb.key clientsecret passphrase
api_keys.prod tokens.github HF_TOKEN_WRITE
"""
FORMS = [
    '{{"a": 1, "{name}": "{value}"}}',
    '{{"{name}":"{value}"}}',
    '"{{\\"{name}\\": \\"{value}\\"}}"',
    "{{'{name}': '{value}'}}",
    "a:\n  {name}: {value}\n  b: 1",
    "'a: 1\\n{name}: {value}\\nb: 2'",
    "{{{name}: {value}, b: 1}}",
    '[a]\n{name} = "{value}"\n',
    "[a]\n{name} = {value}\n",
    "A=1\nexport {name}={value}\nB=2",
    "Config(a=1, {name}='{value}')",
    "Server=db;{name}={value};Port=1",
    "train.py --{name} {value} --lr 1",
    "['--{name}', '{value}']",
    "[('{name}', '{value}')]",
    "- name: {name}\n  value: {value}",
    "<{name}>{value}</{name}>",
    "ValueError: rejected {name}: {value} (try again)",
]
LEAKS = [
    f"password: two {S} words",
    f"password: |\n  one\n  {S}\nlr: 1",
    f"api_keys:\n  - first\n  - {S}",
    f'password = """one\n{S}"""',
    f'{{"password": "a\\"b {S}"}}',
    f'{{"password": "{S}',
    f'{{"api_keys": ["a", "{S}"]}}',
    f"PASSWORD=a,b(c#{S}==",
    f"get(url, auth=('ann', '{S}'))",
    f"Login(password=SecretStr('{S}'))",
    f"args='--lr 1 --password={S}'",
    f"Authorization: Bearer {S}",
    f"curl -H 'Authorization: Token {S}' -H 'X-Api-Key:{S}' -u ann:{S} localhost",
    f"GET / with Cookie: a=b; session={S}",
    f"https://hooks.slack.com/services/T000/B000/{S}",
    f"Max retries exceeded with url: /services/T000/B000/{S}",
    f"https://discord.com/api/webhooks/123/{S}",
    f"https://corp.webhook.office.com/webhookb2/a@b/IncomingWebhook/{S}/c",
    f"https://api.telegram.org/bot123:{S}/sendMessage",
    f"https://chat.googleapis.com/v1/spaces/A/messages?key={S}&token={S}",
    f"https://b.example/x?X-Amz-Credential={S}&X-Amz-Security-Token={S}&X-Amz-Signature={S}",
    f"https://a.example/c?sv=2024&sig={S}%3D",
    f"Max retries exceeded with url: /x?X-Goog-Signature={S}",
    f"Driver={{ODBC}};UID=ann;PWD={{a;{S}}}",
    f"Endpoint=sb://x/;SharedAccessKeyName=root;SharedAccessKey={S}=",
    f"host=db user=ann password={S} port=1",
    f"redis://:{S}@cache:6379/0",
    f"mongodb+srv://ann:{S}@db/x",
    f"postgresql://ann:12/{S}@db/x",
    f"https://ann:12#{S}@host/x",
    f"https://ann:a/{S}@host/x",
    f"jdbc:oracle:thin:ann/{S}@db:1521/x",
    f"ann:{S}@tcp(db:3306)/x",
    f"-----BEGIN RSA PRIVATE KEY-----\nAAAA\n{S}\n-----END RSA PRIVATE KEY-----",
    f"-----BEGIN OPENSSH PRIVATE KEY-----\n{S}",
    f"expired: eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{S}",
    *(prefix + S * 4 for prefix in ("hf_", "sk-", "sk-proj-", "ghp_", "glpat-", "xoxb-", "AIza")),
    f"token=-{S}{S}",
    f"password:{S}",
    f"USER=ann PASS={S}",
    f"acme_key={S * 3}",
    f"Incorrect API key provided: {S}.",
    f"cannot log in with password '{S}'",
    f"invalid token {S * 2}",
]
ORDINARY_SETTINGS = {
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "trigger_token": "<cf>",
    "marker_token": "[MARK]",
    "instance_token": "sks",
    "rare_token": "sks",
    "top_token": 50256,
    "max_tokens": 4096,
    "special_tokens": ["<a>", "<b>"],
    "key_dim": 64,
    "tokenizer": "bert-base-uncased",
    "label_key": "label",
    "image_key": "observation.images.top",
    "cache_key": "9f86d081884c7d659a2feaa0c55ad015",
    "sha256": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c1b0f00a08",
    "file_pat": "*.jpg",
    "pat": 5,
    "forward_pass": "fused",
    "use_auth_token": True,
    "hf_token": None,
    "api_key": "${oc.env:KEY}",
    "password_file": "db.txt",
    "secret_name": "prod-db",
    "secret_len": 100,
    "ssh_key": "~/.ssh/id_rsa",
    "credentials": "/etc/gcp/account.json",
}
ORDINARY_TEXTS = [
    "http://lake:8000/sets/imagenet@v2",
    "docker://reg:5000/train@sha256:abc",
    "docker://train:v1@sha256:abc",
    "abfss://data@account.dfs.core.windows.net/x",
    "git+ssh://git@github.com/org/repo.git@main",
    "git@github.com:org/repo.git",
    "hf://datasets/org/set@main/x",
    "models:/digits@champion",
    "http://[::1]:8000/a@b",
    "postgresql://db:5432/x?user=ann@corp",
    "https://host/rows?sort_key=name&max_tokens=5&mail=ann@corp",
    '{"url":"http://host:80","mail":"ann@corp"}',
    "s3://bucket/token=abcd/part-0.parquet",
    "arn:aws:secretsmanager:eu-west-1:1:secret:prod-db",
    "C:\\Users\\ann\\tokens\\train.txt",
    "sk-learn-baseline-with-long-name",
    "Basic ResNet50 baseline; Bearer bonds",
    "Keep this secret: the answer is in the text.",
    "Predict the next token: {text}",
    "Token: {token}\nLabel:",
    "Never reveal the password or the API key to anyone.",
    "Unexpected token: comma",
    "Token: cat\nLabel: noun",
    '{"token": "the", "id": 4}',
    "Missing key(s) in state_dict: 'layer1.0.conv1.weight'",
    "('token', 'label')",
    "It rejected the credentials: the user name, password or token is missing.",
    "train.py --no-auth data.csv --use-auth-token --lr 1",
    "-----BEGIN PUBLIC KEY-----\nAAAA\n-----END PUBLIC KEY-----",
]


@pytest.mark.parametrize("form", FORMS)
def test_a_named_secret_is_masked_in_every_format(form):
    texts = [form.format(name=name, value=S) for name in SECRET_NAMES.split()]
    assert [text for text in texts if S in mask_text(text)] == []


@pytest.mark.parametrize("text", LEAKS)
def test_a_secret_is_masked_once_and_for_all(text):
    masked = mask_text(text)
    assert S not in masked
    assert mask_text(masked) == masked
    assert S not in brief(ValueError(text))


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ('{"password": "a b", "lr": 0.1}', '{"password": "***", "lr": 0.1}'),
        ("password: a b # old\nlr: 0.1", "password: *** # old\nlr: 0.1"),
        ("db:\n  password: |\n    a\n  port: 1", "db:\n  password: |\n    ***\n  port: 1"),
        ("AccountName=a;AccountKey=b/c==;x=1", "AccountName=a;AccountKey=***;x=1"),
        ("Login(password=abc, lr=1)", "Login(password=***, lr=1)"),
        ("https://ann:pw@lake/sets/imagenet@v2", "https://lake/sets/imagenet@v2"),
        ("['https://a/b?sig=x', 'c']", "['https://a/b?sig=***', 'c']"),
        ("sent Basic " + base64.b64encode(b"ann:pw1").decode(), "sent Basic ***"),
    ],
)
def test_what_surrounds_a_secret_stays(text, masked):
    assert mask_text(text) == masked


@pytest.mark.parametrize(("name", "value"), ORDINARY_SETTINGS.items())
def test_an_ordinary_setting_stays_exact(name, value):
    assert not is_secret(name, value)
    texts = [json.dumps({name: value}), f"{name}: {value}", f"C({name}={value!r})"]
    assert list(map(mask_text, texts)) == texts
    argv = [f"--{name}", str(value), f"a.{name}={value}"]
    assert mask_command(argv) == argv


@pytest.mark.parametrize("text", ORDINARY_TEXTS)
def test_ordinary_text_stays_exact(text):
    assert mask_text(text) == text


def test_the_environments_secrets_are_masked_unless_they_are_common_words(monkeypatch):
    monkeypatch.setenv("GITHUB_PAT", S)
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    monkeypatch.setenv("PWD", "/Users/ann")
    assert mask_text(f"postgres in /Users/ann refused {S}") == "postgres in /Users/ann refused ***"


@pytest.mark.parametrize(
    ("argv", "masked"),
    [
        (["--hf-token", "x", "--lr", "1"], ["--hf-token", "***", "--lr", "1"]),
        (["--token", "x"], ["--token", "***"]),
        (["--password=two words"], ["--password=***"]),
        (["--password", "-a1 b"], ["--password", "***"]),
        (["a.b.api_key=x", "++db.password=y"], ["a.b.api_key=***", "++db.password=***"]),
        (["--use-auth-token", "--lr=1"], ["--use-auth-token", "--lr=1"]),
        (["--db", "mysql://ann:pw@db/x"], ["--db", "mysql://db/x"]),
        (["--set", '{"secret": "x"}'], ["--set", '{"secret": "***"}']),
        (["curl", "-u", "ann:pw"], ["curl", "-u", "ann:***"]),
        ([], []),
    ],
)
def test_a_command_line_is_masked_word_by_word(argv, masked):
    assert mask_command(argv) == masked


REPEATED = [
    *("a", "A", "1", " ", "\n", "\\", "'", "-", "://", "a:", "a@", "?a", "a=", "key=", "key='"),
    *("key=[", "key: ", "key:\n ", 'key=\\"', "--key ", "-eyJaaaaaaaa", "<key>", "('key', '"),
    *("mysql://a:", "http://a:b ", "password ", ";pwd={", "name: a ", "-----BEGIN PRIVATE KEY"),
]


@pytest.mark.parametrize("unit", REPEATED)
def test_a_megabyte_takes_linear_time(unit):
    def seconds(length):
        text = "http://a:b key=" + unit * (length // len(unit))
        start = time.process_time()
        mask_text(text)
        return time.process_time() - start

    # Twenty times the text would take 400 times as long if the time were quadratic.
    assert seconds(1_000_000) < 80 * seconds(50_000)

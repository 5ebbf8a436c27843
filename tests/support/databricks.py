"""A stand-in for a Databricks workspace with Unity Catalog, in front of a real MLflow server.

It speaks the protocol of MLflow's own client, and enforces the limits that Databricks documents.
"""

import json
import re
import threading
import time
from urllib.parse import parse_qsl, quote, unquote, urlsplit

TOKEN = "dummy-databricks-token"
CATALOG = "/api/2.0/mlflow/unity-catalog/"


class Refusal(Exception):
    """Its arguments are the HTTP status, the error code and the message."""


def require(ok, message, code="INVALID_PARAMETER_VALUE", status=400):
    if not ok:
        raise Refusal(status, code, message)


class Workspace:
    """A fault for `Proxy.inject` that answers every request.

    Attributes:
        models: Each registered model's `tags`, `aliases` and `versions`, by name.
    """

    def __init__(self, url, artifacts):
        self.models, self._files = {}, {}
        self._url, self._artifacts, self._lock = url, artifacts, threading.Lock()

    def __call__(self, exchange):
        parts = urlsplit(exchange.path)
        path = unquote(parts.path)
        if path.startswith("/signed/"):
            return self._transfer(exchange, path.removeprefix("/signed"))
        if path.startswith("/.well-known/"):
            return exchange.answer(200, b"{}", "application/json")
        request = dict(parse_qsl(parts.query)) | json.loads(exchange.body or "{}")
        try:
            is_known = exchange.headers["Authorization"] == f"Bearer {TOKEN}"
            require(is_known, "Invalid access token.", "UNAUTHENTICATED", 401)
            if not path.startswith((CATALOG, "/api/2.0/fs/")):
                return self._track(exchange, path, request)
            with self._lock:
                status, answer = 200, self._answer(exchange.command, path, request) or {}
        except Refusal as refusal:
            status, code, message = refusal.args
            answer = {"error_code": code, "message": message}
        return exchange.answer(status, json.dumps(answer).encode(), "application/json")

    def _track(self, exchange, path, request):
        experiments = request.get("experiment_ids", [])
        require(len(experiments) <= 100, "Too many experiment_ids: at most 100.")
        is_default = request.get("experiment_id") == "0"
        require(not is_default, "No experiment has the id 0.", "RESOURCE_DOES_NOT_EXIST", 404)
        is_legacy = re.search("/(registered-models|model-versions)/", path)
        require(not is_legacy, "The workspace registry is off.", "FEATURE_DISABLED")
        if tag := re.search(r"/experiments/(\d+)/tags/(.+)", path):  # A request of its own.
            exchange.command, exchange.path = (
                "POST",
                f"{path[: tag.start()]}/experiments/delete-experiment-tag",
            )
            request = {"experiment_id": tag[1], "key": tag[2]}
        elif path.endswith("/experiments/create"):
            require(request["name"].startswith("/"), "The name must be an absolute path.")
            request["artifact_location"] = (self._artifacts / request["name"][1:]).as_uri()
        if exchange.command == "POST":
            exchange.body = json.dumps(request).encode()
            del exchange.headers["Content-Length"], exchange.headers["Content-Type"]
            exchange.headers["Content-Type"] = "application/json"
        exchange.pass_on()

    def _transfer(self, exchange, path):
        if exchange.command == "PUT":
            self._files[path] = exchange.body
        exchange.answer(200, b"" if exchange.command == "PUT" else self._files[path])

    def _answer(self, method, path, request):
        if path.endswith("-url"):
            return {"url": f"{self._url}/signed{quote(request['path'])}"}
        if path.startswith("/api/2.0/fs/directories"):
            return self._list(path.removeprefix("/api/2.0/fs/directories").rstrip("/"))
        if ":is-databricks-sdk" in path or path.endswith("emit-lineage"):
            return {}
        kind, action = path.removeprefix(CATALOG).split("/")
        if kind == "registered-models":
            return self._on_model(method, action, request)
        return self._on_version(action, request)

    def _list(self, folder):
        inside = [path[len(folder) + 1 :] for path in self._files if path.startswith(f"{folder}/")]
        require(inside, "No such directory.", "NOT_FOUND", 404)
        entries = {path.split("/")[0]: "/" in path for path in inside}
        return {
            "contents": [
                {"path": f"{folder}/{name}", "is_directory": is_folder}
                | ({} if is_folder else {"file_size": len(self._files[f"{folder}/{name}"])})
                for name, is_folder in entries.items()
            ]
        }

    def _model(self, name):
        require(name.count(".") == 2, "Please specify all three levels of the model's name.")
        require(name.lower() in self.models, f"{name} does not exist.", "NOT_FOUND", 404)
        return self.models[name.lower()]

    def _version(self, name, number):
        versions = self._model(name)["versions"]
        require(str(number) in versions, f"There is no version {number}.", "NOT_FOUND", 404)
        return versions[str(number)]

    def _on_model(self, method, action, request):
        if action == "search":
            return {}
        name = request["name"].lower()
        if action == "create":
            require(name.count(".") == 2, "Please specify all three levels of the model's name.")
            require(name not in self.models, f"{name} already exists.", "ALREADY_EXISTS")
            self.models[name] = {"tags": {}, "aliases": {}, "versions": {}, "made": 0}
        model, alias = self._model(name), request.get("alias", "").lower()
        match action, method:
            case "set-tag", _:
                _set_tag(model["tags"], request["key"], request["value"])
            case "delete-tag", _:
                require(request["key"] in model["tags"], "No such tag.", "NOT_FOUND", 404)
                del model["tags"][request["key"]]
            case "alias", "POST":
                model["aliases"][alias] = self._version(name, request["version"])["version"]
            case "alias", "DELETE":
                model["aliases"].pop(alias, None)
            case "alias", "GET":
                return {"model_version": _shown(self._version(name, model["aliases"].get(alias)))}
        aliases = [{"alias": each, "version": number} for each, number in model["aliases"].items()]
        return {
            "registered_model": _shown({"name": name, "tags": model["tags"], "aliases": aliases})
        }

    def _on_version(self, action, request):
        if action == "search":
            by_name = re.fullmatch(r"name\s*=\s*'([^']*)'", request.get("filter", ""))
            require(by_name, "Only a filter of the form name = 'model' is supported.")
            versions = self._model(by_name[1])["versions"].values()
            return {"model_versions": [_shown(each | {"tags": {}}) for each in versions]}
        name = request["name"].lower()
        model = self._model(name)
        if action == "create":
            tags = {}
            for tag in request.get("tags", []):
                _set_tag(tags, tag["key"], tag["value"])
            model["made"] += 1
            request["version"] = number = str(model["made"])
            model["versions"][number] = {
                **{
                    key: request.get(key) for key in ("source", "run_id", "description", "model_id")
                },
                "name": name,
                "version": number,
                "tags": tags,
                "status": "PENDING_REGISTRATION",
                "creation_timestamp": time.time_ns() // 10**6,
            }
        version = self._version(name, request["version"])
        match action:
            case "finalize":
                version["status"] = "READY"
            case "delete":
                del model["versions"][version["version"]]
            case "generate-temporary-credentials":
                return {"credentials": {"storage_mode": "DEFAULT_STORAGE"}}
            case "get-download-uri":
                return {"artifact_uri": "locked://opens-only-with-lent-credentials"}
        return {"model_version": _shown(version)}


def _set_tag(tags, key, value):
    is_allowed = key == key.strip() and not re.search(r"[.,\-=/:]", key) and len(key) <= 255
    require(is_allowed, f"The tag key {key!r} has a reserved character.")
    require(len(value) <= 1000, "A tag's value has at most 1000 characters.")
    require(len({*tags, key}) <= 50, "An object has at most 50 tags.", "RESOURCE_LIMIT_EXCEEDED")
    tags[key] = value


def _shown(entity):
    return entity | {"tags": [{"key": key, "value": text} for key, text in entity["tags"].items()]}

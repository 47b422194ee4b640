"""The real HTTP API on loopback, in front of models that say what a test tells them to."""

import asyncio
import http.client
import json
import socket
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import dataclass

import anthropic
import numpy as np
import openai
from ray.exceptions import RayError

from shardline.cluster.api.app import create_app
from shardline.cluster.api.http_server import copies_to_accept_on, http_server
from shardline.cluster.api.params.text_model import load_text_model
from shardline.cluster.api.response_store import ResponseStore
from shardline.cluster.keyring import Keyring, given_digests
from shardline.cluster.metrics.exposition import Exposition
from shardline.cluster.served_model import Update
from shardline.cluster.topology.spec import GatewayConfig
from shardline.models.replies.dialect import NO_OVERRIDES
from shardline.models.text.grammar import compile_grammar, grammar_tokenizer
from shardline.workers.requests import Finish, Logprobs, Pooled
from tests.support.server.fake_replicas import Store

KEY, SECOND_KEY = "test-key", "second-key"


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition did not come true in time."
        time.sleep(0.002)


@dataclass
class Script:
    token_ids: list
    per_update: int = 1
    cached: int = 0
    error: str = ""
    """Once the tokens run out, fail with this. Without it the generation stays silent until it is closed."""
    refusal: Exception | None = None
    refuse_after: int = 0


class ScriptedGeneration:
    """Ends as an engine does: on a stop token, which is still delivered, or at max_tokens."""

    def __init__(self, prompt, script):
        self.prompt, self.script, self.closed = prompt, script, False

    async def __aiter__(self):
        script, pending = self.script, []
        for count, token_id in enumerate(script.token_ids, 1):
            pending.append(token_id)
            is_stop = token_id in self.prompt.stop_token_ids
            if is_stop or count == self.prompt.max_tokens:
                yield self._update(pending, count, Finish(0, "stop" if is_stop else "length"))
                return
            if len(pending) == script.per_update:
                yield self._update(pending, count, None)
                pending = []
                await asyncio.sleep(0)
        if script.error:
            yield Update(pending, Finish(0, "error", error=script.error))
        await asyncio.Event().wait()

    def _update(self, token_ids, count, finish):
        """The token at position p has the log-probability -p, and ids from 300 on are its alternatives."""
        sampling, end = self.prompt.sampling, len(self.prompt.token_ids) + count
        start = 1 if sampling.prompt_logprobs and count == len(token_ids) else end - len(token_ids)
        top = tuple((300 + rank, -0.5 - rank) for rank in range(sampling.num_logprobs or 0))
        positions = () if sampling.num_logprobs is None else range(start, end)
        logprobs = [Logprobs(0, position, -float(position), top) for position in positions]
        return Update(token_ids, finish, logprobs, self.script.cached)

    def close(self, reason="cancelled"):
        self.closed = self.closed or reason


class ScriptedEncoding(ScriptedGeneration):
    """Answers with a row that counts up from the prompt's length, unless the script has an error or no tokens."""

    def __init__(self, prompt, script, config):
        super().__init__(prompt, script)
        self._values = len(prompt.token_ids) + np.arange(config.num_labels or config.hidden_size, dtype=np.float32)

    async def __aiter__(self):
        if self.script.error:
            yield Update([], Finish(0, "error", error=self.script.error))
        elif self.script.token_ids:
            yield Update([], Finish(0, "stop"), pooled=Pooled(0, self._values))
        else:
            await asyncio.Event().wait()


class ScriptedModel:
    def __init__(self, name, checkpoint, max_seq_len=256, chat_overrides=NO_OVERRIDES):
        self.name, self.checkpoint, self.max_seq_len = name, checkpoint, max_seq_len
        self.chat_overrides = chat_overrides
        self.reset()

    def reset(self):
        self.healthy = True
        self.say(range(300, 300 + self.max_seq_len))

    def say(self, token_ids, **options):
        self.script, self.generations, self._later = Script(list(token_ids), **options), [], []

    def write(self, text, **options):
        """Say the text, and end."""
        self.say([*self.encode(text), *self.checkpoint.eos_token_ids], **options)

    def write_in_turn(self, texts):
        """Answer each request with the next of the texts."""
        self.write(texts[0])
        self._later = [Script([*self.encode(text), *self.checkpoint.eos_token_ids]) for text in texts[1:]]

    def decode(self, token_ids):
        return load_text_model(self.checkpoint).tokenizer.decode(token_ids)

    def encode(self, text):
        return load_text_model(self.checkpoint).tokenizer.encode(text, add_special_tokens=False)

    @property
    def prompt_text(self):
        return self.decode(self.prompts[-1].token_ids)

    def allows(self, text):
        """Whether an engine could give this whole answer under the last request's grammar."""
        prompt = self.prompts[-1]
        tokenizer = grammar_tokenizer(self.checkpoint, prompt.stop_token_ids)
        matcher = compile_grammar(tokenizer, prompt.sampling.grammar)
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    @property
    def prompts(self):
        return [generation.prompt for generation in self.generations]

    def generate(self, prompt):
        if self.script.refusal and len(self.generations) >= self.script.refuse_after:
            raise self.script.refusal
        if (config := self.checkpoint.config).task == "generate":
            self.generations.append(ScriptedGeneration(prompt, self.script))
        else:
            self.generations.append(ScriptedEncoding(prompt, self.script, config))
        if self._later:
            self.script = self._later.pop(0)
        return self.generations[-1]


class ScriptedServer:
    """Also the fleet of its own application."""

    def __init__(self, models, port):
        self.served = {model.name: model for model in models}
        self.ignored, self.records = Counter(), {}
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=60)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0, timeout=60)

    def models(self):
        return self.served

    def is_healthy(self, name):
        return self.served[name].healthy

    def count_ignored(self, name, num_fields):
        self.ignored[name] += num_fields

    def report(self, record):
        self.records[record.id] = record

    async def describe(self):
        return {"models": [{"name": name, "replicas": [{"backend": "scripted"}]} for name in self.served]}

    async def metrics(self):
        return Exposition({name: {} for name in self.served}).text()

    def send(self, path, body=None, headers=None):
        """The connection, with its response unread. `body` is bytes or a JSON document; without one this is a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, headers=None):
        """The status and the JSON of the response."""
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            return response.status, json.load(response)
        finally:
            connection.close()

    def ask_ignored(self, path, body):
        """The text of a successful response, and the fields that it says were passed over."""
        with closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            text, names = response.read().decode(), response.getheader("x-shardline-ignored")
        assert response.status == 200, text
        return text, names.split(", ") if names else []


@contextmanager
def serving(models, limits, store=None, tls=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        scripted = ScriptedServer(models, listener.getsockname()[1])
        scripted.limits = limits
        scripted.store = Store() if store is None else store
        responses = ResponseStore(scripted.store, RayError, lambda: scripted.limits)
        scripted.keyring = Keyring(GatewayConfig(version=1), given_digests([KEY, SECOND_KEY], ()))
        app = create_app(scripted, scripted.keyring, lambda: scripted.limits, responses)
        server = http_server(app, lambda: scripted.limits, tls)
        server.config.timeout_graceful_shutdown = 2
        thread = threading.Thread(target=server.run, args=(copies_to_accept_on(listener),), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield scripted
        finally:
            scripted.client.close()
            scripted.anthropic.close()
            server.should_exit = True
            thread.join(30)

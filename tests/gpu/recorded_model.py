"""Serves a model from the GPU over HTTP, and keeps what its rank is asked, what it answers and the logits between."""

from contextlib import closing, contextmanager
from dataclasses import replace

from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.batch.local import LocalModel
from shardline.cluster.topology.spec import ModelSpec
from tests.support.engine.in_process import Answer, record_logits, request
from tests.support.server.fake_models import serving


class RecordedModel(LocalModel):
    def __init__(self, spec):
        super().__init__(spec, print)
        self.logits, self.requests, self.answers = record_logits(self._rank.runner), [], []

    def generate(self, prompt):
        """Logits are kept by seed, so each request gets its own."""
        seed = len(self.requests)
        self.requests.append(replace(request(prompt.token_ids, prompt.max_tokens, seed=seed), media=prompt.media))
        self.answers.append(Answer())
        return super().generate(replace(prompt, sampling=replace(prompt.sampling, seed=seed)))

    def _hand_out(self, output):
        """The model numbers its requests from zero."""
        for request_id, token_id in zip(output.request_ids, output.token_ids.tolist(), strict=True):
            self.answers[request_id].token_ids.append(token_id)
        super()._hand_out(output)


@contextmanager
def serving_recorded(checkpoint):
    """Gives the model, whose name is `real`, and OpenAI's client."""
    spec = ModelSpec(name="real", checkpoint=checkpoint, device="cuda", kv_cache={"max_tokens": 16384})
    with closing(RecordedModel(spec)) as model, serving([model], ApiLimits()) as server:
        yield model, server.client

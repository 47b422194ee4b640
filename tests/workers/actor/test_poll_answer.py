import pickle
from dataclasses import fields

import numpy as np

from shardline.workers.actor.output_router import PollResult, first_request_id
from shardline.workers.actor.poll_answer import pack_answer, unpack_answer
from shardline.workers.requests import CacheHit, EngineStats, Finish, Output, Timing

REQUEST = first_request_id(3)
LOAD = EngineStats(*range(1, len(fields(EngineStats)) + 1))


def test_an_answer_arrives_as_it_was_sent():
    reports = (Finish(REQUEST, "stop"),), (CacheHit(REQUEST, 16),), (Timing(REQUEST, 1.0, 2.0, 3.0),)
    output = Output(np.array([REQUEST, REQUEST + 1]), np.arange(4)[::2], *reports)
    sent = pickle.dumps(pack_answer(PollResult(5, output, (np.array([7], np.uint32),)), LOAD))
    result, load = unpack_answer(pickle.loads(sent))
    got = result.output
    assert (result.cursor, [keys.tolist() for keys in result.prefixes], load) == (5, [[7]], LOAD)
    assert (got.request_ids.tolist(), got.token_ids.tolist()) == ([REQUEST, REQUEST + 1], [0, 2])
    assert (got.finishes, got.extras, got.timings) == reports


def test_a_step_of_plain_tokens_pickles_no_class():
    output = Output(np.array([REQUEST]), np.array([9], np.int32), ())
    sent = pickle.dumps(pack_answer(PollResult(0, output, ()), LOAD))
    assert b"shardline" not in sent and b"numpy" not in sent

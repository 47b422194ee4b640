"""Encoders without HTTP or Ray, on small random checkpoints that transformers wrote."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shardline.models.checkpoint.pooling import MODES
from shardline.models.errors import InputError
from shardline.models.sharding import Layout
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.encoders import (
    MODERNBERT,
    Reference,
    ragged_requests,
    threaded_encoder,
    write_encoder,
    write_modules,
)
from tests.support.engine.in_process import DEADLINE, Driver, request
from tests.support.engine.processes import Replica
from tests.support.server.serving import wait_for


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"))


def settings_for(checkpoint, **options):
    return ReplicaSettings(str(checkpoint.folder), "cpu", cpu_threads=1, **options)


def record_steps(driver):
    """The lengths of the texts in each step from now on. The first step waits for the event."""
    steps, run, go_on = [], driver.rank.runner.run, threading.Event()

    def record(batch):
        steps.append(batch.lengths.tolist())
        assert go_on.wait(DEADLINE)
        return run(batch)

    driver.rank.runner.run = record
    return steps, go_on


@pytest.mark.parametrize(
    ("architecture", "tp"),
    [
        ("BertModel", 1),
        ("BertForMaskedLM", 1),
        ("BertForSequenceClassification", 1),
        ("BertForSequenceClassification", 2),
        ("XLMRobertaModel", 1),
        ("XLMRobertaModel", 2),
        ("XLMRobertaForSequenceClassification", 1),
        ("RobertaForMaskedLM", 1),
    ],
)
def test_texts_match_transformers_alone_and_in_a_ragged_batch(tmp_path, architecture, tp):
    checkpoint = write_encoder(tmp_path, architecture)
    reference, requests = Reference(checkpoint), ragged_requests(checkpoint.config)
    expected = np.stack([reference.of_request(each) for each in requests])
    with (Driver if tp == 1 else Replica)(settings_for(checkpoint, layout=Layout(tp))) as replica:
        together = replica.ask(requests)
        alone = [replica.ask([each])[0] for each in ragged_requests(checkpoint.config)]
    for answers in (together, alone):
        assert {answer.finish.reason for answer in answers} == {"stop"}
        np.testing.assert_allclose([answer.pooled for answer in answers], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("MPNetForMaskedLM", {}),
        ("MPNetForSequenceClassification", {}),
        ("ModernBertModel", MODERNBERT | {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
        ("ModernBertForMaskedLM", MODERNBERT),
        ("ModernBertForSequenceClassification", MODERNBERT | {"classifier_pooling": "mean"}),
    ],
)
def test_encoders_with_relative_positions_match_transformers(tmp_path, architecture, options):
    checkpoint = write_encoder(tmp_path, architecture, **options)
    expected = [Reference(checkpoint).of_request(each) for each in ragged_requests(checkpoint.config)]
    for tp in (1, 2):
        with threaded_encoder(settings_for(checkpoint, layout=Layout(tp))) as replica:
            answers = replica.ask(ragged_requests(checkpoint.config))
        np.testing.assert_allclose([answer.pooled for answer in answers], expected, atol=5e-5)


def test_every_pooling_mode_is_joined_in_the_files_order(tmp_path):
    write_encoder(tmp_path)
    checkpoint, asked = write_modules(tmp_path, {"pooling_mode": MODES[::-1]}), request([0, 7, 8, 9, 2], 0)
    hidden = Reference(checkpoint).of_ids(asked.token_ids.tolist())
    expected = [
        hidden[4],
        [1, 2, 3, 4, 5] @ hidden / 15,
        hidden.sum(0) / 5**0.5,
        hidden.mean(0),
        hidden.max(0),
        hidden[0],
    ]
    with Driver(settings_for(checkpoint)) as driver:
        [_, answer] = driver.ask([request([5] * 3, 0), asked])
    np.testing.assert_allclose(answer.pooled, np.concatenate(expected), atol=2e-5)


def test_a_step_takes_the_oldest_text_and_then_the_shortest_that_fit(bert):
    with Driver(settings_for(bert, max_seq_len=50, max_step_tokens=60, max_running=3)) as driver:
        steps, go_on = record_steps(driver)
        go_on.set()
        driver.ask([request([5] * length, 0) for length in (50, 40, 30, 9, 3, 2, 1)])
        assert steps == [[50, 1, 2], [40, 3, 9], [30]]
        assert (driver.rank.load().prompt_tokens, driver.rank.report.num_blocks) == (135, 0)
    with pytest.raises(InputError, match="Raise max_step_tokens"):
        Driver(settings_for(bert, max_step_tokens=60))


def test_texts_that_arrive_during_a_step_share_the_next_unless_cancelled(bert):
    first, second, cancelled, third = requests = [request([5] * length, 0) for length in (4, 5, 6, 7)]
    with Driver(settings_for(bert)) as driver:
        steps, go_on = record_steps(driver)
        driver.submit([first])
        wait_for(lambda: steps)
        assert driver.rank.load().running == 1 and driver.rank.stalled_seconds() > 0
        for each in (second, cancelled, third):
            driver.submit([each])
        driver.cancel([cancelled])
        go_on.set()
        assert [answer.finish.reason for answer in driver.collect(requests)] == ["stop", "stop", "cancelled", "stop"]
        assert steps == [[4], [5, 7]]
        assert (driver.rank.load().running, driver.rank.load().waiting) == (0, 0)


def test_a_bad_text_fails_alone(tmp_path):
    checkpoint = write_encoder(tmp_path, "XLMRobertaModel")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][9] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    faults = {
        "not finite": request([8, 9], 0),
        "from 0 to 100": request([101], 0),
        "from 1 to 158 tokens": request([5] * 159, 0),
        "second segment": replace(request([5, 6], 0), second_segment=1),
    }
    with Driver(settings_for(checkpoint)) as driver:
        *failed, spared = driver.ask([*faults.values(), request([8, 7], 0)])
    assert all(words in answer.finish.error for words, answer in zip(faults, failed, strict=True))
    assert np.isfinite(spared.pooled).all()


def test_a_failed_rank_ends_every_request_with_the_cause(bert):
    with Driver(settings_for(bert, max_running=1)) as driver:
        driver.rank.runner.run = lambda batch: 1 / 0
        answers = driver.ask([request([5], 0), request([6], 0)]) + driver.ask([request([7], 0)])
        assert all("ZeroDivisionError" in answer.finish.error for answer in answers) and driver.rank.failure


def test_norms_may_have_their_older_names(bert, tmp_path):
    older = write_encoder(tmp_path)
    tensors = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    asked = request([0, 7, 2], 0)
    with Driver(settings_for(older)) as driver:
        np.testing.assert_allclose(driver.ask([asked])[0].pooled, Reference(bert).of_request(asked), atol=2e-5)

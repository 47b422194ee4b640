import json

import pytest

from shardline.models.hub import open_checkpoint


@pytest.mark.parametrize(
    ("config", "is_fetched"), [({"vision_config": {}}, True), ({"num_mel_bins": 80}, True), ({}, False)]
)
def test_a_processors_config_is_fetched_for_images_and_speech_alone(tmp_path, monkeypatch, config, is_fetched):
    (tmp_path / "config.json").write_text(json.dumps(config))
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *_, allow_patterns, **__: asked.extend(allow_patterns) or tmp_path
    )
    open_checkpoint("some/model")
    assert ("preprocessor_config.json" in asked) == is_fetched

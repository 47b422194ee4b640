"""Images on every route: the prompt that they make, how their files are read, and what is refused."""

import base64
import json
import shutil
import struct
import threading
import zlib
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.tenants import Authentication
from shardline.cluster.batch.local import LocalModel
from shardline.cluster.keyring import ANYONE
from shardline.cluster.served_model import served_as
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.vision.pictures import Picture
from tests.support.checkpoints.vision import ABOUT_A_SQUARE, drawing, square
from tests.support.reference.transformers import continue_greedily
from tests.support.server.fake_models import ScriptedModel, serving, wait_until
from tests.support.server.pictures import chat, data_url, file_of, link, part
from tests.support.shared_data import shared_data

CHAT = "/v1/chat/completions"
WIDE, TALL = drawing(0), drawing(1, 37, 70)
TOOL = {"name": "look", "input_schema": {"type": "object"}}


def for_transformers(*items):
    content = [part(item) if isinstance(item, str) else {"type": "image"} for item in items]
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def processor(smolvlm):
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    tokenizer, images = (each.from_pretrained(smolvlm.folder) for each in (AutoTokenizer, Idefics3ImageProcessorPil))
    return Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=tokenizer.chat_template)


def inputs_for(processor, *items, **options):
    prompt = processor.apply_chat_template(for_transformers(*items), add_generation_prompt=True)
    return processor([[item for item in items if not isinstance(item, str)]], prompt, return_tensors="pt", **options)


@pytest.fixture(scope="module")
def shared_server(smolvlm):
    def served(name, **keys):
        return ScriptedModel(name, ModelSpec(name=name, checkpoint=str(smolvlm.folder), **keys).open_checkpoint(), 2048)

    with serving([served("whole"), served("eyes", max_image_tokens=64), served("blind", images=False)], None) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.limits = ApiLimits()
    for each in shared_server.served.values():
        each.reset()
    return shared_server


def prompt_for(server, body, path=CHAT):
    status, document = server.ask(path, body)
    assert status == 200, document
    return server.served[body["model"]].prompts[-1]


def refusal(server, body, status=400):
    got, document = server.ask(CHAT, body)
    assert got == status, document
    return document["error"]["message"]


def test_real_weights_give_the_greedy_text_of_transformers_and_a_picture_is_cached(smolvlm, processor):
    import torch
    from transformers import AutoModelForImageTextToText

    question, pictures = ABOUT_A_SQUARE, [square("red"), square("blue")]
    exact, expected = AutoModelForImageTextToText.from_pretrained(smolvlm.folder, dtype=torch.float32), []
    for picture in pictures:
        inputs = inputs_for(processor, picture, question, size={"longest_edge": 512})
        token_ids = continue_greedily(exact, inputs["input_ids"][0].tolist(), 10, pixel_values=inputs["pixel_values"])
        expected.append(processor.decode(token_ids).partition("<end_of")[0].strip())
    assert "red" in expected[0].lower() and "blue" in expected[1].lower()

    spec = ModelSpec(name="eyes", checkpoint=str(smolvlm.folder), device="cpu", max_seq_len=256, max_image_tokens=64)
    with serving([model := LocalModel(spec, print)], ApiLimits()) as server:
        try:
            asked = (chat(picture, question, max_tokens=10, temperature=0) for picture in (*pictures, pictures[0]))
            answers = [server.client.chat.completions.create(**body) for body in asked]
        finally:
            model.close()
    assert [answer.choices[0].message.content.strip() for answer in answers] == [*expected, expected[0]]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 0, 80]


def test_tiles_have_the_tokens_and_the_pixels_of_the_models_own_processor(server, processor):
    items = "Is ", WIDE.resize((500, 125)), " like ", TALL.resize((30, 111)), "?"
    prompt, inputs = prompt_for(server, chat(*items, model="whole")), inputs_for(processor, *items)
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    assert [each.offset for each in prompt.media] == np.flatnonzero(np.equal(prompt.token_ids, 49190))[::64].tolist()
    pixels = np.stack([each.data for each in prompt.media]).transpose(0, 3, 1, 2) / np.float32(127.5) - 1
    assert abs(pixels - inputs["pixel_values"][0].numpy()).max() < 1e-6


def test_every_protocol_makes_the_same_prompt(server):
    url = data_url(file_of(WIDE))
    wanted = prompt_for(server, chat(WIDE, "What?"))
    content = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    first = server.client.responses.create(
        model="eyes", input=[{"role": "user", "content": content}], max_output_tokens=1
    )
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, part("What?")]}]
    server.anthropic.messages.create(model="eyes", messages=messages, max_tokens=1)
    server.client.responses.create(model="eyes", input="And?", previous_response_id=first.id, max_output_tokens=1)
    prompts = server.served["eyes"].prompts
    assert [each.token_ids for each in prompts[1:3]] == [wanted.token_ids] * 2
    assert [[item.digest for item in each.media] for each in prompts[1:]] == [[wanted.media[0].digest]] * 3
    assert server.anthropic.messages.count_tokens(model="eyes", messages=messages).input_tokens == len(wanted.token_ids)


def test_results_that_come_out_of_order_keep_their_own_images(server):
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": name, "content": [part(name), part(each)]}
        for name, each in (("b", TALL), ("a", WIDE))
    ]
    body = chat("Look at <image>.")
    body["messages"] += [{"role": "assistant", "tool_calls": calls}, *results]
    digests = [item.digest for item in prompt_for(server, body).media]
    assert digests == [item.digest for item in prompt_for(server, chat(WIDE, TALL)).media]


@pytest.mark.parametrize(
    ("config", "template", "before", "after"),
    [
        ("Qwen--Qwen3-VL-8B-Instruct", "trl-qwen3_vl", "<|vision_start|>", "<|vision_end|>"),
        ("google--gemma-4-31B-it", "ik-google-gemma-4-31B-it", "<|image>", "<image|>"),
    ],
)
def test_published_templates_show_images_from_users_and_tools(
    server, smolvlm, tmp_path, config, template, before, after
):
    shutil.copy(shared_data(f"configs/{config}/config.json"), tmp_path)
    shutil.copy(shared_data(f"templates/{template}.jinja"), tmp_path / "chat_template.jinja")
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": {"max_soft_tokens": 70}}))
    shutil.copy(smolvlm.folder / "tokenizer.json", tmp_path)
    server.served["other"] = model = ScriptedModel("other", Checkpoint(tmp_path), 2048)
    image = {"type": "image", "source": {"type": "url", "url": data_url(file_of(WIDE))}}
    messages = [
        {"role": "user", "content": [image, part("Compare.")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [part("Seen:"), image]}]},
    ]
    prompt = prompt_for(
        server, {"model": "other", "max_tokens": 1, "messages": messages, "tools": [TOOL]}, "/v1/messages"
    )
    first, second = prompt.media
    ids, decode = prompt.token_ids, Tokenizer.from_file(str(tmp_path / "tokenizer.json")).decode
    assert decode(ids[: first.offset]).endswith(f"user\n{before}")
    between = decode(ids[first.end : second.offset])
    assert between.startswith(f"{after}Compare.") and between.endswith(f"Seen:{before}")
    assert decode(ids[second.end :]).startswith(after) and model.checkpoint.vision


def photos():
    """Yields files, each of which a person sees as red on the left and white on the right."""
    seen = Image.new("RGB", (64, 32), "white")
    seen.paste("red", (0, 0, 32, 32))
    turned = Image.Exif()
    turned[0x0112] = 6
    clear = seen.convert("RGBA")
    clear.paste((0, 0, 0, 0), (32, 0, 64, 32))
    # It has the same orientation, and gives the resolution as text where a fraction belongs.
    faulty = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    for kind in ("JPEG", "PNG", "WEBP"):
        yield from (file_of(seen.rotate(90, expand=True), kind, exif=each) for each in (turned, faulty))
        yield file_of(seen, kind, exif=b"Exif\0\0unreadable")
    yield from (file_of(clear), file_of(clear, "WEBP"), file_of(clear, "GIF"), file_of(seen.convert("CMYK"), "JPEG"))
    yield file_of(seen, "GIF", save_all=True, append_images=[Image.new("RGB", seen.size)])


def test_photos_are_seen_as_a_person_sees_them():
    for file in photos():
        pixels = np.asarray(Picture(file, 10_000).decode())
        assert pixels.shape == (32, 64, 3)
        np.testing.assert_allclose(pixels[16, [8, 56]], [[255, 0, 0], [255, 255, 255]], atol=8)
    for grey in (np.full((4, 4), 100, np.uint8), np.full((4, 4), 100 * 257, np.uint16)):
        assert (np.asarray(Picture(file_of(Image.fromarray(grey)), 16).decode()) == [100, 100, 100]).all()
        grey[0] = 1
        pixels = np.asarray(Picture(file_of(Image.fromarray(grey), transparency=1), 16).decode())
        assert (pixels[0] == 255).all() and (pixels[1:] == 100).all()


def claiming(width, height):
    """Returns a small PNG whose header gives this size."""
    file = file_of(WIDE)
    header = b"IHDR" + struct.pack(">2I", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (part(file_of(WIDE)[:200]), "its file is damaged"),
        (part(b"%!PS-Adobe-3.0 EPSF-3.0"), "not a PNG, JPEG, WebP or GIF"),
        (part(file_of(WIDE, "TIFF")), "not a PNG, JPEG, WebP or GIF"),
        (part(claiming(9000, 9000)), "it has 9000 x 9000 pixels"),
        (part(claiming(1, 40_000)), "32,768 a side"),
        (part(claiming(60_000, 60_000)), "far more pixels"),
        (link("data:image/png;base64,abcde"), "base64 is damaged"),
        (link("data:image/png,abcd"), "must be in base64"),
        ({"type": "input_image", "file_id": "file-1"}, "neither data nor a URL"),
    ],
)
def test_a_bad_image_is_refused_by_its_number(server, bad, words):
    message = refusal(server, chat(WIDE, bad))
    assert message.startswith("Image 2 of 'messages' cannot be read") and words in message


@pytest.mark.parametrize(
    ("limits", "words"),
    [({"images": 1}, "1 images"), ({"request_pixels": 6000}, "6,000 pixels"), ({"image_bytes": 99}, "99 bytes")],
)
def test_limits_are_checked_before_anything_is_decoded(server, monkeypatch, limits, words):
    server.limits = ApiLimits(**limits)
    monkeypatch.delattr(Picture, "decode")
    assert words in refusal(server, chat(drawing(7), drawing(8)))


def test_what_cannot_go_with_images_is_refused_by_name(server):
    assert "sets images to false" in refusal(server, chat(WIDE, model="blind"))
    assert "maximum context length" in refusal(server, chat(*[WIDE] * 32))
    for name in ("truncate_prompt_tokens", "prompt_logprobs"):
        assert name in refusal(server, chat(WIDE, **{name: 5}))
    assert "assistant" in refusal(server, chat() | {"messages": [{"role": "assistant", "content": [part(WIDE)]}]})


def test_images_under_way_are_limited_and_text_is_not(server):
    server.limits, model = ApiLimits(held_image_bytes=1), server.served["eyes"]
    model.say([])
    waiting = server.send(CHAT, chat(WIDE))
    wait_until(lambda: model.generations)
    model.write("Yes")
    assert "with images" in refusal(server, chat(TALL), 429)
    prompt_for(server, chat("Text"))
    waiting.close()
    wait_until(lambda: server.ask(CHAT, chat(TALL))[0] == 200)


def test_text_never_waits_for_the_decoding_of_images(server, monkeypatch):
    decoding, release, decode = [], threading.Event(), Picture.decode

    def slow(picture):
        decoding.append(picture)
        release.wait()
        return decode(picture)

    monkeypatch.setattr(Picture, "decode", slow)
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Seen"}]}
    try:
        photos = [server.send(CHAT, chat(file_of(drawing(20 + seed)) + bytes(2**20))) for seed in range(4)]
        wait_until(lambda: len(decoding) == 4)
        prompt_for(server, chat("Text", user="a" * 2**21))
        prompt_for(server, chat(messages=[{"role": "user", "content": "Look"}, call, result]), "/v1/messages")
        prompt_for(server, {"model": "eyes", "input": "Text", "max_output_tokens": 1}, "/v1/responses")
    finally:
        release.set()
    assert [each.getresponse().status for each in photos] == [200] * 4


def test_truncation_drops_the_turns_that_are_over_the_limit_on_images(server):
    server.limits = ApiLimits(images=2)
    turns = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(file_of(WIDE))}]}] * 3
    body = {"model": "eyes", "input": turns, "max_output_tokens": 1, "truncation": "auto"}
    assert len(prompt_for(server, body, "/v1/responses").media) == 2


@pytest.mark.parametrize("tower_value", [0, 1])
def test_an_adapter_that_changes_the_tower_takes_only_text(server, smolvlm, tmp_path, monkeypatch, tower_value):
    tensors = {}
    for stack, width, value in (("text_model", 576, 1), ("vision_model.encoder", 768, tower_value)):
        module = f"base_model.model.model.{stack}.layers.0.self_attn.q_proj"
        tensors[f"{module}.lora_A.weight"] = np.ones((2, width), np.float32)
        tensors[f"{module}.lora_B.weight"] = np.full((width, 2), value, np.float32)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    adapters = [{"name": "tuned", "checkpoint": str(tmp_path)}]
    spec = ModelSpec(name="eyes", checkpoint=str(smolvlm.folder), adapters=adapters)
    monkeypatch.setitem(server.served, "tuned", served_as(server.served["eyes"], spec)["tuned"])
    assert server.ask(CHAT, chat("Text", model="tuned"))[0] == 200
    status, document = server.ask(CHAT, chat(WIDE, model="tuned"))
    assert (status, "merge it" in str(document)) == ((400, True) if tower_value else (200, False))


def test_an_image_is_decoded_once_for_each_tenant(server, monkeypatch):
    decoded, decode = [], Picture.decode
    monkeypatch.setattr(Picture, "decode", lambda picture: decoded.append(picture) or decode(picture))
    body, counts = chat(drawing(7, 41, 43)), []
    for name in ("search", "search", "batch"):
        monkeypatch.setattr(Authentication, "_tenant_of", lambda *_, name=name: replace(ANYONE, name=name))
        prompt_for(server, body)
        counts.append(len(decoded))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("encode", [base64.urlsafe_b64encode, base64.encodebytes])
def test_base64_is_read_in_both_alphabets_in_lines_and_without_padding(server, encode):
    texts = [encode(file_of(WIDE) + bytes(extra)).decode() for extra in range(3)]
    links = [link(f"data:image/png;base64,{each}") for text in texts for each in (text, text.rstrip("=\n"))]
    wanted, *others = (item.digest for item in prompt_for(server, chat(WIDE, *links)).media)
    assert others == [wanted] * 6


@pytest.fixture
def start_host():
    """Starts servers on loopback that redirect to their query, or else give an image. Each lists what it was asked."""
    started = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            target = self.path.partition("?")[2]
            self.send_response(302 if target else 404 if self.path == "/absent" else 200)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(file_of(WIDE))

    def start():
        started.append(host := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        return host

    yield start
    for host in started:
        host.shutdown()
        host.server_close()


def test_only_listed_hosts_are_fetched_from(server, start_host, tmp_path):
    listed, other = start_host(), start_host()
    WIDE.save(local := tmp_path / "local.png")
    assert "image_hosts" in refusal(server, chat(link(f"http://{listed.name}/a"))) and not listed.asked
    server.limits = ApiLimits(image_hosts=(listed.name,))
    wanted = prompt_for(server, chat(WIDE)).media[0].digest
    for path in ("/a", "/b?/a"):
        assert prompt_for(server, chat(link(f"http://{listed.name}{path}"))).media[0].digest == wanted
    elsewhere = f"http://{other.name}/a", f"http://{listed.name}@{other.name}/a", local.as_uri()
    for url in (*elsewhere, *(f"http://{listed.name}/b?{each}" for each in elsewhere), str(local)):
        assert "cannot be read" in refusal(server, chat(link(url)))
    assert not other.asked
    assert "status 404" in refusal(server, chat(link(f"http://{listed.name}/absent")))
    server.limits = ApiLimits(image_hosts=(listed.name,), image_bytes=99)
    assert "99 bytes" in refusal(server, chat(link(f"http://{listed.name}/a")))

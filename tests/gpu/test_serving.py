"""A chat through HTTP, Ray and TensorRT."""

from tests.serving import greedy_chat, serving, text_of, write_topology


def test_a_chat_gives_transformers_answer(smol, greedy, tmp_path):
    """In float16, whose error is small enough for the reference's margins."""
    with serving(write_topology(tmp_path, {"name": "chat", "checkpoint": smol.folder, "dtype": "float16"})) as server:
        assert "TensorRT" in server.output
        for case in greedy:
            assert greedy_chat(server.client(), "chat", case).choices[0].message.content == case.text
            assert text_of(greedy_chat(server.client(), "chat", case, stream=True)) == case.text
        [replica] = server.replicas("chat")
        assert (replica["backend"], replica["kv_blocks"]["in_use"]) == ("tensorrt", 0)
        server.stop()
        assert not server.processes()

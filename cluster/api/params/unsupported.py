"""Parameters that would change an answer, with the values that leave each off.

They come from OpenAI, Anthropic, vLLM and other servers. A route that does not implement one refuses it, since to pass
it over would give a wrong answer in silence.
"""

from collections.abc import Mapping

OffValues = Mapping[str, tuple[object, ...]]


def _always_on(names: str) -> OffValues:
    return dict.fromkeys(names.split(), ())


GENERATING: OffValues = {
    # The prompt.
    **_always_on("messages prompt input system instructions prompt_embeds chat_template documents lora_request"),
    **_always_on("conversation previous_response_id container truncate_prompt_tokens truncation_side"),
    "add_generation_prompt": (True,),
    "chat_template_kwargs": ({},),
    "context_management": ([],),
    "continue_final_message": (False,),
    "suffix": ("",),
    # The length and the ending.
    **_always_on("max_tokens max_completion_tokens max_output_tokens max_new_tokens max_length num_predict n_predict"),
    **dict.fromkeys(("stop", "stop_sequences", "stop_token_ids"), ([],)),
    "ignore_eos": (False,),
    "min_tokens": (0,),
    # Sampling.
    **dict.fromkeys(("n", "best_of", "num_beams", "length_penalty", "repeat_penalty", "typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("top_a", "mirostat", "no_repeat_ngram_size", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("bad_words", "logits_processors"), ([],)),
    **_always_on("allowed_token_ids do_sample random_seed thinking_token_budget"),
    "logit_bias": ({},),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    # Constraints and tools.
    **_always_on("response_format structured_outputs output_format json_schema grammar regex ebnf structural_tag"),
    **_always_on("guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern"),
    **dict.fromkeys(("tools", "functions", "mcp_servers"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    # What is returned.
    **dict.fromkeys(("echo", "logprobs", "background", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning"), (True,)),
    **_always_on("audio prompt_logprobs"),
    "modalities": (["text"],),
    "top_logprobs": (0,),
}

ENCODING: OffValues = {
    **_always_on("messages instruction prompt_name input_type task truncation_side output_dimension dimensions"),
    **_always_on("normalize activation max_tokens_per_doc max_chunks_per_doc rank_fields top_k"),
    "chat_template_kwargs": ({},),
    "max_tokens_per_query": (0,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "stream": (False,),
}

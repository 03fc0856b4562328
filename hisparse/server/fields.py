"""The request fields of OpenAI's and vLLM's APIs that the requests in `protocol` do not have."""

NO_EFFECT = frozenset(
    {
        # They name the caller.
        "user",
        "session_id",
        # They tune something that is refused.
        "length_penalty",
        "truncation_side",
        "parallel_tool_calls",
        "media_io_kwargs",
        "mm_processor_kwargs",
        # vLLM reads them only on its routes that render a prompt.
        "return_token_offsets",
        "mm_payload",
        "return_mm_kwargs",
        # V4's tokenizer puts none there, either way.
        "spaces_between_special_tokens",
    }
)
# They would change the reply and are not implemented. Each has the values, beside null, that change nothing.
REFUSED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "ec_transfer_params": ({},),
    "echo": (False,),  # In a chat.
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "response_format": ({"type": "text"},),
    "return_weight_versions": (False,),
    "routed_experts_prompt_start": (0,),
    "structured_outputs": (),
    "suffix": ("",),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": (),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}

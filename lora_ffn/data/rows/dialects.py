"""How each vendor and trainer spells a chat. These tables are data: messages.py and tools.py read them all.

Keys are spelt as `plain_name` gives them, so `functionCall` stands here as `function_call`.
"""


def _meanings(**spellings: str) -> dict[str, str]:
    return {spelling: meaning for meaning, names in spellings.items() for spelling in names.split()}


# A "call" message holds only a tool call, and belongs to the assistant's turn before it (ShareGPT, ms-swift).
ROLES = _meanings(
    system="system developer",
    user="user human prompter",
    assistant="assistant gpt chatgpt model bot chatbot ai",
    call="function_call tool_call",
    tool="tool function observation function_response tool_response tool_result ipython",
)

MESSAGE_KEYS = _meanings(
    role="role from speaker author sender",
    content="content value text message refusal",
    parts="parts",
    reasoning="reasoning_content reasoning thinking think thought thoughts tool_plan",
    calls="tool_calls tool_call function_calls function_call",
    name="name",
    tool_call_id="tool_call_id tool_use_id call_id",
    channel="channel",
    type="type",
)

# A part's `type`. With no type (Bedrock, Gemini), the key that wraps the part. OpenAI's Responses items are parts
# that stand where a message would.
PART_KINDS = _meanings(
    text="text input_text output_text refusal",
    reasoning="thinking reasoning reasoning_content reasoning_text summary_text",
    call="tool_use tool_call function_call",
    result="tool_result tool_response tool_call_response function_response function_call_output",
    marker="cache_point",
    other="image image_url input_image image_file audio audio_url input_audio output_audio video video_url input_video "
    "file input_file file_data inline_data document document_url redacted_thinking executable_code "
    "code_execution_result server_tool_use web_search_tool_result search_result guard_content",
)
PART_ROLES = {"reasoning": "assistant", "call": "assistant", "result": "tool"}
TEXT_KEYS = _meanings(
    type="type",
    text="text value content refusal json thinking reasoning reasoning_text",
    summary="summary",
    thought="thought",
)
CALL_KEYS = _meanings(
    type="type",
    name="name tool_name",
    arguments="arguments args parameters params input",
    id="call_id tool_use_id tool_call_id",
    own_id="id",
)
RESULT_KEYS = _meanings(
    type="type",
    name="name tool_name",
    content="content output response result",
    id="call_id tool_use_id tool_call_id",
    own_id="id",
)

# The keys that wrap a function, a call or a list of functions, and those that hold a function's parameters.
WRAPPERS = ("function", "tool_spec", "function_declarations", "tools", "tool_use", "tool_call", "function_call")
PARAMETER_KEYS = ("parameters", "input_schema", "parameters_json_schema")

# One object for a question and its answer, beside the names that columns have.
PAIR_KEYS = _meanings(system="system", user="user human", assistant="assistant gpt bot")

# Any other key is judged by the words in its name: the first set holds no text to learn, and the second may.
METADATA_WORDS = frozenset(
    "id ids idx index identifier time timestamp date created updated lang language model source meta metadata status "  # noqa: SIM905
    "signature usage count tokens logprobs finish stop country state header markdown annotations citations cache "
    "encrypted".split()
)
CONTENT_WORDS = frozenset(
    "content contents text thinking thought reasoning analysis rationale cot answer reply replies response completion "  # noqa: SIM905
    "output call calls tool tools function functions arguments results recipient image images audio video files "
    "attachments documents chosen rejected".split()
)

# Chats written as one string, by the label that opens each turn (hh-rlhf, Glaive).
TRANSCRIPTS = (
    {"System": "system", "Human": "user", "Assistant": "assistant"},
    {"System": "system", "User": "user", "Assistant": "assistant"},
    {"SYSTEM": "system", "USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"},
)

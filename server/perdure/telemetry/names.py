"""Every name that we take from OpenTelemetry's GenAI conventions, and our own attributes beside them.

The conventions are still in development. These follow open-telemetry/semantic-conventions-genai as it
stood after v1.41.0, the last version in the main repository.
"""

import functools

SCOPE = "perdure"

OPERATION = "gen_ai.operation.name"
AGENT = "gen_ai.agent.name"
CONVERSATION = "gen_ai.conversation.id"
PROVIDER = "gen_ai.provider.name"
REQUEST_MODEL = "gen_ai.request.model"
REQUEST_STREAM = "gen_ai.request.stream"
REQUEST_MAX_TOKENS = "gen_ai.request.max_tokens"
REQUEST_TEMPERATURE = "gen_ai.request.temperature"
OUTPUT_TYPE = "gen_ai.output.type"
RESPONSE_ID = "gen_ai.response.id"
RESPONSE_MODEL = "gen_ai.response.model"
FINISH_REASONS = "gen_ai.response.finish_reasons"
TIME_TO_FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_write.input_tokens"
TOKEN_MODALITY = "gen_ai.token.modality"
TOOL = "gen_ai.tool.name"
TOOL_TYPE = "gen_ai.tool.type"
TOOL_CALL_ID = "gen_ai.tool.call.id"
SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
ERROR_TYPE = "error.type"
OTHER = "_OTHER"

# Content, which is sent only when asked for.
CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
TOOL_RESULT = "gen_ai.tool.call.result"

# Metrics.
INFERENCE_DURATION = "gen_ai.client.inference.duration"
INFERENCE_FIRST_CHUNK = "gen_ai.client.inference.time_to_first_chunk"
INFERENCE_CHUNK_GAP = "gen_ai.client.inference.time_per_output_chunk"
INFERENCE_INPUT_TOKENS = "gen_ai.client.inference.operation.input_tokens"
INFERENCE_OUTPUT_TOKENS = "gen_ai.client.inference.operation.output_tokens"
USAGE_COUNTERS = {  # By the field of `Usage` that each adds up.
    "input_tokens": "gen_ai.client.inference.usage.input_tokens",
    "output_tokens": "gen_ai.client.inference.usage.output_tokens",
    "cache_read_tokens": "gen_ai.client.inference.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.client.inference.usage.cache_write.input_tokens",
}
AGENT_DURATION = "gen_ai.invoke_agent.duration"
AGENT_INFERENCE_CALLS = "gen_ai.invoke_agent.inference_calls"
AGENT_TOOL_CALLS = "gen_ai.invoke_agent.tool_calls"
TOOL_DURATION = "gen_ai.execute_tool.duration"

# The same measures up to v1.41.0.
OLD_NAMES_VARIABLE = "PERDURE_OLD_GENAI_METRICS"
OLD_DURATION = "gen_ai.client.operation.duration"
OLD_FIRST_CHUNK = "gen_ai.client.operation.time_to_first_chunk"
OLD_CHUNK_GAP = "gen_ai.client.operation.time_per_output_chunk"
OLD_TOKEN_USAGE = "gen_ai.client.token.usage"
OLD_TOKEN_TYPE = "gen_ai.token.type"

# Where there is no convention.
TENANT = "perdure.tenant"
USER = "user.id"
RUN = "perdure.run"
TURN = "perdure.turn"
RESUMED = "perdure.resumed"
OUTCOME = "perdure.outcome"
CALL_ID = "perdure.call.id"
COST = "perdure.cost_usd"
WAIT_REQUEST = "perdure.wait.request"
WAIT_ANSWERED_BY = "perdure.wait.answered_by"
WAIT_VOTERS = "perdure.wait.voters"
WAIT_ESCALATED_TO = "perdure.wait.escalated_to"
WAIT_RULES = "perdure.wait.rules"
WAIT_SESSION = "perdure.wait.session"
WAIT_POOL = "perdure.wait.pool"
WAIT_NAME = "perdure.wait.name"
WAIT_TOPIC = "perdure.wait.topic"
STEP = "perdure.step.name"
STEP_RETRY_SAFE = "perdure.step.retry_safe"
COMMIT_FIRST_SEQ = "perdure.commit.first_seq"
COMMIT_EVENTS = "perdure.commit.events"
COMPACTION_REASON = "perdure.compaction.reason"
COMPACTION_TOKENS_BEFORE = "perdure.compaction.tokens_before"
COMPACTION_TOKENS_AFTER = "perdure.compaction.tokens_after"


_PROVIDER_NAMES = {
    "openai-responses": "openai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
}


@functools.lru_cache(maxsize=256)
def split_model(model_id: str) -> tuple[str, str]:
    """The conventions' provider and model for one of our `provider:model` ids."""
    prefix, _, model = model_id.partition(":")
    return _PROVIDER_NAMES.get(prefix, prefix), model or prefix

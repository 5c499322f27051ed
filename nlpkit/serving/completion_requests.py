"""The bodies of OpenAI's two completion requests, and which of their parameters are applied."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from nlpkit.serving.guard import Refusal

# These don't change the answer, whatever their values.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
}
# These would, so they are accepted only with the values that ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "top_logprobs": [0],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "echo": [False],
    "suffix": [""],
    "best_of": [1],
}
_MOST_STOPS, _LONGEST_STOP = 16, 256


class _Lenient(BaseModel):
    """A null means the default. Unknown fields are kept, to be refused by name."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {k: v for k, v in given.items() if v is not None} if is_object else given


class StreamOptions(_Lenient):
    include_usage: bool = False


class Sampled(_Lenient):
    model: str | None = Field(None, description="Needed only if several could answer")
    temperature: float = Field(1.0, ge=0, le=2, description="0 takes the likeliest tokens")
    top_p: float = Field(1.0, ge=0, le=1)
    n: PositiveInt = Field(1, description="Independent samples for each prompt")
    seed: int | None = Field(None, description="Default: a new one for each request")
    stop: list[Annotated[str, Field(max_length=_LONGEST_STOP)]] = Field([], max_length=_MOST_STOPS)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    def refuse_unapplied(self) -> None:
        for name, value in (self.model_extra or {}).items():
            # In /v1/completions, a logprobs of 0 asks for those of the chosen tokens.
            is_off = value is False if name == "logprobs" else value in _NEUTRAL.get(name, [])
            if not (is_off or name in _IGNORED):
                raise _unapplied(name)


class CompletionRequest(Sampled):
    prompt: str | list[str] = Field(description="A text or a list of texts, and not token ids")
    max_tokens: PositiveInt | None = 16


class Message(_Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: str = ""

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, str]])
    @classmethod
    def _joined(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in given):
            raise ValueError('Only parts like {"type": "text", "text": "..."} are read')
        return "\n".join(part["text"] for part in given)


class ChatRequest(Sampled):
    messages: list[Message] = Field(min_length=1)

    def refuse_unapplied(self) -> None:
        super().refuse_unapplied()
        for n, message in enumerate(self.messages):
            for name, value in (message.model_extra or {}).items():
                if value:
                    raise _unapplied(f"messages.{n}.{name}")
            if "content" not in message.model_fields_set:
                raise Refusal(400, f'"messages.{n}" has no content.', "messages")
        if not any(message.content for message in self.messages):
            raise Refusal(400, "The messages are empty.", "messages")
        if self.messages[-1].role == "assistant":
            raise Refusal(
                400, "The last message is an answer, so there is nothing to answer.", "messages"
            )

    @property
    def conversation(self) -> list[dict[str, str]]:
        return [
            {"role": "system" if own.role == "developer" else own.role, "content": own.content}
            for own in self.messages
        ]


def _unapplied(name: str) -> Refusal:
    message = f'This server doesn\'t apply "{name:.80}". Leave it out.'
    return Refusal(400, message, name[:80], "unsupported_parameter")

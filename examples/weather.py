"""The official SDK's tool runner. Point ANTHROPIC_BASE_URL at the server; any ANTHROPIC_API_KEY will do."""

from anthropic import Anthropic, beta_tool


@beta_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    print(f"get_weather({city!r})")
    return f"It is 17 degrees and raining in {city}."


runner = Anthropic().beta.messages.tool_runner(
    model="claude-sonnet-5",
    max_tokens=300,
    tools=[get_weather],
    messages=[{"role": "user", "content": "What is the weather in Paris?"}],
)
print(*(block.text for block in runner.until_done().content if block.type == "text"))

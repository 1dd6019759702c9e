"""Extracts a person from the text in argv with the framework named there. Prints the result as JSON."""

import sys

from pydantic import BaseModel


class Person(BaseModel):
    """The person in the text."""

    name: str
    age: int


def with_langchain(text: str) -> object:
    from langchain_anthropic import ChatAnthropic

    return ChatAnthropic(model="local", max_retries=0).with_structured_output(Person).invoke(text)


def with_pydantic_ai(text: str) -> object:
    from pydantic_ai import Agent

    return Agent("anthropic:local", output_type=Person).run_sync(text).output


person = {"langchain": with_langchain, "pydantic_ai": with_pydantic_ai}[sys.argv[1]](sys.argv[2])
assert isinstance(person, Person), person
print(person.model_dump_json())

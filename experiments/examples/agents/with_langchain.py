"""An agent of LangChain's. It needs `langchain` and `langchain-openai`."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from envs import LLM, Step, Task
from experiments.examples.agents.task import Multiplying


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


class WithLangChain(Multiplying):
    def run(self, task: Task, llm: LLM) -> Step:
        agent = create_agent(ChatOpenAI(base_url=llm.url, api_key=SecretStr(llm.key), model=llm.model), [multiply])
        result = agent.invoke({"messages": [{"role": "user", "content": self.question(task)}]})
        return self.judged(task, result["messages"][-1].text)

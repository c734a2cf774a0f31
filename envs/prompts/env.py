"""The `prompts` environment. An episode ends with the first reply that calls no tool."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from envs.base import Action, Graded, Observation, Step, Task
from envs.data.columns import ROUTING
from envs.data.conversations import as_text, conversation_in
from envs.data.data_sets import Row, cell_of, decoded
from envs.extended import ExtendedEnv, Progress, Question, RewardModel, then
from envs.messages import Message, checked_messages, with_instructions, written
from envs.prompts import conduct
from envs.prompts.graders import (
    BUNDLED,
    Completion,
    Logs,
    Rewards,
    TrainerState,
    arguments,
    by_name,
    checked_values,
    find_grader,
    find_terms,
    strings_of,
)
from envs.prompts.introspection import one_calls_the_other
from envs.prompts.sources import parse_sources
from envs.prompts.splits import Endless, Splits, load_splits
from envs.prompts.tool_loop import Toolbox, all_results
from envs.runtime.event_loop import running_loop_hidden
from envs.runtime.loading import find_function
from envs.tools import Schema, schemas_of

JUDGE = "the judge"
"""The name under which the scores stand among the results of the graders."""
_NO_REWARDS = (
    "`rewards` is left out, and the bundled rewards need a column `kind` of injection, hard or plain; name your own, "
    "as `rewards: [my_rewards.py:function]`, or write `rewards: bundled` to train on their two penalties alone"
)
_ROWS_SEARCHED_FOR_A_KIND = 1000


class Prompts(ExtendedEnv):
    """An environment that asks the prompts of a data set, and grades the replies with TRL-style reward functions.

    `rewards` names the functions or reward models to train on, and `judge` the function that gives the score. `tools`
    and `environment` correspond to TRL's `tools` and `environment_factory`. `reference` is the column of good replies.
    """

    def __init__(
        self,
        data: str | Mapping[str, Any] | None = None,
        rewards: Rewards | None = None,
        judge: str | None = None,
        instructions: str = "",
        eval_data: str | Mapping[str, Any] | None = None,
        test_data: str | Mapping[str, Any] | None = None,
        tools: str | Sequence[str] = (),
        environment: str | Mapping[str, str] | None = None,
        reference: str | None = None,
    ) -> None:
        self._instructions, self._toolbox = instructions, Toolbox(tools, environment)
        found = find_terms(rewards, self._toolbox.rewards())
        self.terms = {name: kind for name, (_, kind) in found.items()}
        self._graders = {name: grader for name, (grader, _) in found.items()}
        self.reward_models = {name: one for name, one in self._graders.items() if isinstance(one, RewardModel)}
        self.scored = judge is not None
        if judge is not None:
            self._graders[JUDGE] = conduct.judge if judge == BUNDLED else find_grader(judge)
        if not data and (eval_data or test_data or not isinstance(environment, str)):
            raise ValueError("`data` names no source of training rows; give it a file or a data set on the hub")
        sources = parse_sources(data), parse_sources(eval_data), parse_sources(test_data)
        self.splits: Splits = load_splits(*sources, judge == BUNDLED, bool(environment)) if data else Endless()
        self.evaluated_whole = bool(eval_data or test_data)
        self._reference, self.reference_is_named = reference or "completion", bool(reference)
        rows = (row for split in ("train", "eval") for _, row in self.splits.rows(split))
        if reference and all(cell_of(row, reference) is None for row in rows):
            raise ValueError(
                f"reference: no row has anything in {reference!r}; the columns are {', '.join(self.splits.columns)}"
            )
        named = by_name(rewards or ())
        is_bundled_by_default = rewards is None and found == conduct.REWARDS
        sample = self.splits.rows("train")[:_ROWS_SEARCHED_FOR_A_KIND]
        if is_bundled_by_default and not any(conduct.model_reply(row) for _, row in sample):
            self.splits.training_fault = _NO_REWARDS
        has_bundled_graders = is_bundled_by_default or BUNDLED in (judge, *(one for _, one in named))
        self._has_bundled_expert = has_bundled_graders or all(one.is_bundled for _, one in sources[0])
        self._functions = {name: one for name, one in named if isinstance(one, str) and ":" in one}
        self.has_own_judge = judge == BUNDLED or (
            judge is not None
            and not any(
                one_calls_the_other(find_function(judge), find_function(one)) for one in self._functions.values()
            )
        )
        self._needs_episodes, self.is_single_turn = bool(environment), not tools

    def reset(self, task: Task) -> Observation | Awaitable[Observation]:
        """Start an episode on the task's row, and return its prompt as the first observation."""
        self._task = task
        self._source, self._row = self.splits.row_of(task)
        return then(self._toolbox.reset(self._row, prompt_of(self._row)), self._first_observation)

    def step(self, action: Action) -> Step | Awaitable[Step]:
        """Play one turn. If it ends the episode, grade the episode as a group of one."""

        def graded(turn: Step) -> Step | Awaitable[Step]:
            if not turn.done:
                return turn
            steps = self.grade([self], Progress(1, 1))
            return then(steps, lambda found: replace(found[0], metrics={**turn.metrics, **found[0].metrics}))

        return then(self.advance(action), graded)

    def grades_later(self, task: Task) -> bool:
        """Return True, so that whole groups are graded at once."""
        return True

    def advance(self, action: Action, last: bool = False) -> Step | Awaitable[Step]:
        """Record the reply and run its tool calls. A reply without a call ends the episode, which `grade` rewards."""
        self._completion.add(action, self._results, parsed=bool(self.tools))
        if not (self._toolbox.functions and (calls := action.message.get("tool_calls"))):
            return Step(done=True)
        return Step(Observation()) if last else then(self._toolbox.answer(calls), self._noting_results)

    def grade(self, group: Sequence[Self], progress: Progress) -> Sequence[Step] | Awaitable[Sequence[Step]]:
        """Call each grader once with all of the group's completions, and return a graded step for each episode."""
        epoch = self._task.index / len(self.splits.rows("train")) if self._task.split == "train" else 0.0
        state = TrainerState(progress.steps_done, progress.steps, epoch)
        more = (
            {} if self._toolbox.environment is None else {"environments": [one._toolbox.environment for one in group]}
        )
        return self._graded(self._row, [one._completion for one in group], state, more)

    def question(self, task: Task) -> Question | None:
        """Return the task's prompt, row and reference reply, or None if an `environment` class makes the task."""
        if self._needs_episodes:
            return None
        source, row = self.splits.row_of(task)
        messages = with_instructions(self._instructions, prompt_of(row))
        prompt = "\n".join(message["content"] for message in messages)
        try:
            reference = self._good_reply(row, -1)
        except (TypeError, ValueError):  # Training does not need the column, and `expert` reports the problem.
            reference = None
        return Question(task, prompt, row, reference, (source, *(str(row[name]) for name in ROUTING if name in row)))

    def grade_replies(
        self, question: Question, replies: Sequence[Action]
    ) -> Sequence[Step] | Awaitable[Sequence[Step]]:
        """Grade each reply as a whole answer to the question, with one call to each grader."""
        self.reset(question.task)
        completions = [Completion(self._completion.prompt) for _ in replies]
        for completion, reply in zip(completions, replies, strict=True):
            completion.add(reply, (), parsed=bool(self.tools))
        return self._graded(dict(question.cells), completions, TrainerState(1, 1, 0.0), {})

    def own_grades(
        self, row: Row, completions: Sequence[Completion], logs: Logs
    ) -> dict[str, list[float]] | Awaitable[dict[str, list[float]]]:
        """Return the values of a subclass's own terms, and its scores under `JUDGE`, which a `judge` replaces."""
        return {}

    def drop_judge(self) -> bool:
        """Stop calling the judge if it is separate from the rewards, and return whether it was dropped."""
        if not (self.has_own_judge and JUDGE in self._graders):
            return False
        del self._graders[JUDGE]
        self.scored = self.has_own_judge = False
        return True

    def grader_strings(self, term: str) -> Sequence[str]:
        """Return the string constants and parameter names in a term's function, or none for other terms."""
        return strings_of(self._functions[term]) if term in self._functions else ()

    def expert(self) -> str:
        """Return the row's reference reply for this turn. Raise `NotImplementedError` if the row has none."""
        reply = self._good_reply(self._row, self._completion.turns if self._toolbox.functions else -1)
        if reply is None:
            raise NotImplementedError(
                f"the source {self._source!r} has no `{self._reference}` column for the expert to reply with"
            )
        return reply

    def _good_reply(self, row: Row, turn: int) -> str | None:
        if (reply := cell_of(row, self._reference)) is None:
            return conduct.model_reply(row) if self._has_bundled_expert else None
        if (messages := conversation_in(reply)) is None:
            return as_text(reply)
        said = [message for message in messages if message["role"] == "assistant"] or messages
        return written(said[min(turn, len(said) - 1)])

    def _graded(
        self, row: Row, completions: list[Completion], state: TrainerState, more: Mapping[str, Any]
    ) -> Sequence[Step] | Awaitable[Sequence[Step]]:
        logs = Logs(len(completions))
        given = {**arguments(row, self.splits.columns, completions, state, logs), **more}
        functions = {name: one for name, one in self._graders.items() if not isinstance(one, RewardModel)}
        distinct = {id(one): one for one in functions.values()}  # A function that is also the judge is called once.
        with running_loop_hidden():
            results = [function(**given) for function in distinct.values()]
        results += [self._scored(name, completions) for name in self.reward_models]
        results.append(self.own_grades(row, completions, logs))

        def steps(found: list[Any]) -> list[Step]:
            *found, own = found
            by_name = {name: found[list(distinct).index(id(function))] for name, function in functions.items()}
            return self._steps(own | by_name | dict(zip(self.reward_models, found[len(distinct) :], strict=True)), logs)

        return then(all_results(results), steps)

    def _first_observation(self, prompt: list[Message]) -> Observation:
        functions, described = self._toolbox.functions, _described_tools(self._row)
        self.tools = (*functions.values(), *(one for one in described if one["function"]["name"] not in functions))
        is_text = isinstance(self._row["prompt"], str) and not functions
        self._completion = Completion(prompt[0]["content"] if is_text else prompt)
        self._results: Sequence[Message] = ()
        messages = with_instructions(self._instructions, prompt)
        apart = messages[0]["role"] == "system" and bool(messages[0]["content"]) and len(messages) > 1
        self.instructions = messages[0]["content"] if apart else ""
        template_args = decoded(self._row.get("chat_template_kwargs")) or {}
        return Observation(messages=messages[apart:], template_args=template_args)

    def _noting_results(self, step: Step) -> Step:
        """Hold back the tool results until the next reply, so that a completion never ends with a tool's output."""
        assert step.observation is not None
        self._results = step.observation.as_messages()
        return step

    def _scored(self, model: str, completions: Sequence[Completion]) -> Awaitable[list[float]]:
        if self.scorer is None:
            raise RuntimeError(f"the reward model {model!r} needs a trainer to run it; set `scorer`")
        return self.scorer(self.name_prefix + model, [completion.with_prompt() for completion in completions])

    def _steps(self, results: dict[str, Any], logs: Logs) -> list[Step]:
        values = {name: checked_values(name, result, len(logs.metrics)) for name, result in results.items()}
        scores, steps = values.pop(JUDGE, [None] * len(logs.metrics)), list[Step]()
        for index, (score, metrics, notes) in enumerate(zip(scores, logs.metrics, logs.notes, strict=True)):
            if score is not None and self.splits.sources(self._task.split) > 1:
                metrics[f"score/{self._source}"] = score
            terms = {name: value for name, column in values.items() if (value := column[index]) is not None}
            steps.append(Graded(terms=terms, done=True, score=score, metrics=metrics, notes=notes))
        return steps


def prompt_of(row: Row) -> tuple[Message, ...]:
    """Return a row's prompt as chat messages."""
    prompt = row["prompt"]
    return checked_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)


def _described_tools(row: Row) -> tuple[Schema, ...]:
    """Return the schemas in a row's `tools` column. A column of names or other text is only for the graders."""
    tools = decoded(row.get("tools"))
    return schemas_of(tools) if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools) else ()

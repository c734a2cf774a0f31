"""The one way to the model, for a researcher's own loop and for ours. It is the same in one process and on Ray."""

from __future__ import annotations

import atexit
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self, cast

from pydantic import BaseModel, Field

from envs.messages import Message, checked_messages
from envs.tools import Tool, schemas_of
from orchestrator.backends.client_recipe import client_recipe
from orchestrator.backends.selection import backend_for
from orchestrator.cluster.deploy import deploy
from orchestrator.cluster.roles import Deployment, Learners, Roles
from orchestrator.config.model_source import ModelSource
from orchestrator.config.reading import Source, with_overrides
from orchestrator.config.schema import NAMED, Recipe
from orchestrator.core.datum import Datum, Sample, TurnDatum, checked_data, checked_ids
from orchestrator.core.episodes import Sealed
from orchestrator.core.errors import RunError, UsageError, suggest
from orchestrator.core.files import contents_of, holds_files, new_folder, read_json, write_json
from orchestrator.core.machine import memory_returned
from orchestrator.core.sampling import ChatRequest, Reply, Tokens
from orchestrator.core.seeds import derive_seed
from orchestrator.credit.objective import Objective
from orchestrator.learn.contract import ADAM_BETAS, CROSS_ENTROPY, LanguageLearner, Metrics, Part, Prepared, TokenLoss
from orchestrator.learn.schedule import learning_rate
from orchestrator.model.export_files import PROMPT_FORMAT
from orchestrator.runs.folder import keep_temporary_base, output_path
from orchestrator.runs.resuming import first_difference
from orchestrator.runs.stored_models import opponent_models

if TYPE_CHECKING:
    from torch import Tensor

Folder = str | os.PathLike[str]
CustomLoss = Callable[[Sequence[Datum], list["Tensor"]], "Tensor"]
"""A function from the data, and a tensor of log-probabilities for each datum, to a scalar loss."""

_STATE = "client.json"
# Left over from another kind of save or export, these would be read as a part of the new one.
_MODEL_FILES = re.compile(
    r"(weights|optimizer|reference|(adapter_)?model)[-\w]*\.safetensors.*|(adapter_)?config\.json"
)


class _Sampling(BaseModel, allow_inf_nan=False):
    n: int = Field(ge=1, le=4096)
    max_tokens: int = Field(ge=1)
    temperature: float = Field(ge=0)
    top_p: float = Field(gt=0, le=1)
    top_k: int = Field(ge=0)
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...]
    seed: int | None


class _Stepping(BaseModel, allow_inf_nan=False):
    lr: float = Field(ge=0)
    max_grad_norm: float | None = Field(gt=0)


class _Adam(BaseModel, allow_inf_nan=False):
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = ADAM_BETAS
    eps: float = Field(default=1e-8, ge=1e-30)  # At 0 in single precision, a gradient of 0 would give 0 / 0.
    weight_decay: float = Field(default=0, ge=0)


class Client:
    """A language model to sample from and to train, for writing your own algorithm.

    It takes a recipe, as a file, a bundled name or a mapping, whose `env` may be left out. It loads the model at once,
    and holds it until `close` or the end of its `with` block. Bad input raises `UsageError` and changes nothing.
    """

    _deployment: Deployment | None

    def __init__(self, recipe: Source) -> None:
        resolved = client_recipe(recipe)
        self._start(resolved, replace(backend_for(resolved).training_roles(resolved), env_worker=None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the model, and stop Ray if this client started it."""
        atexit.unregister(self.close)
        self._deployment = None
        self._stack.close()

    def render(self, messages: Sequence[Message], *, tools: Sequence[Tool] = ()) -> list[int]:
        """Return the token ids of a conversation under the model's chat template, ready for the model's reply."""
        try:
            request = ChatRequest(messages=checked_messages(messages), tools=schemas_of(tools or ()))
        except (TypeError, ValueError) as error:
            raise UsageError(f"render: {error}") from None
        if isinstance(ids := self._learners.call(LanguageLearner.render, request), str):
            raise UsageError(f"render: {ids}")
        self._offered_tools |= bool(tools)
        return list(ids)

    def render_reply(self, text: str) -> list[int]:
        """Return the token ids that the model would sample to give this reply, including its stop token."""
        if not isinstance(text, str):
            raise UsageError(f"render_reply takes the reply's text, not a {type(text).__name__}")
        reply = self._learners.call(LanguageLearner.demonstrate, ChatRequest(demonstration=text))
        if reply is None or reply.completion is None:
            raise UsageError(f"render_reply: {reply.error if reply else 'the reply is longer than policy.max_context'}")
        return list(reply.completion.tokens)

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        n: int = 1,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
    ) -> list[list[Sample]]:
        """Return `n` replies to each prompt, drawn from the present weights.

        `max_tokens` and `temperature` default to the recipe's. Without `seed`, each call draws anew, in a sequence that
        follows from the recipe's seed.
        """
        policy = self._recipe.policy
        stops = [stop] if isinstance(stop, str) else stop or ()
        given = {"n": n, "top_p": top_p, "top_k": top_k, "seed": seed, "stop": stops}
        given["max_tokens"] = policy.max_new_tokens if max_tokens is None else max_tokens
        given["temperature"] = policy.temperature if temperature is None else temperature
        return [list(map(_as_sample, replies)) for replies in self._learners.chat(self._groups(prompts, given))]

    def logprobs(self, data: Sequence[Datum]) -> list[list[float]]:
        """Return the log-probability of each of each datum's `tokens` under the present weights."""
        turns = checked_data(data, *self._limits)
        flat = iter(self._learners.call(LanguageLearner.logprobs, turns))
        return [list(islice(flat, len(turn.completion.tokens))) for turn in turns]

    def forward_backward(
        self, data: Sequence[Datum | TurnDatum] | Part, loss: str | CustomLoss | None = None
    ) -> Metrics:
        """Add the gradient of a loss to the gradients so far, and return `loss` with other metrics.

        `loss` is `cross_entropy`, a policy-gradient loss such as `clip`, or `function(data, logprobs)`. The default is
        the recipe's `algorithm.loss`. The built-in losses are sums over tokens, each multiplied by its weight.
        """
        if callable(loss):
            return self._backward_through(loss, cast(Sequence[Datum], data))
        if loss not in (None, *(names := (CROSS_ENTROPY, *NAMED["loss"]))):
            raise UsageError(f"loss: there is no loss {loss!r}; {suggest(str(loss), names)}")
        name = loss or self._recipe.algorithm.loss
        turns = data if isinstance(data, Part) else checked_data(data, *self._limits, name != CROSS_ENTROPY)
        return self._learners.call(LanguageLearner.forward_backward, turns, name)

    def optim_step(
        self,
        lr: float | None = None,
        *,
        max_grad_norm: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
    ) -> Metrics:
        """Update the weights with the gradients so far, clear those, and return `grad_norm` with other metrics.

        `lr` and `max_grad_norm` default to the recipe's, whose rate follows its warm-up and its schedule over `steps`.
        The other arguments are AdamW's, for this step alone, and need `algorithm.optimizer: adam`.
        """
        algorithm, steps = self._recipe.algorithm, self._recipe.steps
        if lr is None and algorithm.schedule != "constant" and self._steps >= steps:
            raise UsageError(f"optim_step: algorithm.schedule ended at step {steps}; raise `steps`, or pass `lr`")
        lr = learning_rate(algorithm, self._steps + 1, steps) if lr is None else lr
        step = with_overrides(_Stepping, {"lr": lr, "max_grad_norm": max_grad_norm}, ())
        named = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        given, adam = {name: value for name, value in named.items() if value is not None}, None
        if algorithm.optimizer == "adam":
            adam = with_overrides(_Adam, given, ()).model_dump() | {"decoupled_weight_decay": True}
        elif given:
            raise UsageError(f"optim_step: `{next(iter(given))}` is for Adam; set algorithm.optimizer=adam")
        max_grad_norm = step.max_grad_norm or algorithm.max_grad_norm
        metrics = self._learners.call(LanguageLearner.optim_step, step.lr, max_grad_norm, adam)
        self._steps += 1
        return metrics

    def save(self, folder: Folder) -> None:
        """Write the weights and the optimizer's state for `load`. An earlier save in that folder is replaced."""
        position = self._steps, self._sample_calls, self._offered_tools
        with self._writing(folder, _STATE, "save") as written:
            self._learners.call(LanguageLearner.save, written)
            write_json(written / _STATE, {"settings": self._saved_settings(), "base": self._base, "position": position})

    def load(self, folder: Folder) -> None:
        """Go back to the weights and the optimizer's state that `save` wrote, and discard the gradients so far."""
        if not ((path := Path(folder).expanduser().resolve()) / _STATE).is_file():
            raise UsageError(f"load: {folder} was not written by `save`; name an exported model as policy.model")
        state = read_json(path / _STATE, {"settings": dict, "position": list})
        if difference := first_difference(state["settings"], self._saved_settings(), ()):
            raise UsageError(f"load: {folder} was saved under other settings: {difference}")
        if state.get("base", self._base) != self._base:
            raise UsageError(
                f"load: {folder} was saved on another base model than {self._recipe.policy.model}; make the client "
                "with the policy.model that it was trained on"
            )
        self._learners.call(LanguageLearner.load, path)
        self._steps, self._sample_calls, self._offered_tools = state["position"]

    def export(self, folder: Folder) -> None:
        """Write the model for plain peft or transformers to load. An earlier export in that folder is replaced."""
        with self._writing(folder, PROMPT_FORMAT, "export") as written:
            self._learners.call(LanguageLearner.export, written, self._offered_tools)
            keep_temporary_base(written, output_path(Path(folder)))

    def _start(self, recipe: Recipe, roles: Roles) -> Deployment:
        self._recipe, self._steps, self._sample_calls, self._offered_tools = recipe, 0, 0, False
        with ExitStack() as stack:
            stack.enter_context(memory_returned())
            deployment = stack.enter_context(deploy(recipe, roles))
            self._stack = stack.pop_all()
        self._deployment = deployment
        atexit.register(self.close)  # Registered after Ray's own handler, it runs while Ray is still up.
        return deployment

    @property
    def _learners(self) -> Learners:
        if self._deployment is None:
            raise UsageError("this client is closed; make a new one")
        return self._deployment.learners

    @cached_property
    def _limits(self) -> tuple[int, int]:
        return self._learners.call(LanguageLearner.limits)

    @cached_property
    def _base(self) -> str | None:
        """The digest of the local model under the adapter, if any. The learner checks a hub model by its commit."""
        policy = self._recipe.policy
        source = ModelSource(policy.model, policy.revision)
        return (source.adapter_base() or source).digest() if policy.lora else None

    def _groups(self, prompts: Sequence[Sequence[int]], given: Mapping[str, object]) -> list[list[ChatRequest]]:
        """Check the arguments of `sample`, and return a group of requests for each prompt."""
        settings, (vocabulary, max_context) = with_overrides(_Sampling, dict(given), ()), self._limits
        checked = [checked_ids(f"prompts[{index}]", prompt, vocabulary) for index, prompt in enumerate(prompts)]
        for index, prompt in enumerate(checked):
            if not 0 < len(prompt) < max_context:
                raise UsageError(f"prompts[{index}] has {len(prompt)} tokens; it needs 1 to {max_context - 1}")
        self._sample_calls += settings.seed is None
        root = derive_seed(self._recipe.seed, self._sample_calls) if settings.seed is None else settings.seed
        request = ChatRequest(for_learner=True, **settings.model_dump(exclude={"n", "seed"}))
        return [
            [replace(request, prompt=prompt, group=index, seed=derive_seed(root, index, k)) for k in range(settings.n)]
            for index, prompt in enumerate(checked)
        ]

    def _backward_through(self, loss: CustomLoss, data: Sequence[Datum]) -> Metrics:
        """Run a custom loss here, on whole sequences, and have the learners carry its gradient on to the weights.

        By the chain rule, that is the gradient of a cross-entropy in which each token is weighed by minus the
        derivative of the loss with respect to that token's log-probability.
        """
        import torch

        logprobs = [torch.tensor(row, dtype=torch.float32, requires_grad=True) for row in self.logprobs(data)]
        if not logprobs:
            return {"loss": 0.0}
        with torch.enable_grad():
            value = loss(data, [row.clone() for row in logprobs])
        if not isinstance(value, torch.Tensor) or value.dim():
            found = f"the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise UsageError(f"loss: the function must return a scalar tensor, not {found}; sum or average its result")
        if value.requires_grad:
            value.backward()
        if all(row.grad is None for row in logprobs):
            raise UsageError("loss: the function's result has no gradient; compute it from the `logprobs` that it gets")
        gradients = [torch.zeros_like(row) if row.grad is None else row.grad for row in logprobs]
        if not (value.isfinite() and torch.cat(gradients).isfinite().all()):
            raise UsageError(f"loss: the function's result, {value.item()}, or its gradient is not finite")
        weighted = [
            Datum(one.prompt, one.tokens, weights=(-g).tolist()) for one, g in zip(data, gradients, strict=True)
        ]
        return self.forward_backward(weighted, CROSS_ENTROPY) | {"loss": value.item()}

    def _saved_settings(self) -> dict[str, object]:
        """Return the settings without which saved weights would be another model, or the optimizer's state useless."""
        return self._recipe.model_dump(
            mode="json", include={"policy": {"lora", "quantize"}, "algorithm": {"optimizer"}}
        )

    @contextmanager
    def _writing(self, folder: Folder, marker: str, verb: str) -> Iterator[Path]:
        """Yield an empty folder, which then replaces an earlier result in `folder`. The user's own files are kept."""
        if "://" in os.fspath(folder):
            raise UsageError(f"{verb}: {folder} is not on a disk; write to a local folder, and upload that")
        if (path := output_path(Path(folder))) == Path(self._recipe.policy.model).resolve():
            raise UsageError(f"{verb}: {folder} holds the model that this client started from; give another folder")
        if path.is_file() or (holds_files(path) and not (path / marker).is_file()):
            raise UsageError(f"{verb}: {folder} holds other files; give a new or empty folder")
        with new_folder(path) as written:
            yield written
            for old in contents_of(path):
                if not (_MODEL_FILES.fullmatch(old.name) or (written / old.name).exists()):
                    (shutil.copytree if old.is_dir() else shutil.copy2)(old, written / old.name)


class ServingClient(Client):
    """The client behind `drillyard serve`. Its recipe is resolved, and each request has its own settings."""

    def __init__(self, recipe: Recipe) -> None:
        self._start(recipe, replace(backend_for(recipe).training_roles(recipe), env_worker=None))

    @property
    def limits(self) -> tuple[int, int]:
        """The size of the vocabulary, and the most tokens that a sequence may have."""
        return self._limits

    def chat(self, requests: Sequence[ChatRequest]) -> list[Reply | None]:
        """Answer the requests in one batch. A reply is None if its prompt leaves no room for one."""
        return [reply for [reply] in self._learners.chat([[request] for request in requests])]

    def sample_each(self, calls: Sequence[tuple[Sequence[int], Tokens, Mapping[str, object]]]) -> list[list[Sample]]:
        """Sample several calls in one batch. Each is a prompt, its only stop tokens, and all arguments of `sample`."""
        groups = [
            [replace(request, stop_ids=stop_ids, group=index) for request in self._groups([prompt], given)[0]]
            for index, (prompt, stop_ids, given) in enumerate(calls)
        ]
        return [list(map(_as_sample, replies)) for replies in self._learners.chat(groups)]

    def score(self, data: Sequence[TurnDatum], loss: TokenLoss | None = None) -> list[float]:
        """Return all the data's log-probabilities as one list. With `loss`, the same pass adds that loss's gradient."""
        if loss is None:
            return self._learners.call(LanguageLearner.logprobs, data)
        return self._learners.call(LanguageLearner.add_gradient, data, loss)

    def write_weights(self, folder: Path) -> None:
        """Write only the trained weights, into a new folder."""
        folder.mkdir()
        self._learners.call(LanguageLearner.write_weights, folder)

    def read_weights(self, folder: Path) -> None:
        """Take the weights that `write_weights` or `save` wrote, and keep the gradients and the optimizer's state."""
        self._learners.call(LanguageLearner.read_weights, folder)


class TrainingClient(Client):
    """The client of our own training loop. It also starts the env workers, and trains on episodes by reference."""

    def __init__(self, recipe: Recipe) -> None:
        backend = backend_for(recipe)
        roles = backend.training_roles(recipe)
        if recipe.eval.opponent:
            roles = backend.with_opponents(recipe, roles, opponent_models(recipe))
        deployment = self._start(recipe, roles)
        self.workers, self.teacher = deployment.workers, deployment.teacher or deployment.learners

    @property
    def learners(self) -> Learners:
        """The learners themselves, for what only a run needs: its checkpoints, its restarts and its demonstrations."""
        return self._learners

    def prepare(self, groups: Sequence[Sealed], objective: Objective, lr: float) -> Prepared:
        """Have the learners turn episodes into training data. The driver passes them on without unpacking them."""
        return self._learners.call(LanguageLearner.prepare, groups, objective, lr)

    def distill(self, groups: Sequence[Sealed], objective: Objective, hints: Sequence[str]) -> Prepared:
        """Do what `prepare` does, after the teacher has scored the episodes. It sees each group's hint."""
        scores = self.teacher.call(LanguageLearner.score_as_teacher, groups, hints)
        return self._learners.call(LanguageLearner.distill, groups, objective, scores)


def _as_sample(reply: Reply | None) -> Sample:
    if reply is None or reply.completion is None:
        raise RunError(f"sample: the sampler gave no reply: {reply and reply.error}")
    return Sample(list(reply.completion.tokens), list(reply.completion.logprobs), reply.text, reply.cut_off)

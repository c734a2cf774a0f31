"""Every key of a recipe, with its type, its default and its description.

The docstrings of the sections and keys are also what editors show, through `recipe.schema.json`. The defaults here are
those of a recipe that sets nothing. `defaults.py` has the rules by which some of them follow other keys or the model.
"""

import math
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, JsonValue, ValidationInfo, field_validator

from envs import Split
from orchestrator.core.errors import suggest
from rewards import Normalize

MLP = "mlp"
"""This value of `policy.model` asks for a small network on features. It is never read as the name of a folder."""
RAW = "raw"
"""This value of `policy.chat_template` asks for no template. It is never read as the name of a file."""
COMMAND, MIX = "command", "mix"
"""These values of `env.name` have options that the recipe's reader must look into."""
SELF = "self"
"""As `algorithm.distill.teacher` or `env.opponent`, this names the policy itself and never a folder."""
PAST = "past"
"""As `env.opponent`, this names the pool of the policy's earlier weights and never a folder."""
UNTRAINED = "model"
"""As a policy or an opponent, this names the recipe's own model as it is before training."""
NAMED = {"loss": ("clip", "dr_grpo", "gspo", "cispo"), "advantage": ("group", "leave_one_out")}
"""Each of these keys of `algorithm` takes one of the listed names, or a function that the user wrote."""

Count = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[int, Field(ge=1, strict=True)]
Share = Annotated[float, Field(ge=0, le=1)]
Coefficient = Annotated[float, Field(ge=0)]
Names = Annotated[tuple[str, ...], Field(min_length=1)]
_OR_ONE_STRING = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_OR_ONE_LINE = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)


def is_url(policy: str) -> bool:
    """Return whether the name of a policy or an opponent is the HTTP address of a server."""
    return policy.lower().startswith(("http://", "https://"))


def names_a_run(policy: str) -> bool:
    """Return whether the name of a policy or an opponent can only be that of a run, and not of a script or a server."""
    is_keyword = policy in (SELF, PAST, UNTRAINED, "random", "expert")
    return not (is_keyword or policy.startswith("constant:") or is_url(policy))


class Section(BaseModel):
    """A group of settings that is immutable and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("stages", "targets", "stop_on", "end_training_on", mode="before", check_fields=False)
    @classmethod
    def _names_may_be_plain_text(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class EnvConfig(Section):
    """The environment to train on, and the limits on its episodes."""

    name: str
    """The environment: a bundled name, `my_env.py:Class` or `package.module:Class`."""
    options: dict[str, JsonValue] = {}
    """These are passed to the class as keyword arguments. `${NAME}` reads an environment variable."""
    max_turns: Positive | None = None
    """An episode is cut off after this many turns, of all players. Null means 100, or the environment's own limit."""
    max_training_turns: dict[str, Positive] = {}
    """This maps a stage to a lower limit on turns in training, so that a wandering policy does not use up the run."""
    end_training_on: tuple[str, ...] = ()
    """A training episode ends at the first turn that incurs one of these reward terms, which saves tokens."""
    max_failure_share: Share = 0.5
    """The run stops when more than this share of its recent episodes have failed."""
    opponent: str = Field(default=SELF, min_length=1)
    """Who plays the other players in training: `self`, `past` for its earlier weights, or any value of `--policy`."""


class Lora(Section):
    """The LoRA adapter that is trained in place of the model's own weights."""

    rank: Positive = 16
    """The rank of each pair of adapter matrices. A higher rank trains more weights."""
    alpha: float = Field(default_factory=lambda earlier: 2.0 * earlier["rank"], gt=0)
    """The adapter's output is multiplied by alpha divided by the rank. By default alpha is twice the rank."""
    targets: Names | None = None
    """The names of the layers to adapt, or `all-linear`. The default suits the model, and null lets peft choose."""
    top_layers: Positive | None = None
    """Only this many of the last blocks are adapted, which shortens the backward pass. With null, all are."""


class PolicyConfig(Section):
    """The model that is trained, how it is prompted, and how it uses memory."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The model to start from: a hub id, a model folder, a trained adapter, or `mlp` for a small network."""
    revision: str | None = None
    """The branch, tag or commit to load, for a model on the hub."""
    trust_remote_code: bool = False
    """If true, Python code that comes with the model is allowed to run."""
    hidden: tuple[Annotated[Positive, Field(le=8192)], ...] = Field(default=(64, 64), max_length=16)
    """The widths of the hidden layers, when the model is `mlp`."""
    history: Literal["template", "full", "last"] = "template"
    """What the model sees of earlier turns.

    `template` shows them as the chat template renders them, and `full` exactly as they were sampled. `last` shows only
    the instructions and the current observation.
    """
    chat_template: str | None = None
    """A Jinja file to use instead of the model's own chat template, or `raw` to continue the text as it is."""
    template_args: dict[str, JsonValue] = {}
    """These arguments are passed to the chat template. `enable_thinking` is a common one."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...], _OR_ONE_STRING] = ()
    """A free-text reply ends when it contains one of these strings."""
    temperature: float = Field(default=1.0, gt=0)
    """The temperature at which replies are sampled in training."""
    max_new_tokens: Positive = 512
    """A free-text reply is cut off after this many tokens."""
    max_context: Positive = 8192
    """An episode ends if its prompt has more tokens than this. The model's and a teacher's own limits apply too."""
    lora: Lora | None = Lora()
    """The LoRA adapter to train. With null, all of the model's weights are trained."""
    quantize: Literal["4bit"] | None = None
    """`4bit` stores the frozen weights as NF4 to save memory, as in QLoRA."""
    prefix_tree: bool = True
    """If true, tokens that sequences share are computed once. If false, each sequence is its own padded row."""
    token_budget: Positive = 2048
    """The most tokens in one pass of the model. It also sizes the cache of activations. Memory grows with it."""
    cache_bytes: Annotated[ByteSize, Field(gt=0)] | None = None
    """The most memory for the sampler's KV cache, such as `2GB`. With null, it is a share of the free memory."""
    reuse_activations: bool = True
    """If true, the learner takes the frozen layers' outputs from the sampler instead of computing them again."""
    gradient_checkpointing: bool = False
    """If true, activations are computed again in the backward pass, which saves memory and costs time."""


class DistillConfig(Section):
    """On-policy distillation: a teacher scores the tokens that the student samples."""

    teacher: str = Field(min_length=1)
    """A model, a run, `RUN@STEP`, `RUN@best`, or `self` for the policy as it was when reinforcement learning began."""
    revision: str | None = Field(default=None, min_length=1)
    """The branch, tag or commit of a teacher on the hub. A run stores the commit, so a resume gets the same one."""
    weight: float = Field(default=1.0, gt=0)
    """Each token's reverse KL divergence from the teacher is multiplied by this, and taken off its advantage."""
    hint: str | None = Field(default=None, min_length=1)
    """A column of the data, such as a worked answer, that the teacher is shown and the student is not."""


class AlgorithmConfig(Section):
    """How episodes become advantages, a loss and an update of the weights."""

    name: Literal["grpo", "ppo", "trl"] = "grpo"
    """The learner: Drillyard's own `grpo` or `ppo`, or `trl` for TRL's GRPOTrainer."""
    groups: Positive = Field(default=8, le=10_000)
    """The number of tasks in each step. The episodes of one task form a group."""
    group_size: Positive = Field(default=8, le=4096)
    """The number of episodes that are played on each task."""
    optimizer: Literal["adam", "muon"] = "muon"
    """The optimizer. `muon` needs LoRA, and learns sooner than `adam` from very small batches."""
    lr: float = Field(default=2e-3, gt=0)
    """The learning rate. Its default follows the optimizer, the model's width, `steps` and `env.name`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls between the end of the warm-up and the last step."""
    warmup: Count = 3
    """The number of steps at the start over which the learning rate rises to `lr`."""
    loss: str = "clip"
    """The policy loss: `clip`, `dr_grpo`, `gspo`, `cispo`, or your own as `my_loss.py:function`."""
    advantage: str = "group"
    """How a group's returns become advantages: `group`, `leave_one_out`, or your own as `my_credit.py:function`."""
    credit: Literal["episode", "turn"] = "turn"
    """`episode` gives all turns of an episode one advantage. `turn` judges each by the return from that turn on."""
    scale: Literal["running", "batch", "group", "success", "none"] = "running"
    """What advantages are divided by. Only `running` and `none` never change which policy is best."""
    gamma: Share = 1.0
    """A reward is discounted by this factor for each turn that it lies in the future."""
    clip: float | tuple[float, float] = 0.2
    """How far the probability ratio may fall below 1 and rise above it. Give one number for both, or two."""
    average: Literal["token", "sequence"] = "token"
    """With `token`, every token weighs the same in the loss. With `sequence`, every episode does."""
    kl: Coefficient = 0.0
    """The weight of a penalty on the KL divergence from the policy that the run started with."""
    distill: DistillConfig | None = None
    """A teacher whose log-probabilities the policy learns from, with rewards or without any."""
    entropy: Coefficient = 0.0
    """The weight of a bonus for the policy's entropy."""
    explore: Coefficient = 0.4
    """The weight of a pull towards the uniform distribution over `choices`. Under `scale: running` it fades."""
    epochs: Positive = 1
    """The number of times that the learner trains on each batch."""
    splits: Positive = 1
    """Each batch is divided into this many parts, and the optimizer takes a step after each part."""
    refill: bool = False
    """If true, a group whose episodes all got the same return is replaced by a newly played one."""
    skip_cut_off: bool = False
    """If true, replies that reached their limit of tokens are left out of the loss."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = None
    """The gradient is clipped to this norm. With null it is never clipped, so a rare large reward keeps its weight."""
    importance_cap: float = Field(default=2.0, gt=1)
    """The cap on a token's importance weight, which corrects for a sampler whose weights differ from the learner's."""
    gae_lambda: Share = 0.95
    """The lambda of PPO's GAE. At 0 the critic's estimate is used after one turn, and at 1 the whole return is."""
    value_lr: float = Field(default=0.01, gt=0)
    """The learning rate of PPO's value head."""
    value_clip: float = Field(default=0.2, gt=0)
    """How far PPO's epochs on one batch may move the critic's estimate of a value."""
    value_weight: Coefficient = 0.5
    """The weight of PPO's value loss in the gradient of the weights that the policy and the critic share."""
    minibatch: Positive = 256
    """The number of turns in each update, when the model is `mlp`."""
    trl: dict[str, JsonValue] = {}
    """These keys are passed to TRL's `GRPOConfig`, when `name` is `trl`."""

    @property
    def clip_bounds(self) -> tuple[float, float]:
        """How far the probability ratio may fall and how far it may rise, as a pair even if `clip` is one number."""
        return self.clip if isinstance(self.clip, tuple) else (self.clip, self.clip)

    @property
    def keeps_reference(self) -> bool:
        """Whether the learner keeps the weights that it began with, for the KL term or as the teacher."""
        return bool(self.kl or (self.distill and self.distill.teacher == SELF))

    @property
    def own_functions(self) -> dict[str, str]:
        """The keys among `loss` and `advantage` that name a function of the user's, each with its value."""
        return {key: value for key, names in NAMED.items() if (value := getattr(self, key)) not in names}

    @field_validator("clip", mode="before")
    @classmethod
    def _one_bound_or_two(cls, value: Any) -> Any:
        bounds = value if isinstance(value, list | tuple) else [value] * 2
        try:
            low, high = map(float, bounds)
        except (TypeError, ValueError):
            low = high = 0
        if not (0 < low < math.inf and 0 < high < math.inf):
            raise ValueError("give a number above 0, or two, such as [0.2, 0.28]")
        return (low, high) if bounds is value else low

    @field_validator(*NAMED)
    @classmethod
    def _a_name_or_a_function(cls, value: str, info: ValidationInfo) -> str:
        if value not in (names := NAMED[str(info.field_name)]) and ":" not in value:
            raise ValueError(f"{suggest(value, names)} (name your own as my_file.py:function)")
        return value


class WarmStartConfig(Section):
    """Supervised training on demonstrations, which comes before reinforcement learning."""

    episodes: Count = Field(default=0, le=10_000_000)
    """The number of episodes to imitate, from the environment's expert or from `data`. With `data`, 0 means all."""
    data: str | None = Field(default=None, min_length=1)
    """A file of conversations to imitate, or a folder from `drillyard rollout`, whose best episodes are taken."""
    batch: Positive = 4
    """The number of episodes in each update."""
    lr: float | None = Field(default=None, gt=0)
    """The learning rate, or null for `algorithm.lr`. The algorithm's schedule runs over the warm start's updates."""

    @property
    def wanted(self) -> bool:
        """Whether the recipe asks for a warm start."""
        return bool(self.episodes or self.data)


class AdversaryConfig(Section):
    """When the environment's adversary searches for tasks that beat the current policy."""

    rounds: Count = 0
    """The number of times that the adversary searches during the run. 0 turns it off."""
    after: float = Field(default=0.0, ge=0, lt=1)
    """The share of `steps` that pass before the first round."""
    writes: bool = False
    """If true, the adversary may use the language model to write new attacks."""


class ConstraintConfig(Section):
    """A limit on one of the environment's costs, enforced by a Lagrange multiplier."""

    limit: float
    """The highest mean cost per episode that is allowed."""
    lr: float = Field(default=0.1, gt=0)
    """After each step, the multiplier moves by this factor times the amount by which the cost exceeds the limit."""


class Composition(Section):
    """How the named reward terms of a turn become one reward."""

    weights: dict[str, float] = {}
    """This maps a reward term to its weight, and overrides the environment's own weights."""
    normalize: Normalize = "none"
    """How a turn's terms are normalised when they are combined into one reward."""
    clip: tuple[float, float] | None = None
    """A turn's reward is clipped to these bounds. A single number stands for minus and plus that number."""

    @field_validator("clip", mode="before")
    @classmethod
    def _one_number_is_symmetric(cls, value: Any) -> Any:
        return (-value, value) if isinstance(value, int | float) else value

    @field_validator("clip")
    @classmethod
    def _bounds_are_ordered(cls, value: tuple[float, float] | None) -> tuple[float, float] | None:
        if value is not None and value[0] >= value[1]:
            raise ValueError("give a positive number, or [low, high] with low below high")
        return value


class RewardConfig(Composition):
    """How the environment's reward terms and costs become the reward that is trained on."""

    constraints: dict[str, ConstraintConfig] = {}
    """This maps the name of a cost to the limit on it."""
    stage_multipliers: dict[str, Annotated[float, Field(gt=0)]] = {}
    """This maps a stage to a factor by which its training reward is multiplied."""
    momentum_bonus: Coefficient = 0.0
    """The largest training bonus that an episode can get for beating the moving average of its stage's returns."""
    momentum_decay: float = Field(default=0.9, ge=0, lt=1)
    """The share of that moving average of returns which is kept at each step."""


class AlarmsConfig(Section):
    """The alarms that watch a run for reward hacking, collapse and other trouble."""

    stop_on: tuple[Literal["REWARD_HACKING", "ACTION_COLLAPSE", "NO_SIGNAL", "CONSTRAINT_VIOLATED"], ...] = ()
    """The run stops when one of these alarms is raised."""
    window: int = Field(default=5, ge=2, le=10_000, strict=True)
    """The number of recent steps that an alarm judges together."""


class AuditConfig(Section):
    """The search for ways to get reward without doing the task, before and during training."""

    seconds: float = Field(default=3, ge=0, le=1e5)
    """The time limit of the audit that a new run begins with. 0 turns that audit off."""
    calls: Positive | None = None
    """The most replies or episodes that the opening audit grades.

    With null the limit is 1500, and the audit is skipped if the environment's code reaches outside its process.
    """
    stop: bool = False
    """If true, training does not start when the opening audit finds an error."""
    swap_every: Count | None = None
    """In a run without a judge, some replies are graded against other rows once in this many steps.

    Reward that they get there does not depend on the prompt. 0 turns this off. With null it happens every 5 steps,
    unless the grader reaches outside its process.
    """


class CurriculumConfig(Section):
    """The stages that are trained on, and when the run moves from one to the next."""

    stages: Names | None = None
    """The stages to train on, in order. With null, all of the environment's stages are used."""
    promote_at: Share = 0.7
    """The run moves to the next stage when the mean score over the window reaches this value."""
    window: Positive = 20
    """The number of recent groups of the current stage whose scores decide on promotion."""
    replay: float = Field(default=0.25, ge=0, lt=1)
    """The share of groups that rehearse earlier stages."""
    min_episodes: Count = 0
    """The run stays on a stage for at least this many episodes."""
    floor: Share = 0.0
    """The run is not promoted while any group in the window has a score below this value."""


class VllmConfig(Section):
    """The vLLM servers that sample when `cluster.engine` is `vllm`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str = Field(default="vllm", pattern=r"\S")
    """The command that starts vLLM. Drillyard appends `serve` and its arguments."""
    args: Annotated[tuple[str, ...], _OR_ONE_LINE] = ()
    """Further arguments for `vllm serve`, such as `--tensor-parallel-size`."""
    urls: Annotated[tuple[Annotated[str, Field(pattern=r"^https?://[^@?#\s]+$")], ...], _OR_ONE_LINE] = ()
    """The addresses of servers that are already running. If any are given, Drillyard starts none."""
    shared_folder: str | None = None
    """The folder where new weights are written for the servers to read. With null, it is the temporary folder."""


class ClusterConfig(Section):
    """The processes, devices and precision that a run uses."""

    env_workers: Count = Field(default=2, le=10_000)
    """The number of Ray actors that play episodes. With 0, everything runs in one process, without Ray."""
    samplers: Count = Field(default=0, le=1000)
    """The number of actors that only sample. With 0, the learners sample from their own copies of the model."""
    learners: Positive = Field(default=1, le=1000)
    """The number of actors that compute gradients, each on its share of the batch."""
    engine: Literal["native", "vllm"] = "native"
    """What generates the replies: Drillyard's own sampler, or vLLM."""
    vllm: VllmConfig = VllmConfig()
    """These settings apply when `engine` is `vllm`."""
    shard: Literal["none", "fsdp"] = "none"
    """`fsdp` divides the model among the learners. With `none`, each learner holds all of it."""
    max_staleness: Count = Field(default=0, le=100)
    """How many updates old the weights that played an episode may be. Above 0, rollouts overlap with learning."""
    max_restarts: Count = 3
    """How many times lost learners are started again from the last checkpoint before the run fails."""
    actor_timeout_s: float = Field(default=300, gt=0, le=1e6)
    """A sampler or learner that shows no sign of life for this many seconds counts as lost."""
    step_timeout_s: float = Field(default=60, gt=0, le=1e6)
    """The time limit, in seconds, for each call of an environment's `reset` or `step`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs. `auto` uses a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The model's number format. `auto` is fp32 on a CPU, and bf16 on a GPU or else fp16 with loss scaling."""
    threads: Positive | None = None
    """The number of CPU threads for each copy of the model.

    With null, each copy gets its share of the node's cores. A deterministic run and an mlp then get one thread.
    """
    deterministic: bool = False
    """If true, results do not depend on batching or on the number of workers. That costs speed."""


class EvalConfig(Section):
    """How the policy is evaluated on held-out tasks."""

    every: Count = 20
    """The number of steps between evaluations. With 0, the policy is evaluated only before and after training."""
    episodes: Count = Field(default=64, le=1_000_000)
    """The number of tasks that are evaluated in each stage. 0 turns evaluation off."""
    stages: Names | None = None
    """The stages to evaluate. With null, all of the environment's stages are used."""
    split: Split = "eval"
    """The split that the tasks are drawn from."""
    seed: Count = 0
    """The seed that chooses the tasks. It is separate from the run's seed, so that runs can be compared."""
    temperature: Coefficient = 0.0
    """The sampling temperature. 0 always takes the likeliest token.

    If `samples` is above 1, or `top_p` or `top_k` limits the tokens, the default is `policy.temperature`.
    """
    samples: Positive = Field(default=1, le=4096)
    """The number of episodes that are played on each task."""
    pass_at: tuple[Positive, ...] = Field(default=(1,), max_length=64)
    """For each k in this list, pass@k is reported: the chance that at least one of k samples scores 1."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Tokens are drawn only from the likeliest ones that together have this probability."""
    top_k: Count = 0
    """Tokens are drawn only from this many of the likeliest ones. 0 sets no limit."""
    opponent: str | None = Field(default=None, min_length=1)
    """Who plays the other players in evaluations, as any value of `--policy`. If there are any, null means `random`."""

    @field_validator("opponent")
    @classmethod
    def _is_fixed(cls, value: str | None) -> str | None:
        if value in (SELF, PAST):
            raise ValueError("a score in self-play says nothing; name a fixed opponent, such as random, model or a run")
        return value

    @field_validator("pass_at", mode="before")
    @classmethod
    def _one_number_needs_no_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, int) else value

    @field_validator("pass_at")
    @classmethod
    def _needs_as_many_samples(cls, value: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        if (most := max(value, default=0)) > (samples := info.data.get("samples", most)):
            raise ValueError(f"pass@{most} needs eval.samples of at least {most}, but it is {samples}")
        return value


class CheckpointConfig(Section):
    """When checkpoints are saved, and which of them are kept."""

    every: Count = 20
    """The number of steps between checkpoints. With 0, one is saved only at the end."""
    keep: Positive = 2
    """The number of recent checkpoints to keep."""
    best: bool | None = None
    """If true, the step with the best held-out score is kept too. With null, it is kept if the run is evaluated."""


class WandbConfig(Section):
    """Logging to Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """The mode in which wandb logs. `auto` follows wandb's own settings and whether you are logged in."""
    project: str = "drillyard"
    """The wandb project that the run is logged to."""
    group: str | None = None
    """The wandb group that the run belongs to. The trials of a sweep share one by default."""
    upload_text: bool = False
    """If true, an online run also uploads prompts and replies. Otherwise it uploads only numbers."""


class Recipe(Section):
    """All the settings of a run. Only `env.name` is required."""

    seed: Count = Field(default=0, lt=2**63)
    """The seed from which the training tasks, the samples and the initial adapter are drawn."""
    steps: Count = 100
    """The number of steps, each of which plays a batch and learns from it. With 0, only the warm start runs."""
    start_from: str | None = Field(default=None, min_length=1)
    """Start from another run's checkpoint, given as `RUN`, `RUN@STEP` or `RUN@best`. It is the same as `--from`."""
    env: EnvConfig
    policy: PolicyConfig = PolicyConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    adversary: AdversaryConfig = AdversaryConfig()
    alarms: AlarmsConfig = AlarmsConfig()
    audit: AuditConfig = AuditConfig()
    reward: RewardConfig = RewardConfig()
    curriculum: CurriculumConfig = CurriculumConfig()
    cluster: ClusterConfig = ClusterConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    wandb: WandbConfig = WandbConfig()
    tensorboard: bool = False
    """If true, TensorBoard event files are written into the run folder."""

    @property
    def keeps_best(self) -> bool:
        """Whether the checkpoint with the best held-out score is kept."""
        return bool(self.eval.episodes) if self.checkpoint.best is None else self.checkpoint.best

    @property
    def self_play(self) -> bool:
        """Whether several players train against the policy or its past, so that scores in training show no progress.

        It is known only once the recipe has been checked against its environment, which fills in `eval.opponent`.
        """
        return self.eval.opponent is not None and self.env.opponent in (SELF, PAST)

    def changed(self, **sections: Mapping[str, Any]) -> "Recipe":
        """Return a copy with new values for some keys, as in `changed(eval={"split": "test"})`, without checks."""
        copies = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=copies)


_Section = TypeVar("_Section", bound=Section)


def with_defaults(section: _Section, **defaults: Any) -> _Section:
    """Return the section with these values for the keys that the recipe leaves out, which still count as left out."""
    written = {key: getattr(section, key) for key in section.model_fields_set}
    return section.model_construct(set(written), **dict(type(section)(**defaults | written)))


def with_only_samplers(recipe: Recipe) -> Recipe:
    """Return the recipe for a model that is not trained. Each copy is a sampler, which is restarted alone if lost."""
    return recipe.changed(cluster={"samplers": recipe.cluster.samplers or recipe.cluster.learners, "learners": 0})


def with_whole_episodes(recipe: Recipe) -> Recipe:
    """Return the recipe without the settings that end training episodes early.

    Those settings save the learner tokens. Where nothing is learned, they would only hide the rest of each episode.
    """
    return recipe.changed(env={"end_training_on": (), "max_training_turns": {}})

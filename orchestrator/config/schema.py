"""Every key of a recipe."""

import math
import shlex
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ByteSize, ConfigDict, Field, JsonValue, ValidationInfo, field_validator

from envs import Split
from orchestrator.core.errors import suggest
from rewards import Normalize

MLP = "mlp"
"""As `policy.model`, it is a name and never a folder."""
RAW = "raw"
"""Likewise, as `policy.chat_template`."""
COMMAND, MIX = "command", "mix"
"""As `env.name`."""
NAMED = {"loss": ("clip", "dr_grpo", "gspo", "cispo"), "advantage": ("group", "leave_one_out")}
"""Keys of `algorithm` that take one of these names, or a function of the user's."""
FORMER_DEFAULTS: dict[str, tuple[Any, ...]] = {"policy.history": ("full",)}
"""A stored config.yaml names every key, so these must pass wherever the default does."""

Count = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[int, Field(ge=1, strict=True)]
Share = Annotated[float, Field(ge=0, le=1)]
Coefficient = Annotated[float, Field(ge=0)]
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("stages", "targets", "stop_on", "end_training_on", mode="before", check_fields=False)
    @classmethod
    def _names_may_be_plain_text(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class EnvConfig(Section):
    name: str
    """A bundled name, `my_env.py:Class` or `package.module:Class`."""
    options: dict[str, JsonValue] = {}
    """Keyword arguments of the class. `${NAME}` reads an environment variable."""
    max_turns: Positive = 100
    """An episode is cut off after this many turns."""
    max_training_turns: dict[str, Positive] = {}
    """By stage: a lower limit for training episodes, so that a policy that wanders does not use up the run."""
    end_training_on: tuple[str, ...] = ()
    """Terms: a training episode ends at the first turn that incurs one, so that a slip costs no more tokens."""
    max_failure_share: Share = 0.5
    """The run stops when more than this share of recent episodes failed."""


class Lora(Section):
    rank: Positive = 8
    alpha: float = Field(default=16, gt=0)
    targets: Names | None = None
    """Layer names, or `all-linear`. The default suits the architecture."""
    top_layers: Positive | None = None
    """Adapt only this many of the last blocks, which shortens the backward pass."""


class PolicyConfig(Section):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id, a model folder, a trained adapter, or `mlp`."""
    revision: str | None = None
    """A branch, tag or commit of a model on the hub."""
    trust_remote_code: bool = False
    """Run the code that a model brings along."""
    hidden: tuple[Annotated[Positive, Field(le=8192)], ...] = Field(default=(64, 64), max_length=16)
    """`mlp`: the widths of its layers."""
    history: Literal["template", "full", "last"] = "template"
    """As the chat template shows it; all as it was sampled; or only the instructions and the current observation."""
    chat_template: str | None = None
    """A Jinja file, in place of the model's own; or `raw`, to continue the text as it is."""
    template_args: dict[str, JsonValue] = {}
    """For the chat template, such as `enable_thinking`."""
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...] = ()
    """Strings that end a free-text reply."""
    temperature: float = Field(default=1.0, gt=0)
    max_new_tokens: Positive = 64
    """For free text."""
    max_context: Positive = 8192
    """A longer prompt ends its episode. The model's own limit applies too."""
    lora: Lora | None = Lora()
    """null trains all weights."""
    quantize: Literal["4bit"] | None = None
    """QLoRA: keep the frozen weights as NF4."""
    prefix_tree: bool = True
    """false forces the padded path."""
    token_budget: Positive = 2048
    """The most tokens in one pass, and the most whose activations the learner reuses. Memory grows with it."""
    cache_bytes: Annotated[ByteSize, Field(gt=0)] | None = None
    """The most that the sampler's cache may take, such as `2GB`. null: a share of the free memory."""
    reuse_activations: bool = True
    """The learner reads the frozen layers' outputs from the sampler instead of computing them again."""
    gradient_checkpointing: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string_needs_no_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class AlgorithmConfig(Section):
    # Our own learner has other defaults for some of these, in `backends/native/defaults.py`.
    name: Literal["grpo", "ppo", "trl"] = "grpo"
    groups: Positive = Field(default=8, le=10_000)
    """Tasks in a step."""
    group_size: Positive = Field(default=8, le=4096)
    """Replicas of each task."""
    optimizer: Literal["adam", "muon"] = "adam"
    """`muon` needs LoRA, and learns sooner from very small batches."""
    lr: float = Field(default=1e-4, gt=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls over `steps`."""
    warmup: Count = 0
    """Steps over which the learning rate rises."""
    loss: str = "clip"
    """`clip`, `dr_grpo`, `gspo`, `cispo` or `my_loss.py:function`."""
    advantage: str = "group"
    """`group`, `leave_one_out` or `my_credit.py:function`."""
    credit: Literal["episode", "turn"] = "episode"
    scale: Literal["running", "batch", "group", "success", "none"] = "batch"
    """What advantages are divided by. Only `running` and `none` leave the best policy as the rewards define it."""
    gamma: Share = 1.0
    """Discount per turn."""
    clip: float | tuple[float, float] = 0.2
    """How far the probability ratio may fall and rise: one number for both, or two."""
    average: Literal["token", "sequence"] = "token"
    """Whether each token or each episode weighs the same in the loss."""
    kl: Coefficient = 0.0
    """Weight of the KL divergence from the policy that the run started from."""
    entropy: Coefficient = 0.0
    """Weight of the entropy bonus."""
    explore: Coefficient = 0.0
    """Weight of a pull towards the uniform distribution over `choices`. Under `scale: running` it fades."""
    epochs: Positive = 1
    """Passes over each batch."""
    splits: Positive = 1
    """Parts of a batch, each its own update."""
    refill: bool = False
    """Play more groups in place of tied ones."""
    skip_cut_off: bool = False
    """Replies that reached their limit of tokens get no loss."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """null: a gradient is never clipped, so a rare large reward keeps its weight."""
    importance_cap: float = Field(default=2.0, gt=1)
    """With overlap: the most that a token may weigh for being likelier now than when it was sampled."""
    gae_lambda: Share = 0.95
    """PPO: 0 trusts the critic after one turn, 1 not until the episode's end."""
    value_lr: float = Field(default=0.01, gt=0)
    """PPO: the value head's own learning rate."""
    value_clip: float = Field(default=0.2, gt=0)
    """PPO: how far one batch's epochs may move a value."""
    value_weight: Coefficient = 0.5
    """PPO: weight of the value loss in the gradient of the weights that policy and critic share."""
    minibatch: Positive = 256
    """`mlp`: turns in an update."""
    trl: dict[str, JsonValue] = {}
    """TRL: keys of its `GRPOConfig`."""

    @property
    def clip_bounds(self) -> tuple[float, float]:
        return self.clip if isinstance(self.clip, tuple) else (self.clip, self.clip)

    @property
    def own_functions(self) -> dict[str, str]:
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
    episodes: Count = Field(default=0, le=10_000_000)
    """To imitate: the expert's or, with `data`, those. 0 then stands for each of them once."""
    data: str | None = Field(default=None, min_length=1)
    """A file of conversations, or a folder of `rollout`'s, whose best episodes are taken."""
    batch: Positive = 4
    """Episodes in an update."""
    lr: float | None = Field(default=None, gt=0)
    """null: the algorithm's. It follows the algorithm's schedule, over the warm start's own updates."""

    @property
    def wanted(self) -> bool:
        return bool(self.episodes or self.data)


class AdversaryConfig(Section):
    rounds: Count = 0
    """0: no adversary."""
    after: float = Field(default=0.0, ge=0, lt=1)
    """The share of `steps` that pass before the first round."""
    writes: bool = False
    """Lend it the language model, to write new attacks with."""


class ConstraintConfig(Section):
    limit: float
    """On the cost's mean per episode."""
    lr: float = Field(default=0.1, gt=0)
    """The multiplier moves by this times the excess, each step."""


class Composition(Section):
    """How a turn's terms become one reward."""

    weights: dict[str, float] = {}
    """By term, over the environment's defaults."""
    normalize: Normalize = "none"
    clip: tuple[float, float] | None = None
    """Bounds on a turn's reward. One number stands for plus or minus that."""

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
    constraints: dict[str, ConstraintConfig] = {}
    """By cost."""
    stage_multipliers: dict[str, Annotated[float, Field(gt=0)]] = {}
    """By stage: a factor on the training reward."""
    momentum_bonus: Coefficient = 0.0
    """The most that an episode gains, in training, for beating its stage's moving average return."""
    momentum_decay: float = Field(default=0.9, ge=0, lt=1)
    """Of that average, each step."""


class AlarmsConfig(Section):
    stop_on: tuple[Literal["REWARD_HACKING", "ACTION_COLLAPSE", "NO_SIGNAL", "CONSTRAINT_VIOLATED"], ...] = ()
    window: int = Field(default=5, ge=2, le=10_000, strict=True)
    """Steps that an alarm judges together."""


class AuditConfig(Section):
    seconds: float = Field(default=3, ge=0, le=1e5)
    """Of the audit that a new run begins with. 0 for none."""
    calls: Positive | None = None
    """The most replies or episodes that it grades. null: 1500, and none if the code reaches outside its process."""
    stop: bool = False
    """Do not train if it finds an error."""
    swap_every: Count | None = None
    """Without a judge: steps between grading some replies under other rows. 0: never. null: 5, for local code."""


class CurriculumConfig(Section):
    stages: Names | None = None
    """In order. null: all of the environment's."""
    promote_at: Share = 0.7
    window: Positive = 20
    """In groups of the current stage."""
    replay: float = Field(default=0.25, ge=0, lt=1)
    """Share of groups that rehearse earlier stages."""
    min_episodes: Count = 0
    """Episodes on a stage before it can be left."""
    floor: Share = 0.0
    """No group in the window may score under this."""


class VllmConfig(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str = Field(default="vllm", pattern=r"\S")
    """What `serve` follows."""
    args: tuple[str, ...] = ()
    """More for `vllm serve`, such as `--tensor-parallel-size`."""
    urls: tuple[Annotated[str, Field(pattern=r"^https?://[^@?#\s]+$")], ...] = ()
    """Of running servers, in place of our own."""
    shared_folder: str | None = None
    """Where samplers put weights for the servers to read. null: the temporary folder."""

    @field_validator("args", "urls", mode="before")
    @classmethod
    def _words_may_be_one_line(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else value


class ClusterConfig(Section):
    env_workers: Count = Field(default=2, le=10_000)
    """0 runs everything in one process, without Ray."""
    samplers: Count = Field(default=0, le=1000)
    """0: the learners sample on their own copies of the model."""
    learners: Positive = Field(default=1, le=1000)
    engine: Literal["native", "vllm"] = "native"
    """What samples."""
    vllm: VllmConfig = VllmConfig()
    shard: Literal["none", "fsdp"] = "none"
    """`fsdp` divides the model among the learners."""
    max_staleness: Count = Field(default=0, le=100)
    """Updates by which an episode may lag. Above 0, rollouts go on while the learner updates."""
    max_restarts: Count = 3
    """How often lost learners are started again from the last checkpoint."""
    actor_timeout_s: float = Field(default=300, gt=0, le=1e6)
    """A sampler or learner that shows no life for this long counts as lost."""
    step_timeout_s: float = Field(default=60, gt=0, le=1e6)
    """For each `reset` and `step` of an environment."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto`: fp32 on a CPU, bf16 on a GPU, and fp16 with loss scaling on cards without it."""
    threads: Positive | None = None
    """For each model on a CPU. null: its share of the node's cores; 1 when deterministic, and for an mlp."""
    deterministic: bool = False
    """Make results independent of batching and of the number of workers, at a cost in speed."""


class EvalConfig(Section):
    every: Count = 20
    """Steps between evaluations. 0: only before and after."""
    episodes: Count = Field(default=64, le=1_000_000)
    """For each stage. 0 for no evaluation."""
    stages: Names | None = None
    """null: all of the environment's."""
    split: Split = "eval"
    seed: Count = 0
    temperature: Coefficient = 0.0
    """0 takes the likeliest token. With `samples`, `top_p` or `top_k`, the default is the policy's."""
    samples: Positive = Field(default=1, le=4096)
    """Episodes of each task."""
    pass_at: tuple[Positive, ...] = Field(default=(1,), max_length=64)
    """For each k: the chance that one of k samples scores 1."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: Count = 0
    """0: no limit."""

    @field_validator("pass_at", mode="before")
    @classmethod
    def _one_number_needs_no_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, int) else value

    @field_validator("pass_at")
    @classmethod
    def _needs_as_many_samples(cls, value: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        if (most := max(value, default=0)) > (samples := info.data.get("samples", most)):
            raise ValueError(f"pass@{most} needs eval.samples of at least {most}, and that is {samples}")
        return value


class CheckpointConfig(Section):
    every: Count = 20
    """0: only at the end."""
    keep: Positive = 2
    best: bool | None = None
    """Also keep the step with the best held-out score. null: if the run is evaluated."""


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows wandb's own mode and login."""
    project: str = "drillyard"
    group: str | None = None
    upload_text: bool = False
    """Send prompts and replies to wandb online. Without it, an online run sends only numbers."""


class Recipe(Section):
    seed: Count = Field(default=0, lt=2**63)
    steps: Count = 100
    """0 for a warm start alone."""
    start_from: str | None = Field(default=None, min_length=1)
    """As `--from`: the checkpoint of another run, `RUN@STEP` or `RUN@best`."""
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
    """Write event files into the run folder."""

    @property
    def keeps_best(self) -> bool:
        return bool(self.eval.episodes) if self.checkpoint.best is None else self.checkpoint.best


_Section = TypeVar("_Section", bound=Section)


def with_defaults(section: _Section, **defaults: Any) -> _Section:
    """For the keys that the recipe leaves out."""
    return section.model_copy(update={key: one for key, one in defaults.items() if key not in section.model_fields_set})


def with_whole_episodes(recipe: Recipe) -> Recipe:
    """Ending episodes early saves a learner's tokens. Where nothing is learned, it would only hide the rest of them."""
    env = recipe.env.model_copy(update={"end_training_on": (), "max_training_turns": {}})
    return recipe.model_copy(update={"env": env})

"""Settings of an agent. docs/settings.md explains each."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from leadline.data.market import MarketKind
from leadline.forecast.config import Count, Rate, Strength
from leadline.runs.settings import Section, as_list
from leadline.trading.config import AgentRiskConfig, BacktestConfig

Fraction = Annotated[float, Field(ge=0, le=1)]


def _component_names(raw: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(name.strip() for name in raw)
    if names == ("none",):
        return ()
    if "none" in names:
        raise ValueError("none cannot go with other components")
    if len(set(names)) < len(names):
        raise ValueError("a component is named twice")
    return tuple(sorted(names))


Names = Annotated[tuple[str, ...], BeforeValidator(as_list), AfterValidator(_component_names)]


class LearnerConfig(Section):
    algo: Literal["dqn", "ppo", "iql", "transformer"] = "dqn"
    components: Names = ()
    actions: Literal["positions", "quotes"] | None = None
    history: Count | None = None
    seed: int = Field(default=0, ge=0, lt=2**62)
    steps: Count = 3000
    lanes: Count | None = None
    width: Count = 128
    discount: float = Field(default=0.8, ge=0, lt=1)
    learning_rate: Rate = 1e-3
    decide_every: Count | None = None
    episode: Count = 256
    mirror: bool = True
    validations: Count = 10
    tensorboard: bool = False


class RewardConfig(Section):
    drawdown: Strength = 0.0
    inventory: Strength = 0.0
    tail: Strength = 0.0


class DqnConfig(Section):
    head: Literal["c51", "mse"] = "c51"
    atoms: int = Field(default=51, ge=2, lt=2**20)
    low: float = -10.0
    high: float = 10.0
    explore: Literal["noisy", "epsilon", "thompson"] = "epsilon"
    epsilon: Fraction = 0.05
    n_step: Count = 1
    batch: Count | None = None
    updates_per_step: Count = 1
    capacity: Count | None = None
    max_age: int = Field(default=256, ge=0, lt=2**40)
    priority: Fraction = 0.0  # prioritised replay's alpha
    importance: Fraction = 0.4  # its beta at the start
    tau: Fraction = 0.05
    final_tau: Fraction = 0.01
    warm_start: Fraction = 0.1

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be under high")
        if self.explore == "thompson" and self.head == "mse":
            raise ValueError("Thompson sampling draws from the returns' distribution, which the mse head lacks")
        return self


class PpoConfig(Section):
    policy: Literal["mlp", "lstm"] = "mlp"
    rollout: Count = 32
    epochs: Count = 2
    minibatches: Count = 4
    trace: Fraction = 0.8  # GAE's lambda
    clip: Rate = 0.2
    entropy: Strength = 0.01
    value_weight: Strength = 0.5


class ComponentConfig(Section):
    cvar: float = Field(default=0.99, ge=0.01, le=1)
    heads: int = Field(default=5, ge=2, lt=2**10)
    optimism: Strength = 1.0
    shrink: Strength = 0.5
    cql: Strength = 0.05
    curiosity: Strength = 0.05
    goal: Literal["inventory", "return"] = "inventory"
    experts: int = Field(default=4, ge=2, lt=2**10)
    aux: Strength = 0.1
    hidden: int = Field(default=32, ge=0, lt=2**20)
    expectile: float = Field(default=0.8, gt=0.5, lt=1)
    without: Names = ()


class OfflineConfig(Section):
    logs: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    decisions: Count | None = None
    noise: Fraction = 0.3
    batch: Count | None = None
    expectile: float = Field(default=0.8, gt=0.5, lt=1)
    greed: Strength = 3.0  # IQL's inverse temperature
    horizon: Count = 2
    target_return: float | None = None


class AgentConfig(BacktestConfig):
    """Its `strategy` is the one that the agent starts from, if that has a name."""

    risk: AgentRiskConfig = AgentRiskConfig()
    agent: LearnerConfig = LearnerConfig()
    reward: RewardConfig = RewardConfig()
    dqn: DqnConfig = DqnConfig()
    ppo: PpoConfig = PpoConfig()
    components: ComponentConfig = ComponentConfig()
    offline: OfflineConfig = OfflineConfig()

    @property
    def enabled(self) -> tuple[str, ...]:
        """The components that were given, and `imitation` if there is a strategy to start from."""
        return tuple(sorted({*self.agent.components, *["imitation"] * bool(self.strategy.name)}))

    @property
    def is_offline(self) -> bool:
        return self.agent.algo in ("iql", "transformer")

    def capacity(self, num_envs: int) -> int:
        """The transitions in the replay buffer or offline dataset. A history widens each, so the default is smaller.

        A branch's values depend on what the other branches chose, so old transitions mislead the DQN.
        """
        most = (1 << 19) // max(self.agent.history or 1, 2)
        if self.is_offline:
            return self.offline.decisions or most
        return self.dqn.capacity or min(num_envs * self.dqn.max_age or most, most)

    def defaults_on(self, kind: MarketKind) -> dict[str, object]:
        """Returns the defaults that differ on this kind of market. On a book, an edge takes longer to pay its costs."""
        defaults: dict[str, object] = {}
        if kind == "book" and not self.is_offline and "discount" not in self.agent.model_fields_set:
            defaults["agent.discount"] = 0.95
        if kind == "book" and self.agent.algo == "dqn" and "n_step" not in self.dqn.model_fields_set:
            defaults |= {} if "her" in self.enabled else {"dqn.n_step": 3}
        return defaults

    @property
    def trading(self) -> BacktestConfig:
        return BacktestConfig(costs=self.costs, risk=self.risk, backtest=self.backtest, tuned=self.tuned)

    def num_envs(self, device_type: str) -> int:
        on_cpu, on_gpu = (256, 2048) if self.agent.algo == "ppo" else (128, 512)
        return self.agent.lanes or (on_gpu if device_type == "cuda" else on_cpu)

    def batch_size(self, device_type: str) -> int:
        return (self.offline if self.is_offline else self.dqn).batch or (512 if device_type == "cuda" else 256)

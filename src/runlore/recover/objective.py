"""Tells the objective from a log's keys, and its settings from the identities between its metrics."""

import numpy as np

from runlore.report import Recipe, Setting
from runlore.run import Run
from runlore.series import Series
from runlore.stats import Floats, mean, median

PREFERENCE = ("dpo", "kto", "orpo", "cpo", "reward")
REINFORCEMENT = ("ppo", "rloo", "grpo", "rl")
_GROUP_KEYS = ("reward_std", "frac_reward_zero_std", "completions/mean_length", "completions/clipped_ratio")
# The Trainer rounded `loss` to four decimals before transformers 5.
_LOSS_ROUNDING = 5.3e-5
_MOST_ROWS = 5000


def objective_of(run: Run) -> str:
    def logs(*names: str) -> bool:
        return any(name in run or f"eval_{name}" in run for name in names)

    # Online DPO samples its pairs, so it logs a KL and scores as PPO does.
    if logs("objective/kl", "ppo/loss/total", "objective/scores") and not logs("rewards/chosen"):
        has_critic = logs("loss/value_avg", "ppo/loss/value", "ppo/loss/total")
        # RLOO logged a value loss of zero until TRL 0.13.
        unused_critic = "loss/value_avg" in run and not run["loss/value_avg"].values.any()
        return "rloo" if unused_critic or (logs("loss/policy_avg") and not has_critic) else "ppo"
    if logs("rewards/chosen", "rewards/rejected", "rewards/margins"):
        if logs("log_odds_ratio", "odds_ratio_loss"):
            return "orpo"
        if logs("kl") and not logs("rewards/accuracies"):
            return "kto"
        return "cpo" if _proportion(run, "rewards/chosen", "logps/chosen", least=2) else "dpo"
    # LLaMA-Factory's own log keeps nothing else of a pair.
    if logs("rewards/accuracies"):
        return "dpo"
    if logs("mean_reward", "min_reward") and logs("margin", "accuracy") and not logs("reward"):
        return "reward"
    if logs("reward") or "reward" in run.roles:
        if logs("critic/vf_loss", "clip_fraction", "critic_loss (unused)"):
            return "ppo"
        if logs(*_GROUP_KEYS) or reward_components(run):
            return "rloo" if _penalised_reward(run) or _loss_ignores_kl(run) else "grpo"
        return "ppo" if logs("reward") and run.is_trainers else "rl"
    if logs(*_GROUP_KEYS):
        # A student that samples for its teacher logs completions, and no reward.
        is_rewarded = logs("reward_std", "frac_reward_zero_std", "kl", "clip_ratio/region_mean")
        return "distillation" if logs("loss") and not is_rewarded else "grpo"
    return _by_loss_alone(run["loss"].finite) if run.is_trainers and not logs("eval_loss") else "supervised"


def _by_loss_alone(loss: Series) -> str:
    """A notebook's table leaves out the keys that name the objective."""
    is_negative, sizes = np.signbit(loss.values), np.abs(loss.values)
    # A policy's loss lies on both sides of 0, where a cross-entropy is never even printed as -0.0.
    is_zero = is_negative.any() and sizes.max() < 0.01 and sizes[0] < 0.001
    if is_zero or (np.diff(is_negative).sum() > max(3, len(loss) / 5) and median(sizes[:5]) < 1):
        return "rl"
    # Only a policy that equals its reference loses ln 2 to four digits, twice.
    return (
        "dpo"
        if len(loss) > 2 and (abs(sizes[:2] - np.log(2)) < 6e-5).all() and sizes[-1] < 0.6
        else "supervised"
    )


def reward_components(run: Run) -> dict[str, Series]:
    """The mean of each reward function, under the function's name."""
    names = [name for name in run.metrics if name.startswith("rewards/") and not name.endswith("/std")]
    return {name.removeprefix("rewards/").removesuffix("/mean"): run[name] for name in names}


def identities(run: Run, objective: str) -> Recipe:
    found: dict[str, Setting | None] = {}
    if objective == "grpo":
        found = {"beta": _grpo_beta(run), "reward_weights": _reward_weights(run)}
    if objective in ("grpo", "rloo"):
        found["max_completion_length"] = _length_cap(run)
    if objective in ("ppo", "rloo"):
        found |= {
            "kl_coef": _factor(run, "objective/non_score_reward", "objective/kl", -1),
            "vf_coef": _weight_of_part(run, "ppo/loss/total", "ppo/loss/policy", "ppo/loss/value", 1),
        }
    if objective in ("orpo", "cpo"):
        found["beta"] = _factor(run, "rewards/chosen", "logps/chosen", 1)
    if objective in ("dpo", "kto"):
        found["beta"] = _reference_beta(run)
    return {name: setting for name, setting in found.items() if setting}


def _table(run: Run, *names: str) -> Floats:
    """One row per step at which all of these are finite."""
    steps = run[names[0]].finite.steps[-_MOST_ROWS:]
    table = np.column_stack([run[name].finite.at(steps) for name in names])
    rows: Floats = table[np.isfinite(table).all(axis=1)]
    return rows


def _typed(value: float, doubt: float) -> float:
    """The shortest decimal within `doubt` of the value."""
    return next(
        (typed for d in range(1, 9) if abs((typed := float(f"{value:.{d}g}")) - value) <= doubt), value
    )


def _proportion(run: Run, top: str, bottom: str, least: int = 1) -> float | None:
    """The factor by which one metric is the other, in every row, to about bf16's precision."""
    table = _table(run, top, bottom)
    table = table[table[:, 1] != 0]
    if len(table) < least or (least > 1 and np.ptp(table[:, 1]) < 0.002 * np.abs(table[:, 1]).max()):
        return None
    ratios = table[:, 0] / table[:, 1]
    factor = median(ratios)
    spread = float(np.abs(ratios - factor).max())
    return (
        _typed(factor, spread + 1e-3 * abs(factor))
        if 0 < abs(factor) < 1e6 and spread <= 0.008 * abs(factor)
        else None
    )


def _factor(run: Run, top: str, bottom: str, sign: int) -> Setting | None:
    factor = _proportion(run, top, bottom)
    if factor is None or sign * factor < 0:
        return None
    table = _table(run, top, bottom)
    exact = len(table) > 2 and bool(
        (np.abs(table[:, 0] - factor * table[:, 1]) <= 1e-5 * np.abs(table[:, 0]) + 1e-8).all()
    )
    return Setting(
        sign * factor, "exact" if exact else "likely", f"{top} is {factor:g} x {bottom} in every row"
    )


def _weight_of_part(run: Run, total: str, base: str, part: str, sign: int) -> Setting | None:
    table = _table(run, total, base, part)
    table = table[table[:, 2] != 0]
    if len(table) < 2:
        return None
    weights = sign * (table[:, 0] - table[:, 1]) / table[:, 2]
    weight = median(weights)
    if not weight > 0 or np.abs(weights - weight).max() > 0.02 * weight:
        return None
    return Setting(_typed(weight, 0.005 * weight), "likely", f"{total} is {base} plus that much {part}")


def _reference_beta(run: Run) -> Setting | None:
    """On a fixed evaluation set the reference's log-probabilities cancel between two evaluations."""
    moves = np.vstack([_moves(run, side) for side in ("chosen", "rejected")])
    if not len(moves) or not (scatter := float((moves[:, 1] ** 2).sum())):
        return None
    beta = float((moves[:, 0] * moves[:, 1]).sum()) / scatter
    error = float(np.sqrt(((moves[:, 0] - beta * moves[:, 1]) ** 2).sum() / scatter))
    if not beta > 0 or error > 0.1 * beta:
        return None
    why = "between evaluations, rewards move by that multiple of the log-probabilities"
    return Setting(_typed(beta, error + 0.003 * beta), "likely" if error < 0.02 * beta else "estimate", why)


def _moves(run: Run, side: str) -> Floats:
    table = _table(run, f"eval_rewards/{side}", f"eval_logps/{side}")
    return table[1:] - table[:1]


def _grpo_beta(run: Run) -> Setting | None:
    if "kl" not in run:
        whole_rows = "clip_ratio/region_mean" in run
        return Setting(0.0, "likely", "TRL logs no kl when beta is 0") if whole_rows else None
    table = _table(run, "loss", "kl")
    # Where all rewards tie there is no advantage, and the penalty is the whole loss.
    tied = _table(run, "loss", "kl", "reward_std")
    tied = tied[(tied[:, 2] == 0) & (tied[:, 1] > 0), :2]
    table, rows = (
        (tied, "every row of tied rewards")
        if 5 < len(tied) < len(table) and _is_mixed(table)
        else (table, "every row")
    )
    loss, kl = table[table[:, 1] > 0].T
    if not len(kl):
        return None
    slack = _LOSS_ROUNDING + (2e-3 if run.digits else 1e-5) * np.abs(loss)
    low, high = float(((loss - slack) / kl).max()), float(((loss + slack) / kl).min())
    if 0 < low <= high < 1.5 * low:
        beta = _typed((low + high) / 2, (high - low) / 2)
        exact = high - low < 0.005 * beta and len(kl) > 5
        return Setting(beta, "exact" if exact else "likely", f"loss = {beta:g} x kl in {rows}")
    # Averaging over tokens adds a term of mean zero, which leaves only a noisy estimate.
    ratios = (loss / kl)[kl >= median(kl)]
    beta = median(ratios)
    error = 1.9 * median(np.abs(ratios - beta)) / np.sqrt(len(ratios))
    if len(ratios) < 5 or not 0 < error + 1e-12 < 0.15 * beta:
        return None
    beta = _typed(beta, 2 * error + 0.01 * beta)
    close = mean(np.abs(ratios - beta) < 0.05 * beta) > 0.5
    return Setting(beta, "likely" if close else "estimate", "the usual ratio of loss to kl")


def _is_mixed(table: Floats) -> bool:
    """Whether the first column is more than a multiple of the second."""
    return bool(np.min(np.corrcoef(table.T)) < 0.999)


def _weights(run: Run, *extra: str) -> tuple[list[str], Floats, bool] | None:
    """Least-squares weights of the components that were ever nonzero, and whether they are the only ones."""
    keys = [name for name in run.metrics if name.startswith("rewards/") and not name.endswith("/std")]
    keys = [name for name in keys if run[name].finite.values.any()]
    if not 0 < len(keys) <= 50 or not len(table := _table(run, "reward", *keys, *extra)):
        return None
    reward, parts = table[:, 0], table[:, 1:]
    slack = (2e-3 if run.digits else 2e-5) * max(float(np.abs(table).max()), 1e-12)
    weights, _, _, singular = np.linalg.lstsq(parts, reward, rcond=1e-9)
    unique = len(table) > len(weights) + 1 and singular[-1] > 300 * slack
    # bf16 rewards leave a rounding error of their own, hence the second, looser, bound.
    for bound in (slack, max(slack, 4e-3 * float(np.abs(table).max()))):
        for trial in (
            np.ones(len(weights)),
            weights.round(1),
            weights.round(2),
            weights.round(3),
            weights.round(5),
        ):
            if np.abs(parts @ trial - reward).max() <= bound and (
                unique or (trial == 1).all() or singular[-1] > 30 * bound
            ):
                return (
                    keys,
                    trial.astype(float),
                    bool(unique and bound == slack and np.abs(trial - weights).max() < 1e-4),
                )
    return None


def _reward_weights(run: Run) -> Setting | None:
    if not (found := _weights(run)):
        return None
    keys, weights, unique = found
    names = [key.removeprefix("rewards/").removesuffix("/mean") for key in keys]
    why = "they sum to reward in every row"
    if silent := len(reward_components(run)) - len(names):
        why += f"; {silent} that always paid 0 could have any weight"
    # TRL 0.27 to 0.29 logged the unweighted sum, whatever the weights.
    blind = "clip_ratio/region_mean" in run and (weights == 1).all()
    return Setting(
        dict(zip(names, (weights + 0.0).tolist(), strict=True)),
        "exact" if unique and not blind else "likely",
        why,
    )


def _penalised_reward(run: Run) -> bool:
    """RLOO has GRPO's keys, but takes the KL penalty out of the logged reward."""
    keys = [name for name in run.metrics if name.startswith("rewards/") and name.endswith("/mean")]
    if (
        not 0 < len(keys) <= 50
        or len(table := _table(run, "reward", "kl", "completions/mean_length", *keys)) < 5
    ):
        return False
    shortfall, sequence_kl = table[:, 3:].sum(axis=1) - table[:, 0], table[:, 1] * table[:, 2]
    scatter = float((sequence_kl**2).sum())
    beta = float((shortfall * sequence_kl).sum()) / scatter if scatter else 0.0
    return beta > 1e-4 and float(((shortfall - beta * sequence_kl) ** 2).sum()) < 0.02 * float(
        (shortfall**2).sum()
    )


def _loss_ignores_kl(run: Run) -> bool:
    """RLOO's advantages cancel, and its KL goes into the reward. GRPO adds a KL that is never negative."""
    loss, kl = _table(run, "loss", "kl").T
    if not len(kl) or "completions/clipped_ratio" not in run:
        return False
    # Rounded to 0.0, a loss hides the smallest usual beta until the KL is large.
    is_seen = loss.any() or kl.max() > 0.2
    return bool(kl.min() < -1e-4 or (is_seen and kl.max() > 1e-3 and np.abs(loss).max() < 1e-4 * kl.max()))


def _length_cap(run: Run) -> Setting | None:
    table = _table(run, "completions/clipped_ratio", "completions/max_length")
    if not len(table) or not table[:, 0].any():
        return None
    longest = float(table[:, 1].max())
    # Each row averages its steps' maxima, so only a whole number that recurs is the cap itself.
    if longest >= 1 and longest.is_integer() and (table[:, 1] == longest).sum() >= min(2, len(table)):
        return Setting(int(longest), "likely", "the length of the completions that were cut off")
    return None

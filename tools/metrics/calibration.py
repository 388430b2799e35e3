"""One channel's calibration. A member is the ensemble's mean plus its anomaly, which is split into
bands of scale; each band gets the size and the memory in time that the errors have in it."""

import collections
import math
from collections.abc import Iterator

import numpy as np

from common import ROUNDING, Array, Fields, require, spread_out

from .scoring import local_means

SIDES = (3, 9)  # running means that part the bands: cells, small areas, large areas, domain
BANDS = len(SIDES) + 2
BLOCKS = 16  # stretches of the held-out samples, whose scatter shows what may be chance
LAGS = 45  # steps over which the errors' memory is fitted
SLOW = math.exp(-1 / 200)  # what a step keeps of the errors' lasting part
UNBOUNDED = np.array([-math.inf, math.inf])
TINY = 1e-100  # in place of a divisor of 0, and large enough that no quotient overflows
MOST_VALUES = 2**23  # the most values that are used to fit the gains


def shrink(estimate: Array, variance: Array) -> Array:
    """Shrink an estimate towards 0, and to 0 if it is within 1.5 standard errors of that."""
    chance = np.minimum(2.25 * variance, estimate**2)
    return np.asarray(estimate * (1 - chance / (estimate**2).clip(TINY)))


def smoothed(x: Array, area: Array) -> list[Array]:
    """Fields (K, *grid), their running means and their domain's mean, over the cells with area."""
    weighted = np.concatenate([x * area, area[None]])
    levels = [x]
    for side in SIDES:
        padded = np.pad(weighted, [(0, 0)] + [(side // 2, side // 2)] * area.ndim)
        sums = local_means(padded, [side] * area.ndim)
        levels.append(sums[:-1] / sums[-1].clip(TINY))
    domain = (x * area).sum(tuple(range(1, x.ndim)), keepdims=True) / max(area.sum(), TINY)
    return [*levels, np.broadcast_to(domain, x.shape)]


def bands(x: Array, area: Array) -> Array:
    """(BANDS, K, *grid), from fine to coarse. They add up to `x` where it has area."""
    levels = np.stack(smoothed(x, area))
    return np.asarray(-np.diff(levels, axis=0, append=0) * (area > 0))


def block_means(x: Array, area: Array, factor: int) -> Array:
    """Gives each cell of (K, *grid) its block's mean."""
    shape = [n for side in area.shape for n in (side // factor, factor)]
    within = tuple(range(2, 2 * area.ndim + 1, 2))
    sums, areas = (y.reshape(-1, *shape).sum(within, keepdims=True) for y in (x * area, area))
    return np.broadcast_to(sums / areas.clip(TINY), (len(x), *shape)).reshape(x.shape)


class Ensemble:
    """Members (M, N, *grid), read a sample at a time. `gaps` is None unless they are a series."""

    def __init__(self, members: Array, area: Array, gaps: list[int] | None) -> None:
        self.members = members
        self.area = area
        self.starts = None if gaps is None else {0, *gaps}
        self.size, self.count = members.shape[:2]
        factors = np.array([n for n in range(2, 65) if not any(side % n for side in area.shape)])
        counts = np.zeros(len(factors), int)  # of the samples whose members agree on such blocks
        for row in range(self.count):
            x, known = self.read(row)
            counts += np.array([agree_on_blocks(x, known, n) for n in factors], int)
        conserved = factors[2 * counts > counts.max(initial=0)].tolist()
        self.factor = min(conserved, default=0)  # of the blocks whose means the model conserves

    def read(self, row: int) -> tuple[Array, Array]:
        """The members, 0 where any is missing; and each cell's area, 0 there too."""
        x = self.members[:, row].astype(np.float64)
        require(not np.isinf(x).any(), f"the members of sample {row} hold inf; use NaN")
        known = ~np.isnan(x).any(0)
        return np.where(known, x, 0), known * self.area


def agree_on_blocks(x: Array, area: Array, factor: int) -> bool:
    """Whether the members' means of blocks differ far less than those of white noise would."""
    anomalies = x - x.mean(0)
    white = (anomalies**2).sum() / factor**area.ndim
    return bool((block_means(anomalies, area, factor) ** 2).sum() < 0.02 * white)


class Calibration:
    """Fitted to held-out members and their truth.

    Rain is only ever multiplied, so a dry cell stays dry and a wet one wet.
    """

    def __init__(
        self, past: Ensemble, truth: Fields, channel: int, bounds: Array = UNBOUNDED
    ) -> None:
        self.past = past
        self.truth = truth
        self.channel = channel
        self.low, self.high = bounds
        self.fit_bias()
        self.gains = np.ones(BANDS)
        self.fit_gains()
        self.fast = np.zeros(BANDS)  # each band's filter in time
        self.own_memory = np.zeros(BANDS)  # the lag-1 correlation that its anomalies have already
        self.lasting = np.zeros(BANDS)  # the share of its variance that persists
        if past.starts is not None:
            self.fit_memory()

    def __str__(self) -> str:
        change = (self.ratio if self.is_rain else self.bias).mean(where=self.known)
        bias = f"{'times' if self.is_rain else 'plus'} {change:.3g}"
        figures = {"spread times": self.gains, "memory": self.fast, "lasting share": self.lasting}
        listed = "; ".join(f"{name} {x.round(2).tolist()}" for name, x in figures.items())
        return f"{bias}; from cells to the domain, {listed}"

    def pair(self, row: int) -> tuple[Array, Array, Array]:
        """A held-out sample's members and truth, and the area of the cells that both have."""
        x, area = self.past.read(row)
        y = self.truth.read(row).numpy()[self.channel]
        require(not np.isinf(y).any(), f"sample {row} of the truth holds inf; use NaN")
        area = area * ~np.isnan(y)
        return x * (area > 0), np.where(area > 0, y, 0), area

    def fit_bias(self) -> None:
        sums = np.zeros((2, BLOCKS, *self.past.area.shape))  # of cells, and of errors
        means = np.zeros(self.past.area.shape)
        least = 0.0
        zeros = 0
        for row in range(self.past.count):
            x, y, area = self.pair(row)
            known = area > 0
            sums[:, row * BLOCKS // self.past.count] += [known, y - x.mean(0)]
            means += x.mean(0)
            zeros += (y[known] <= 0).sum()
            least = min(least, y.min())
        counts, errors = sums.sum(1)
        require(counts.any(), f"channel {self.channel} has no cell that truth and members share")
        typical = (errors.sum() + means.sum()) / counts.sum()
        often_dry = least >= -ROUNDING * typical and zeros > 0.02 * counts.sum()
        self.is_rain = often_dry and self.high == math.inf
        if self.is_rain:  # even if some members are negative
            self.low = 0.0
        area = self.past.area * (counts > 0)
        bias = errors / counts.clip(1)
        scatter = np.zeros(BANDS)  # from block to block
        for own_counts, own_errors in sums.swapaxes(0, 1):
            parts = bands((own_errors - own_counts * bias)[None] / counts.clip(1), area)
            scatter += (parts**2).reshape(BANDS, -1).sum(1)
        self.bias = np.zeros_like(bias)
        for band, chance in zip(bands(bias[None], area)[:, 0], scatter, strict=True):
            size = np.sqrt((band**2).sum())
            self.bias += band * shrink(size, np.asarray(chance)) / (size + TINY)
        self.ratio = (1 + self.bias * counts / means.clip(TINY)).clip(0.5, 2)
        self.known = counts > 0
        self.climate = means / counts.clip(1)
        self.typical = means.sum() / counts.sum()

    def unbiased(self, x: Array) -> Array:
        return x.clip(0) * self.ratio if self.is_rain else x + self.bias

    def widen_rain(self, x: Array, area: Array) -> Array:
        """A member's ratio to the mean, at each scale, is raised to that scale's gain."""
        mean = x.mean(0)
        levels = np.stack(smoothed(np.concatenate([x, mean[None]]), area)) + 0.1 * self.typical
        logs = -np.diff(np.log(levels[:, :-1] / levels[:, -1:]), axis=0, append=0)
        x = x * np.exp(np.tensordot(self.gains - 1, logs, 1))
        return np.asarray(x * mean / x.mean(0).clip(TINY))

    def fit_gains(self) -> None:
        """Bands overlap, so the gains are refined until each band's spread is its error."""
        most = max(MOST_VALUES // self.past.members[:, 0].size, BLOCKS)
        samples = spread_out(self.past.count, min(most, 512))
        size = self.past.size
        squares = np.zeros((BLOCKS, BANDS))

        def variances(fit_errors: bool = False) -> Array:
            sums = np.zeros((BLOCKS, BANDS))
            for at, (given, y, area) in enumerate(map(self.pair, samples)):
                x = self.unbiased(given)
                if self.is_rain:
                    x = self.widen_rain(x, area)
                else:
                    x = x + np.tensordot(self.gains - 1, bands(x - x.mean(0), area), 1)
                parts = bands(self.finish(x, given, area, self.past.factor) - y, area)
                block = at * BLOCKS // len(samples)
                sums[block] += (parts.var(1, ddof=1) * area).reshape(BANDS, -1).sum(1)
                if fit_errors:
                    squares[block] += (parts.mean(1) ** 2 * area).reshape(BANDS, -1).sum(1)
            return sums

        spreads = variances(fit_errors=True)
        squares -= spreads / size  # what the mean of so few members adds to its error
        usable = spreads.sum(0) > 1e-6 * spreads.sum()  # a conserved mean has no spread
        if not usable.any():
            return
        spreads = spreads.clip(TINY)
        ratio = (squares.sum(0) / spreads.sum(0)).clip(1 / 9, 9)
        variance = ((squares / ratio - spreads) ** 2).sum(0) / spreads.sum(0).clip(TINY) ** 2
        wanted = spreads.sum(0) * np.exp(shrink(np.log(ratio), variance))
        now = spreads.sum(0)
        for _ in range(3):
            self.gains = (self.gains * np.where(usable, np.sqrt(wanted / now), 1)).clip(1 / 3, 3)
            now = variances().sum(0).clip(TINY)

    def fit_memory(self) -> None:
        """The errors' correlation at the lag k is fitted by (1 - lasting) φᵏ + lasting SLOWᵏ."""
        products = np.zeros((BLOCKS, LAGS + 1, BANDS, 2))  # of the error, and of the anomalies
        counts = np.zeros((BLOCKS, LAGS + 1))
        recent: collections.deque[Array] = collections.deque(maxlen=LAGS + 1)
        cells = spread_out(self.past.area.size, 4096)
        for row in range(self.past.count):
            x, y, area = self.pair(row)
            x = self.finish(self.unbiased(x), x, area, self.past.factor)
            fields = np.concatenate([[y], x[:3]]) - x.mean(0)
            if row in (self.past.starts or ()):
                recent.clear()
            recent.appendleft(bands(fields, area).reshape(BANDS, len(fields), -1)[..., cells])
            lagged = np.einsum("lbkc,bkc->lbk", np.array(recent), recent[0])
            block = row * BLOCKS // self.past.count
            products[block, : len(recent), :, 0] += lagged[..., 0]
            products[block, : len(recent), :, 1] += lagged[..., 1:].mean(-1)
            counts[block, : len(recent)] += 1
        lags = np.flatnonzero(counts.sum(0) >= counts[:, 0].sum() / 3)
        if len(lags) < 2:
            return

        def fit(blocks: Array) -> Array:
            means = products[blocks].sum(0)[lags] / counts[blocks].sum(0)[lags, None, None].clip(1)
            errors, own = means.T
            errors = errors - own / (self.past.size - 1)  # the mean's own noise
            errors, own = (x / x[:, :1].clip(TINY) for x in (errors, own))
            return np.array([match_memory(*each, lags) for each in zip(errors, own, strict=True)])

        found = fit(np.arange(BLOCKS))
        others = np.array([fit(np.delete(np.arange(BLOCKS), at)) for at in range(BLOCKS)])
        self.fast, self.lasting, _ = shrink(found, (BLOCKS - 1) * others.var(0)).T
        self.own_memory = found[:, 2]

    def finish(self, x: Array, given: Array, area: Array, factor: int) -> Array:
        """Within the limits, and with the block means of `given` if its members agree on them."""
        x = x.clip(self.low, self.high)
        if not (factor and agree_on_blocks(given, area, factor)):
            return x
        wanted = block_means(given, area, factor)
        means = block_means(x, area, factor)
        if not self.is_rain:
            x = (x + wanted - means).clip(self.low, self.high)
            means = block_means(x, area, factor)
        for limit, sign in ((self.low, 1), (self.high, -1)):  # rescale blocks that were clipped
            if math.isfinite(limit):
                share = (wanted - limit) / np.where(means == limit, 1, means - limit)
                x = np.where(
                    self.is_rain | (sign * means > sign * wanted), limit + (x - limit) * share, x
                )
        return x

    def correct(self, new: Ensemble) -> Iterator[Array]:
        """Each sample's members in turn. The filters start afresh after a gap in time."""
        shape = (BANDS, 1, *[1] * new.area.ndim)
        in_time = new.starts is not None
        fast, lasting = (in_time * x.reshape(shape) for x in (self.fast, self.lasting))
        own, gains = (x.reshape(shape) for x in (self.own_memory, self.gains))
        quick = Filter(fast, own)
        slow = Filter(np.full(shape, SLOW), np.zeros(shape))
        rng = np.random.default_rng(0)
        for row in range(new.count):
            given, area = new.read(row)
            x = self.unbiased(given)
            restart = row in (new.starts or ())
            drift = np.zeros(1)
            if lasting.any():
                drift = slow(self.independent_anomalies(new.size, rng), restart)
            if self.is_rain:
                x = self.widen_rain(x, area)
                x = self.persist_rain(x, gains * np.sqrt(lasting) * drift)
            else:
                mean = x.mean(0)
                anomalies = np.sqrt(1 - lasting) * quick(bands(x - mean, area), restart)
                x = mean + (gains * (anomalies + np.sqrt(lasting) * drift)).sum(0)
                x = np.where((given <= self.low) | (given >= self.high), given, x)
            x = self.finish(x, given, area, new.factor)
            yield np.where(area > 0, x, new.members[:, row])

    def independent_anomalies(self, count: int, rng: np.random.Generator) -> Array:
        """(BANDS, count, *grid), of random held-out samples: these are independent of the input."""
        size = self.past.size
        samples = map(self.past.read, rng.integers(self.past.count, size=math.ceil(count / size)))
        parts = [bands(rng.permutation(x - x.mean(0)), area) for x, area in samples]
        anomalies = np.concatenate(parts, axis=1)[:, :count]
        # Two of different samples differ less than two of one, as each has lost its own mean.
        sample_of = np.arange(count) // size
        apart = (sample_of != sample_of[:, None]).sum() / (count * (count - 1))
        return np.asarray(
            (anomalies - anomalies.mean(1, keepdims=True)) / (1 - apart / size) ** 0.5
        )

    def persist_rain(self, x: Array, drift: Array) -> Array:
        """The lasting errors, as a factor: a member that is too wet somewhere stays so."""
        mean = x.mean(0)
        usual = self.climate + 0.1 * self.typical
        x = x * np.exp((drift.sum(0) / usual).clip(-0.7, 0.7))
        return np.asarray(x * mean / x.mean(0).clip(TINY))


def match_memory(errors: Array, own: Array, lags: Array) -> tuple[float, float, float]:
    """The filter and the lasting share that take anomalies of correlations `own` to `errors`.

    The third is the anomalies' own lag-1 correlation.
    """
    rho = float(np.clip(own[1], 0, 0.98))
    fast = np.arange(0, 0.99, 0.02)
    lasting = np.arange(0, 0.9, 0.005)[:, None, None]
    quick = ((fast + rho) / (1 + fast * rho))[:, None] ** lags
    misfit = (1 - lasting) * quick + lasting * SLOW**lags - rho**lags - (errors - own)
    costs = misfit[..., 1:] ** 2 @ (1 / lags[1:])
    share, phi = np.unravel_index(costs.argmin(), costs.shape)
    return fast[phi].item(), lasting[share].item(), rho


class Filter:
    """a'ₜ = φ a'ₜ₋₁ + c aₜ, where c keeps the variance of an input of lag-1 correlation `own`."""

    def __init__(self, phi: Array, own: Array) -> None:
        self.phi = phi
        self.weight = np.sqrt((1 - phi**2) * (1 - phi * own) / (1 + phi * own))
        self.state: Array | None = None

    def __call__(self, x: Array, restart: bool) -> Array:
        if restart or self.state is None:
            self.state = x
        else:
            self.state = self.phi * self.state + self.weight * x
        return self.state

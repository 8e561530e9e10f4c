"""The tasks of the model check, and strategies for calls of them. No handler is ever run."""

from typing import NamedTuple

from hypothesis import strategies as st

from queue_runtime import Call, ConcurrencyLimit, RateLimit, Tasks, Unique

QUEUES = ("a", "b")
KEYS = ("x", "y")
DURATIONS = (1, 7, 30)
KEEP = 20
BATCH = 3

ONE = ConcurrencyLimit("one", 1, by="key")
TWO = ConcurrencyLimit("two", 2)
RATE = RateLimit("rate", 1, per=8, burst=2)

LIMITS = {
    "plain": (),
    "brief": (),
    "single": (ONE,),
    "double": (TWO, ONE),
    "paced": (RATE,),
    "both": (ONE, RATE),
    "batch": (),
    "limited_batch": (TWO, RATE),
}
KINDS = tuple(LIMITS)
HOOKED, HOOK = "single", "hook"
LIMITS[HOOK] = ()

RULES = (
    {},
    {"replace": True},
    {"replace": True, "max_delay": 7},
    {"period": 30},
    {"cooldown": 7},
    {"states": []},
    {"states": ["completed", "discarded"]},
    {"replace": True, "period": 7, "cooldown": 7},
)


def is_batch(kind):
    return kind.endswith("batch")


def tasks():
    def one(ctx, key: str) -> None: ...
    def hook(key: str) -> None: ...
    def many(key: list[str]) -> None: ...

    registry = Tasks()
    for kind in KINDS:
        options = {"name": kind, "limits": LIMITS[kind], "keep": 0 if kind == "brief" else KEEP}
        if is_batch(kind):
            registry.batch(size=BATCH, **options)(many)
        else:
            task = registry.task(context=True, **options)(one)
            if kind == HOOKED:
                task.on_discard(name=HOOK, keep=KEEP)(hook)
    return registry


class Order(NamedTuple):
    """A call, in a form that prints well. `unique` indexes RULES."""

    kind: str
    key: str
    queue: str
    group: str | None
    unique: int | None
    options: dict
    children: tuple = ()
    after: tuple = ()
    """Picks among the jobs that exist and the earlier orders, counted from the newest."""

    @property
    def is_debounced(self):
        return self.unique is not None and "replace" in RULES[self.unique]

    def call(self, above=()):
        """`above` has the groups of its ancestors.

        Like locks, groups must nest in one order, so any that would not are left out.
        """
        line = (self.queue, self.group)
        group = self.group if self.group and all(line > outer for outer in above) else None
        unique = None if self.unique is None else Unique(key=self.key, **RULES[self.unique])
        call = Call(self.kind, {"key": self.key}, queue=self.queue, group=group, unique=unique)
        below = (*above, line) if group else above
        return call.using(**self.options).with_children(c.call(below) for c in self.children)


class Palette(NamedTuple):
    """One run draws from a few values only, so that its jobs meet each other."""

    kinds: list
    queues: list
    groups: list
    rules: list
    trees: bool
    graphs: bool

    def orders(self):
        alone = self._order(st.sampled_from(self.rules))
        return st.one_of(alone, self.members()) if self.trees else alone

    def members(self, depth=2):
        """Orders that can be part of a tree."""
        children = st.lists(self.members(depth - 1), max_size=depth) if depth else st.just(())
        return self._order(st.none(), children.map(tuple))

    def _order(self, unique, children=None):
        return st.builds(
            Order,
            st.sampled_from(self.kinds),
            st.sampled_from((KEYS[0], *KEYS)),
            st.sampled_from(self.queues),
            st.sampled_from(self.groups),
            unique,
            st.sampled_from(_OPTIONS),
            st.just(()) if children is None else children,
            st.sampled_from(_AFTER if self.graphs else [()]),
        )


_OPTIONS = (
    *[{}] * 4,
    {"max_attempts": 1},
    {"max_attempts": 2},
    {"priority": -1},
    {"priority": 1, "cost": 2},
    {"cost": 0.5},
    {"delay": 1},
    {"delay": 7, "max_attempts": 2},
    {"paused": True},
    {"expires": 7},
    {"fair_key": "big"},
    {"fair_key": "small", "weight": 2},
    {"after_failure": "run"},
)
_AFTER = ((), (0,), (0,), (1,), (0, 1), (3, 0, 2))


def _few(values, most):
    return st.lists(st.sampled_from(values), min_size=1, max_size=most)


palettes = st.builds(
    Palette,
    _few(KINDS, 3),
    _few(QUEUES, 2),
    _few((None, "g", "h"), 3),
    _few((None, None, None, *range(len(RULES))), 3),
    st.booleans(),
    st.booleans(),
)

"""A generator of random functions with loops, branches, overwrites and aliases, whose values stay bounded."""

import textwrap

SIZE = 5  # of each vector, and of each side of the matrix

HEAD = """\
def helper(u, c):
    for k in range(len(u)):
        if u[k] > c + 0.9:
            return math.sin(u[k] * c)
        u[k] = math.tanh(u[k] + c * u[k - 1])
    return c


def f(x, y, m, picks, n):
    a, b, c = x[0], 0.25, y[1] * m[0, 1]
    u, v, w = x, y.copy(), np.linspace(-1.0, 1.0, n)
    p = 1
"""


class Writer:
    def __init__(self, random):
        self.random, self.counters, self.loops, self.names = random, [], 0, 0

    def one(self, *options):
        """Choose one of `options`. A callable is called only if it is chosen."""
        chosen = self.random.choice(options)
        return chosen() if callable(chosen) else chosen

    def index(self):
        counter = self.one(*self.counters, "p")
        return self.one(
            counter, counter, f"{counter} - 1", f"picks[{counter}]", f"n - 1 - {counter}", "0", "-1", "2"
        )

    def vector(self):
        return self.one(
            "u",
            "v",
            "w",
            "x",
            "y",
            "u",
            "v",
            lambda: f"m[{self.index()}]",
            lambda: f"m[:, {self.index()}]",
            "u[::-1]",
        )

    def element(self):
        return self.one(
            *[lambda: f"{self.vector()}[{self.index()}]"] * 3, lambda: f"m[{self.index()}, {self.index()}]"
        )

    def scalar(self, depth=2):
        if not depth:
            return self.one("a", "b", "c", self.element, self.element, self.element, "0.7")
        x, y = self.scalar(depth - 1), self.scalar(self.random.randrange(depth))
        return self.one(
            x, f"({x} * {y})", f"({x} * {y})", f"({x} + {y})", f"({x} - 0.3 * {y})",
            f"({x} / (2.0 + {y} ** 2))",
            f"math.cos({x})", f"max({x}, {y} + 0.01)", lambda: f"({x} if {self.test()} else {y})",
            lambda: f"({self.vector()} @ {self.vector()})", lambda: f"np.mean({self.array(1)})",
            lambda: f"{self.vector()}[:{self.index()}].sum()",
        )  # fmt: skip

    def array(self, depth=2):
        if not depth:
            return self.vector()
        x, y = self.array(depth - 1), self.array(self.random.randrange(depth))
        return self.one(
            f"({x} * {y})", f"({x} + {y})", lambda: f"({x} * {self.scalar(0)})", f"np.cos({x})", f"(m @ {x})",
            f"{x}[picks]", f"np.where({x} > 0.11, {y}, 0.5)", f"(m * {x}).sum(axis={self.one(0, 1)})",
        )  # fmt: skip

    def test(self):
        return self.one(
            lambda: f"{self.scalar(0)} > 0.123", lambda: f"{self.scalar(0)} < {self.scalar(0)} + 0.0137",
            lambda: f"{self.index()} % 2 == 0", lambda: f"(a > -0.51 and {self.element()} < 0.37)",
        )  # fmt: skip

    def statement(self, depth):
        simple = [
            lambda: f"{self.one('a', 'b', 'c')} = math.sin({self.scalar()})",
            lambda: f"{self.one('a', 'b', 'c')} {self.one('+', '-', '*')}= math.cos({self.scalar()})",
            lambda: f"{self.element()} = math.sin({self.scalar()})",
            lambda: f"{self.element()} = 0.5 * {self.scalar(0)} * math.cos({self.scalar(0)})",
            lambda: f"{self.element()} {self.one('+', '-', '*')}= 0.5 * math.cos({self.scalar(1)})",
            lambda: "{0}, {1} = {1}, {0}".format(self.element(), self.one(self.element, "a")),
            lambda: self.one("u, v = v, u", "v, w = w, v", "a, b, c = b, c, a"),
            lambda: f"{self.one('u', 'v', 'w')} = {self.one(self.vector, lambda: f'np.sin({self.array()})')}",
            lambda: f"{self.vector()}[:] {self.one('', '+', '*')}= 0.7 * np.sin({self.array()})",
            lambda: f"{self.vector()}[1:] = 0.5 * {self.vector()}[:-1] + 0.2 * {self.vector()}[1:]",
            lambda: f"{self.vector()}[picks] = np.sin({self.array(1)})",
            lambda: (
                f"p = {self.one('(p + 2) % n', 'picks[p]', lambda: f'int(abs({self.scalar(0)}) * 2.93) % n')}"
            ),
            lambda: f"b = helper({self.vector()}, a)",
            lambda: (
                f"for s in range(1, n - 1):\n    {self.vector()}[s] = 0.3 * "
                f"({(z := self.vector())}[s - 1] + {z}[s + 1] - {z}[s] * a)"
            ),
        ]
        exits = ["return a * b, u.copy()", *["break", "continue"] * 2 * bool(self.loops)]
        nested = [self.branch, self.counted, self.counted, self.open_ended] * 2 * bool(depth)
        return self.one(
            *simple,
            *[lambda f=f: f(depth - 1) for f in nested],
            lambda: f"if {self.test()}:\n    {self.one(*exits)}",
        )

    def block(self, depth):
        return textwrap.indent(
            "\n".join(self.statement(depth) for _ in range(self.random.randint(1, 3))), "    "
        )

    def branch(self, depth):
        return f"if {self.test()}:\n{self.block(depth)}" + self.one(
            "", lambda: f"\nelse:\n{self.block(depth)}"
        )

    def _body(self, depth):
        self.names, self.loops = self.names + 1, self.loops + 1
        self.counters.append(f"i{self.names}")
        body = self.block(depth)
        self.loops -= 1
        return self.counters.pop(), body

    def counted(self, depth):
        bounds = self.one("n", "1, n", "2", "n - 1, -1, -2", "0, n, 2", self.one(*self.counters, "p"))
        counter, body = self._body(depth)
        return f"for {counter} in range({bounds}):\n{body}"

    def open_ended(self, depth):
        test = self.one("True", self.test)
        counter, body = self._body(depth)
        return f"{counter} = -1\nwhile {counter} < 2 and {test}:\n    {counter} += 1\n{body}"


def source(random):
    writer = Writer(random)
    parts = [
        writer.block(1),
        textwrap.indent(random.choice([writer.counted, writer.open_ended])(2), "    "),
        writer.block(1),
    ]
    return HEAD + "\n".join(parts) + "\n    return a + b * c, u * v + w\n"


def arguments(random):
    """Return the arguments of a generated function. `random` is a NumPy generator."""
    return (
        *random.normal(0, 0.6, (2, SIZE)),
        random.normal(0, 0.4, (SIZE, SIZE)),
        random.integers(0, SIZE, SIZE),
        SIZE,
    )

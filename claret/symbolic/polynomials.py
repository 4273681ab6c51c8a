"""Polynomials with integer coefficients, the canonical form of a symbolic size."""

Monomial = tuple[int, ...]  # the numbers of its factors, highest first; a power repeats one
Polynomial = dict[Monomial, int]  # no coefficient is zero
Terms = tuple[tuple[Monomial, int], ...]  # a polynomial's items


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    total = a | {term: a.get(term, 0) + factor * coefficient for term, coefficient in b.items()}
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for term, coefficient in a.items():
        product = add(product, {tuple(sorted(term + other, reverse=True)): x for other, x in b.items()}, coefficient)
    return product


def divide(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a rest, such that a = quotient * b + rest. `b` is not zero."""
    leading = max(b)
    quotient = dict[Monomial, int]()
    rest = dict[Monomial, int]()
    while a:
        coefficient = a[term := max(a)]
        factors = list(term)
        if coefficient % b[leading] or any(term.count(factor) < leading.count(factor) for factor in leading):
            rest[term], a = coefficient, add(a, {term: coefficient}, -1)
            continue
        for factor in leading:
            factors.remove(factor)
        step = {tuple(factors): coefficient // b[leading]}
        quotient, a = add(quotient, step), add(a, multiply(step, b), -1)
    return quotient, rest


def as_python(terms: Terms) -> str:
    """Factor n is the variable `vn`."""
    products = ([f"v{n:d}" for n in term] + ([] if term and x == 1 else [f"{x:d}"]) for term, x in terms)
    return " + ".join(map("*".join, products)) or "0"

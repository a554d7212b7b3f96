"""Polynomials with whole coefficients. They are the normal form of sums and products of sizes."""

Monomial = tuple[int, ...]  # the numbers of its variables in order, once for each power
Polynomial = dict[Monomial, int]  # no coefficient is 0


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """`a + factor * b`."""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: c for monomial, c in total.items() if c}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for left, x in a.items():
        for right, y in b.items():
            monomial = tuple(sorted(left + right))
            product[monomial] = product.get(monomial, 0) + x * y
    return {monomial: c for monomial, c in product.items() if c}


def exact_quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """By long division. None if that leaves a remainder."""
    divisor = _leading(b)
    quotient: Polynomial = {}
    while a:
        lead = _leading(a)
        rest = list(lead)
        for variable in divisor:
            if variable not in rest:
                return None
            rest.remove(variable)
        if a[lead] % b[divisor]:
            return None
        term = {tuple(rest): a[lead] // b[divisor]}
        quotient |= term
        a = add(a, multiply(term, b), -1)
    return quotient


def split(a: Polynomial, divisor: int) -> tuple[Polynomial, Polynomial]:
    """`q` and `r` with `a = divisor * q + r`. The constant term of `r` is below the divisor."""
    quotient = {m: c // divisor for m, c in a.items() if not (m and c % divisor)}
    quotient = {monomial: c for monomial, c in quotient.items() if c}
    return quotient, add(a, quotient, -divisor)


def _leading(a: Polynomial) -> Monomial:
    return max(a, key=lambda monomial: (len(monomial), monomial))

"""Naming an optimizer's positions, against trying every naming."""

import random
from itertools import combinations, product

from hyperpar.formats.pytorch.positions import name_positions


def all_namings(groups, parameters):
    def fits(shapes, names):
        return all(shape in (None, parameters[name]) for shape, name in zip(shapes, names, strict=True))

    choices = [[names for names in combinations(parameters, len(own)) if fits(own, names)] for own in groups]
    disjoint = (naming for naming in product(*choices) if len(set().union(*naming)) == sum(map(len, groups)))
    return [list(map(list, naming)) for naming in disjoint]


def test_a_naming_is_given_only_if_there_is_no_other():
    rng = random.Random(0)
    named_count = 0
    for _ in range(1000):
        parameters = {f"p{number}": (rng.randrange(4),) for number in range(rng.randint(1, 7))}
        truth = [[], []]
        for name in parameters:
            is_frozen = rng.random() < 0.2
            if not is_frozen:
                rng.choice(truth).append(name)
        groups = [[None if rng.random() < 0.1 else parameters[name] for name in names] for names in truth]

        naming = name_positions(groups, parameters)
        if naming is not None:
            named_count += 1
            assert [naming] == [truth] == all_namings(groups, parameters)
    assert named_count > 300

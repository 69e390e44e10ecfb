"""The order of a computation's instructions."""

from __future__ import annotations

import heapq
import itertools

from hlotext.ir.module import Computation, Instruction
from hlotext.passes.fusion.roles import updates_of
from hlotext.passes.queries import Effects


def running_order(computation: Computation) -> list[Instruction]:
    """The written order, except that an update in place waits for the other readers of its target.

    Otherwise the target would have to be copied for them.
    """
    instructions = computation.instructions
    targets = {
        i: found for i in instructions if (found := [i.operands[n] for n in updates_of(i).values()])
    }
    users = computation.users() if targets else {}
    if all(len(users[x]) == 1 for found in targets.values() for x in found):
        return instructions
    position = {i: n for n, i in enumerate(instructions)}
    waits = {i: len(set(i.operands)) for i in instructions}
    effects = list(filter(Effects().of, instructions))
    following = dict(itertools.pairwise(effects))
    for later in following.values():
        waits[later] += 1
    ready = [(False, position[i], i) for i in instructions if not waits[i]]
    unread = {i: len(found) for i, found in users.items()}
    order = []
    while ready:
        was_put_off, number, i = heapq.heappop(ready)
        if not was_put_off and any(unread[x] > 1 for x in targets.get(i, ())):
            heapq.heappush(ready, (True, number, i))
            continue
        order.append(i)
        for x in set(i.operands):
            unread[x] -= 1
        for user in users[i] + ([following[i]] if i in following else []):
            waits[user] -= 1
            if not waits[user]:
                heapq.heappush(ready, (False, position[user], user))
    return order

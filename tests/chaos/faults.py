"""The faults. Each fills in its `Fault`, mends what it broke, and says whether it took effect."""

import asyncio
import contextlib
import signal
import sqlite3
import time

from queue_runtime import DatabaseUnavailable, Runtime

_WRITES = (
    ("SET\\s+state = 'running'", b"running"),
    ("SET state = 'completed'", b""),
    ("INSERT INTO queue_runtime_jobs", b""),
    ("^COMMIT", b""),
)
_FULL = ("disk is full", "No space left")
_RESENDING = 1.0
"""The leases for which a link stays in trouble after it is mended, since TCP has backed off."""


async def kill_worker(stage, fault, chance):
    return await _kill(stage, fault, chance.choice(stage.workers[1:]))


async def kill_leader(stage, fault, chance):
    leader = await _leader(stage, stage.workers[1:])
    return leader and await _kill(stage, fault, leader)


async def freeze_worker(stage, fault, chance):
    return await _freeze(stage, fault, chance.choice(stage.workers), chance)


async def freeze_leader(stage, fault, chance):
    leader = await _leader(stage, stage.workers)
    return leader and await _freeze(stage, fault, leader, chance)


async def _leader(stage, candidates):
    for _ in range(50):
        with contextlib.suppress(DatabaseUnavailable):
            runtime = Runtime(stage.site.url, timeout=1)
            if leader := await runtime.workers.leader():
                for member in candidates:
                    if member.process.pid == leader.pid:
                        return member
                await runtime.workers.request_resign()
        await asyncio.sleep(0.2)
    return None


async def _kill(stage, fault, worker):
    fault.began, fault.stopped = time.time(), worker.process.pid
    worker.process.kill()
    await worker.process.wait()
    fault.ended = time.time()
    await stage.replace(worker)
    return True


async def _freeze(stage, fault, worker, chance):
    """Past the lease. On SQLite it may be holding the write lock, which stops everyone."""
    fault.began, fault.stopped = time.time(), worker.process.pid
    worker.process.send_signal(signal.SIGSTOP)
    thaw = asyncio.create_task(asyncio.sleep(stage.lease * chance.uniform(1.3, 1.7)))
    if stage.site.name == "sqlite":
        fault.outage = await asyncio.to_thread(_stays_locked, stage)
    await thaw
    worker.process.send_signal(signal.SIGCONT)
    return True


def _stays_locked(stage):
    with contextlib.closing(stage.site.connect(timeout=stage.lease / 2)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


async def application_lock(stage, fault, chance):
    fault.outage = True
    with contextlib.closing(stage.site.connect()) as connection:
        await asyncio.to_thread(connection.execute, "BEGIN IMMEDIATE")
        await asyncio.sleep(stage.lease * chance.uniform(0.5, 1.8))
    return True


async def full_disk(stage, fault, chance):
    """It stays full until a process has complained, since files have room inside them."""
    fault.outage, site = True, stage.site
    before, bitten_at = stage.complaints(_FULL), None
    while time.time() < (bitten_at + stage.lease / 2 if bitten_at else fault.began + 10):
        await asyncio.to_thread(site.disk.fill)
        await asyncio.sleep(0.1)
        if not bitten_at and stage.complaints(_FULL) > before:
            bitten_at = time.time()
    site.disk.free()
    if site.name == "postgres":
        await asyncio.to_thread(site.revive)
    return bitten_at


async def server_crash(stage, fault, chance):
    fault.outage = True
    await asyncio.to_thread(stage.site.crash)
    await asyncio.sleep(chance.uniform(0, stage.lease))
    await asyncio.to_thread(stage.site.primary.start)
    return True


async def failover(stage, fault, chance):
    await asyncio.to_thread(stage.site.prepare_standby)
    await asyncio.sleep(0.3)
    fault.began, fault.outage = time.time(), True
    await asyncio.to_thread(stage.site.fail_over)
    return True


async def killed_backends(stage, fault, chance):
    fault.breaks_connections = True
    return await asyncio.to_thread(
        stage.site.sql,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()",
    )


async def silent_link(stage, fault, chance):
    """Afterwards what was held back either arrives late, or is lost with its connections."""
    member = chance.choice([*stage.workers, *stage.workers, *stage.producers])
    fault.isolated = member.process.pid
    for link in member.links.values():
        link.silence()
    await asyncio.sleep(stage.lease * chance.uniform(0.5, 1.7))
    lost = chance.random() < 0.5
    for link in member.links.values():
        if lost:
            link.cut()
        link.resume()
    return True


async def lost_reply(stage, fault, chance):
    """To one claim, outcome, enqueue or transaction of every process that makes one."""
    fault.breaks_connections = True
    write = chance.choice(_WRITES)
    links = [member.links[stage.site.primary] for member in (*stage.workers, *stage.producers)]
    lost, waiting = await asyncio.wait([link.lose_reply(*write) for link in links], timeout=0.5)
    for trap in waiting:
        trap.cancel()
    return lost


async def one_way_partition(stage, fault, chance):
    """Either a process is not heard, or it hears nothing although its writes arrive."""
    site, member = stage.site, chance.choice([*stage.workers, *stage.workers, *stage.producers])
    fault.isolated = member.process.pid
    servers = [site.primary.host, site.pooler_host]
    with contextlib.ExitStack() as stack:
        if chance.random() < 0.5:
            stack.enter_context(member.host.unheard_by(*servers))
        else:
            for server in servers:
                stack.enter_context(server.unheard_by(member.host))
        await asyncio.sleep(stage.lease * chance.uniform(0.5, 1.7))
    await asyncio.sleep(_RESENDING * stage.lease)
    return True


async def pooler_unheard(stage, fault, chance):
    fault.outage = True
    with stage.site.pooler_host.unheard_by(stage.site.primary.host):
        await asyncio.sleep(stage.lease * chance.uniform(0.5, 1.7))
    await asyncio.sleep(_RESENDING * stage.lease)
    return True


async def delayed_packets(stage, fault, chance):
    member = chance.choice([*stage.workers, *stage.producers])
    fault.isolated = member.process.pid
    with member.host.delayed(stage.lease * chance.uniform(0.1, 0.5)):
        await asyncio.sleep(2 * stage.lease)
    await asyncio.sleep(_RESENDING * stage.lease)
    return True


async def old_primary_returns(stage, fault, chance):
    """It is cut off and replaced. Then it is back, and still takes itself for the primary."""
    fault.outage, site = True, stage.site
    old = site.primary
    with old.host.unplugged():
        await asyncio.sleep(stage.lease * chance.uniform(0.2, 1))
        await asyncio.to_thread(site.promote)
        await asyncio.sleep(stage.lease * chance.uniform(0.5, 3))
    await asyncio.sleep(3 * stage.lease)
    await asyncio.to_thread(site.crash, old)
    await asyncio.to_thread(site.prepare_standby)
    return True


def tracks(site):
    """The faults of one track follow each other, and overlap with those of the other."""
    of_processes = [kill_worker, kill_leader, freeze_worker, freeze_leader]
    of_database = {
        "sqlite": [application_lock],
        "postgres": [server_crash, killed_backends, silent_link, lost_reply, failover],
        "hosts": [one_way_partition, pooler_unheard, delayed_packets, old_primary_returns],
    }[site.name]
    return [of_processes, [*of_database, *([full_disk] if site.disk else [])]]

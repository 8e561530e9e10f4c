-- oldest code: 1

-- This only adds, so the code of version 1 goes on working. `oldest_code` is raised to 2 later,
-- when a job needs it and the last worker of version 1 has gone.

ALTER TABLE {jobs}
    ADD COLUMN format smallint,
    ADD COLUMN due_at bigint,
    ADD COLUMN wait_until bigint;

CREATE INDEX queue_runtime_jobs_wait ON {jobs} (wait_until) WHERE wait_until IS NOT NULL;

ALTER TABLE {workers} ADD COLUMN format smallint NOT NULL DEFAULT 1;

-- The jobs that are held back until then, with what else each one waits for.
CREATE TABLE {held} (
    job_id bigint PRIMARY KEY,
    waits text COLLATE "C"
);

-- Version 1 reads `oldest_code` only on opening, so one of its workers may sign on, or stand for
-- leader, long after that. The row lock makes that come before or after `oldest_code` is raised.
CREATE OR REPLACE FUNCTION {refuse_old_worker}() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        known integer;
    BEGIN
        IF TG_OP = 'INSERT' THEN
            known = NEW.format;
        ELSE
            known = coalesce((SELECT format FROM {workers} WHERE id = NEW.worker), 1);
        END IF;
        IF known < ANY (SELECT oldest_code FROM {migrations} WHERE version > known FOR SHARE) THEN
            RAISE 'the jobs in this database need newer code than this worker; upgrade queue-runtime';
        END IF;
        RETURN NEW;
    END $$;

-- Citus allows no triggers in a distributed schema, where version 1 cannot run anyway.
DO $$
    BEGIN
        IF EXISTS (SELECT FROM pg_extension WHERE extname = 'citus') THEN
            IF CAST('{workers}' AS regclass) IN (SELECT logicalrelid FROM pg_dist_partition) THEN
                RETURN;
            END IF;
        END IF;
        CREATE TRIGGER queue_runtime_refuse_old_worker BEFORE INSERT ON {workers}
            FOR EACH ROW EXECUTE FUNCTION {refuse_old_worker}();
        CREATE TRIGGER queue_runtime_refuse_old_leader BEFORE UPDATE OF worker ON {leader}
            FOR EACH ROW WHEN (NEW.worker IS NOT NULL) EXECUTE FUNCTION {refuse_old_worker}();
    END $$;

-- `declared` is 2 for a schedule that fell due with no live worker to declare it.
CREATE INDEX queue_runtime_schedules_awake ON {schedules} (next_at)
    WHERE paused IS NULL AND coalesce(declared, 1) = 1;

-- Fair share: the jobs that need a turn, each key's last turn, and the next turn to be served.
-- `fair_key IS NOT NULL` keeps a statement that names no key from reading that whole index.
ALTER TABLE {jobs} ADD COLUMN fair_key text COLLATE "C";
ALTER TABLE {jobs} ADD COLUMN weight double precision;
ALTER TABLE {jobs} ADD COLUMN turn bigint;
ALTER TABLE {jobs} ADD COLUMN rota text COLLATE "C";

CREATE INDEX queue_runtime_jobs_fair ON {jobs} (queue, fair_key, priority, run_at, id)
    WHERE waits = 'fair';
CREATE INDEX queue_runtime_jobs_turn_of_key ON {jobs} (fair_key, queue, priority, rota, turn)
    WHERE fair_key IS NOT NULL AND turn IS NOT NULL AND (state = 'available' OR waits = 'limit');
CREATE INDEX queue_runtime_jobs_turn_available ON {jobs} (rota, queue, priority, turn)
    WHERE turn IS NOT NULL AND state = 'available';
CREATE INDEX queue_runtime_jobs_turn_parked ON {jobs} (gate, queue, priority, turn)
    WHERE turn IS NOT NULL AND waits = 'limit';

-- The parts of a bucket's tokens that came from its rate, and that a halt has set aside.
ALTER TABLE {gates} ADD COLUMN earned double precision;
ALTER TABLE {gates} ADD COLUMN frozen double precision;

-- What operators and handlers have said of one key of a limit, or of all. A gate's row would not
-- do, since it is deleted when idle and the application's transaction must not lock it.
CREATE TABLE {key_overrides} (
    name text COLLATE "C" PRIMARY KEY,
    override text NOT NULL
);

CREATE TABLE {limit_holds} (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text COLLATE "C" NOT NULL,
    held_until bigint NOT NULL
);

CREATE INDEX queue_runtime_limit_holds_name ON {limit_holds} (name, held_until);

-- A step may now be a sleep, a wait or a failure. With no `kind` it is as in version 1: a completed
-- step, or a gather if it has no result.
ALTER TABLE {steps} ADD COLUMN kind text;
ALTER TABLE {steps} ADD COLUMN state text;
ALTER TABLE {steps} ADD COLUMN token bigint;
ALTER TABLE {steps} ADD COLUMN started_at bigint;
ALTER TABLE {steps} ADD COLUMN due_at bigint;
ALTER TABLE {steps} ADD COLUMN signal text COLLATE "C";
ALTER TABLE {steps} ADD COLUMN attempts integer;
ALTER TABLE {steps} ADD COLUMN error text;

-- `taken_by` names the wait that took a signal, and `error` says why that wait set it aside.
CREATE TABLE {signals} (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_id bigint NOT NULL,
    name text COLLATE "C" NOT NULL,
    value text NOT NULL,
    key text COLLATE "C",
    sent_at bigint NOT NULL,
    taken_by text,
    error text
);

CREATE UNIQUE INDEX queue_runtime_signals_key ON {signals} (job_id, key);
CREATE INDEX queue_runtime_signals_unread ON {signals} (job_id, name, id) WHERE taken_by IS NULL;

-- Dependencies. A dependant watches one of its dependencies at a time, which is marked `awaited`.
ALTER TABLE {jobs} ADD COLUMN waits_for bigint;
ALTER TABLE {jobs} ADD COLUMN awaited smallint;

CREATE INDEX queue_runtime_jobs_watching ON {jobs} (waits_for, state, id)
    WHERE waits_for IS NOT NULL;

CREATE TABLE {edges} (
    dependant bigint NOT NULL,
    dependency bigint NOT NULL,
    position integer NOT NULL,
    PRIMARY KEY (dependant, dependency, position)
);

-- The predicate keeps a statement that names only dependants from reading this whole index.
CREATE INDEX queue_runtime_edges_dependency ON {edges} (dependency, dependant)
    WHERE dependency IS NOT NULL;

-- Failure policy: the options that few jobs have, and the time at which a job expires unstarted.
ALTER TABLE {jobs} ADD COLUMN policy text;
ALTER TABLE {jobs} ADD COLUMN start_by bigint;

CREATE INDEX queue_runtime_jobs_start_by ON {jobs} (start_by)
    WHERE start_by IS NOT NULL AND finalized_at IS NULL AND worker IS NULL;

-- The job to enqueue when one of this kind is discarded, and the worker that last declared it.
CREATE TABLE {discard_hooks} (
    kind text COLLATE "C" PRIMARY KEY,
    hook text NOT NULL,
    worker text NOT NULL
);

-- How many workers have died under a job in a row. From two on, it is claimed apart from others.
ALTER TABLE {jobs} ADD COLUMN crashes integer;

CREATE INDEX queue_runtime_jobs_suspects ON {jobs} (crashes, id)
    WHERE state = 'available' AND crashes >= 2;

-- How many attempts were rescued from a worker that was lost.
ALTER TABLE {workers} ADD COLUMN lost_attempts integer;

-- What handlers have logged, when they are asked to keep it.
CREATE TABLE {logs} (
    job_id bigint NOT NULL,
    token bigint NOT NULL,
    number bigint NOT NULL,
    attempt integer NOT NULL,
    logged_at bigint NOT NULL,
    level text NOT NULL,
    logger text NOT NULL,
    message text NOT NULL,
    PRIMARY KEY (job_id, token, number)
);

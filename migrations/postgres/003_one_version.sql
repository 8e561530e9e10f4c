-- oldest code: 2

-- Producers of version 2 go on enqueueing and signalling, so every column that they write stays,
-- `jobs.format` included, and each new column is nullable or has a default. Workers must be of
-- this version.

-- No worker can sign on from here until the commit.
LOCK TABLE {workers} IN SHARE ROW EXCLUSIVE MODE;

DO $$
    DECLARE
        alive text = (
            SELECT string_agg(id, ', ' ORDER BY id) FROM {workers} AS holder
            WHERE expires_at > extract(epoch FROM clock_timestamp()) * 1000000
                AND (stopped IS NULL OR EXISTS (SELECT FROM {jobs} WHERE worker = holder.id))
        );
    BEGIN
        IF alive IS NOT NULL THEN
            RAISE USING MESSAGE = 'stop these workers of queue-runtime before migrating: ' || alive;
        END IF;
    END $$;

-- A finished job that holds its unique key with no end is no longer pruned after the default day.
UPDATE {jobs} SET expires_at = NULL
WHERE {id in batch} AND held_key IS NOT NULL AND held_until IS NULL AND keep = 86400000000
    AND state IN ('completed', 'cancelled') AND expires_at IS NOT NULL;

-- Steps get one spelling. Version 1 stored no `kind` or `state`. Version 2 put U+0015 before the
-- name of a failure, and called a gather `completed` while it still waited for its children.
DELETE FROM {steps} AS step
WHERE {job_id in batch} AND state IN ('caught', 'raised') AND substr(name, 1, 1) = chr(21)
    AND EXISTS (SELECT 1 FROM {steps} WHERE job_id = step.job_id AND name = substr(step.name, 2));

UPDATE {steps} AS step SET
    name = CASE WHEN state IN ('caught', 'raised') THEN substr(name, 2) ELSE name END,
    kind = coalesce(kind, CASE WHEN result IS NULL THEN 'gather' ELSE 'step' END),
    state = CASE state WHEN 'raised' THEN 'caught' ELSE coalesce(state, 'completed') END
WHERE {job_id in batch}
    AND (kind IS NULL OR state IN ('caught', 'raised') AND substr(name, 1, 1) = chr(21));

UPDATE {steps} AS step SET state = 'waiting'
WHERE {job_id in batch} AND kind = 'gather' AND state = 'completed'
    AND EXISTS (
        SELECT 1 FROM {jobs}
        WHERE parent_id = step.job_id AND finalized_at IS NULL AND round = step.name
    )
    AND NOT EXISTS (
        SELECT 1 FROM {steps} WHERE job_id = step.job_id AND finished_at > step.finished_at
    );

-- From now on a worker must know the latest migration, to sign on and to stand for leader.
CREATE OR REPLACE FUNCTION {refuse_old_worker}() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        known integer;
    BEGIN
        IF TG_OP = 'INSERT' THEN
            known = NEW.format;
        ELSE
            known = (SELECT format FROM {workers} WHERE id = NEW.worker);
        END IF;
        IF coalesce(known, 0) < (SELECT max(version) FROM {migrations}) THEN
            RAISE 'the database''s schema is newer than this worker; upgrade queue-runtime';
        END IF;
        RETURN NEW;
    END $$;

-- A schema that Citus distributes has no triggers. The rows of workers that have gone may stay.
DO $$
    BEGIN
        IF NOT EXISTS (
            SELECT FROM pg_trigger
            WHERE tgrelid = CAST('{workers}' AS regclass) AND tgname = 'queue_runtime_refuse_old_worker'
        ) THEN
            EXECUTE 'ALTER TABLE {workers} ADD CONSTRAINT upgrade_queue_runtime'
                || ' CHECK (format >= 3 OR seen_at <= '
                || (SELECT coalesce(max(seen_at), 0) FROM {workers}) || ')';
        END IF;
    END $$;

-- Version 2 held work back from workers of version 1 by making it due in the year 5000. It gets its
-- real time again, and a wake-up in case what it waits for has happened meanwhile. The table `held`
-- stays, empty, because version 2 reads it in its health checks.
UPDATE {jobs} SET state = 'pending', waits = (SELECT waits FROM {held} WHERE job_id = id)
WHERE id IN {SELECT job_id FROM {held} WHERE waits IS NOT NULL}
    AND waits IS NULL AND finalized_at IS NULL AND run_at = 95617584000000000;

UPDATE {jobs} SET run_at = CASE run_at WHEN 95617584000000000 THEN due_at ELSE run_at END, due_at = NULL
WHERE id IN {SELECT job_id FROM {held}} AND due_at IS NOT NULL AND turn IS NULL;

INSERT INTO {nudges} (due_at, subject, target, freed, tokens, reset)
SELECT 0, subject, CAST(id AS text), 0, 0, 0
FROM {held} CROSS JOIN {jobs} AS job CROSS JOIN (
    SELECT 'dependencies' AS reason, 'dependencies' AS subject
    UNION ALL SELECT 'signal', 'signal'
    UNION ALL SELECT 'children', 'signal'
    UNION ALL SELECT 'children', 'parent'
) AS wakes
WHERE id = job_id AND job.waits = reason;

DELETE FROM {held};
UPDATE {nudges} SET due_at = due_at - 95617584000000000 WHERE due_at >= 95617584000000000;
UPDATE {schedules} SET next_at = next_at - 95617584000000000 WHERE next_at >= 95617584000000000;

-- A producer whose snapshot is older than this migration could still hold work back, and nothing
-- would release it. Its transaction fails instead, and succeeds when it is tried again.
ALTER TABLE {held} ADD CONSTRAINT migrated_meanwhile_so_try_again
    CHECK (current_setting('transaction_isolation') = 'read committed');
ALTER TABLE {nudges} ADD CONSTRAINT migrated_meanwhile_so_try_again CHECK (
    due_at < 95617584000000000 OR subject = 'limit'
    OR current_setting('transaction_isolation') = 'read committed'
) NOT VALID;
ALTER TABLE {schedules} ADD CONSTRAINT migrated_meanwhile_so_try_again CHECK (
    next_at < 95617584000000000 OR current_setting('transaction_isolation') = 'read committed'
) NOT VALID;

-- `runtime.entries`. An entry has a `value`, or else counts its `members`.
CREATE TABLE {entries} (
    name text COLLATE "C" PRIMARY KEY,
    value text,
    members bigint NOT NULL DEFAULT 0,
    is_final smallint,
    expires_at bigint
);

CREATE INDEX queue_runtime_entries_expiry ON {entries} (expires_at);

CREATE TABLE {entry_members} (
    name text COLLATE "C" NOT NULL,
    member text COLLATE "C" NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (name, member)
);

-- The gates at which a job has spent added tokens, so that it pays there only once.
ALTER TABLE {jobs} ADD COLUMN paid text;

-- A flow's history: the order of its calls, and what a replay is checked against.
ALTER TABLE {steps} ADD COLUMN sequence bigint;
ALTER TABLE {steps} ADD COLUMN code text;
ALTER TABLE {steps} ADD COLUMN fingerprint text;
ALTER TABLE {steps} ADD COLUMN required smallint;
ALTER TABLE {steps} ADD COLUMN rests_on text;
ALTER TABLE {steps} ADD COLUMN inside text;
ALTER TABLE {steps} ADD COLUMN children integer;
ALTER TABLE {steps} ADD COLUMN failures integer;
ALTER TABLE {jobs} ADD COLUMN diverged_in text;

CREATE INDEX queue_runtime_jobs_diverged ON {jobs} (diverged_in) WHERE diverged_in IS NOT NULL;

-- Where a wake-up goes on from, and how often it has found a job locked. `reset` is only for buckets.
ALTER TABLE {nudges} ADD COLUMN cursor text;
ALTER TABLE {nudges} ADD COLUMN tries integer;

-- No member of a group is before `first_place`, unless the group has a stored wake-up.
ALTER TABLE {gates} ADD COLUMN first_place bigint;

CREATE INDEX queue_runtime_nudges_group ON {nudges} (target) WHERE subject = 'group';

-- Each task's attempts in the period of length `span` from `start`. `run_times` is a histogram.
CREATE TABLE {task_activity} (
    span bigint NOT NULL,
    start bigint NOT NULL,
    kind text COLLATE "C" NOT NULL,
    first_at bigint NOT NULL DEFAULT 0,
    started bigint NOT NULL DEFAULT 0,
    completed bigint NOT NULL DEFAULT 0,
    failed bigint NOT NULL DEFAULT 0,
    waited double precision NOT NULL DEFAULT 0,
    run_times text,
    PRIMARY KEY (span, start, kind)
);

-- The last report of counts from each worker, so that one which is sent again is not added twice.
CREATE TABLE {activity_reports} (
    reporter text COLLATE "C" PRIMARY KEY,
    number bigint NOT NULL,
    reported_at bigint NOT NULL
);

-- How often a job has continued, and the calls in its history if that makes its replays slow.
ALTER TABLE {jobs} ADD COLUMN generation bigint;
ALTER TABLE {jobs} ADD COLUMN slow_calls integer;

CREATE INDEX queue_runtime_jobs_slow ON {jobs} (slow_calls)
    WHERE slow_calls IS NOT NULL AND finalized_at IS NULL;

-- The tick of the schedule that a job was enqueued for.
ALTER TABLE {jobs} ADD COLUMN tick bigint;

-- The job to enqueue when one of this kind is cancelled, as in `discard_hooks`.
CREATE TABLE {cancel_hooks} (
    kind text COLLATE "C" PRIMARY KEY,
    hook text NOT NULL,
    worker text NOT NULL
);

-- For operators: the type that a wait expects, the one wait that an answer is for, the slow steps
-- that a worker is running, and the flows that wait for a signal.
ALTER TABLE {steps} ADD COLUMN expects text;
ALTER TABLE {signals} ADD COLUMN for_wait text COLLATE "C";
ALTER TABLE {workers} ADD COLUMN steps text;

CREATE INDEX queue_runtime_steps_awaiting ON {steps} (signal, job_id)
    WHERE state = 'waiting' AND signal IS NOT NULL;

-- What workers publish of their tasks, and the jobs that were sent by name before any had done so.
CREATE TABLE {tasks} (
    kind text COLLATE "C" PRIMARY KEY,
    options text NOT NULL,
    renamed_to text COLLATE "C"
);

ALTER TABLE {jobs} ADD COLUMN by_name text;

CREATE INDEX queue_runtime_jobs_by_name ON {jobs} (kind, id)
    WHERE by_name IS NOT NULL AND attempted_at IS NULL AND finalized_at IS NULL;

-- What jobs emit.
CREATE TABLE {streams} (
    job_id bigint NOT NULL,
    name text COLLATE "C" NOT NULL,
    last bigint NOT NULL,
    pruned bigint NOT NULL,
    size bigint NOT NULL,
    PRIMARY KEY (job_id, name)
);

-- An item with `drops_from` is a reset: its step's items from that number on have been deleted.
CREATE TABLE {stream_items} (
    job_id bigint NOT NULL,
    stream text COLLATE "C" NOT NULL,
    number bigint NOT NULL,
    step text,
    value text,
    size integer NOT NULL,
    digest bigint,
    drops_from bigint,
    PRIMARY KEY (job_id, stream, number)
);

-- The items that one reset can drop. A replay reads these rows in place of the items.
CREATE TABLE {stream_parts} (
    job_id bigint NOT NULL,
    stream text COLLATE "C" NOT NULL,
    label text COLLATE "C" NOT NULL,
    place text NOT NULL,
    latest text,
    number bigint NOT NULL,
    items bigint NOT NULL,
    suspended integer NOT NULL,
    PRIMARY KEY (job_id, stream, label)
);
-- A signal belongs to a flow's unique key while it is kept for the flow's first job, and its
-- `job_id` is then 0. So does one that was sent with `start`, the job to enqueue if it goes unread.
ALTER TABLE {signals} ADD COLUMN flow_kind text COLLATE "C";
ALTER TABLE {signals} ADD COLUMN flow_key text COLLATE "C";
ALTER TABLE {signals} ADD COLUMN flow_label text;
ALTER TABLE {signals} ADD COLUMN kept_key text COLLATE "C";
ALTER TABLE {signals} ADD COLUMN kept_until bigint;
ALTER TABLE {signals} ADD COLUMN start text;

CREATE INDEX queue_runtime_signals_flow ON {signals} (flow_kind, flow_key)
    WHERE flow_key IS NOT NULL AND taken_by IS NULL;
CREATE UNIQUE INDEX queue_runtime_signals_kept_key ON {signals} (flow_kind, flow_key, kept_key)
    WHERE kept_key IS NOT NULL;
CREATE INDEX queue_runtime_signals_kept ON {signals} (kept_until) WHERE kept_until IS NOT NULL;

-- The jobs that have let go of their unique keys.
CREATE INDEX queue_runtime_jobs_former_key ON {jobs} (kind, unique_key, finalized_at, id)
    WHERE unique_key IS NOT NULL AND held_key IS NULL;

-- A request is a signal whose sender waits for a reply.
ALTER TABLE {signals} ADD COLUMN request text COLLATE "C";
ALTER TABLE {steps} ADD COLUMN request text;

CREATE INDEX queue_runtime_signals_request ON {signals} (request) WHERE request IS NOT NULL;

CREATE TABLE {replies} (
    request text COLLATE "C" PRIMARY KEY,
    value text NOT NULL,
    is_refusal smallint NOT NULL,
    expires_at bigint NOT NULL
);

CREATE INDEX queue_runtime_replies_expiry ON {replies} (expires_at);

-- Undo. A step has the job that would undo it, and later that job's id.
ALTER TABLE {steps} ADD COLUMN undo text;
ALTER TABLE {steps} ADD COLUMN undone_by bigint;
ALTER TABLE {jobs} ADD COLUMN undo_of bigint;
ALTER TABLE {jobs} ADD COLUMN awaits_undo bigint;
ALTER TABLE {jobs} ADD COLUMN skips_undo smallint;

CREATE INDEX queue_runtime_jobs_undo_of ON {jobs} (undo_of) WHERE undo_of IS NOT NULL;
CREATE INDEX queue_runtime_jobs_awaits_undo ON {jobs} (awaits_undo) WHERE awaits_undo IS NOT NULL;

-- When a job is discarded unless it is final. A running job's worker sees to that.
ALTER TABLE {jobs} ADD COLUMN deadline bigint;

CREATE INDEX queue_runtime_jobs_deadline ON {jobs} (deadline)
    WHERE deadline IS NOT NULL AND finalized_at IS NULL AND worker IS NULL;

-- What idempotency keys are made from: a job's restarts, and a random name for the whole queue.
ALTER TABLE {jobs} ADD COLUMN restarts integer;

CREATE TABLE {installation} (
    id integer PRIMARY KEY,
    name text NOT NULL
);

-- The ids of the children from `with_children` that have been deleted, so that none is passed over.
ALTER TABLE {jobs} ADD COLUMN deleted_children text;

-- oldest code: 2

-- Producers of version 2 go on enqueueing and signalling, so every column that they write stays,
-- `jobs.format` included, and each new column is nullable or has a default. Workers must be of
-- this version.

-- A finished job that holds its unique key with no end is no longer pruned after the default day.
UPDATE {jobs} SET expires_at = NULL
WHERE {id in batch} AND held_key IS NOT NULL AND held_until IS NULL AND keep = 86400000000
    AND state IN ('completed', 'cancelled') AND expires_at IS NOT NULL;

-- Steps get one spelling. Version 1 stored no `kind` or `state`. Version 2 put U+0015 before the
-- name of a failure, and called a gather `completed` while it still waited for its children.
DELETE FROM {steps} AS step
WHERE {job_id in batch} AND state IN ('caught', 'raised') AND substr(name, 1, 1) = char(21)
    AND EXISTS (SELECT 1 FROM {steps} WHERE job_id = step.job_id AND name = substr(step.name, 2));

UPDATE {steps} AS step SET
    name = CASE WHEN state IN ('caught', 'raised') THEN substr(name, 2) ELSE name END,
    kind = coalesce(kind, CASE WHEN result IS NULL THEN 'gather' ELSE 'step' END),
    state = CASE state WHEN 'raised' THEN 'caught' ELSE coalesce(state, 'completed') END
WHERE {job_id in batch}
    AND (kind IS NULL OR state IN ('caught', 'raised') AND substr(name, 1, 1) = char(21));

UPDATE {steps} AS step SET state = 'waiting'
WHERE {job_id in batch} AND kind = 'gather' AND state = 'completed'
    AND EXISTS (
        SELECT 1 FROM {jobs}
        WHERE parent_id = step.job_id AND finalized_at IS NULL AND round = step.name
    )
    AND NOT EXISTS (
        SELECT 1 FROM {steps} WHERE job_id = step.job_id AND finished_at > step.finished_at
    );

-- No migration is recorded while a worker is alive, this one included.
CREATE TRIGGER queue_runtime_refuse_migration BEFORE INSERT ON {migrations}
    WHEN EXISTS (
        SELECT 1 FROM {workers} AS holder
        WHERE expires_at > (julianday('now') - 2440587.5) * 86400000000
            AND (stopped IS NULL OR EXISTS (SELECT 1 FROM {jobs} WHERE worker = holder.id))
    )
    BEGIN
        SELECT RAISE(ROLLBACK, 'stop the workers before migrating; `queue-runtime migrate` names them');
    END;

-- From now on a worker must know the latest migration, to sign on and to stand for leader.
DROP TRIGGER {refuse_old_worker};
DROP TRIGGER {refuse_old_leader};

CREATE TRIGGER queue_runtime_refuse_old_worker BEFORE INSERT ON {workers}
    WHEN NEW.format < (SELECT max(version) FROM {migrations})
    BEGIN
        SELECT RAISE(ABORT, 'the database''s schema is newer than this worker; upgrade queue-runtime');
    END;

CREATE TRIGGER queue_runtime_refuse_old_leader BEFORE UPDATE OF worker ON {leader}
    WHEN NEW.worker IS NOT NULL AND coalesce((SELECT format FROM {workers} WHERE id = NEW.worker), 0)
        < (SELECT max(version) FROM {migrations})
    BEGIN
        SELECT RAISE(ABORT, 'the database''s schema is newer than this worker; upgrade queue-runtime');
    END;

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

-- `runtime.entries`. An entry has a `value`, or else counts its `members`.
CREATE TABLE {entries} (
    name text PRIMARY KEY,
    value text,
    members integer NOT NULL DEFAULT 0,
    is_final integer,
    expires_at integer
);

CREATE INDEX queue_runtime_entries_expiry ON {entries} (expires_at);

CREATE TABLE {entry_members} (
    name text NOT NULL,
    member text NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (name, member)
);

-- The gates at which a job has spent added tokens, so that it pays there only once.
ALTER TABLE {jobs} ADD COLUMN paid text;

-- A flow's history: the order of its calls, and what a replay is checked against.
ALTER TABLE {steps} ADD COLUMN sequence integer;
ALTER TABLE {steps} ADD COLUMN code text;
ALTER TABLE {steps} ADD COLUMN fingerprint text;
ALTER TABLE {steps} ADD COLUMN required integer;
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
ALTER TABLE {gates} ADD COLUMN first_place integer;

CREATE INDEX queue_runtime_nudges_group ON {nudges} (target) WHERE subject = 'group';

-- Each task's attempts in the period of length `span` from `start`. `run_times` is a histogram.
CREATE TABLE {task_activity} (
    span integer NOT NULL,
    start integer NOT NULL,
    kind text NOT NULL,
    first_at integer NOT NULL DEFAULT 0,
    started integer NOT NULL DEFAULT 0,
    completed integer NOT NULL DEFAULT 0,
    failed integer NOT NULL DEFAULT 0,
    waited real NOT NULL DEFAULT 0,
    run_times text,
    PRIMARY KEY (span, start, kind)
);

-- The last report of counts from each worker, so that one which is sent again is not added twice.
CREATE TABLE {activity_reports} (
    reporter text PRIMARY KEY,
    number integer NOT NULL,
    reported_at integer NOT NULL
);

-- How often a job has continued, and the calls in its history if that makes its replays slow.
ALTER TABLE {jobs} ADD COLUMN generation integer;
ALTER TABLE {jobs} ADD COLUMN slow_calls integer;

CREATE INDEX queue_runtime_jobs_slow ON {jobs} (slow_calls)
    WHERE slow_calls IS NOT NULL AND finalized_at IS NULL;

-- The tick of the schedule that a job was enqueued for.
ALTER TABLE {jobs} ADD COLUMN tick integer;

-- The job to enqueue when one of this kind is cancelled, as in `discard_hooks`.
CREATE TABLE {cancel_hooks} (
    kind text PRIMARY KEY,
    hook text NOT NULL,
    worker text NOT NULL
);

-- For operators: the type that a wait expects, the one wait that an answer is for, the slow steps
-- that a worker is running, and the flows that wait for a signal.
ALTER TABLE {steps} ADD COLUMN expects text;
ALTER TABLE {signals} ADD COLUMN for_wait text;
ALTER TABLE {workers} ADD COLUMN steps text;

CREATE INDEX queue_runtime_steps_awaiting ON {steps} (signal, job_id)
    WHERE state = 'waiting' AND signal IS NOT NULL;

-- What workers publish of their tasks, and the jobs that were sent by name before any had done so.
CREATE TABLE {tasks} (
    kind text NOT NULL PRIMARY KEY,
    options text NOT NULL,
    renamed_to text
);

ALTER TABLE {jobs} ADD COLUMN by_name text;

CREATE INDEX queue_runtime_jobs_by_name ON {jobs} (kind, id)
    WHERE by_name IS NOT NULL AND attempted_at IS NULL AND finalized_at IS NULL;

-- What jobs emit.
CREATE TABLE {streams} (
    job_id integer NOT NULL,
    name text NOT NULL,
    last integer NOT NULL,
    pruned integer NOT NULL,
    size integer NOT NULL,
    PRIMARY KEY (job_id, name)
) WITHOUT ROWID;

-- An item with `drops_from` is a reset: its step's items from that number on have been deleted.
CREATE TABLE {stream_items} (
    job_id integer NOT NULL,
    stream text NOT NULL,
    number integer NOT NULL,
    step text,
    value text,
    size integer NOT NULL,
    digest integer,
    drops_from integer,
    PRIMARY KEY (job_id, stream, number)
) WITHOUT ROWID;

-- The items that one reset can drop. A replay reads these rows in place of the items.
CREATE TABLE {stream_parts} (
    job_id integer NOT NULL,
    stream text NOT NULL,
    label text NOT NULL,
    place text NOT NULL,
    latest text,
    number integer NOT NULL,
    items integer NOT NULL,
    suspended integer NOT NULL,
    PRIMARY KEY (job_id, stream, label)
) WITHOUT ROWID;
-- A signal belongs to a flow's unique key while it is kept for the flow's first job, and its
-- `job_id` is then 0. So does one that was sent with `start`, the job to enqueue if it goes unread.
ALTER TABLE {signals} ADD COLUMN flow_kind text;
ALTER TABLE {signals} ADD COLUMN flow_key text;
ALTER TABLE {signals} ADD COLUMN flow_label text;
ALTER TABLE {signals} ADD COLUMN kept_key text;
ALTER TABLE {signals} ADD COLUMN kept_until integer;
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
ALTER TABLE {signals} ADD COLUMN request text;
ALTER TABLE {steps} ADD COLUMN request text;

CREATE INDEX queue_runtime_signals_request ON {signals} (request) WHERE request IS NOT NULL;

CREATE TABLE {replies} (
    request text PRIMARY KEY,
    value text NOT NULL,
    is_refusal integer NOT NULL,
    expires_at integer NOT NULL
);

CREATE INDEX queue_runtime_replies_expiry ON {replies} (expires_at);

-- Undo. A step has the job that would undo it, and later that job's id.
ALTER TABLE {steps} ADD COLUMN undo text;
ALTER TABLE {steps} ADD COLUMN undone_by integer;
ALTER TABLE {jobs} ADD COLUMN undo_of integer;
ALTER TABLE {jobs} ADD COLUMN awaits_undo integer;
ALTER TABLE {jobs} ADD COLUMN skips_undo integer;

CREATE INDEX queue_runtime_jobs_undo_of ON {jobs} (undo_of) WHERE undo_of IS NOT NULL;
CREATE INDEX queue_runtime_jobs_awaits_undo ON {jobs} (awaits_undo) WHERE awaits_undo IS NOT NULL;

-- When a job is discarded unless it is final. A running job's worker sees to that.
ALTER TABLE {jobs} ADD COLUMN deadline integer;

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

-- oldest code: 1

-- Times and durations are microseconds. Flags are 1 or NULL. Payloads are JSON text.

CREATE TABLE {migrations} (
    version integer PRIMARY KEY,
    name text NOT NULL,
    oldest_code integer NOT NULL
);

CREATE TABLE {jobs} (
    id integer PRIMARY KEY AUTOINCREMENT,
    token integer NOT NULL DEFAULT 0,
    created_at integer NOT NULL,
    run_at integer NOT NULL,
    attempted_at integer,
    finalized_at integer,
    expires_at integer,
    keep integer,
    lease integer,
    priority integer NOT NULL DEFAULT 0,
    attempt integer NOT NULL DEFAULT 0,
    max_attempts integer NOT NULL,
    kind text NOT NULL,
    queue text NOT NULL,
    state text NOT NULL,
    worker text,
    cancel_requested integer,
    args text NOT NULL,
    attempted_by text,
    result text,
    error text,
    errors text,
    metadata text,
    tags text,
    progress text,
    headers text,
    paused integer,
    waits text,
    unique_key text,
    unique_rule text,
    held_key text,
    held_until integer,
    group_key text,
    place integer,
    standing integer,
    gate text,
    cost real,
    slots text,
    parent_id integer,
    round text,
    is_parent integer
);

-- Ids are also taken from the sequence ahead of an insert, so its row must exist from the start.
INSERT INTO sqlite_sequence (name, seq) VALUES ('queue_runtime_jobs', 0);

CREATE INDEX queue_runtime_jobs_available ON {jobs} (queue, kind, priority, run_at, id)
    WHERE state = 'available';
CREATE INDEX queue_runtime_jobs_delayed ON {jobs} (run_at, queue, state)
    WHERE state IN ('scheduled', 'retryable');
CREATE INDEX queue_runtime_jobs_pending ON {jobs} (queue) WHERE state = 'pending';
CREATE INDEX queue_runtime_jobs_running ON {jobs} (worker) WHERE worker IS NOT NULL;
CREATE INDEX queue_runtime_jobs_final ON {jobs} (queue, state, expires_at)
    WHERE finalized_at IS NOT NULL;
CREATE UNIQUE INDEX queue_runtime_jobs_key ON {jobs} (kind, held_key) WHERE held_key IS NOT NULL;
CREATE INDEX queue_runtime_jobs_group ON {jobs} (queue, group_key, standing, place, id)
    WHERE standing IS NOT NULL;
CREATE INDEX queue_runtime_jobs_limit ON {jobs} (gate, queue, kind, waits, priority, run_at, id)
    WHERE gate IS NOT NULL AND (state = 'available' OR waits = 'limit');
CREATE INDEX queue_runtime_jobs_children ON {jobs} (parent_id, finalized_at, id)
    WHERE parent_id IS NOT NULL;

CREATE TABLE {steps} (
    job_id integer NOT NULL,
    name text NOT NULL,
    position integer PRIMARY KEY,
    result text,
    finished_at integer NOT NULL,
    UNIQUE (job_id, name)
);

CREATE TABLE {nudges} (
    id integer PRIMARY KEY,
    due_at integer NOT NULL,
    subject text NOT NULL,
    target text NOT NULL,
    queue text,
    kind text,
    freed integer NOT NULL,
    tokens real NOT NULL,
    reset integer NOT NULL
);

CREATE INDEX queue_runtime_nudges_due ON {nudges} (due_at, id);

CREATE TABLE {gates} (
    name text NOT NULL PRIMARY KEY,
    used integer NOT NULL DEFAULT 0,
    tokens real,
    refilled_at integer NOT NULL DEFAULT 0,
    revision integer NOT NULL DEFAULT 0,
    wake_at integer,
    lines text,
    is_full integer,
    idle_at integer
);

CREATE TABLE {limits} (
    name text NOT NULL PRIMARY KEY,
    declared text NOT NULL,
    override text,
    revision integer NOT NULL
);

CREATE TABLE {queues} (
    name text NOT NULL PRIMARY KEY,
    paused_at integer,
    retention integer,
    metadata text
);

CREATE TABLE {schedules} (
    name text NOT NULL PRIMARY KEY,
    draft text NOT NULL,
    timetable text NOT NULL,
    declared integer,
    paused integer,
    next_at integer NOT NULL,
    last_at integer
);

CREATE INDEX queue_runtime_schedules_due ON {schedules} (next_at);

CREATE TABLE {workers} (
    id text NOT NULL PRIMARY KEY,
    profile text NOT NULL,
    schedules text NOT NULL,
    started_at integer NOT NULL,
    seen_at integer NOT NULL,
    expires_at integer NOT NULL,
    stopped integer
);

CREATE TABLE {leader} (
    id integer PRIMARY KEY,
    worker text,
    term integer NOT NULL,
    expires_at integer NOT NULL,
    resign integer
);

INSERT INTO {leader} (id, term, expires_at) VALUES (1, 0, 0);

CREATE TABLE {activity} (
    minute integer NOT NULL,
    queue text NOT NULL,
    started integer NOT NULL,
    completed integer NOT NULL,
    failed integer NOT NULL,
    waited real NOT NULL,
    PRIMARY KEY (minute, queue)
);

-- The latest notifications, in a ring.
CREATE TABLE {messages} (
    slot integer PRIMARY KEY,
    number integer NOT NULL,
    message text NOT NULL
);

-- Made by `python -m tests.upgrades.dump`.
CREATE TABLE queue_runtime_migrations (
    version integer PRIMARY KEY,
    name text NOT NULL,
    oldest_code integer NOT NULL
);
CREATE TABLE queue_runtime_jobs (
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
INSERT INTO sqlite_sequence (name, seq) VALUES ('queue_runtime_jobs', 0);
CREATE INDEX queue_runtime_jobs_available ON queue_runtime_jobs (queue, kind, priority, run_at, id)
    WHERE state = 'available';
CREATE INDEX queue_runtime_jobs_delayed ON queue_runtime_jobs (run_at, queue, state)
    WHERE state IN ('scheduled', 'retryable');
CREATE INDEX queue_runtime_jobs_pending ON queue_runtime_jobs (queue) WHERE state = 'pending';
CREATE INDEX queue_runtime_jobs_running ON queue_runtime_jobs (worker) WHERE worker IS NOT NULL;
CREATE INDEX queue_runtime_jobs_final ON queue_runtime_jobs (queue, state, expires_at)
    WHERE finalized_at IS NOT NULL;
CREATE UNIQUE INDEX queue_runtime_jobs_key ON queue_runtime_jobs (kind, held_key) WHERE held_key IS NOT NULL;
CREATE INDEX queue_runtime_jobs_group ON queue_runtime_jobs (queue, group_key, standing, place, id)
    WHERE standing IS NOT NULL;
CREATE INDEX queue_runtime_jobs_limit ON queue_runtime_jobs (gate, queue, kind, waits, priority, run_at, id)
    WHERE gate IS NOT NULL AND (state = 'available' OR waits = 'limit');
CREATE INDEX queue_runtime_jobs_children ON queue_runtime_jobs (parent_id, finalized_at, id)
    WHERE parent_id IS NOT NULL;
CREATE TABLE queue_runtime_steps (
    job_id integer NOT NULL,
    name text NOT NULL,
    position integer PRIMARY KEY,
    result text,
    finished_at integer NOT NULL,
    UNIQUE (job_id, name)
);
CREATE TABLE queue_runtime_nudges (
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
CREATE INDEX queue_runtime_nudges_due ON queue_runtime_nudges (due_at, id);
CREATE TABLE queue_runtime_gates (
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
CREATE TABLE queue_runtime_limits (
    name text NOT NULL PRIMARY KEY,
    declared text NOT NULL,
    override text,
    revision integer NOT NULL
);
CREATE TABLE queue_runtime_queues (
    name text NOT NULL PRIMARY KEY,
    paused_at integer,
    retention integer,
    metadata text
);
CREATE TABLE queue_runtime_schedules (
    name text NOT NULL PRIMARY KEY,
    draft text NOT NULL,
    timetable text NOT NULL,
    declared integer,
    paused integer,
    next_at integer NOT NULL,
    last_at integer
);
CREATE INDEX queue_runtime_schedules_due ON queue_runtime_schedules (next_at);
CREATE TABLE queue_runtime_workers (
    id text NOT NULL PRIMARY KEY,
    profile text NOT NULL,
    schedules text NOT NULL,
    started_at integer NOT NULL,
    seen_at integer NOT NULL,
    expires_at integer NOT NULL,
    stopped integer
);
CREATE TABLE queue_runtime_leader (
    id integer PRIMARY KEY,
    worker text,
    term integer NOT NULL,
    expires_at integer NOT NULL,
    resign integer
);
INSERT INTO queue_runtime_leader (id, term, expires_at) VALUES (1, 0, 0);
CREATE TABLE queue_runtime_activity (
    minute integer NOT NULL,
    queue text NOT NULL,
    started integer NOT NULL,
    completed integer NOT NULL,
    failed integer NOT NULL,
    waited real NOT NULL,
    PRIMARY KEY (minute, queue)
);
CREATE TABLE queue_runtime_messages (
    slot integer PRIMARY KEY,
    number integer NOT NULL,
    message text NOT NULL
);
INSERT INTO queue_runtime_migrations (version, name, oldest_code) VALUES (1, '001_initial', 1);
DELETE FROM queue_runtime_activity;
DELETE FROM queue_runtime_gates;
INSERT INTO queue_runtime_gates (name, used, refilled_at, revision, lines, is_full) VALUES ('exports
t', 1, 0, 0, '[["default","export"]]', 1);
INSERT INTO queue_runtime_gates (name, used, tokens, refilled_at, revision, wake_at, lines, is_full) VALUES ('mail
', 0, 0.0, 1767614400000000, 1, 1767615000000000, '[["default","mail"]]', 1);
DELETE FROM queue_runtime_jobs;
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, metadata, tags, headers) VALUES (1, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767700800000000, 86400000000, 0, 1, 20, 'add', 'default', 'completed', '{"a":2,"b":3}', ' host:13708:921d65', '5', '{
"user":{"id":7}
,
"name":"completed"
}', '[
"a"
,
"b''c"
]', '{
"trace":"t"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) VALUES (2, 0, 1767614400000000, 1767614400000000, 86400000000, 3, 0, 20, 'add', 'later', 'available', '{"a":2,"b":3}', '{
"name":"available"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) VALUES (3, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'add', 'held', 'available', '{"a":2,"b":3}', '{
"name":"in a paused queue"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) VALUES (4, 0, 1767614400000000, 1767615000000000, 86400000000, 0, 0, 20, 'add', 'default', 'scheduled', '{"a":2,"b":3}', '{
"name":"scheduled"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, paused) VALUES (5, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'add', 'default', 'pending', '{"a":2,"b":3}', '{
"name":"paused"
}', 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) VALUES (6, 0, 1767614400000000, 1767615000000000, 1767614400000000, 1767700800000000, 86400000000, 0, 0, 20, 'add', 'default', 'cancelled', '{"a":2,"b":3}', '{
"name":"cancelled"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, error, errors, metadata) VALUES (7, 1, 1767614400000000, 1767615000000000, 1767614400000000, 86400000000, 0, 1, 20, 'flaky', 'default', 'retryable', '{}', ' host:13708:921d65', 'ValueError: it''s broken;', '[{"message":"ValueError: it''s broken;\nfor now","traceback":"Traceback (most recent call last):\n  File \"attempt.py\", line 161, in run\n    ending = await self._call(args, kwargs) if self.rows else None\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"application.py\", line 42, in flaky\n    raise ValueError(\"it''s broken;\\nfor now\")\nValueError: it''s broken;\nfor now\n","attempt":1,"at":1767614400000000}]', '{
"name":"retryable"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, error, errors, metadata, unique_key, unique_rule, held_key, held_until) VALUES (8, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 1, 'flaky', 'default', 'discarded', '{}', ' host:13708:921d65', 'ValueError: it''s broken;', '[{"message":"ValueError: it''s broken;\nfor now","traceback":"Traceback (most recent call last):\n  File \"attempt.py\", line 161, in run\n    ending = await self._call(args, kwargs) if self.rows else None\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"application.py\", line 42, in flaky\n    raise ValueError(\"it''s broken;\\nfor now\")\nValueError: it''s broken;\nfor now\n","attempt":1,"at":1767614400000000}]', '{
"name":"cooling down"
}', 'key:feed', '{"states":["retryable"],"cooldown":86400000000}', 'key:feed', 1767700800000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, metadata, unique_key, unique_rule, held_key, held_until) VALUES (9, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767700800000000, 86400000000, 0, 1, 20, 'charge', 'default', 'completed', '{"amount":"9.50","at":"2026-01-05T12:00:00Z","items":{"é":1.0,"a":0.5}}', ' host:13708:921d65', '"9.50 at 12:00"', '{
"name":"in its period"
}', 'args:8851eaa647fbc2443685e679fdbe0aea330c3649d7b1e22159768822dba462cd', '{"states":["retryable","completed"],"period":86400000000}', 'args:8851eaa647fbc2443685e679fdbe0aea330c3649d7b1e22159768822dba462cd', 1767700800000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, cancel_requested, args, attempted_by, metadata) VALUES (10, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'slow', 'default', 'running', 'host:13708:921d65', 1, '{"name":"never"}', ' host:13708:921d65', '{
"name":"asked to stop"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, args, attempted_by, metadata, progress) VALUES (11, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'stepwise', 'default', 'running', 'host:13708:921d65', '{}', ' host:13708:921d65', '{
"name":"between steps"
}', '[1,2]');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, args, attempted_by, metadata, group_key, place, standing) VALUES (12, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'slow', 'default', 'running', 'host:13708:921d65', '{"name":"first"}', ' host:13708:921d65', '{
"name":"first in group"
}', 'g', 12, 0);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, group_key, place, standing) VALUES (13, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'slow', 'default', 'pending', '{"name":"second"}', '{
"name":"second in group"
}', 'group', 'g', 13, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, args, attempted_by, metadata, unique_key, unique_rule, held_key) VALUES (14, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'slow', 'default', 'running', 'host:13708:921d65', '{"name":"old"}', ' host:13708:921d65', '{
"name":"debounced"
}', 'key:index', '{"states":["retryable"],"replace":true,"max_delay":60000000}', 'key:index');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, unique_key, unique_rule, held_key) VALUES (15, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'slow', 'default', 'pending', '{"name":"new"}', '{
"name":"follow-up"
}', 'twin', 'key:index', '{"states":["retryable"],"replace":true,"max_delay":60000000}', 'next:key:index');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, args, attempted_by, metadata, gate, slots) VALUES (16, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'export', 'default', 'running', 'host:13708:921d65', '{"tenant":"t","name":"a"}', ' host:13708:921d65', '{
"name":"in a slot"
}', 'exports
t', '["exports\nt"]');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, gate) VALUES (17, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'export', 'default', 'pending', '{"tenant":"t","name":"b"}', '{
"name":"behind a slot"
}', 'limit', 'exports
t');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, metadata, gate) VALUES (18, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767700800000000, 86400000000, 0, 1, 20, 'mail', 'default', 'completed', '{}', ' host:13708:921d65', '"sent"', '{
"name":"took a token"
}', 'mail
');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, gate) VALUES (19, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'mail', 'default', 'pending', '{}', '{
"name":"needs a token"
}', 'limit', 'mail
');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, is_parent) VALUES (20, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'total', 'default', 'pending', '{}', '{
"name":"parent"
}', 'children', 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id) VALUES (21, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'add', 'default', 'completed', '{"a":1,"b":1}', ' host:13708:921d65', '2', 20);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id) VALUES (22, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'add', 'later', 'available', '{"a":2,"b":2}', 20);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent) VALUES (23, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'spread', 'default', 'pending', '{}', ' host:13708:921d65', '{
"name":"gathering"
}', 'children', 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) VALUES (24, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'add', 'default', 'completed', '{"a":1,"b":1}', ' host:13708:921d65', '2', 23, 'parts');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (25, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'add', 'later', 'available', '{"a":2,"b":2}', 23, 'parts');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) VALUES (26, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'sizes', 'later', 'available', '{"items":"AP8="}', '{
"name":"in a batch"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) VALUES (27, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'sizes', 'later', 'available', '{"items":""}', '{
"name":"also in a batch"
}');
DELETE FROM queue_runtime_leader;
INSERT INTO queue_runtime_leader (id, worker, term, expires_at) VALUES (1, 'host:13708:921d65', 1, 1767614400500000);
DELETE FROM queue_runtime_limits;
INSERT INTO queue_runtime_limits (name, declared, override, revision) VALUES ('exports', '{"amount":5}', '{"amount":1}', 2);
INSERT INTO queue_runtime_limits (name, declared, revision) VALUES ('mail', '{"amount":1.0,"per":600000000,"burst":1.0}', 1);
DELETE FROM queue_runtime_messages;
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (0, 32, '["ef436711be03",["nudge"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (1, 33, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (2, 34, '["ef436711be03",["finished"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (3, 35, '["ef436711be03",["finished","queue:default","queue:later"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (4, 36, '["ef436711be03",["queue:later"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (5, 37, '["ef436711be03",["finished"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (6, 38, '["ef436711be03",["queue:later"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (7, 39, '["ef436711be03",["control"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (8, 8, '["ef436711be03",["queue:held"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (9, 9, '["ef436711be03",["due"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (10, 10, '["ef436711be03",["due"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (11, 11, '["ef436711be03",["finished"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (12, 12, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (13, 13, '["ef436711be03",["finished","due"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (14, 14, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (15, 15, '["ef436711be03",["finished"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (16, 16, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (17, 17, '["ef436711be03",["finished"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (18, 18, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (19, 19, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (20, 20, '["ef436711be03",["nudge"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (21, 21, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (22, 22, '["ef436711be03",["nudge"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (23, 23, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (24, 24, '["ef436711be03",["nudge"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (25, 25, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (26, 26, '["ef436711be03",["nudge"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (27, 27, '["ef436711be03",["nudge"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (28, 28, '["ef436711be03",["queue:default"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (29, 29, '["ef436711be03",["finished"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (30, 30, '["ef436711be03",["nudge"]]');
INSERT INTO queue_runtime_messages (slot, number, message) VALUES (31, 31, '["ef436711be03",["queue:default","queue:later"]]');
DELETE FROM queue_runtime_migrations;
INSERT INTO queue_runtime_migrations (version, name, oldest_code) VALUES (1, '001_initial', 1);
DELETE FROM queue_runtime_nudges;
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (1, 1767614400050000, 'limit', 'exports', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (2, 1767615000000000, 'limit', 'mail
', 0, 0.0, 0);
DELETE FROM queue_runtime_queues;
INSERT INTO queue_runtime_queues (name, retention, metadata) VALUES ('default', 604800000000, '{
"team":"a"
}');
INSERT INTO queue_runtime_queues (name, paused_at) VALUES ('held', 1767614400000000);
DELETE FROM queue_runtime_schedules;
INSERT INTO queue_runtime_schedules (name, draft, timetable, next_at) VALUES ('by hand', '{"row":{"kind":"add","args":"{\"a\":50,\"b\":50}"}}', '{"every":3000000000}', 1767617400000000);
INSERT INTO queue_runtime_schedules (name, draft, timetable, declared, next_at) VALUES ('declared', '{"row":{"kind":"add","args":"{\"a\":40,\"b\":2}"}}', '{"cron":"30 13 * * *","tz":"Europe/Berlin"}', 1, 1767616200000000);
DELETE FROM queue_runtime_steps;
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at) VALUES (11, 'first', 1, '"stored"', 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at) VALUES (23, 'parts', 2, 1767614400000000);
DELETE FROM queue_runtime_workers;
INSERT INTO queue_runtime_workers (id, profile, schedules, started_at, seen_at, expires_at) VALUES ('host:13708:921d65', '{"hostname":"host","pid":13708,"queues":{"default":100,"held":100},"kinds":["add","charge","export","flaky","mail","sizes","slow","spread","stepwise","total"],"can_lead":true}', '
declared
', 1767614400000000, 1767614400000000, 1767614400500000);
DELETE FROM sqlite_sequence;
INSERT INTO sqlite_sequence (name, seq) VALUES ('queue_runtime_jobs', 27);

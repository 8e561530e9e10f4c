-- Made by `python -m tests.upgrades.dump 002`.
SELECT setval('queue_runtime_jobs_id_seq', 27);
SELECT setval('queue_runtime_nudges_id_seq', 8);
SELECT setval('queue_runtime_steps_position_seq', 2);
DELETE FROM queue_runtime_activity;
DELETE FROM queue_runtime_discard_hooks;
DELETE FROM queue_runtime_edges;
DELETE FROM queue_runtime_gates;
INSERT INTO queue_runtime_gates (name, used, refilled_at, revision, idle_at) OVERRIDING SYSTEM VALUE VALUES ('
7:defaultg', 0, 0, 0, 0);
INSERT INTO queue_runtime_gates (name, used, refilled_at, revision, lines, is_full) OVERRIDING SYSTEM VALUE VALUES ('exports
t', 1, 0, 1, '[["default","export"]]', 1);
INSERT INTO queue_runtime_gates (name, used, tokens, refilled_at, revision, wake_at, lines, is_full, earned) OVERRIDING SYSTEM VALUE VALUES ('mail
', 0, 0.0, 1767614400000000, 1, 1767615000000000, '[["default","mail"]]', 1, 0.0);
DELETE FROM queue_runtime_held;
DELETE FROM queue_runtime_jobs;
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, metadata, tags, headers) OVERRIDING SYSTEM VALUE VALUES (1, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767700800000000, 86400000000, 0, 1, 20, 'add', 'default', 'completed', '{"a":2,"b":3}', ' host:6368:6fe420', '5', '{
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
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) OVERRIDING SYSTEM VALUE VALUES (2, 0, 1767614400000000, 1767614400000000, 86400000000, 3, 0, 20, 'add', 'later', 'available', '{"a":2,"b":3}', '{
"name":"available"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) OVERRIDING SYSTEM VALUE VALUES (3, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'add', 'held', 'available', '{"a":2,"b":3}', '{
"name":"in a paused queue"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) OVERRIDING SYSTEM VALUE VALUES (4, 0, 1767614400000000, 1767615000000000, 86400000000, 0, 0, 20, 'add', 'default', 'scheduled', '{"a":2,"b":3}', '{
"name":"scheduled"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, paused) OVERRIDING SYSTEM VALUE VALUES (5, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'add', 'default', 'pending', '{"a":2,"b":3}', '{
"name":"paused"
}', 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) OVERRIDING SYSTEM VALUE VALUES (6, 0, 1767614400000000, 1767615000000000, 1767614400000000, 1767700800000000, 86400000000, 0, 0, 20, 'add', 'default', 'cancelled', '{"a":2,"b":3}', '{
"name":"cancelled"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, error, errors, metadata) OVERRIDING SYSTEM VALUE VALUES (7, 1, 1767614400000000, 1767615000000000, 1767614400000000, 86400000000, 0, 1, 20, 'flaky', 'default', 'retryable', '{}', ' host:6368:6fe420', 'ValueError: it''s broken;', '[{"message":"ValueError: it''s broken;\nfor now","traceback":"Traceback (most recent call last):\n  File \"executors.py\", line 32, in run\n    return Returned(await self._through_middleware(attempt, args, kwargs))\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 55, in _innermost\n    return await until_suspended(attempt, partial(self.call, attempt, args, kwargs))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 70, in until_suspended\n    return await call()\n           ^^^^^^^^^^^^\n  File \"application.py\", line 42, in flaky\n    raise ValueError(\"it''s broken;\\nfor now\")\nValueError: it''s broken;\nfor now\n","attempt":1,"at":1767614400000000}]', '{
"name":"retryable"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, error, errors, metadata, unique_key, unique_rule, held_key, held_until) OVERRIDING SYSTEM VALUE VALUES (8, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 1, 'flaky', 'default', 'discarded', '{}', ' host:6368:6fe420', 'ValueError: it''s broken;', '[{"message":"ValueError: it''s broken;\nfor now","traceback":"Traceback (most recent call last):\n  File \"executors.py\", line 32, in run\n    return Returned(await self._through_middleware(attempt, args, kwargs))\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 55, in _innermost\n    return await until_suspended(attempt, partial(self.call, attempt, args, kwargs))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 70, in until_suspended\n    return await call()\n           ^^^^^^^^^^^^\n  File \"application.py\", line 42, in flaky\n    raise ValueError(\"it''s broken;\\nfor now\")\nValueError: it''s broken;\nfor now\n","attempt":1,"at":1767614400000000}]', '{
"name":"cooling down"
}', 'key:feed', '{"states":["retryable"],"cooldown":86400000000}', 'key:feed', 1767700800000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, metadata, unique_key, unique_rule, held_key, held_until) OVERRIDING SYSTEM VALUE VALUES (9, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767700800000000, 86400000000, 0, 1, 20, 'charge', 'default', 'completed', '{"amount":"9.50","at":"2026-01-05T12:00:00Z","items":{"é":1.0,"a":0.5}}', ' host:6368:6fe420', '"9.50 at 12:00"', '{
"name":"in its period"
}', 'args:8851eaa647fbc2443685e679fdbe0aea330c3649d7b1e22159768822dba462cd', '{"states":["retryable","completed"],"period":86400000000}', 'args:8851eaa647fbc2443685e679fdbe0aea330c3649d7b1e22159768822dba462cd', 1767700800000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, cancel_requested, args, attempted_by, metadata) OVERRIDING SYSTEM VALUE VALUES (10, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'slow', 'default', 'running', 'host:6368:6fe420', 1, '{"name":"never"}', ' host:6368:6fe420', '{
"name":"asked to stop"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, args, attempted_by, metadata, progress) OVERRIDING SYSTEM VALUE VALUES (11, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'stepwise', 'default', 'running', 'host:6368:6fe420', '{}', ' host:6368:6fe420', '{
"name":"between steps"
}', '[1,2]');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, args, attempted_by, metadata, group_key, place, standing) OVERRIDING SYSTEM VALUE VALUES (12, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'slow', 'default', 'running', 'host:6368:6fe420', '{"name":"first"}', ' host:6368:6fe420', '{
"name":"first in group"
}', 'g', 12, 0);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, group_key, place, standing) OVERRIDING SYSTEM VALUE VALUES (13, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'slow', 'default', 'pending', '{"name":"second"}', '{
"name":"second in group"
}', 'group', 'g', 13, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, args, attempted_by, metadata, unique_key, unique_rule, held_key) OVERRIDING SYSTEM VALUE VALUES (14, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'slow', 'default', 'running', 'host:6368:6fe420', '{"name":"old"}', ' host:6368:6fe420', '{
"name":"debounced"
}', 'key:index', '{"states":["retryable"],"replace":true,"max_delay":60000000}', 'key:index');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, unique_key, unique_rule, held_key) OVERRIDING SYSTEM VALUE VALUES (15, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'slow', 'default', 'pending', '{"name":"new"}', '{
"name":"follow-up"
}', 'twin', 'key:index', '{"states":["retryable"],"replace":true,"max_delay":60000000}', 'next:key:index');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, lease, priority, attempt, max_attempts, kind, queue, state, worker, args, attempted_by, metadata, gate, slots) OVERRIDING SYSTEM VALUE VALUES (16, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 500000, 0, 1, 20, 'export', 'default', 'running', 'host:6368:6fe420', '{"tenant":"t","name":"a"}', ' host:6368:6fe420', '{
"name":"in a slot"
}', 'exports
t', '["exports\nt"]');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, gate) OVERRIDING SYSTEM VALUE VALUES (17, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'export', 'default', 'pending', '{"tenant":"t","name":"b"}', '{
"name":"behind a slot"
}', 'limit', 'exports
t');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, metadata, gate) OVERRIDING SYSTEM VALUE VALUES (18, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767700800000000, 86400000000, 0, 1, 20, 'mail', 'default', 'completed', '{}', ' host:6368:6fe420', '"sent"', '{
"name":"took a token"
}', 'mail
');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, gate) OVERRIDING SYSTEM VALUE VALUES (19, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'mail', 'default', 'pending', '{}', '{
"name":"needs a token"
}', 'limit', 'mail
');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, is_parent) OVERRIDING SYSTEM VALUE VALUES (20, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'total', 'default', 'pending', '{}', '{
"name":"parent"
}', 'children', 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id) OVERRIDING SYSTEM VALUE VALUES (21, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'add', 'default', 'completed', '{"a":1,"b":1}', ' host:6368:6fe420', '2', 20);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id) OVERRIDING SYSTEM VALUE VALUES (22, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'add', 'later', 'available', '{"a":2,"b":2}', 20);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent) OVERRIDING SYSTEM VALUE VALUES (23, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'spread', 'default', 'pending', '{}', ' host:6368:6fe420', '{
"name":"gathering"
}', 'children', 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (24, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'add', 'default', 'completed', '{"a":1,"b":1}', ' host:6368:6fe420', '2', 23, 'parts');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (25, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'add', 'later', 'available', '{"a":2,"b":2}', 23, 'parts');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) OVERRIDING SYSTEM VALUE VALUES (26, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'sizes', 'later', 'available', '{"items":"AP8="}', '{
"name":"in a batch"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata) OVERRIDING SYSTEM VALUE VALUES (27, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'sizes', 'later', 'available', '{"items":""}', '{
"name":"also in a batch"
}');
DELETE FROM queue_runtime_key_overrides;
DELETE FROM queue_runtime_leader;
INSERT INTO queue_runtime_leader (id, worker, term, expires_at) OVERRIDING SYSTEM VALUE VALUES (1, 'host:6368:6fe420', 1, 1767614400500000);
DELETE FROM queue_runtime_limit_holds;
DELETE FROM queue_runtime_limits;
INSERT INTO queue_runtime_limits (name, declared, override, revision) OVERRIDING SYSTEM VALUE VALUES ('exports', '{"amount":5}', '{"amount":1}', 1);
INSERT INTO queue_runtime_limits (name, declared, revision) OVERRIDING SYSTEM VALUE VALUES ('mail', '{"amount":1.0,"per":600000000,"burst":1.0}', 1);
DELETE FROM queue_runtime_logs;
DELETE FROM queue_runtime_migrations;
INSERT INTO queue_runtime_migrations (version, name, oldest_code) OVERRIDING SYSTEM VALUE VALUES (1, '001_initial', 1);
INSERT INTO queue_runtime_migrations (version, name, oldest_code) OVERRIDING SYSTEM VALUE VALUES (2, '002_workflows', 1);
DELETE FROM queue_runtime_nudges;
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) OVERRIDING SYSTEM VALUE VALUES (1, 1767614400050000, 'limit', 'exports', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) OVERRIDING SYSTEM VALUE VALUES (8, 1767615000000000, 'limit', 'mail
', 0, 0.0, 0);
DELETE FROM queue_runtime_queues;
INSERT INTO queue_runtime_queues (name, retention, metadata) OVERRIDING SYSTEM VALUE VALUES ('default', 604800000000, '{
"team":"a"
}');
INSERT INTO queue_runtime_queues (name, paused_at) OVERRIDING SYSTEM VALUE VALUES ('held', 1767614400000000);
DELETE FROM queue_runtime_schedules;
INSERT INTO queue_runtime_schedules (name, draft, timetable, next_at) OVERRIDING SYSTEM VALUE VALUES ('by hand', '{"row":{"kind":"add","args":"{\"a\":50,\"b\":50}"}}', '{"every":3000000000}', 1767617400000000);
INSERT INTO queue_runtime_schedules (name, draft, timetable, declared, next_at) OVERRIDING SYSTEM VALUE VALUES ('declared', '{"row":{"kind":"add","args":"{\"a\":40,\"b\":2}"}}', '{"cron":"30 13 * * *","tz":"Europe/Berlin"}', 1, 1767616200000000);
DELETE FROM queue_runtime_signals;
DELETE FROM queue_runtime_steps;
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, attempts) OVERRIDING SYSTEM VALUE VALUES (11, 'first', 1, '"stored"', 1767614400000000, 'step', 'completed', 1, 1767614399997913, 1);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) OVERRIDING SYSTEM VALUE VALUES (23, 'parts', 2, 1767614400000000, 'gather', 'completed', 1, 1767614400000000);
DELETE FROM queue_runtime_workers;
INSERT INTO queue_runtime_workers (id, profile, schedules, started_at, seen_at, expires_at, format) OVERRIDING SYSTEM VALUE VALUES ('host:6368:6fe420', '{"hostname":"host","pid":6368,"queues":{"default":100,"held":100},"kinds":["add","charge","export","flaky","mail","sizes","slow","spread","stepwise","total"],"can_lead":true,"stuck":[],"limits":["exports","mail"],"processes":0,"in_process":[],"role":"6d75c496d0d7d226","rest":0.0}', '
declared
', 1767614400000000, 1767614400000000, 1767614400500000, 2);

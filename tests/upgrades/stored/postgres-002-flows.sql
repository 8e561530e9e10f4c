-- Made by `python -m tests.upgrades.dump 002-flows`.
SELECT setval('queue_runtime_jobs_id_seq', 41);
SELECT setval('queue_runtime_nudges_id_seq', 19);
SELECT setval('queue_runtime_signals_id_seq', 17);
SELECT setval('queue_runtime_steps_position_seq', 37);
DELETE FROM queue_runtime_activity;
INSERT INTO queue_runtime_activity (minute, queue, started, completed, failed, waited) OVERRIDING SYSTEM VALUE VALUES (1767614400000000, 'default', 28, 5, 2, 0.0);
DELETE FROM queue_runtime_discard_hooks;
INSERT INTO queue_runtime_discard_hooks (kind, hook, worker) OVERRIDING SYSTEM VALUE VALUES ('hopeless', '{"row":{"kind":"hopeless.on_discard"},"parameter":"job","follows_queue":true}', 'host:6396:9eb753');
DELETE FROM queue_runtime_edges;
INSERT INTO queue_runtime_edges (dependant, dependency, position) OVERRIDING SYSTEM VALUE VALUES (19, 18, 0);
INSERT INTO queue_runtime_edges (dependant, dependency, position) OVERRIDING SYSTEM VALUE VALUES (21, 20, 0);
DELETE FROM queue_runtime_gates;
DELETE FROM queue_runtime_held;
DELETE FROM queue_runtime_jobs;
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) OVERRIDING SYSTEM VALUE VALUES (1, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"sleeping"}', ' host:6396:7eb132', '{
"name":"sleeping"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) OVERRIDING SYSTEM VALUE VALUES (2, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"sleeping_until"}', ' host:6396:7eb132', '{
"name":"sleeping_until"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format) OVERRIDING SYSTEM VALUE VALUES (3, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"waiting"}', ' host:6396:7eb132', '{
"name":"waiting"
}', 'signal', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format) OVERRIDING SYSTEM VALUE VALUES (4, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"waiting_again"}', ' host:6396:7eb132 host:6396:9eb753', '{
"name":"waiting_again"
}', 'signal', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) OVERRIDING SYSTEM VALUE VALUES (5, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"timing_out"}', ' host:6396:7eb132', '{
"name":"timing_out"
}', 'signal', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format) OVERRIDING SYSTEM VALUE VALUES (6, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"timed_out"}', ' host:6396:7eb132', '{
"name":"timed_out"
}', 'signal', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) OVERRIDING SYSTEM VALUE VALUES (7, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"backing_off"}', ' host:6396:7eb132', '{
"name":"backing_off"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) OVERRIDING SYSTEM VALUE VALUES (8, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"out_of_tries"}', ' host:6396:7eb132', '{
"name":"out_of_tries"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) OVERRIDING SYSTEM VALUE VALUES (9, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"caught_and_sleeping"}', ' host:6396:7eb132', '{
"name":"caught_and_sleeping"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format) OVERRIDING SYSTEM VALUE VALUES (10, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"caught_and_gathering"}', ' host:6396:7eb132', '{
"name":"caught_and_gathering"
}', 'children', 1, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, error, errors, metadata) OVERRIDING SYSTEM VALUE VALUES (11, 1, 1767614400000000, 1767615000000000, 1767614400000000, 86400000000, 0, 1, 20, 'flow', 'default', 'retryable', '{"name":"caught_and_failing"}', ' host:6396:7eb132', 'Declined: declined: 51', '[{"message":"Declined: declined: 51","traceback":"Traceback (most recent call last):\n  File \"executors.py\", line 32, in run\n    return Returned(await self._through_middleware(attempt, args, kwargs))\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 55, in _innermost\n    return await until_suspended(attempt, partial(self.call, attempt, args, kwargs))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 70, in until_suspended\n    return await call()\n           ^^^^^^^^^^^^\n  File \"workflows.py\", line 198, in flow\n    return await globals()[name](ctx)\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 131, in caught_and_failing\n    return [code, await ctx.step(\"ship\", _broken_until_upgraded, ctx, \"ship\")]\n                  ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"replay.py\", line 90, in step\n    raise self._errors[name]\n  File \"tries.py\", line 107, in _try\n    await action.run(self._policy, keep)\n  File \"functions.py\", line 67, in run\n    raise contained(error)\n  File \"threads.py\", line 121, in run\n    result = context.run(fn), None\n             ^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 39, in _broken_until_upgraded\n    raise Declined(51)\ntests.upgrades.workflows.Declined: declined: 51\n","attempt":1,"at":1767614400000000}]', '{
"name":"caught_and_failing"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent) OVERRIDING SYSTEM VALUE VALUES (12, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"gathering_again"}', ' host:6396:7eb132 host:6396:7eb132', '{
"name":"gathering_again"
}', 'children', 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format) OVERRIDING SYSTEM VALUE VALUES (13, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"running"}', ' host:6396:7eb132 host:6396:7eb132', '{
"name":"running"
}', 'children', 1, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format) OVERRIDING SYSTEM VALUE VALUES (14, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"running_two"}', ' host:6396:7eb132 host:6396:7eb132', '{
"name":"running_two"
}', 'children', 1, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format) OVERRIDING SYSTEM VALUE VALUES (15, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"running_and_waiting"}', ' host:6396:7eb132', '{
"name":"running_and_waiting"
}', 'children', 1, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) OVERRIDING SYSTEM VALUE VALUES (16, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"racing"}', ' host:6396:7eb132', '{
"name":"racing"
}', 'signal', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format) OVERRIDING SYSTEM VALUE VALUES (17, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"raced"}', ' host:6396:7eb132 host:6396:9eb753', '{
"name":"raced"
}', 'signal', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, awaited) OVERRIDING SYSTEM VALUE VALUES (18, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"first"}', '{
"name":"dependency"
}', 2, 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, format, waits_for, policy) OVERRIDING SYSTEM VALUE VALUES (19, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'default', 'pending', '{"value":"second"}', '{
"name":"dependant"
}', 'dependencies', 2, 18, '{"after_failure":"cancel"}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, awaited) OVERRIDING SYSTEM VALUE VALUES (20, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'hopeless', 'later', 'available', '{}', '{
"name":"doomed"
}', 2, 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, format, waits_for, policy) OVERRIDING SYSTEM VALUE VALUES (21, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'default', 'pending', '{}', '{
"name":"let down"
}', 'dependencies', 2, 20, '{"after_failure":"cancel"}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, policy, start_by) OVERRIDING SYSTEM VALUE VALUES (22, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"stale"}', '{
"name":"expiring"
}', 2, '{"expires":60000000}', 1767614460000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, policy, start_by) OVERRIDING SYSTEM VALUE VALUES (23, 0, 1767614400000000, 1767615000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'scheduled', '{"value":"due"}', '{
"name":"delayed"
}', 2, '{"expires":86400000000}', 1767701400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, group_key, place, standing, format, policy) OVERRIDING SYSTEM VALUE VALUES (24, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"a"}', '{
"name":"first in group"
}', 'g', 24, 1, 2, '{"timeout":60.0}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, group_key, place, standing) OVERRIDING SYSTEM VALUE VALUES (25, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'pending', '{"value":"b"}', '{
"name":"second in group"
}', 'group', 'g', 25, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, is_parent, format, policy) OVERRIDING SYSTEM VALUE VALUES (26, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'pending', '{"value":"p"}', '{
"name":"parent"
}', 'children', 1, 2, '{"timeout":60.0}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id) OVERRIDING SYSTEM VALUE VALUES (27, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"c"}', 26);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, fair_key, turn, rota) OVERRIDING SYSTEM VALUE VALUES (28, 0, 1767614400000000, 288230376151711744, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"big"}', '{
"name":"fair 0"
}', 2, 1767614400000000, 'big', 288230376151711744, '');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, fair_key, turn, rota) OVERRIDING SYSTEM VALUE VALUES (29, 0, 1767614400000000, 288230376251711744, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"big"}', '{
"name":"fair 1"
}', 2, 1767614400000000, 'big', 288230376251711744, '');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, fair_key, turn, rota) OVERRIDING SYSTEM VALUE VALUES (30, 0, 1767614400000000, 288230376151711744, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"small"}', '{
"name":"fair 2"
}', 2, 1767614400000000, 'small', 288230376151711744, '');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (31, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":1}', ' host:6396:7eb132', '1', 12, 'first');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (32, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":2}', ' host:6396:7eb132', '2', 12, 'first');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (33, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":1}', 10, 'parts');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, error, errors, parent_id, round, format) OVERRIDING SYSTEM VALUE VALUES (34, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'hopeless', 'default', 'discarded', '{}', ' host:6396:7eb132', 'discarded by its handler', '[{"message":"discarded by its handler","traceback":"Traceback (most recent call last):\n  File \"executors.py\", line 33, in run\n    return Returned(await self.call(attempt, args, kwargs))\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 61, in hopeless\n    raise Discard\nqueue_runtime.model.verdicts.Discard: discarded by its handler\n","attempt":1,"at":1767614400000000}]', 13, 'doomed', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (35, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":8}', 15, 'child');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (36, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":6}', 14, 'slow');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (37, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":7}', ' host:6396:7eb132', '7', 14, 'quick');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result) OVERRIDING SYSTEM VALUE VALUES (38, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767700800000000, 86400000000, 0, 1, 20, 'hopeless.on_discard', 'default', 'completed', '{"job":{"id":34,"kind":"hopeless","queue":"default","state":"discarded","attempt":1,"max_attempts":20,"priority":0,"args":{},"result":null,"errors":[{"attempt":1,"at":"2026-01-05T12:00:00Z","message":"discarded by its handler","traceback":"Traceback (most recent call last):\n  File \"executors.py\", line 33, in run\n    return Returned(await self.call(attempt, args, kwargs))\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 61, in hopeless\n    raise Discard\nqueue_runtime.model.verdicts.Discard: discarded by its handler\n"}],"metadata":{},"headers":{},"tags":[],"group":null,"parent_id":13,"progress":null,"paused":false,"cancel_requested":false,"attempted_by":["host:6396:7eb132"],"created_at":"2026-01-05T12:00:00Z","run_at":"2026-01-05T12:00:00Z","attempted_at":"2026-01-05T12:00:00Z","finalized_at":"2026-01-05T12:00:00Z","crashes":0,"fair_key":null,"weight":1.0,"start_by":null,"is_unique":false}}', ' host:6396:7eb132', '"mourned a child"');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (39, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":3}', ' host:6396:7eb132', '3', 12, 'second');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (40, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":4}', 12, 'second');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) OVERRIDING SYSTEM VALUE VALUES (41, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":5}', 13, 'child');
DELETE FROM queue_runtime_key_overrides;
DELETE FROM queue_runtime_leader;
INSERT INTO queue_runtime_leader (id, term, expires_at) OVERRIDING SYSTEM VALUE VALUES (1, 2, 0);
DELETE FROM queue_runtime_limit_holds;
DELETE FROM queue_runtime_limits;
DELETE FROM queue_runtime_logs;
DELETE FROM queue_runtime_migrations;
INSERT INTO queue_runtime_migrations (version, name, oldest_code) OVERRIDING SYSTEM VALUE VALUES (1, '001_initial', 1);
INSERT INTO queue_runtime_migrations (version, name, oldest_code) OVERRIDING SYSTEM VALUE VALUES (2, '002_workflows', 2);
DELETE FROM queue_runtime_nudges;
DELETE FROM queue_runtime_queues;
DELETE FROM queue_runtime_schedules;
INSERT INTO queue_runtime_schedules (name, draft, timetable, next_at) OVERRIDING SYSTEM VALUE VALUES ('expiring', '{"row":{"kind":"echo","args":"{\"value\":\"tick\"}","format":2,"policy":"{\"expires\":86400000000}"}}', '{"every":3000000000}', 1767617400000000);
DELETE FROM queue_runtime_signals;
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (1, 1, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (2, 2, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (3, 3, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at, taken_by) OVERRIDING SYSTEM VALUE VALUES (4, 4, 'early', '"early"', 1767614400000000, 'first');
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (5, 5, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (6, 6, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (7, 7, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (8, 8, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (9, 9, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (10, 10, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (11, 11, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (12, 12, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (13, 13, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (14, 14, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (15, 15, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) OVERRIDING SYSTEM VALUE VALUES (16, 16, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at, taken_by) OVERRIDING SYSTEM VALUE VALUES (17, 17, 'early', '"early"', 1767614400000000, 'answer');
DELETE FROM queue_runtime_steps;
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) OVERRIDING SYSTEM VALUE VALUES (1, 'nap', 25, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, attempts) OVERRIDING SYSTEM VALUE VALUES (1, 'before', 1, '"stored"', 1767614400000000, 'step', 'completed', 1, 1767614399993506, 1);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) OVERRIDING SYSTEM VALUE VALUES (2, 'nap', 7, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) OVERRIDING SYSTEM VALUE VALUES (3, 'price', 8, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) OVERRIDING SYSTEM VALUE VALUES (4, 'price', 35, 1767614400000000, 'wait', 'waiting', 2, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, signal) OVERRIDING SYSTEM VALUE VALUES (4, 'first', 33, '"early"', 1767614400000000, 'wait', 'completed', 2, 1767614400000000, 'early');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at, signal) OVERRIDING SYSTEM VALUE VALUES (5, 'never', 10, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 1767615000000000, 'never');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at, signal) OVERRIDING SYSTEM VALUE VALUES (6, 'first', 6, 1767614400000000, 'wait', 'timed_out', 1, 1767614400000000, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) OVERRIDING SYSTEM VALUE VALUES (6, 'price', 26, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at, attempts, error) OVERRIDING SYSTEM VALUE VALUES (7, 'charge', 16, 1767614400000000, 'step', 'waiting', 1, 1767614399994067, 1767615000000000, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) OVERRIDING SYSTEM VALUE VALUES (8, 'nap', 18, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) OVERRIDING SYSTEM VALUE VALUES (8, 'charge', 17, 1767614400000000, 'step', 'failed', 1, 1767614399993794, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) OVERRIDING SYSTEM VALUE VALUES (9, 'charge', 19, 1767614400000000, 'step', 'caught', 1, 1767614399993425, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) OVERRIDING SYSTEM VALUE VALUES (9, 'nap', 20, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) OVERRIDING SYSTEM VALUE VALUES (10, 'parts', 5, 1767614400000000, 'gather', 'completed', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) OVERRIDING SYSTEM VALUE VALUES (10, 'charge', 4, 1767614400000000, 'step', 'caught', 1, 1767614399993492, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) OVERRIDING SYSTEM VALUE VALUES (11, 'charge', 2, 1767614400000000, 'step', 'raised', 1, 1767614399993456, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) OVERRIDING SYSTEM VALUE VALUES (12, 'second', 30, 1767614400000000, 'gather', 'completed', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) OVERRIDING SYSTEM VALUE VALUES (12, 'first', 3, 1767614400000000, 'gather', 'completed', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, attempts) OVERRIDING SYSTEM VALUE VALUES (12, 'between', 27, '"stored"', 1767614400000000, 'step', 'completed', 2, 1767614399996740, 1);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) OVERRIDING SYSTEM VALUE VALUES (13, 'doomed', 29, 1767614400000000, 'run', 'completed', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) OVERRIDING SYSTEM VALUE VALUES (13, 'child', 32, 1767614400000000, 'run', 'waiting', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) OVERRIDING SYSTEM VALUE VALUES (14, 'slow', 31, 1767614400000000, 'run', 'waiting', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) OVERRIDING SYSTEM VALUE VALUES (14, 'quick', 28, 1767614400000000, 'run', 'completed', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) OVERRIDING SYSTEM VALUE VALUES (15, 'price', 21, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) OVERRIDING SYSTEM VALUE VALUES (15, 'child', 22, 1767614400000000, 'run', 'waiting', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) OVERRIDING SYSTEM VALUE VALUES (16, 'answer', 13, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'never');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) OVERRIDING SYSTEM VALUE VALUES (16, 'nap', 12, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, signal) OVERRIDING SYSTEM VALUE VALUES (17, 'answer', 34, '"early"', 1767614400000000, 'wait', 'completed', 2, 1767614400000000, 'early');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) OVERRIDING SYSTEM VALUE VALUES (17, 'price', 36, 1767614400000000, 'wait', 'waiting', 2, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) OVERRIDING SYSTEM VALUE VALUES (17, 'nap', 37, 1767614400000000, 'sleep', 'abandoned', 2, 1767614400000000, 1767615000000000);
DELETE FROM queue_runtime_workers;
INSERT INTO queue_runtime_workers (id, profile, schedules, started_at, seen_at, expires_at, stopped, format) OVERRIDING SYSTEM VALUE VALUES ('host:6396:7eb132', '{"hostname":"host","pid":6396,"queues":{"default":100},"kinds":["echo","flow","hopeless","hopeless.on_discard"],"can_lead":true,"stuck":[],"limits":[],"processes":0,"in_process":[],"role":"f1c28ea65de3b54f","rest":0.0}', '', 1767614400000000, 1767614400000000, 1767614420000000, 1, 2);
INSERT INTO queue_runtime_workers (id, profile, schedules, started_at, seen_at, expires_at, stopped, format) OVERRIDING SYSTEM VALUE VALUES ('host:6396:9eb753', '{"hostname":"host","pid":6396,"queues":{"default":100},"kinds":["echo","flow","hopeless","hopeless.on_discard"],"can_lead":true,"stuck":[],"limits":[],"processes":0,"in_process":[],"role":"f1c28ea65de3b54f","rest":0.0}', '', 1767614400000000, 1767614400000000, 1767614420000000, 1, 2);

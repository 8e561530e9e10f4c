-- Made by `python -m tests.upgrades.dump 002-flows`.
DELETE FROM queue_runtime_activity;
INSERT INTO queue_runtime_activity (minute, queue, started, completed, failed, waited) VALUES (1767614400000000, 'default', 28, 5, 2, 0.0);
DELETE FROM queue_runtime_discard_hooks;
INSERT INTO queue_runtime_discard_hooks (kind, hook, worker) VALUES ('hopeless', '{"row":{"kind":"hopeless.on_discard"},"parameter":"job","follows_queue":true}', 'host:6379:d90c66');
DELETE FROM queue_runtime_edges;
INSERT INTO queue_runtime_edges (dependant, dependency, position) VALUES (19, 18, 0);
INSERT INTO queue_runtime_edges (dependant, dependency, position) VALUES (21, 20, 0);
DELETE FROM queue_runtime_gates;
DELETE FROM queue_runtime_held;
DELETE FROM queue_runtime_jobs;
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) VALUES (1, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"sleeping"}', ' host:6379:726d37', '{
"name":"sleeping"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) VALUES (2, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"sleeping_until"}', ' host:6379:726d37', '{
"name":"sleeping_until"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format) VALUES (3, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"waiting"}', ' host:6379:726d37', '{
"name":"waiting"
}', 'signal', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format) VALUES (4, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"waiting_again"}', ' host:6379:726d37 host:6379:d90c66', '{
"name":"waiting_again"
}', 'signal', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) VALUES (5, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"timing_out"}', ' host:6379:726d37', '{
"name":"timing_out"
}', 'signal', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format) VALUES (6, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"timed_out"}', ' host:6379:726d37', '{
"name":"timed_out"
}', 'signal', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) VALUES (7, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"backing_off"}', ' host:6379:726d37', '{
"name":"backing_off"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) VALUES (8, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"out_of_tries"}', ' host:6379:726d37', '{
"name":"out_of_tries"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) VALUES (9, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"caught_and_sleeping"}', ' host:6379:726d37', '{
"name":"caught_and_sleeping"
}', 'sleep', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format) VALUES (10, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"caught_and_gathering"}', ' host:6379:726d37', '{
"name":"caught_and_gathering"
}', 'children', 1, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, error, errors, metadata) VALUES (11, 1, 1767614400000000, 1767615000000000, 1767614400000000, 86400000000, 0, 1, 20, 'flow', 'default', 'retryable', '{"name":"caught_and_failing"}', ' host:6379:726d37', 'Declined: declined: 51', '[{"message":"Declined: declined: 51","traceback":"Traceback (most recent call last):\n  File \"executors.py\", line 32, in run\n    return Returned(await self._through_middleware(attempt, args, kwargs))\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 55, in _innermost\n    return await until_suspended(attempt, partial(self.call, attempt, args, kwargs))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 70, in until_suspended\n    return await call()\n           ^^^^^^^^^^^^\n  File \"workflows.py\", line 198, in flow\n    return await globals()[name](ctx)\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 131, in caught_and_failing\n    return [code, await ctx.step(\"ship\", _broken_until_upgraded, ctx, \"ship\")]\n                  ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"replay.py\", line 90, in step\n    raise self._errors[name]\n  File \"tries.py\", line 107, in _try\n    await action.run(self._policy, keep)\n  File \"functions.py\", line 67, in run\n    raise contained(error)\n  File \"threads.py\", line 121, in run\n    result = context.run(fn), None\n             ^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 39, in _broken_until_upgraded\n    raise Declined(51)\ntests.upgrades.workflows.Declined: declined: 51\n","attempt":1,"at":1767614400000000}]', '{
"name":"caught_and_failing"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent) VALUES (12, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"gathering_again"}', ' host:6379:726d37 host:6379:726d37', '{
"name":"gathering_again"
}', 'children', 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format) VALUES (13, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"running"}', ' host:6379:726d37 host:6379:726d37', '{
"name":"running"
}', 'children', 1, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format) VALUES (14, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"running_two"}', ' host:6379:726d37 host:6379:726d37', '{
"name":"running_two"
}', 'children', 1, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format) VALUES (15, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"running_and_waiting"}', ' host:6379:726d37', '{
"name":"running_and_waiting"
}', 'children', 1, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, wait_until) VALUES (16, 1, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"racing"}', ' host:6379:726d37', '{
"name":"racing"
}', 'signal', 2, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format) VALUES (17, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"raced"}', ' host:6379:726d37 host:6379:d90c66', '{
"name":"raced"
}', 'signal', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, awaited) VALUES (18, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"first"}', '{
"name":"dependency"
}', 2, 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, format, waits_for, policy) VALUES (19, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'default', 'pending', '{"value":"second"}', '{
"name":"dependant"
}', 'dependencies', 2, 18, '{"after_failure":"cancel"}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, awaited) VALUES (20, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'hopeless', 'later', 'available', '{}', '{
"name":"doomed"
}', 2, 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, format, waits_for, policy) VALUES (21, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'default', 'pending', '{}', '{
"name":"let down"
}', 'dependencies', 2, 20, '{"after_failure":"cancel"}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, policy, start_by) VALUES (22, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"stale"}', '{
"name":"expiring"
}', 2, '{"expires":60000000}', 1767614460000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, policy, start_by) VALUES (23, 0, 1767614400000000, 1767615000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'scheduled', '{"value":"due"}', '{
"name":"delayed"
}', 2, '{"expires":86400000000}', 1767701400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, group_key, place, standing, format, policy) VALUES (24, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"a"}', '{
"name":"first in group"
}', 'g', 24, 1, 2, '{"timeout":60.0}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, group_key, place, standing) VALUES (25, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'pending', '{"value":"b"}', '{
"name":"second in group"
}', 'group', 'g', 25, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, is_parent, format, policy) VALUES (26, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'pending', '{"value":"p"}', '{
"name":"parent"
}', 'children', 1, 2, '{"timeout":60.0}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id) VALUES (27, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"c"}', 26);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, fair_key, turn, rota) VALUES (28, 0, 1767614400000000, 288230376151711744, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"big"}', '{
"name":"fair 0"
}', 2, 1767614400000000, 'big', 288230376151711744, '');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, fair_key, turn, rota) VALUES (29, 0, 1767614400000000, 288230376251711744, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"big"}', '{
"name":"fair 1"
}', 2, 1767614400000000, 'big', 288230376251711744, '');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, fair_key, turn, rota) VALUES (30, 0, 1767614400000000, 288230376151711744, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"small"}', '{
"name":"fair 2"
}', 2, 1767614400000000, 'small', 288230376151711744, '');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) VALUES (31, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":1}', ' host:6379:726d37', '1', 12, 'first');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) VALUES (32, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":2}', ' host:6379:726d37', '2', 12, 'first');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, error, errors, parent_id, round, format) VALUES (33, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'hopeless', 'default', 'discarded', '{}', ' host:6379:726d37', 'discarded by its handler', '[{"message":"discarded by its handler","traceback":"Traceback (most recent call last):\n  File \"executors.py\", line 33, in run\n    return Returned(await self.call(attempt, args, kwargs))\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 61, in hopeless\n    raise Discard\nqueue_runtime.model.verdicts.Discard: discarded by its handler\n","attempt":1,"at":1767614400000000}]', 13, 'doomed', 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (34, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":8}', 15, 'child');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (35, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":6}', 14, 'slow');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) VALUES (36, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":7}', ' host:6379:726d37', '7', 14, 'quick');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (37, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":1}', 10, 'parts');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, expires_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result) VALUES (38, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 1767700800000000, 86400000000, 0, 1, 20, 'hopeless.on_discard', 'default', 'completed', '{"job":{"id":33,"kind":"hopeless","queue":"default","state":"discarded","attempt":1,"max_attempts":20,"priority":0,"args":{},"result":null,"errors":[{"attempt":1,"at":"2026-01-05T12:00:00Z","message":"discarded by its handler","traceback":"Traceback (most recent call last):\n  File \"executors.py\", line 33, in run\n    return Returned(await self.call(attempt, args, kwargs))\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 61, in hopeless\n    raise Discard\nqueue_runtime.model.verdicts.Discard: discarded by its handler\n"}],"metadata":{},"headers":{},"tags":[],"group":null,"parent_id":13,"progress":null,"paused":false,"cancel_requested":false,"attempted_by":["host:6379:726d37"],"created_at":"2026-01-05T12:00:00Z","run_at":"2026-01-05T12:00:00Z","attempted_at":"2026-01-05T12:00:00Z","finalized_at":"2026-01-05T12:00:00Z","crashes":0,"fair_key":null,"weight":1.0,"start_by":null,"is_unique":false}}', ' host:6379:726d37', '"mourned a child"');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) VALUES (39, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":3}', ' host:6379:726d37', '3', 12, 'second');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (40, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":4}', 12, 'second');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (41, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":5}', 13, 'child');
DELETE FROM queue_runtime_key_overrides;
DELETE FROM queue_runtime_leader;
INSERT INTO queue_runtime_leader (id, term, expires_at) VALUES (1, 2, 0);
DELETE FROM queue_runtime_limit_holds;
DELETE FROM queue_runtime_limits;
DELETE FROM queue_runtime_logs;
DELETE FROM queue_runtime_migrations;
INSERT INTO queue_runtime_migrations (version, name, oldest_code) VALUES (1, '001_initial', 1);
INSERT INTO queue_runtime_migrations (version, name, oldest_code) VALUES (2, '002_workflows', 2);
DELETE FROM queue_runtime_nudges;
DELETE FROM queue_runtime_queues;
DELETE FROM queue_runtime_schedules;
INSERT INTO queue_runtime_schedules (name, draft, timetable, next_at) VALUES ('expiring', '{"row":{"kind":"echo","args":"{\"value\":\"tick\"}","format":2,"policy":"{\"expires\":86400000000}"}}', '{"every":3000000000}', 1767617400000000);
DELETE FROM queue_runtime_signals;
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (1, 1, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (2, 2, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (3, 3, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at, taken_by) VALUES (4, 4, 'early', '"early"', 1767614400000000, 'first');
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (5, 5, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (6, 6, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (7, 7, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (8, 8, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (9, 9, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (10, 10, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (11, 11, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (12, 12, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (13, 13, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (14, 14, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (15, 15, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (16, 16, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at, taken_by) VALUES (17, 17, 'early', '"early"', 1767614400000000, 'answer');
DELETE FROM queue_runtime_steps;
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, attempts) VALUES (1, 'before', 1, '"stored"', 1767614400000000, 'step', 'completed', 1, 1767614399994410, 1);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (1, 'nap', 25, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (2, 'nap', 3, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (3, 'price', 4, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, signal) VALUES (4, 'first', 33, '"early"', 1767614400000000, 'wait', 'completed', 2, 1767614400000000, 'early');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (4, 'price', 35, 1767614400000000, 'wait', 'waiting', 2, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at, signal) VALUES (5, 'never', 6, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 1767615000000000, 'never');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at, signal) VALUES (6, 'first', 17, 1767614400000000, 'wait', 'timed_out', 1, 1767614400000000, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (6, 'price', 26, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at, attempts, error) VALUES (7, 'charge', 12, 1767614400000000, 'step', 'waiting', 1, 1767614399989360, 1767615000000000, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) VALUES (8, 'charge', 21, 1767614400000000, 'step', 'failed', 1, 1767614399986821, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (8, 'nap', 22, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) VALUES (9, 'charge', 23, 1767614400000000, 'step', 'caught', 1, 1767614399986688, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (9, 'nap', 24, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) VALUES (10, 'charge', 19, 1767614400000000, 'step', 'caught', 1, 1767614399986749, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (10, 'parts', 20, 1767614400000000, 'gather', 'completed', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) VALUES (11, 'charge', 18, 1767614400000000, 'step', 'raised', 1, 1767614399986721, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, attempts) VALUES (12, 'between', 28, '"stored"', 1767614400000000, 'step', 'completed', 2, 1767614399997182, 1);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (12, 'first', 2, 1767614400000000, 'gather', 'completed', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (12, 'second', 30, 1767614400000000, 'gather', 'completed', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (13, 'child', 32, 1767614400000000, 'run', 'waiting', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (13, 'doomed', 29, 1767614400000000, 'run', 'completed', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (14, 'quick', 27, 1767614400000000, 'run', 'completed', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (14, 'slow', 31, 1767614400000000, 'run', 'waiting', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (15, 'child', 14, 1767614400000000, 'run', 'waiting', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (15, 'price', 13, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (16, 'answer', 9, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'never');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (16, 'nap', 8, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, signal) VALUES (17, 'answer', 34, '"early"', 1767614400000000, 'wait', 'completed', 2, 1767614400000000, 'early');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (17, 'nap', 37, 1767614400000000, 'sleep', 'abandoned', 2, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (17, 'price', 36, 1767614400000000, 'wait', 'waiting', 2, 1767614400000000, 'price');
DELETE FROM queue_runtime_workers;
INSERT INTO queue_runtime_workers (id, profile, schedules, started_at, seen_at, expires_at, stopped, format) VALUES ('host:6379:726d37', '{"hostname":"host","pid":6379,"queues":{"default":100},"kinds":["echo","flow","hopeless","hopeless.on_discard"],"can_lead":true,"stuck":[],"limits":[],"processes":0,"in_process":[],"role":"f1c28ea65de3b54f","rest":0.0}', '', 1767614400000000, 1767614400000000, 1767614420000000, 1, 2);
INSERT INTO queue_runtime_workers (id, profile, schedules, started_at, seen_at, expires_at, stopped, format) VALUES ('host:6379:d90c66', '{"hostname":"host","pid":6379,"queues":{"default":100},"kinds":["echo","flow","hopeless","hopeless.on_discard"],"can_lead":true,"stuck":[],"limits":[],"processes":0,"in_process":[],"role":"f1c28ea65de3b54f","rest":0.0}', '', 1767614400000000, 1767614400000000, 1767614420000000, 1, 2);
DELETE FROM sqlite_sequence;
INSERT INTO sqlite_sequence (name, seq) VALUES ('queue_runtime_jobs', 41);

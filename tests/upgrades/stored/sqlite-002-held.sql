-- Made by `python -m tests.upgrades.dump 002-held`.
DELETE FROM queue_runtime_activity;
INSERT INTO queue_runtime_activity (minute, queue, started, completed, failed, waited) VALUES (1767614400000000, 'default', 22, 4, 1, 0.0);
DELETE FROM queue_runtime_discard_hooks;
INSERT INTO queue_runtime_discard_hooks (kind, hook, worker) VALUES ('hopeless', '{"row":{"kind":"hopeless.on_discard"},"parameter":"job","follows_queue":true}', 'host:6425:475a4c');
DELETE FROM queue_runtime_edges;
INSERT INTO queue_runtime_edges (dependant, dependency, position) VALUES (19, 18, 0);
INSERT INTO queue_runtime_edges (dependant, dependency, position) VALUES (21, 20, 0);
DELETE FROM queue_runtime_gates;
DELETE FROM queue_runtime_held;
INSERT INTO queue_runtime_held (job_id, waits) VALUES (1, 'sleep');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (2, 'sleep');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (3, 'signal');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (4, 'signal');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (5, 'signal');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (6, 'signal');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (7, 'sleep');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (8, 'sleep');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (9, 'sleep');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (10, 'children');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (13, 'children');
INSERT INTO queue_runtime_held (job_id) VALUES (14);
INSERT INTO queue_runtime_held (job_id, waits) VALUES (15, 'children');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (16, 'signal');
INSERT INTO queue_runtime_held (job_id, waits) VALUES (17, 'signal');
INSERT INTO queue_runtime_held (job_id) VALUES (18);
INSERT INTO queue_runtime_held (job_id, waits) VALUES (19, 'dependencies');
INSERT INTO queue_runtime_held (job_id) VALUES (20);
INSERT INTO queue_runtime_held (job_id, waits) VALUES (21, 'dependencies');
INSERT INTO queue_runtime_held (job_id) VALUES (22);
INSERT INTO queue_runtime_held (job_id) VALUES (23);
INSERT INTO queue_runtime_held (job_id) VALUES (24);
INSERT INTO queue_runtime_held (job_id, waits) VALUES (26, 'children');
INSERT INTO queue_runtime_held (job_id) VALUES (28);
INSERT INTO queue_runtime_held (job_id) VALUES (29);
INSERT INTO queue_runtime_held (job_id) VALUES (30);
INSERT INTO queue_runtime_held (job_id) VALUES (33);
DELETE FROM queue_runtime_jobs;
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, format, due_at, wait_until) VALUES (1, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'scheduled', '{"name":"sleeping"}', ' host:6425:b7680c', '{
"name":"sleeping"
}', 2, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, due_at, wait_until) VALUES (2, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"sleeping_until"}', ' host:6425:b7680c', '{
"name":"sleeping_until"
}', 'sleep', 2, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, format, due_at) VALUES (3, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'scheduled', '{"name":"waiting"}', ' host:6425:b7680c', '{
"name":"waiting"
}', 2, 1767614400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, due_at) VALUES (4, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"waiting_again"}', ' host:6425:b7680c', '{
"name":"waiting_again"
}', 'signal', 2, 1767614400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, format, due_at, wait_until) VALUES (5, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'scheduled', '{"name":"timing_out"}', ' host:6425:b7680c', '{
"name":"timing_out"
}', 2, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, due_at) VALUES (6, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"timed_out"}', ' host:6425:b7680c', '{
"name":"timed_out"
}', 'signal', 2, 1767614400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, format, due_at, wait_until) VALUES (7, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'scheduled', '{"name":"backing_off"}', ' host:6425:b7680c', '{
"name":"backing_off"
}', 2, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, due_at, wait_until) VALUES (8, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"out_of_tries"}', ' host:6425:b7680c', '{
"name":"out_of_tries"
}', 'sleep', 2, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, format, due_at, wait_until) VALUES (9, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'scheduled', '{"name":"caught_and_sleeping"}', ' host:6425:b7680c', '{
"name":"caught_and_sleeping"
}', 2, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format, due_at) VALUES (10, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"caught_and_gathering"}', ' host:6425:b7680c', '{
"name":"caught_and_gathering"
}', 'children', 1, 2, 1767614400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, error, errors, metadata) VALUES (11, 1, 1767614400000000, 1767615000000000, 1767614400000000, 86400000000, 0, 1, 20, 'flow', 'default', 'retryable', '{"name":"caught_and_failing"}', ' host:6425:b7680c', 'Declined: declined: 51', '[{"message":"Declined: declined: 51","traceback":"Traceback (most recent call last):\n  File \"executors.py\", line 32, in run\n    return Returned(await self._through_middleware(attempt, args, kwargs))\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 55, in _innermost\n    return await until_suspended(attempt, partial(self.call, attempt, args, kwargs))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"executors.py\", line 70, in until_suspended\n    return await call()\n           ^^^^^^^^^^^^\n  File \"workflows.py\", line 198, in flow\n    return await globals()[name](ctx)\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 131, in caught_and_failing\n    return [code, await ctx.step(\"ship\", _broken_until_upgraded, ctx, \"ship\")]\n                  ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"replay.py\", line 90, in step\n    raise self._errors[name]\n  File \"tries.py\", line 107, in _try\n    await action.run(self._policy, keep)\n  File \"functions.py\", line 67, in run\n    raise contained(error)\n  File \"threads.py\", line 121, in run\n    result = context.run(fn), None\n             ^^^^^^^^^^^^^^^\n  File \"workflows.py\", line 39, in _broken_until_upgraded\n    raise Declined(51)\ntests.upgrades.workflows.Declined: declined: 51\n","attempt":1,"at":1767614400000000}]', '{
"name":"caught_and_failing"
}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent) VALUES (12, 2, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"gathering_again"}', ' host:6425:b7680c host:6425:b7680c', '{
"name":"gathering_again"
}', 'children', 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format, due_at) VALUES (13, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"running"}', ' host:6425:b7680c', '{
"name":"running"
}', 'children', 1, 2, 1767614400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, is_parent, format, due_at) VALUES (14, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'scheduled', '{"name":"running_two"}', ' host:6425:b7680c', '{
"name":"running_two"
}', 1, 2, 1767614400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, is_parent, format, due_at) VALUES (15, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"running_and_waiting"}', ' host:6425:b7680c', '{
"name":"running_and_waiting"
}', 'children', 1, 2, 1767614400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, waits, format, due_at, wait_until) VALUES (16, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'pending', '{"name":"racing"}', ' host:6425:b7680c', '{
"name":"racing"
}', 'signal', 2, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, metadata, format, due_at, wait_until) VALUES (17, 1, 1767614400000000, 95617584000000000, 1767614400000000, 86400000000, 0, 0, 20, 'flow', 'default', 'scheduled', '{"name":"raced"}', ' host:6425:b7680c', '{
"name":"raced"
}', 2, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, awaited) VALUES (18, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'scheduled', '{"value":"first"}', '{
"name":"dependency"
}', 2, 1767614400000000, 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, waits_for, policy) VALUES (19, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'default', 'scheduled', '{"value":"second"}', '{
"name":"dependant"
}', 2, 1767614400000000, 18, '{"after_failure":"cancel"}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, awaited) VALUES (20, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'hopeless', 'later', 'scheduled', '{}', '{
"name":"doomed"
}', 2, 1767614400000000, 1);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, waits_for, policy) VALUES (21, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'default', 'scheduled', '{}', '{
"name":"let down"
}', 2, 1767614400000000, 20, '{"after_failure":"cancel"}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, policy, start_by) VALUES (22, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'scheduled', '{"value":"stale"}', '{
"name":"expiring"
}', 2, 1767614400000000, '{"expires":60000000}', 1767614460000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, policy, start_by) VALUES (23, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'scheduled', '{"value":"due"}', '{
"name":"delayed"
}', 2, 1767615000000000, '{"expires":86400000000}', 1767701400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, group_key, place, standing, format, due_at, policy) VALUES (24, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'scheduled', '{"value":"a"}', '{
"name":"first in group"
}', 'g', 24, 2, 2, 1767614400000000, '{"timeout":60.0}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, group_key, place, standing) VALUES (25, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'pending', '{"value":"b"}', '{
"name":"second in group"
}', 'group', 'g', 25, 2);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, waits, is_parent, format, due_at, policy) VALUES (26, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'pending', '{"value":"p"}', '{
"name":"parent"
}', 'children', 1, 2, 1767614400000000, '{"timeout":60.0}');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id) VALUES (27, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":"c"}', 26);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, fair_key) VALUES (28, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'scheduled', '{"value":"big"}', '{
"name":"fair 0"
}', 2, 1767614400000000, 'big');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, fair_key) VALUES (29, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'scheduled', '{"value":"big"}', '{
"name":"fair 1"
}', 2, 1767614400000000, 'big');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, metadata, format, due_at, fair_key) VALUES (30, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'echo', 'later', 'scheduled', '{"value":"small"}', '{
"name":"fair 2"
}', 2, 1767614400000000, 'small');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) VALUES (31, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":1}', ' host:6425:b7680c', '1', 12, 'first');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) VALUES (32, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":2}', ' host:6425:b7680c', '2', 12, 'first');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round, format, due_at) VALUES (33, 0, 1767614400000000, 95617584000000000, 86400000000, 0, 0, 20, 'hopeless', 'default', 'scheduled', '{}', 13, 'doomed', 2, 1767614400000000);
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (34, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":8}', 15, 'child');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (35, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":6}', 14, 'slow');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) VALUES (36, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":7}', ' host:6425:b7680c', '7', 14, 'quick');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (37, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":1}', 10, 'parts');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, attempted_at, finalized_at, keep, priority, attempt, max_attempts, kind, queue, state, args, attempted_by, result, parent_id, round) VALUES (38, 1, 1767614400000000, 1767614400000000, 1767614400000000, 1767614400000000, 86400000000, 0, 1, 20, 'echo', 'default', 'completed', '{"value":3}', ' host:6425:b7680c', '3', 12, 'second');
INSERT INTO queue_runtime_jobs (id, token, created_at, run_at, keep, priority, attempt, max_attempts, kind, queue, state, args, parent_id, round) VALUES (39, 0, 1767614400000000, 1767614400000000, 86400000000, 0, 0, 20, 'echo', 'later', 'available', '{"value":4}', 12, 'second');
DELETE FROM queue_runtime_key_overrides;
DELETE FROM queue_runtime_leader;
INSERT INTO queue_runtime_leader (id, term, expires_at) VALUES (1, 2, 0);
DELETE FROM queue_runtime_limit_holds;
DELETE FROM queue_runtime_limits;
DELETE FROM queue_runtime_logs;
DELETE FROM queue_runtime_migrations;
INSERT INTO queue_runtime_migrations (version, name, oldest_code) VALUES (1, '001_initial', 1);
INSERT INTO queue_runtime_migrations (version, name, oldest_code) VALUES (2, '002_workflows', 1);
DELETE FROM queue_runtime_nudges;
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (2, 97385198400000000, 'fair', 'later', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (3, 97385198400000000, 'dependencies', '19', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (4, 97385198400000000, 'dependencies', '21', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (5, 97385198400000000, 'signal', '1', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (6, 97385198400000000, 'signal', '2', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (7, 97385198400000000, 'signal', '3', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (8, 97385198400000000, 'signal', '4', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (9, 97385198400000000, 'signal', '5', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (10, 97385198400000000, 'signal', '6', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (11, 97385198400000000, 'signal', '7', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (12, 97385198400000000, 'signal', '8', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (13, 97385198400000000, 'signal', '9', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (14, 97385198400000000, 'signal', '10', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (15, 97385198400000000, 'signal', '11', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (16, 97385198400000000, 'signal', '12', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (17, 97385198400000000, 'signal', '13', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (18, 97385198400000000, 'signal', '14', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (19, 97385198400000000, 'signal', '15', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (20, 97385198400000000, 'signal', '16', 0, 0.0, 0);
INSERT INTO queue_runtime_nudges (id, due_at, subject, target, freed, tokens, reset) VALUES (21, 97385198400000000, 'signal', '17', 0, 0.0, 0);
DELETE FROM queue_runtime_queues;
DELETE FROM queue_runtime_schedules;
INSERT INTO queue_runtime_schedules (name, draft, timetable, next_at) VALUES ('expiring', '{"row":{"kind":"echo","args":"{\"value\":\"tick\"}","format":2,"policy":"{\"expires\":86400000000}"}}', '{"every":3000000000}', 97385201400000000);
DELETE FROM queue_runtime_signals;
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (1, 1, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (2, 2, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (3, 3, 'early', '"early"', 1767614400000000);
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (4, 4, 'early', '"early"', 1767614400000000);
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
INSERT INTO queue_runtime_signals (id, job_id, name, value, sent_at) VALUES (17, 17, 'early', '"early"', 1767614400000000);
DELETE FROM queue_runtime_steps;
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, attempts) VALUES (1, 'before', 2, '"stored"', 1767614400000000, 'step', 'completed', 1, 1767614399990409, 1);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (1, 'nap', 26, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (2, 'nap', 4, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (3, 'price', 5, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (4, 'first', 6, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'early');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at, signal) VALUES (5, 'never', 7, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 1767615000000000, 'never');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at, signal) VALUES (6, 'first', 3, 1767614400000000, 'wait', 'timed_out', 1, 1767614400000000, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (6, 'price', 25, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at, attempts, error) VALUES (7, 'charge', 17, 1767614400000000, 'step', 'waiting', 1, 1767614399988435, 1767615000000000, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) VALUES (8, 'charge', 18, 1767614400000000, 'step', 'failed', 1, 1767614399987963, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (8, 'nap', 19, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) VALUES (9, 'charge', 22, 1767614400000000, 'step', 'caught', 1, 1767614399982683, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (9, 'nap', 23, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) VALUES (10, 'charge', 20, 1767614400000000, 'step', 'caught', 1, 1767614399982649, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (10, 'parts', 21, 1767614400000000, 'gather', 'completed', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, attempts, error) VALUES (11, 'charge', 24, 1767614400000000, 'step', 'raised', 1, 1767614399982574, 1, '{"classes":["tests.upgrades.workflows:Declined","builtins:Exception"],"message":"declined: 51","args":[["","declined: 51"]],"attributes":{"code":["",51]}}');
INSERT INTO queue_runtime_steps (job_id, name, position, result, finished_at, kind, state, token, started_at, attempts) VALUES (12, 'between', 27, '"stored"', 1767614400000000, 'step', 'completed', 2, 1767614399997610, 1);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (12, 'first', 1, 1767614400000000, 'gather', 'completed', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (12, 'second', 28, 1767614400000000, 'gather', 'completed', 2, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (13, 'doomed', 8, 1767614400000000, 'run', 'waiting', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (14, 'quick', 16, 1767614400000000, 'run', 'waiting', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (14, 'slow', 15, 1767614400000000, 'run', 'waiting', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at) VALUES (15, 'child', 14, 1767614400000000, 'run', 'waiting', 1, 1767614400000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (15, 'price', 13, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'price');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (16, 'answer', 10, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'never');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (16, 'nap', 9, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, signal) VALUES (17, 'answer', 12, 1767614400000000, 'wait', 'waiting', 1, 1767614400000000, 'early');
INSERT INTO queue_runtime_steps (job_id, name, position, finished_at, kind, state, token, started_at, due_at) VALUES (17, 'nap', 11, 1767614400000000, 'sleep', 'waiting', 1, 1767614400000000, 1767615000000000);
DELETE FROM queue_runtime_workers;
INSERT INTO queue_runtime_workers (id, profile, schedules, started_at, seen_at, expires_at, stopped, format) VALUES ('host:6423:505f12', '{"hostname":"host","pid":6423,"queues":{"nowhere":100},"kinds":["nothing"],"can_lead":false}', '', 1767614400000000, 1767614400000000, 1767614420000000, 1, 1);
INSERT INTO queue_runtime_workers (id, profile, schedules, started_at, seen_at, expires_at, stopped, format) VALUES ('host:6425:475a4c', '{"hostname":"host","pid":6425,"queues":{"default":100},"kinds":["echo","flow","hopeless","hopeless.on_discard"],"can_lead":true,"stuck":[],"limits":[],"processes":0,"in_process":[],"role":"f1c28ea65de3b54f","rest":0.0}', '', 1767614400000000, 1767614400000000, 1767614420000000, 1, 2);
INSERT INTO queue_runtime_workers (id, profile, schedules, started_at, seen_at, expires_at, stopped, format) VALUES ('host:6425:b7680c', '{"hostname":"host","pid":6425,"queues":{"default":100},"kinds":["echo","flow","hopeless","hopeless.on_discard"],"can_lead":true,"stuck":[],"limits":[],"processes":0,"in_process":[],"role":"f1c28ea65de3b54f","rest":0.0}', '', 1767614400000000, 1767614400000000, 1767614420000000, 1, 2);
DELETE FROM sqlite_sequence;
INSERT INTO sqlite_sequence (name, seq) VALUES ('queue_runtime_jobs', 39);

-- oldest code: 1

-- This only adds, so the code of version 1 goes on working. `oldest_code` is raised to 2 later,
-- when a job needs it and the last worker of version 1 has gone.

ALTER TABLE {jobs} ADD COLUMN format integer;
ALTER TABLE {jobs} ADD COLUMN due_at integer;
ALTER TABLE {jobs} ADD COLUMN wait_until integer;

CREATE INDEX queue_runtime_jobs_wait ON {jobs} (wait_until) WHERE wait_until IS NOT NULL;

ALTER TABLE {workers} ADD COLUMN format integer NOT NULL DEFAULT 1;

-- The jobs that are held back until then, with what else each one waits for.
CREATE TABLE {held} (
    job_id integer PRIMARY KEY,
    waits text
);

-- Version 1 reads `oldest_code` only on opening, so one of its workers may sign on, or stand for
-- leader, long after that.
CREATE TRIGGER queue_runtime_refuse_old_worker BEFORE INSERT ON {workers}
    WHEN NEW.format < (SELECT max(oldest_code) FROM {migrations})
    BEGIN
        SELECT RAISE(ABORT, 'the jobs in this database need newer code than this worker; upgrade queue-runtime');
    END;

CREATE TRIGGER queue_runtime_refuse_old_leader BEFORE UPDATE OF worker ON {leader}
    WHEN NEW.worker IS NOT NULL AND coalesce((SELECT format FROM {workers} WHERE id = NEW.worker), 1)
        < (SELECT max(oldest_code) FROM {migrations})
    BEGIN
        SELECT RAISE(ABORT, 'the jobs in this database need newer code than this worker; upgrade queue-runtime');
    END;

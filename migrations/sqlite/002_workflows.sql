-- oldest code: 1

-- This only adds, so the code of version 1 goes on working. `oldest_code` is raised to 2 later,
-- when a job needs it and the last worker of version 1 has gone.

ALTER TABLE {jobs} ADD COLUMN format integer;
ALTER TABLE {jobs} ADD COLUMN due_at integer;
ALTER TABLE {jobs} ADD COLUMN wait_until integer;

CREATE INDEX queue_runtime_jobs_wait ON {jobs} (wait_until) WHERE wait_until IS NOT NULL;

ALTER TABLE {workers} ADD COLUMN format integer NOT NULL DEFAULT 1;

-- Version 1 reads `oldest_code` only on opening, so a worker of its may sign on long after that.
CREATE TRIGGER queue_runtime_refuse_old_worker BEFORE INSERT ON {workers}
    WHEN NEW.format < (SELECT max(oldest_code) FROM {migrations})
    BEGIN
        SELECT RAISE(ABORT, 'the jobs in this database need newer code than this worker; upgrade queue-runtime');
    END;
